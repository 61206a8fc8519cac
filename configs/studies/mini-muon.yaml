about: Muon at its default rates against each recipe's own optimiser, on a small validation split
presets: [cifar100-mini]
settings:
  data: {train_per_class: 150, validation_per_class: 100}
  protocol: {classes: 8, memory: 80}
rows:
  der: {method: der}
  der, Muon: {method: der, train.optimizer: muon}
  icarl: {method: icarl}
  icarl, Muon: {method: icarl, train.optimizer: muon}
  podnet: {method: podnet}
  podnet, Muon: {method: podnet, train.optimizer: muon}
  dytox: {method: dytox}
  dytox, Muon: {method: dytox, train.optimizer: muon}
