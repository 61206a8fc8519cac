# Recipe: github.com/arthurdouillard/dytox, 4da25c1, on its usual two GPUs: a global batch of 256.
about: DyTox, a transformer with a token and a head for each task
class: harness.methods.dytox:DyTox
all:
  model: {backbone: convit}
  method: {aux: true}
  augment: {randaugment: true}
  train:
    epochs: 500
    batch_size: 256
    drop_last: true
    optimizer: adamw
    lr: 2.5e-4
    weight_decay: 1e-6
    warmup: 5
    warmup_from: 1e-6
    decay: cosine
    final_lr: 1e-5
    short_stages: [finetune]
    short_lr: 5e-4  # ours. The published 2.5e-5 only nudges a network that has converged.
  stages:
    finetune: {epochs: 20, lr: 2.5e-5, warmup: 0, decay: milestones, drop_last: false}
imagenet:
  method: {patch: 16}
  augment: {test_crop: centre}
mini:
  model: {blocks: 2}
  method: {heads: 4, patch: 8, repeats: 1}
  augment: {randaugment: false}
  train: {epochs: 20, batch_size: 64, lr: 5e-4, warmup: 1}
  stages:
    finetune: {epochs: 30, lr: 5e-4}
demo:
  method: {patch: 7}
