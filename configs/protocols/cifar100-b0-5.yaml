about: CIFAR-100 in 5 tasks of 20, memory 2,000
extends: cifar100-b0-10
recipes: [cifar, cifar100, cifar-b0-5]
settings:
  protocol: {increment: 20}
