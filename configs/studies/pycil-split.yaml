# Each row is its method's CIFAR recipe at a tenth of the epochs.
about: The methods that PyCIL has, on a split small enough to run PyCIL beside them on a CPU
presets: [cifar100-b0-10]
orders: [der-1]
seeds: [1, 2, 3]
settings:
  data: {train_per_class: 100}
  protocol: {classes: 12, increment: 4, memory: 120}
  model: {backbone: resnet32, blocks: 1, zero_init: false}
  augment: {autoaugment: none, cutout: 0}  # PyCIL gives them to TagFex alone
  train: {batch_size: 32, min_steps: 0}  # as in PyCIL, no stage is lengthened
rows:
  finetune: {method: finetune, train.epochs: 8}
  lwf: {method: lwf, train.epochs: 25}
  ewc: {method: ewc, train.epochs: 18}
  replay: {method: replay, train.epochs: 7}
  icarl: {method: icarl, train.epochs: 17}
  bic: {method: bic, train.epochs: 17}
  wa-pycil: {method: wa-pycil, train.epochs: 17}
  podnet: {method: podnet, train.epochs: 16}
  der-pycil: {method: der-pycil, train.epochs: 17}
  foster: {method: foster, train.epochs: 17, method.beta1: 0.96, method.beta1_step: 0}  # PyCIL's beta
  beef: {method: beef, train.epochs: 17}
  memo: {method: memo, train.epochs: 17}
  tagfex: {method: tagfex, train.epochs: 17, augment.autoaugment: cifar10, augment.cutout: 16}
