# Recipe: github.com/LAMDA-CL/PyCIL, f3509b8. ImageNet gets CIFAR's schedule.
about: FeTrIL, a linear head on translated features of a backbone frozen after the first task
class: harness.methods.first_task:FeTrIL
assumed: [imagenet]
all:
  train: {epochs: 200, decay: cosine-by-epoch}
cifar:
  augment: {autoaugment: cifar10, cutout: 16}
mini:
  augment: {autoaugment: none, cutout: 0}
  train: {epochs: 20, decay: cosine, batch_size: 64}
