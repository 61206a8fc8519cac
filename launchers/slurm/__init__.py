"""Runs as SLURM jobs. `submission` queues one; in the job, `batch` starts a `rank` for each GPU and requeues."""
