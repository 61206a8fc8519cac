format: 1
kept_rules: []
preset: cifar100-mini
seed: 1993
data: {path: null, download: false, train_per_class: null, test_per_class: null, validation_per_class: 0, test_fraction: null,
  layout: null, test_split: null, image_column: null, label_column: null, value_range: null, image_size: 32, jpeg: exact,
  workers: null, cache_dir: null, cache_gb: 200.0, feature_cache_gb: 10.0}
augment:
  crop: pad
  smallest_crop: 0.08
  padding: 2
  flip: true
  brightness: 0.0
  contrast: 0.0
  saturation: 0.0
  randaugment: false
  autoaugment: none
  cutout: 0
  supcon: false
  test_crop: whole
  test_share: 0.875
  interpolation: bilinear
  mean: [0.5071, 0.4867, 0.4408]
  std: [0.2675, 0.2565, 0.2761]
protocol: {dataset: cifar100, subset: der, order: der-1, classes: 20, base: null, increment: 4, tasks: null, shots: null,
  imbalance: null, memory: null, memory_per_class: null, budget_mb: 6.5, budget_tflop: 4.0, exemplars: herding, memories: 1}
model: {backbone: convnet, weights: null, lr_factor: 0.001, width: 16, blocks: 1, stem: cifar, zero_init: true, batch_norm: global}
method: {name: der-fast, aux_weight: 1.0}
train:
  epochs: 8
  steps: null
  batch_size: 64
  drop_last: false
  optimizer: muon
  lr: 0.3
  momentum: 0.9
  nesterov: false
  weight_decay: 0.0005
  muon_rest: sgd
  muon_factor: 2.0
  muon_momentum: 0.8
  muon_weight_decay: 0.05
  label_smoothing: 0.0
  clip: 0.0
  warmup: 0.24
  warmup_from: null
  decay: linear
  milestones: []
  milestone_factor: 0.1
  final_lr: 0.0
  precision: auto
  log_every: 20
  min_steps: 200
  short_stages: [train, balance]
  short_lr: 0.0
  frozen_precision: auto
  classifier_views: 2
stages:
  balance: {epochs: 8, batch_size: 128, lr: 0.02, weight_decay: 0.002, label_smoothing: 0.2, warmup: 0.0}
engine: {zero_stage: 0, device: auto, tuned: true, compile: null, cuda_graphs: null, capture_collectives: false, frozen: loop,
  overlap: true, recompute: false, bank_dir: null, timeout_seconds: 600.0}
checkpoint: {every_seconds: 300.0, accept_edits: false}
wandb: {mode: 'off', project: cil-harness, entity: null, group: mini-fair, name: null}
