"""The run folder: its lock, checkpoints, logs and results."""
