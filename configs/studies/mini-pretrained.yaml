# The prompt methods are left out. In so few steps only their head learns, and it does as well with no prompts.
about: The prototype and adapter methods for pretrained backbones under one protocol, at CPU scale
presets: [cifar100-pretrained]
settings:
  model: {backbone: facebook/dinov2-small}
  data: {image_size: 98, train_per_class: 32, test_per_class: 50}
  protocol: {classes: 20, increment: 5}
  train: {epochs: 5, batch_size: 16}
rows:
  simplecil: {method: simplecil}
  ranpac: {method: ranpac}
  aper: {method: aper}
  fecam-pilot: {method: fecam-pilot}
  ease: {method: ease}
  ease-contrastive: {method: ease-contrastive}
