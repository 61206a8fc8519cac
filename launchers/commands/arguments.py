"""Arguments that several commands share."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from harness.config import Config, load_config, parse_overrides, pycil
from harness.config.files import dotted
from launchers.processes.exits import REPORTS_VARIABLE, is_first_rank
from launchers.processes.ranks import run_ranks
from sharding.errors import InputError

SOURCE_HELP = "A preset of `cil list`, a YAML file, or one of PyCIL's JSON files."
Source = Annotated[str, typer.Argument(metavar="PRESET|FILE", help=SOURCE_HELP, show_default=False)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value]...", help="Later ones win.")]
Processes = Annotated[int, typer.Option(min=1, max=256, help="Ranks on this machine, one for each GPU.")]
CheckData = Annotated[bool, typer.Option(help="Open the data first. Switch off if only compute nodes can see it.")]
Wait = Annotated[bool, typer.Option("--wait", help="Stay until SLURM is done. Ctrl-C leaves the work queued.")]


# Of `cil submit` and `cil sweep`, as name: type, the value's name, help. Each is also a key of a cluster preset.
SLURM_OPTIONS: dict[str, tuple[Any, str, str]] = {
    "cluster": (str, "PRESET|FILE.yaml", "A cluster preset with any of these options. Those given here win."),
    "nodes": (int, "N", "Nodes for each run."),
    "gpus_per_node": (str, "G|TYPE:G", "One process for each. 0 runs one CPU process on each node."),
    "gpus": (str, "N|TYPE:N", "Ask for the GPUs this way: the total over all nodes."),
    "gpus_per_task": (str, "1|TYPE:1", "Ask for the GPUs this way. --gpus-per-node or --gpus gives their number."),
    "gres": (str, "GRES", "Ask for the GPUs this way: gpu, gpu:v100 or gpu:v100:4."),
    "cpus_per_task": (int, "N", "Cores for each process."),
    "mem": (str, "SIZE", "Memory on each node, such as 200G."),
    "clusters": (str, "NAME,...", "The cluster to submit to, at a site that has several."),
    "partition": (str, "NAME", "The partition."),
    "account": (str, "NAME", "The account to charge."),
    "qos": (str, "NAME", "The quality of service."),
    "constraint": (str, "FEATURES", "Features that the nodes must have."),
    "time": (str, "TIME", "Minutes, H:MM:SS or D-H. At the limit the job saves and requeues itself."),
    "signal_seconds": (int, "S", "Save this long before the time limit: by default 120, or a quarter of the limit."),
    "max_stalls": (int, "N", "Give up after this many starts in a row without progress: by default 5."),
    "setup": (list[str], "LINE", "A shell line to run first, such as `module load cuda`. May be repeated."),
    "directive": (list[str], "NAME[=VALUE]", "Any other sbatch option, such as exclude=node7. May be repeated."),
    "srun": (list[str], "NAME[=VALUE]", "An option for srun, such as mpi=none. May be repeated."),
}


def given_config(source: str, words: list[str]) -> Config:
    """The settings of a command line. For a file of PyCIL's or PILOT's, this prints what became of it."""
    overrides = parse_overrides(words)
    translation = pycil.translate(Path(source).expanduser(), dotted(overrides).get("method.name"))
    config = load_config(source, overrides)
    if translation and is_first_rank():
        print(translation.described(config, dotted(overrides)), flush=True)
    return config


def hand_to_ranks(nproc: int) -> None:
    """Run this command line as `nproc` ranks, and exit as they do. Returns in each rank, or if one is enough."""
    if nproc == 1 or REPORTS_VARIABLE in os.environ:
        return
    if "WORLD_SIZE" in os.environ:
        raise InputError("WORLD_SIZE is set, so a launcher has already started the ranks. Leave out --nproc.")
    raise typer.Exit(run_ranks(sys.argv[1:], nproc))


def takes_slurm_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `slurm` parameter by these options. It receives the ones that were given, as a dict."""
    parameters = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "slurm"]
    for name, (kind, metavar, text) in SLURM_OPTIONS.items():
        option = typer.Option(f"--{name.replace('_', '-')}", metavar=metavar, help=text, rich_help_panel="SLURM")
        annotation: Any = Annotated[kind | None, option]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        given = {name: value for name in SLURM_OPTIONS if (value := arguments.pop(name)) not in (None, [])}
        command(**arguments, slurm=given)

    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options
