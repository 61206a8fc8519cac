# Recipe: github.com/LAMDA-CL/PyCIL, f3509b8.
about: WA, distillation and weight aligning
extends: replay
class: harness.methods.distillation:WA
all:
  train: {epochs: 170, milestones: [60, 100, 140]}
mini:
  train: {epochs: 20, milestones: []}
