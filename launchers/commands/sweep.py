"""`cil sweep`."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from launchers.commands.arguments import CheckData, Overrides, Processes, Wait, takes_slurm_options
from launchers.slurm.resources import load_resources
from launchers.sweeps.handouts import PARAMETERS_VARIABLE, outlive_the_agents_kill, own_handout
from sharding.errors import InputError, suggestion

log = logging.getLogger(__name__)
PARALLEL_HELP = "Trials at once. By default one here, and as many as the site allows on SLURM."


@takes_slurm_options
def sweep(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="STUDY|FILE.yaml", help="A study, or a W&B sweep file.")],
    overrides: Overrides = None,
    *,
    out: Annotated[Path | None, typer.Option(help="Gets a folder for each trial. Finished runs are reused.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the trials and their cost; write nothing.")] = False,
    count: Annotated[
        int | None, typer.Option(min=1, help="At most this many trials; for each agent or tuned row.")
    ] = None,
    parallel: Annotated[int | None, typer.Option(min=1, max=2000, help=PARALLEL_HELP)] = None,
    nproc: Processes = 1,
    agent: Annotated[bool, typer.Option("--agent", help="Let W&B's server choose the trials.")] = False,
    on_slurm: Annotated[bool, typer.Option("--slurm", help="Run trials as jobs. Any SLURM option implies it.")] = False,
    wait: Wait = False,
    check_data: CheckData = True,
    slurm: dict[str, Any],
) -> None:
    """Run a study or a sweep, or continue it: here, on SLURM, or as a W&B agent."""
    words, asked_by_agent = overrides or [], PARAMETERS_VARIABLE in os.environ
    unknown = [word for word in (source, *words) if word.startswith("-")]
    if unknown and not asked_by_agent:
        options = [name for parameter in context.command.params for name in parameter.opts if name.startswith("--")]
        raise InputError(f"No such option: {unknown[0]}. {suggestion(unknown[0].partition('=')[0], options)}")
    if out is None and (not dry_run or slurm or on_slurm):
        raise InputError("Add --out DIR, the folder for this sweep's trials.")
    resources = load_resources(slurm) if slurm or on_slurm else None
    if resources and nproc > 1:
        raise InputError("--nproc is for this machine. On SLURM, use --nodes and --gpus-per-node.")
    folder = out.expanduser().resolve() if out else Path(os.devnull, "out")  # a dry run with nothing to reuse
    if asked_by_agent:
        outlive_the_agents_kill()
        context.with_resource(own_handout(folder).hold())

    from harness.config import parse_overrides
    from harness.config.files import dotted
    from harness.studies.study import is_study, load_study
    from launchers.preflight import Preflight
    from launchers.sweeps import runner, trials
    from launchers.sweeps.sweep_file import doubts, load_sweep
    from launchers.sweeps.tuning import run_tuned_study

    preflight = Preflight(dry_run and not asked_by_agent, check_data)
    place = runner.Placement(folder, resources, parallel, nproc, wait, preflight)
    file = None if is_study(source) else load_sweep(source)
    fixed = {} if asked_by_agent else dotted(parse_overrides(words))
    for doubt in doubts(file, fixed, agent or asked_by_agent) if file else ():
        log.warning(doubt)
    if asked_by_agent or (agent and not dry_run):
        from launchers.sweeps.agent import run_agents, run_asked_trial

        if file is None:
            raise InputError("A study lists its own runs, so it needs no agent. To track it, add wandb.mode=online.")
        if asked_by_agent:
            run_asked_trial(file, words, place)
        else:
            arguments = _trial_arguments(source, words, place.out, nproc, check_data, slurm if resources else None)
            run_agents(file, fixed, arguments, place, count)
        return
    if agent and file and file.header.method != "grid":
        print("W&B's server chooses the trials. This is one that it might choose.")
        runner.show([trials.example_trial(file, fixed, folder, preflight)], place)
        return
    if file:
        listed = trials.sweep_trials(file, fixed, folder, preflight, count)
    elif (study := load_study(source)).tune:
        run_tuned_study(study, fixed, place, count)
        return
    else:
        listed = trials.study_trials(study, fixed, folder, preflight, count)
    if dry_run:
        runner.show(listed, place)
    else:
        runner.require_finished(runner.run_trials(listed, place, file.header.metric if file else None))


def _trial_arguments(
    source: str, words: list[str], out: Path, nproc: int, check_data: bool, slurm: dict[str, Any] | None
) -> list[str]:
    """What an agent passes to `cil` for each trial."""
    options = [f"--out={out}", f"--nproc={nproc}", "--check-data" if check_data else "--no-check-data"]
    if slurm is not None:
        options.append("--slurm")
    for name, values in (slurm or {}).items():
        for value in values if isinstance(values, list) else [values]:
            options.append(f"--{name.replace('_', '-')}={value}")
    return ["sweep", str(Path(source).resolve()) if Path(source).is_file() else source, *words, *options]
