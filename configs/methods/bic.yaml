# Recipe: github.com/LAMDA-CL/PyCIL, f3509b8.
about: BiC, distillation and a bias correction for each task
class: harness.methods.bic:BiC
all:
  train: {epochs: 170, milestones: [60, 100, 140], weight_decay: 2e-4, short_stages: [correct]}
  stages:
    correct: {epochs: 170}
mini:
  train: {epochs: 20, milestones: [], decay: cosine, batch_size: 64}
  stages:
    correct: {epochs: 200}  # an epoch is one step
