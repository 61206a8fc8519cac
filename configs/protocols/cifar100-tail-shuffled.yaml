about: The images of cifar100-tail-ordered, with large and small classes mixed in every task
extends: cifar100-tail-ordered
settings:
  protocol: {order: pycil}
