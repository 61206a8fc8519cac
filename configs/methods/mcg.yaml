# Recipe: github.com/CSIncWW/MultiCentroidGate, ce25a0a. It has no config for ImageNet-100 B0, so B50's is used.
about: MCG, DER's experts weighted by a multi-centroid gate
class: harness.methods.mcg:MCG
assumed: [imagenet100-b0]
all:
  method: {aux: true, reset_after_warmup: false}
  train: {warmup_from: 0.01, drop_last: true, short_stages: [balance, gate]}
  stages:
    balance: {epochs: 30, warmup: 0, milestones: [15], drop_last: false}
    gate: {batch_size: 512}
cifar:
  method: {delta: 5}
  train: {epochs: 130, warmup: 10, milestones: [70, 110], batch_size: 128}
imagenet:
  augment: {test_crop: centre, brightness: 0.4, contrast: 0.4, saturation: 0.4}
  train: {epochs: 120, warmup: 5, milestones: [50, 70, 90], batch_size: 256}
imagenet1000:
  train: {epochs: 130, milestones: [40, 70, 100]}
  stages:
    gate: {batch_size: 4096}
imagenet100-b50:
  model: {stem: imagenet-3x3}
mini:
  method: {delta: fitted, gate_randaugment: false}  # RandAugment needs a long schedule
  train: {epochs: 20, warmup: 0, milestones: [], decay: cosine, batch_size: 64}
  stages:
    balance: {epochs: 60, milestones: []}
    gate: {batch_size: 64}
