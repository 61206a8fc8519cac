# Each row is its method's CIFAR recipe at a tenth of the epochs.
about: The exemplar-free methods, on a split small enough to run their reference code beside them on a CPU
presets: [cifar100-b0-10]
orders: [der-1]
seeds: [1, 2, 3]
settings:
  data: {train_per_class: 100}
  protocol: {classes: 12, base: 6, increment: 3}
  model: {backbone: resnet32, blocks: 1, stem: cifar-strided, zero_init: false}
  train: {batch_size: 32}
rows:
  fecam: {method: fecam, train.epochs: 20}
  fetril: {method: fetril, train.epochs: 20, method.head_batch_size: 32}
  acil: {method: acil, train.epochs: 16, method.features: 2048}
  pass: {method: pass, train.epochs: 10, train.milestones: [5]}
