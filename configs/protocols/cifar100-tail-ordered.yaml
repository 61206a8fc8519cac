# The classes' sizes are those of github.com/xialeiliu/Long-Tailed-CIL, 7db6317. The images are another draw.
about: CIFAR-100 with 500 down to 5 images a class, largest first; 50 classes and then 10 tasks of 5
extends: cifar100-b50-5
fixed_lengths: false
settings:
  protocol: {order: natural, increment: 5, imbalance: 0.01}
