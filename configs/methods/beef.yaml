# Recipe: github.com/G-U-N/ICLR23-BEEF, 2903601, which has B50 only. ImageNet gets CIFAR's schedule and batch size.
about: BEEF, extractors trained apart with an energy loss and then fused
class: harness.methods.beef:BEEF
assumed: [imagenet]
all:
  train: {epochs: 170, decay: cosine-by-epoch, short_stages: [fuse]}
  stages:
    first: {epochs: 200}
    fuse: {epochs: 60, lr: 0.05}
cifar100:
  augment: {cutout: 16}
imagenet100-b50:
  model: {stem: imagenet-3x3}
  method: {alignment: 3, energy_weight: 0.1}
mini:
  train: {epochs: 20, decay: cosine, batch_size: 64}
  stages:
    first: {epochs: 20}
