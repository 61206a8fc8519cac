# The settings were chosen on CIFAR-100's validation images. ImageNet's are scaled from them.
about: Our own fast method, DER whose new extractors train alone, with Muon
class: harness.methods.der_fast:FastDER
untrained: [imagenet]
all:
  train:
    optimizer: muon
    muon_factor: 2
    decay: linear
    label_smoothing: 0.2  # or a long schedule leaves the head too sure of itself for the classifier to start from
    min_steps: 200
    short_stages: [train, balance]
    classifier_views: 2
  stages:
    balance: {epochs: 8, batch_size: 128, lr: 0.01, weight_decay: 2e-3, warmup: 0, label_smoothing: 0.2}
cifar:
  model: {backbone: convnet}
  augment: {cutout: 12}
  train: {epochs: 20, batch_size: 128, warmup: 0.6}
imagenet:
  augment: {test_crop: centre}
  train: {epochs: 40, batch_size: 256, warmup: 1.2, muon_factor: 1}
imagenet1000:  # 20 million images to decode in all, which is an hour at 5,500 a second
  train: {epochs: 12, batch_size: 1024, warmup: 0.4}
  stages:
    balance: {batch_size: 256, lr: 0.05, weight_decay: 2e-4}
mini:
  model: {width: 16, stem: cifar}
  augment: {padding: 2, brightness: 0, cutout: 0}
  train: {epochs: 8, batch_size: 64, warmup: 0.24, label_smoothing: 0}
  stages:
    balance: {lr: 0.02}  # for fewer features
