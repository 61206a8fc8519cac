"""Which sample goes to which rank, and getting it there. Knows nothing of incremental learning."""
