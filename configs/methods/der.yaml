# Recipe: github.com/Rhyssiyan/DER-ClassIL.pytorch, dd4af61. Milestones are absolute, warm-up included.
about: DER without pruning, as published
class: harness.methods.der:DER
assumed: [imagenet1000, imagenet100-b50]
all:
  method: {aux: true}
  train: {short_stages: [balance]}
  stages:
    balance: {epochs: 30, warmup: 0, milestones: [15]}
cifar:
  method: {delta: 5}
  train: {epochs: 170, warmup: 10, milestones: [110, 130], batch_size: 128}
imagenet100:
  train: {epochs: 220, warmup: 20, milestones: [80, 140, 180, 200], batch_size: 256}
imagenet1000:
  train: {epochs: 130, warmup: 10, milestones: [40, 70, 90, 100], batch_size: 256}
b50:
  stages:
    first: {epochs: 200, warmup: 0, milestones: [60, 120, 160]}
imagenet100-b50:
  model: {stem: imagenet-3x3}
mini:
  method: {delta: fitted}
  train: {epochs: 20, warmup: 0, milestones: [], decay: cosine, batch_size: 64}
  stages:
    balance: {epochs: 60, milestones: []}
demo:
  train: {epochs: 15}
  stages:
    balance: {epochs: 45}
