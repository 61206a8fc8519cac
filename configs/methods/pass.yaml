# Recipe: github.com/LAMDA-CL/PyCIL, f3509b8. ImageNet gets CIFAR's schedule.
about: PASS, rotations and noisy class means in place of exemplars
class: harness.methods.noisy_means:PASS
assumed: [imagenet]
all:
  train: {epochs: 101, milestones: [45, 90], optimizer: adam, lr: 0.001, batch_size: 64, weight_decay: 2e-4}
mini:
  method: {drift_weight: 0.3, means_weight: 1}  # at 10 and 10, so short a stage learns no new class
  train: {epochs: 10, milestones: [], decay: cosine, lr: 0.012}  # on validation images, 0.001 learns next to nothing
demo:
  train: {epochs: 5}
