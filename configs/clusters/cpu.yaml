format: 1
about: One CPU process on each node
gpus_per_node: 0
cpus_per_task: 8
mem: 16G
