about: All of CIFAR-100 in 10 tasks of 10, memory 2,000, on cifar100-mini's network and schedule
extends: cifar100-b0-10
recipes: [cifar, cifar-b0-10, mini]
settings:
  model: {width: 16, blocks: 1, stem: cifar-strided}
