about: ImageNet-1000 in 10 tasks of 100, memory 20,000
extends: imagenet100-b0-10
recipes: [imagenet, imagenet1000]
settings:
  protocol: {dataset: imagenet1000, increment: 100, memory: 20000}
