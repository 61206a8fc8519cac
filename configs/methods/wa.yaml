# Recipe: github.com/Rhyssiyan/DER-ClassIL.pytorch, dd4af61, which has it for CIFAR-100 B0. The others get DER's.
about: WA, distillation and weight aligning, with a classifier that stays non-negative
class: harness.methods.distillation:WA
assumed: [imagenet, b50]
cifar:
  train: {epochs: 170, warmup: 10, milestones: [110, 130]}
imagenet100:
  train: {epochs: 220, warmup: 20, milestones: [80, 140, 180, 200], batch_size: 256}
imagenet1000:
  train: {epochs: 130, warmup: 10, milestones: [40, 70, 90, 100], batch_size: 256}
mini:
  train: {epochs: 20, warmup: 0, milestones: [], decay: cosine, batch_size: 64}
