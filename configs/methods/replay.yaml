# Recipe: github.com/LAMDA-CL/PyCIL, f3509b8.
about: One network, trained on the new images and the memory
class: harness.methods.replay:Replay
all:
  train: {epochs: 70, milestones: [30, 50], weight_decay: 2e-4}
  stages:
    first: {epochs: 200, milestones: [60, 120, 170], weight_decay: 5e-4}
mini:
  train: {epochs: 20, milestones: [], decay: cosine, batch_size: 64}
  stages:
    first: {epochs: 20, milestones: []}
