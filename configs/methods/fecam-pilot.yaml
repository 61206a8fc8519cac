about: FeCAM as LAMDA-PILOT has it, on a pretrained ViT with an adapter from the first task
extends: simplecil
class: harness.methods.first_task:PilotFeCAM
all:
  method: {adapt: true}
