# Recipe: github.com/bwnzheng/TagFex_CVPR2025, 78b972c. ImageNet-1000 gets ImageNet-100's.
about: TagFex, DER guided by a self-supervised network, with AutoAugment
extends: replay
class: harness.methods.tagfex:TagFex
assumed: [imagenet1000]
all:
  model: {zero_init: false}
  train: {epochs: 170, milestones: [80, 120, 150]}
cifar:
  augment: {autoaugment: cifar10, cutout: 16}
imagenet:
  augment: {autoaugment: imagenet, brightness: 0.24705882, test_crop: centre}
mini:
  method: {projector_hidden: 512, projector_dim: 256}  # four and two times the features, as at full size
  augment: {autoaugment: none, cutout: 0}  # they need a long schedule
  train: {epochs: 20, milestones: []}
