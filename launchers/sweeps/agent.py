"""Sweeps that W&B's server steers.

`run_agents` creates or joins the sweep, retries what failed, starts the real `wandb agent`, and sums up. That agent
starts `cil sweep` again for each trial, which then calls `run_asked_trial`.
"""

import hashlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import yaml

import harness
from harness import signals
from harness.config import Config, differences, parse_overrides, read_yaml
from harness.config.files import Settings, dotted
from harness.errors import Interrupted, RunError
from harness.storage.folder import finished_results
from harness.terminal import command
from harness.tracking.supervisor import StoppedByWandb, mirror, upload
from launchers.preflight import Preflight
from launchers.processes.exits import STOPPED
from launchers.processes.lifeline import wandb_command
from launchers.processes.ranks import PARENT_VARIABLE, SignalRelay, cil_command, run_ranks
from launchers.slurm.follow import follow
from launchers.slurm.jobs import cancel
from launchers.slurm.submission import Submission, submitting
from launchers.status import is_run
from launchers.summaries import print_results
from launchers.sweeps.handouts import DISMISSED, PARAMETERS_VARIABLE, Handout, handouts, own_handout
from launchers.sweeps.runner import (
    BUSY_SECONDS,
    Placement,
    check_trials,
    held_by,
    require_finished,
    slot_variables,
    write_page,
)
from launchers.sweeps.summary import print_outcome
from launchers.sweeps.sweep_file import FIRST_TASK_WINS, SweepFile
from launchers.sweeps.trials import (
    Folders,
    Trial,
    example_trial,
    labelled,
    steered_trial,
    swept_keys,
    tidied,
    trial_config,
)
from sharding.errors import InputError
from sharding.files.atomic import write_atomically, writing
from sharding.files.records import Record

RESUMED = "_wandb"  # W&B's own notes, which are among the arguments only when it passes a run's whole config
ENDED = ("FINISHED", "CANCELED")  # the states of a sweep that takes no agent
SWEEPS = Record("wandb-sweeps.json", 1, "Delete it, and the same command creates a new sweep.")
TEXT_KEYS = ("name", "description", "project", "entity", "program")


def asked_point(sweep: SweepFile, overrides: Settings, handout: Handout, file: Path) -> Settings:
    """The values that W&B has chosen for this trial."""
    if known := handout.read().get("point"):
        return known
    asked = {key: entry["value"] for key, entry in read_yaml(file).items() if key != "wandb_version"}
    if RESUMED in asked:
        asked = {name: asked[name] for name in sweep.searched(overrides) if name in asked}
    return dotted(asked)


def _own_words(words: Sequence[str], file: Path) -> list[str]:
    """The command's own words, without the arguments that `${args}` or `${args_no_hyphens}` has put among them."""
    entries = yaml.safe_load(file.read_bytes())
    repeated = [f"{key}={entry['value']}" for key, entry in entries.items() if key != "wandb_version"]
    bare = [word.removeprefix("--") for word in words]
    for start in range(len(words)):
        if bare[start : start + len(repeated)] == repeated:
            return [*words[:start], *words[start + len(repeated) :]]
    return [word for word in words if not (word.startswith("--") and word[2:].partition("=")[0] in entries)]


def _request(sweep: SweepFile, words: Sequence[str], out: Path) -> tuple[Settings, Settings]:
    """What W&B has chosen, and what the command adds."""
    file = Path(os.environ[PARAMETERS_VARIABLE])
    overrides = dotted(parse_overrides(_own_words(words, file)))
    return asked_point(sweep, overrides, own_handout(out), file), overrides


def asked_trial(sweep: SweepFile, words: Sequence[str], out: Path, preflight: Preflight) -> Trial:
    point, overrides = _request(sweep, words, out)
    added = {key: value for key, value in overrides.items() if key not in point}
    if changed := differences(trial_config(sweep, point, added), trial_config(sweep, point, overrides)):
        raise InputError(f"The sweep's command changes {', '.join(changed)}, which W&B chooses. Set it in one place.")
    return steered_trial(sweep, point, added, Folders(out, preflight, swept_keys(sweep, added)))


def _train(config: Config, folder: Path, place: Placement) -> None:
    if place.resources:
        with submitting(folder):
            [job] = Submission(folder, {folder: config}, place.resources).queue(place.out)
        try:
            follow(folder, job)
        finally:
            if signals.stop_requested():  # by a user or by W&B; the job saves
                cancel(job)
                raise Interrupted(f"Stopped, and job {job.id} is cancelled.")
    elif place.nproc == 1:
        print_results(config, harness.run(config, folder, start_from=place.out), folder)
    else:
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            file.write(config.as_yaml())
            file.flush()
            status = run_ranks(["run", file.name, f"--out={folder}", f"--from={place.out}"], place.nproc)
        if status == STOPPED:
            raise Interrupted("The trial is stopped.")
        if status:
            raise RunError("The trial failed.")


def _run(sweep: SweepFile, trial: Trial, place: Placement) -> None:
    """Train the trial, or replay it if it is finished. This process tells W&B, so compute nodes need no network."""
    check_trials([trial], place.preflight)
    while holder := held_by(trial.folder):
        print(f"Trial {trial.label} is in the hands of {holder}. Waiting for it.", flush=True)
        time.sleep(BUSY_SECONDS)
        if signals.stop_requested():
            raise Interrupted("Stopped before the trial began.")
    metric = sweep.header.metric
    rising = metric.name if metric and metric.goal == "maximize" and sweep.header.method == "bayes" else None
    if finished_results(trial.folder):
        print(f"Trial {trial.label} is already finished, in {trial.folder}", flush=True)
        upload(trial.config, trial.folder, rising)
        return
    with mirror(trial.config.changed("wandb", mode="online"), trial.folder, rising):
        _train(trial.config.changed("wandb", mode="off"), trial.folder, place)


def run_asked_trial(sweep: SweepFile, words: Sequence[str], place: Placement) -> None:
    """Run the trial that W&B's agent has started this process for. Call it while holding the handout."""
    handout = own_handout(place.out)
    if not handout.file.exists():  # an agent that was started by hand has written it elsewhere
        write_atomically(handout.file, Path(os.environ[PARAMETERS_VARIABLE]).read_bytes())
    handout.note(state="failed", point=_request(sweep, words, place.out)[0])  # as it stays if this process is killed
    trial = asked_trial(sweep, words, place.out, place.preflight)
    handout.note(folder=trial.folder.name)
    try:
        _run(sweep, trial, place)
    except StoppedByWandb:
        handout.note(state=DISMISSED)
        # With status 0, since the agent gives up after a few trials that end with any other.
        print(f"Trial {trial.label} is stopped by W&B.", flush=True)
    except Exception as error:
        if isinstance(error, Interrupted) or signals.stop_requested():  # a stop also cuts an upload short
            handout.note(state="stopped")
        raise
    else:
        handout.note(state="complete")


def _typed(value: Any) -> Any:
    """A sweep file's content with real numbers, which W&B's server needs. Our YAML reader leaves them as text."""
    if isinstance(value, dict):
        texts = {key: entry for key, entry in value.items() if key in TEXT_KEYS and isinstance(entry, str)}
        return {key: _typed(entry) for key, entry in value.items()} | texts
    if isinstance(value, list):
        return [_typed(entry) for entry in value]
    if isinstance(value, str) and not (value.isdecimal() and value != str(int(value))):  # 007 may name a class
        if any(map(str.isdecimal, value)):  # not "inf" or "nan"
            for convert in (int, float):
                with suppress(ValueError):
                    return convert(value)
        return {"true": True, "false": False}.get(value.lower(), value)
    return value


def server_sweep(sweep: SweepFile, overrides: Settings, arguments: Sequence[str]) -> dict[str, Any]:
    """The sweep for W&B's server, with a command that runs each trial as `cil <arguments>`."""
    parameters = sweep.searched(overrides)  # W&B would misreport the values of the others
    if not parameters:
        raise InputError("The command line fixes every parameter, so there is nothing to search. Use `cil run`.")
    if sweep.header.method == "bayes" and sweep.header.metric and sweep.header.metric.name.startswith("eval/"):
        raise InputError(FIRST_TASK_WINS.format(sweep.header.metric.name))
    if sweep.header.method == "grid":
        sweep.grid_sizes(overrides)  # for its refusals
    written = {key: value for key, value in sweep.content.items() if value is not None and key != "command"}
    if sweep.header.metric and sweep.header.metric.goal == "maximize":
        written["metric"] = written["metric"] | {"goal": "maximize"}  # also where the file leaves it out
    content = _typed(written | {"name": sweep.name, "program": "cil", "parameters": parameters})
    return content | {"command": cil_command(arguments)}


def _sweep_path(content: dict[str, Any], config: Config, out: Path, afresh: bool = False) -> str:
    """The sweep's path on W&B. The same command joins the one that it created before, unless it starts `afresh`."""
    from harness.tracking.wandb_adapter import register_sweep

    key = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
    if key not in (known := SWEEPS.read(out) or {}) or afresh:
        with writing(out):
            out.mkdir(parents=True, exist_ok=True)
        known[key] = register_sweep(content, config.wandb.project, config.wandb.entity)
        SWEEPS.write(out, known)
    return known[key]


def _ending(path: str, out: Path) -> str | None:
    """How the sweep has ended, if it has."""
    from harness.tracking.wandb_adapter import sweep_state

    try:
        state = sweep_state(path)
    except RunError as error:
        raise RunError(f"{error} If you have deleted the sweep, delete {out / SWEEPS.name} too.") from None
    return state if state in ENDED else None


@dataclass(frozen=True)
class Outcome:
    handout: Handout
    label: str
    state: str
    trial: Trial | None  # None if its values are refused


def _outcomes(sweep: SweepFile, overrides: Settings, place: Placement, path: str) -> list[Outcome]:
    handed, outcomes = handouts(place.out, path.rpartition("/")[2]), []
    points = [asked_point(sweep, overrides, handout, handout.file) for handout in handed]
    swept = swept_keys(sweep, overrides)
    labels = labelled(sweep, [tidied(sweep, point) for point in points], swept)
    folders = Folders(place.out, place.preflight, swept)
    for handout, point, (label, setting) in zip(handed, points, labels, strict=True):
        trial, running = None, handout.is_running()
        with suppress(InputError):
            trial = replace(steered_trial(sweep, point, overrides, folders), label=label, setting=setting)
        state = handout.read().get("state", "complete")
        if trial and trial.outdated and trial.folder.name != handout.read().get("folder"):
            state = "outdated"  # what W&B knows of it is from other code or data
        elif state == "complete" and not (trial and finished_results(trial.folder)):
            state = "failed"  # it died before it could note anything, or its folder is gone
        outcomes.append(Outcome(handout, label, "running" if running else state, trial))
    return outcomes


def _side_by_side(starts: Sequence[tuple[list[str], Mapping[str, str]]], place: Placement) -> list[int]:
    """Run each command with its variables in the next free slot, and return the exit statuses."""
    slots, gpus = place.parallel or 1, torch.cuda.device_count()
    waiting, statuses, relay = deque(starts), [], SignalRelay(instead=signal.SIGTERM)
    running: dict[int, subprocess.Popen[bytes]] = {}
    with signals.catching():
        while running or (waiting and not signals.stop_requested()):
            if waiting and len(running) < slots and not signals.stop_requested():
                (words, variables), slot = waiting.popleft(), min(set(range(slots)) - running.keys())
                share = {} if place.resources else slot_variables(slot, slots, place.nproc, gpus)
                # In sessions of their own, so that Ctrl-C reaches each once, as the TERM that makes its trial save.
                running[slot] = subprocess.Popen(words, env=os.environ | variables | share, start_new_session=True)
            relay.pause(running.values())
            statuses += [running.pop(slot).returncode for slot in list(running) if running[slot].poll() is not None]
        if signals.stop_requested():
            raise Interrupted("Stopped. Run the same command to join the same sweep again.")
    return statuses


def _retry(outcomes: Sequence[Outcome], path: str, arguments: Sequence[str], place: Placement) -> None:
    """Start each failed or stopped trial again, in the same W&B run. The server never hands a failed one out again."""
    where = dict(zip(("WANDB_SWEEP_ID", "WANDB_PROJECT", "WANDB_ENTITY"), reversed(path.split("/")), strict=False))
    where[PARENT_VARIABLE] = str(os.getpid())
    left = [outcome.handout for outcome in outcomes if outcome.state in ("failed", "stopped")]
    if left:
        print(f"First the {len(left)} trial(s) that failed or were stopped before.", flush=True)
    runs = [where | {"WANDB_RUN_ID": handout.run, PARAMETERS_VARIABLE: str(handout.file)} for handout in left]
    _side_by_side([(cil_command(arguments), variables) for variables in runs], place)


def _run_agents(path: str, place: Placement, count: int | None) -> bool:
    """Run W&B's agents, and return whether all ended well. That says nothing of their trials."""
    print(f"More agents can join with: {command('wandb', 'agent', path)}", flush=True)
    agent = wandb_command("agent", "--forward-signals", *([f"--count={count}"] if count else []), path)
    # The first is where `handouts` looks. Without the second, three early failures would stop all other trials.
    variables = {"WANDB_DIR": str(place.out), "WANDB_AGENT_DISABLE_FLAPPING": "true"}
    return not any(_side_by_side([(agent, variables)] * (place.parallel or 1), place))


def _wait_for(handed: Sequence[Handout]) -> None:
    with signals.catching():
        while any(handout.is_running() for handout in handed):
            time.sleep(0.2)
            if signals.stop_requested():
                raise Interrupted("No longer waiting for the trials that are still running.")


def _sum_up(sweep: SweepFile, outcomes: Sequence[Outcome], out: Path) -> None:
    listed = {outcome.trial.folder: (outcome.trial, outcome.state) for outcome in outcomes if outcome.trial}
    states = {folder: state for folder, (_, state) in listed.items()}
    print_outcome([trial for trial, _ in listed.values()], states, sweep.header.metric)
    write_page(out, list(filter(is_run, out.iterdir())))
    require_finished([(outcome.label, outcome.state) for outcome in outcomes])


def run_agents(
    sweep: SweepFile, overrides: Settings, arguments: Sequence[str], place: Placement, count: int | None
) -> None:
    content = server_sweep(sweep, overrides, arguments)
    trial = example_trial(sweep, overrides, place.out, place.preflight)
    check_trials([trial], place.preflight)
    path = _sweep_path(content, trial.config, place.out)
    outcomes = _outcomes(sweep, overrides, place, path)
    if any(outcome.state == "outdated" for outcome in outcomes):
        print(f"The code or the data has changed since {path} ran, so a new sweep begins on W&B.", flush=True)
        path, outcomes = _sweep_path(content, trial.config, place.out, afresh=True), []
    _retry(outcomes, path, arguments, place)

    agents_ended_well = bool(_ending(path, place.out)) or _run_agents(path, place, count)
    # An agent is also refused if the sweep has ended just before it came.
    if ending := _ending(path, place.out):
        reopen = command("wandb", "sweep", "--resume", path)
        print(f"The sweep is {ending.lower()} on W&B. To reopen it: {reopen}", flush=True)
        _wait_for(handouts(place.out, path.rpartition("/")[2]))  # those of a cancelled sweep are still saving
    _sum_up(sweep, _outcomes(sweep, overrides, place, path), place.out)
    if not agents_ended_well and not ending:
        raise RunError("`wandb agent` failed, for the reason above. Run the same command to join the sweep again.")
