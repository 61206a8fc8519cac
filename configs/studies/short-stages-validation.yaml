about: The default of train.min_steps, on held-out training images under the protocol of short-stages
presets: [custom]
settings:
  method: {name: der}
  data: {train_per_class: 200, validation_per_class: 100}
  protocol: {classes: 6, increment: 2}
  model: {width: 8, blocks: 1, stem: cifar-strided}
  train: {epochs: 20}
rows:
  No floor: {train.min_steps: 0}
  50 steps: {train.min_steps: 50}
  100 steps: {train.min_steps: 100}
  200 steps: {train.min_steps: 200}
  500 steps: {train.min_steps: 500}
