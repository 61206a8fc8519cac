about: CIFAR-100 in 20 tasks of 5, memory 2,000
extends: cifar100-b0-10
recipes: [cifar, cifar100, cifar-b0-20]
settings:
  protocol: {increment: 5}
