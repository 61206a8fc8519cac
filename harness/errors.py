"""How a run can end early, other than by refused input (`sharding.errors.InputError`)."""


class Interrupted(Exception):
    """A signal stopped the run with its state saved. The same command continues it; `cil` exits with 75."""


class RunError(RuntimeError):
    """Training cannot go on, for a reason that the message explains. `cil` prints it and exits with 1."""
