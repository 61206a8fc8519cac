"""`cil doctor`."""

import os
from typing import Annotated

import typer

from launchers.commands.arguments import Processes, given_config, hand_to_ranks
from launchers.slurm.meeting import adopt_slurm_ranks


def doctor(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PRESET|FILE] [key=value]...", help="Settings to check, such as data.path=DIR."),
    ] = None,
    nproc: Processes = 1,
) -> None:
    """Check the devices, collectives, optional parts and data. Also works under srun and torchrun."""
    words = words or []
    hand_to_ranks(nproc)
    # Not in an interactive shell that srun started, whose other tasks run no doctor.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not os.environ.keys() & {"RANK", "SLURM_PTY_PORT"}:
        adopt_slurm_ranks()

    from launchers.doctor import examine

    source, *overrides = words if words and "=" not in words[0] else ["custom", *words]
    examine(given_config(source, overrides))
