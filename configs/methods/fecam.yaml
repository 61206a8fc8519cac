# Recipe: github.com/dipamgoswami/FeCAM, d2479b7. ImageNet-1000 gets ImageNet-100's.
about: FeCAM, a Mahalanobis distance for each class on a backbone frozen after the first task
class: harness.methods.first_task:FeCAM
assumed: [imagenet1000]
all:
  train: {epochs: 200, decay: cosine-by-epoch}
cifar:
  augment: {autoaugment: cifar10}
mini:
  augment: {autoaugment: none}
  train: {epochs: 20, decay: cosine, batch_size: 64}
