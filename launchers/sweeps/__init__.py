"""Many runs from one sweep file or study: here (`local`), as SLURM jobs, or under W&B's `agent`."""
