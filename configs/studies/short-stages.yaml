about: The floor for short stages on a small dataset, which is 200 images each of six classes
presets: [custom]
settings:
  data: {train_per_class: 200}
  protocol: {classes: 6, increment: 2}
  model: {backbone: resnet, width: 8, blocks: 1, stem: cifar-strided}
  train: {epochs: 20}
  stages:
    first: {epochs: 20}  # or each recipe would scale its own length
rows:
  der, no floor: {method: der, train.min_steps: 0}
  der, 500 steps: {method: der, train.min_steps: 500}
  der: {method: der}
  der-two-view: {method: der-two-view}
  der-contrastive: {method: der-contrastive}
  der-pycil: {method: der-pycil}
  finetune: {method: finetune}
  replay: {method: replay}
  wa: {method: wa}
  icarl: {method: icarl}
  bic: {method: bic}
  ucir: {method: ucir}
  podnet: {method: podnet}
  foster: {method: foster}
  beef: {method: beef}
  beef-compress: {method: beef-compress}
  mcg: {method: mcg}
  mcg-contrastive: {method: mcg-contrastive}
  dytox: {method: dytox, model.backbone: convit}
  dytox-contrastive: {method: dytox-contrastive, model.backbone: convit}
