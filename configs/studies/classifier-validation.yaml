# DER's extractors do not depend on its balanced stage, so every row's classifier gets the same features.
about: Whether feature adjustment does more than fit the classifier, on held-out training images of 40 classes
presets: [cifar100-small]
orders: [der-1]
settings:
  method: {name: der}
  data: {train_per_class: 250, validation_per_class: 100}
  protocol: {classes: 40, memory: 800}
  train: {epochs: 8, optimizer: muon}
rows:
  delta 5: {method.delta: 5}
  delta 5, F.A.: {method.delta: 5, method.feature_adjustment: true}
  delta 1: {method.delta: 1}
  delta 1, F.A.: {method.delta: 1, method.feature_adjustment: true}
