# Recipe: github.com/hshustc/CVPR19_Incremental_Learning, e5a90ae.
about: UCIR, a cosine classifier with a feature constraint and a margin
class: harness.methods.ucir:UCIR
cifar:
  augment: {brightness: 0}
  train: {epochs: 160, milestones: [80, 120]}
imagenet:
  method: {lambda0: 10}
  train: {epochs: 90, milestones: [30, 60], weight_decay: 1e-4}
mini:
  train: {epochs: 20, milestones: [], decay: cosine, batch_size: 64}
