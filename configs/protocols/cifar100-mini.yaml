about: 20 classes of CIFAR-100 in 5 tasks, memory 200, sized for a CPU
extends: cifar100-b0-10
recipes: [cifar, mini]
settings:
  protocol: {classes: 20, increment: 4, memory: 200}
  model: {width: 16, blocks: 1, stem: cifar-strided}
