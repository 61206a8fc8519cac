about: Any labelled image set, in up to 5 tasks, 20 exemplars a class
recipes: [cifar]
settings:
  data: {image_size: 32}
  augment: {crop: pad, padding: 4, brightness: 0.24705882}
  protocol: {memory_per_class: 20}
