about: One network and no memory, the floor
extends: replay
class: harness.methods.replay:Finetune
all:
  train: {epochs: 80, milestones: [40, 70]}
mini:
  train: {epochs: 20, milestones: []}
