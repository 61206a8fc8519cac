format: 1
about: Four GPUs on each node, for a site that takes --gres
gpus_per_node: 4
gres: gpu
cpus_per_task: 16  # for each GPU: by our estimate, even slow cores then feed an H100 from ImageNet's JPEGs
mem: 160G
time: 1-00:00:00
