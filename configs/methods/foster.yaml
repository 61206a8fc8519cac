# Recipe: github.com/G-U-N/ECCV22-FOSTER, 555c7f0. ImageNet-1000 gets ImageNet-100's.
about: FOSTER, boosting with a second extractor and then compression
class: harness.methods.foster:FOSTER
assumed: [imagenet1000]
all:
  train: {epochs: 170, decay: cosine-by-epoch}
  stages:
    first: {epochs: 200}
    compress: {epochs: 130, weight_decay: 0}
cifar100:
  augment: {autoaugment: cifar10, cutout: 16}
cifar-b0-10:
  method: {beta1: 0.98, beta1_step: 0.005}
cifar-b0-5:
  method: {beta1: 0.97, beta1_step: 0.01}
b50:
  method: {beta1: 0.94}
imagenet:
  augment: {autoaugment: imagenet}
  train: {batch_size: 256}
  method: {beta1: 0.97}
imagenet100-b50:
  method: {beta1: 0.97}
mini:
  train: {epochs: 20, decay: cosine, batch_size: 64}
  stages:
    first: {epochs: 20}
    compress: {epochs: 15}
