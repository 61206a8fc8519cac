"""Ways to start an experiment: the command line, local processes, SLURM and sweeps."""
