"""Many runs from one sweep file or study: on this machine, as SLURM jobs, or under W&B's agent."""
