# Recipe: github.com/LAMDA-CL/PyCIL, f3509b8.
about: iCaRL, distillation and nearest-mean prediction
extends: replay
class: harness.methods.distillation:ICaRL
all:
  train: {epochs: 170, milestones: [80, 120]}
mini:
  train: {epochs: 20, milestones: []}
