# Recipe: github.com/arthurdouillard/incremental_learning.pytorch, c09fc54. ImageNet-1000 gets ImageNet-100's.
about: PODNet, distillation of pooled feature maps
class: harness.methods.podnet:PODNet
assumed: [imagenet1000]
all:
  train: {epochs: 160, decay: cosine-by-epoch, short_stages: [finetune]}
  stages:
    finetune: {epochs: 20, lr: 0.05, decay: milestones}
imagenet:
  method: {lambda_spatial: 8, lambda_flat: 10}
  train: {epochs: 90, lr: 0.05, batch_size: 64}
  stages:
    finetune: {lr: 0.01}
imagenet100-b50:
  model: {stem: imagenet-3x3}
mini:
  train: {epochs: 20, decay: cosine, batch_size: 64}
