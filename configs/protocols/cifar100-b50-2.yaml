about: CIFAR-100, 50 classes and then 2 tasks of 25, 20 exemplars a class
extends: cifar100-b0-10
recipes: [cifar, cifar100, b50]
settings:
  protocol: {base: 50, increment: 25, memory_per_class: 20}
