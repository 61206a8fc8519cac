# Recipe: github.com/LAMDA-CL/PyCIL, f3509b8. ImageNet-100 gets ImageNet-1000's.
about: ACIL, ridge regression on random features of a backbone frozen after the first task
class: harness.methods.first_task:ACIL
assumed: [imagenet100]
all:
  train: {epochs: 160, milestones: [120, 140]}
imagenet:
  method: {features: 16384}
  train: {epochs: 90, milestones: [30, 60], weight_decay: 5e-5}
mini:
  method: {features: 2048}
  train: {epochs: 20, milestones: [], decay: cosine, batch_size: 64}
demo:
  method: {features: 256}
