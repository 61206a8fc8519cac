"""The commands that start one experiment: `cil run`, `cil demo`, `cil submit`, and the one that srun calls."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

import harness
from harness import signals
from harness.config import Config, stored_config
from harness.config.pretrained import stored_in
from harness.errors import Interrupted
from harness.tracking.supervisor import StoppedByWandb
from launchers.commands.arguments import (
    CheckData,
    Overrides,
    Processes,
    Source,
    Wait,
    given_config,
    hand_to_ranks,
    takes_slurm_options,
)
from launchers.processes.exits import is_first_rank
from launchers.slurm.jobs import cancel, read_job
from launchers.slurm.meeting import adopt_slurm_ranks
from launchers.slurm.resources import load_resources
from sharding.errors import InputError

OUT_HELP = "The run folder. The same command continues what is in it."
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the tasks, steps and parameters, and write nothing.")]
FROM_HELP = "An earlier run, or a folder of runs. Its work is reused as far as it is the same computation."
StartFrom = Annotated[Path | None, typer.Option("--from", metavar="DIR", help=FROM_HELP)]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the run that --out holds, unless it is this one, unfinished.")
]
Smoke = Annotated[bool, typer.Option("--smoke", help="Take one step of every stage of every task, and keep nothing.")]


def run(
    source: Source,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help=OUT_HELP)] = None,
    nproc: Processes = 1,
    dry_run: DryRun = False,
    start_from: StartFrom = None,
    overwrite: Overwrite = False,
    smoke: Smoke = False,
) -> None:
    """Run an experiment, or continue it. Also works under torchrun."""
    words = overrides or []
    if dry_run and smoke:
        raise InputError("--dry-run takes no step, and --smoke takes some. Give one of them.")
    if dry_run:
        from launchers.commands.dry_run import print_forecast

        print_forecast(source, words, nproc, start_from and start_from.expanduser())
    elif smoke:
        hand_to_ranks(nproc)
        config = _config_on_rank(source, words)
        harness.smoke(config)
        if is_first_rank():
            print("The smoke test passed. Nothing was kept.")
    elif out is None:
        raise InputError("Add --out DIR, the folder for this run's results and checkpoints.")
    else:
        hand_to_ranks(nproc)
        with stored_in(None if overwrite else out.expanduser()):
            config = _config_on_rank(source, words)
        _train(config, out, start_from, overwrite)


def demo(
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(help=OUT_HELP)] = Path("runs/demo"),
    nproc: Processes = 1,
    dry_run: DryRun = False,
    start_from: StartFrom = None,
    overwrite: Overwrite = False,
    smoke: Smoke = False,
) -> None:
    """Learn five tasks from the embedded Fashion-MNIST images. Needs no network."""
    run("demo", overrides, out, nproc, dry_run, start_from, overwrite, smoke)


@takes_slurm_options
def submit(
    source: Source,
    overrides: Overrides = None,
    *,
    out: Annotated[Path, typer.Option(help="The run folder, on a disk that the nodes share.", show_default=False)],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the batch script, and write nothing.")] = False,
    wait: Wait = False,
    check_data: CheckData = True,
    start_from: StartFrom = None,
    overwrite: Overwrite = False,
    slurm: dict[str, Any],
) -> None:
    """Queue an experiment on SLURM, or continue it there. It requeues itself when preempted or out of time."""
    resources = load_resources(slurm)  # refused before the slow imports
    from launchers.preflight import Preflight
    from launchers.slurm.submission import submit_run

    with stored_in(None if overwrite else out.expanduser()):
        config = given_config(source, overrides or [])
    out, start_from = out.expanduser().resolve(), start_from and start_from.expanduser().resolve()
    submit_run(config, out, resources, Preflight(dry_run, check_data), wait, start_from, overwrite)


def train_as_rank(out: Path, start_from: StartFrom = None, overwrite: Overwrite = False) -> None:
    """What srun starts for each rank of a submitted run."""
    signals.catch_until_exit()  # before the slow imports
    adopt_slurm_ranks()
    os.environ.pop("SLURM_RESTART_COUNT", None)  # our job knows by itself whether it has overwritten the old run
    try:
        _train(stored_config(out / "slurm" / "config.yaml"), out, start_from, overwrite)
    except Interrupted as stop:
        if isinstance(stop, StoppedByWandb) and (job := read_job(out)):  # or the job would requeue itself
            print("Stopped from W&B, so the job is cancelled.", flush=True)
            cancel(job)
        # With status 0, or srun would kill the other ranks before they have closed the folder.
        if is_first_rank():
            print("Stopped with a checkpoint saved.", flush=True)
        os._exit(0)  # at once, as `cli.main` leaves after any other stop


def _config_on_rank(source: str, words: list[str]) -> Config:
    signals.catch_until_exit()  # before the slow imports
    try:
        return given_config(source, words)
    except InputError as error:
        error.on_every_rank = True  # type: ignore[attr-defined]
        raise


def _train(config: Config, out: Path, start_from: Path | None, overwrite: bool) -> None:
    from launchers.summaries import print_results

    results = harness.run(config, out, start_from=start_from, overwrite=overwrite)
    if is_first_rank():
        print_results(config, results, out)
