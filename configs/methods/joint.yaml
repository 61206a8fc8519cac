about: One network on all images of the classes seen, the upper bound
extends: replay
class: harness.methods.replay:Joint
assumed: [cifar, imagenet]
all:
  train: {epochs: 200, milestones: [60, 120, 170], weight_decay: 5e-4}
mini:
  train: {epochs: 20, milestones: []}
