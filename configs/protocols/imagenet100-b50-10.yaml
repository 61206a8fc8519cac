about: ImageNet-100, 50 classes and then 10 tasks of 5, 20 exemplars a class
extends: imagenet100-b0-10
recipes: [imagenet, imagenet100, b50, imagenet100-b50]
settings:
  protocol: {base: 50, increment: 5, memory_per_class: 20}
