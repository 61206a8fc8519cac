# The sessions are the field's, but the five images are not those of its index files.
about: CIFAR-100, 60 full classes and then 8 tasks of 5 classes with 5 images each, 5 exemplars a class
extends: cifar100-b50-5
fixed_lengths: false
settings:
  protocol: {order: natural, base: 60, increment: 5, shots: 5, memory_per_class: 5}
