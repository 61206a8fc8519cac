# No code was released for this form. Its compression is FOSTER's.
about: BEEF, compressed to one extractor after each task
extends: beef
class: harness.methods.beef:BEEFCompress
assumed: [cifar, imagenet]
all:
  stages:
    compress: {epochs: 130, weight_decay: 0}
mini:
  stages:
    compress: {epochs: 15}
