# Recipe: github.com/grypesc/SEED, 538dcc1. ImageNet gets CIFAR's.
about: SEED, a few experts with class Gaussians and no exemplars
class: harness.methods.seed:SEED
assumed: [imagenet]
all:
  method: {last_relus: false}
  train: {epochs: 200, milestones: [60, 120, 160], lr: 0.05, clip: 1}
  stages:
    retune: {epochs: 100, milestones: [30, 60, 80], weight_decay: 0}
cifar:
  model: {backbone: resnet32-conv}
cifar100:
  augment: {autoaugment: cifar10, cutout: 16}
imagenet:
  augment: {autoaugment: imagenet}
mini:
  model: {backbone: resnet}
  method: {experts: 2}
  train: {epochs: 20, milestones: [], decay: cosine, batch_size: 64}
  stages:
    retune: {epochs: 10, milestones: []}
