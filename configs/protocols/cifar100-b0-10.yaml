about: CIFAR-100 in 10 tasks of 10, memory 2,000
recipes: [cifar, cifar100, cifar-b0-10]
fixed_lengths: true
settings:
  data: {image_size: 32}
  augment:
    crop: pad
    padding: 4
    brightness: 0.24705882  # 63 / 255
    mean: [0.5071, 0.4867, 0.4408]
    std: [0.2675, 0.2565, 0.2761]
  protocol: {dataset: cifar100, order: der-1, increment: 10, memory: 2000}
