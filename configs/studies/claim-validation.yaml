about: What might help CEC and CFC against the two-view control, on held-out training images of 30 classes
presets: [cifar100-small]
orders: [der-1]
settings:
  data: {train_per_class: 200, validation_per_class: 100}
  protocol: {classes: 30, memory: 600}
  train: {epochs: 8, optimizer: muon}
  stages:
    balance: {epochs: 40, batch_size: 64}
rows:
  DER, SGD: {method: der, train.optimizer: sgd}
  Two views, SGD: {method: der-two-view, train.optimizer: sgd}
  Paper, SGD: {method: der-contrastive, train.optimizer: sgd}
  DER: {method: der}
  Two views: {method: der-two-view}
  Paper: {method: der-contrastive}
  Two views, stronger views: {method: der-two-view, augment.supcon: true}
  Paper, stronger views: {method: der-contrastive, augment.supcon: true}
  Two views, batch 256: {method: der-two-view, train.batch_size: 256}
  Paper, batch 256: {method: der-contrastive, train.batch_size: 256}
  Two views, 24 epochs: {method: der-two-view, train.epochs: 24}
  Paper, 24 epochs: {method: der-contrastive, train.epochs: 24}
