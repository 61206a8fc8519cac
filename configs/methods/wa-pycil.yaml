# Recipe: github.com/LAMDA-CL/PyCIL, f3509b8.
about: WA as PyCIL has it, with a bias and weights of either sign
extends: replay
class: harness.methods.distillation:PyCILWA
all:
  train: {epochs: 170, milestones: [60, 100, 140]}
mini:
  train: {epochs: 20, milestones: []}
