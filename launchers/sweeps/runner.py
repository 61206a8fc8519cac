"""Run a list of trials: check them all, run what is left, here or on SLURM, and sum up.

On this machine each trial has a process of its own, so that one's crash costs no other.
"""

import logging
import os
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from harness import signals
from harness.errors import Interrupted, RunError
from harness.experiment.forecast import Forecast
from harness.storage.folder import finished_results, read_config, read_results
from harness.storage.outputs import NotOurs
from harness.studies.labels import Listing, digest, record_labels
from harness.terminal import command
from launchers.preflight import Preflight
from launchers.processes.exits import STOPPED
from launchers.processes.ranks import PARENT_VARIABLE, SignalRelay, cil_command
from launchers.slurm.follow import wait_for_jobs
from launchers.slurm.jobs import Queue
from launchers.slurm.resources import Resources
from launchers.slurm.submission import Submission, occupant, submitting
from launchers.status import describe
from launchers.sweeps.summary import print_outcome, print_outdated, print_plan
from launchers.sweeps.sweep_file import Metric
from launchers.sweeps.trials import Trial, outdated, unfinished
from sharding.errors import InputError
from sharding.files.atomic import writing
from sharding.loaders.threads import usable_cores

log = logging.getLogger(__name__)
BUSY_SECONDS = 10  # between looks at a trial that another process or job has in hand
STOPPED_MESSAGE = "Stopped. Run the same command to continue; finished trials are kept."


def slot_variables(slot: int, slots: int, nproc: int, gpus: int) -> dict[str, str]:
    """A slot's share of the machine. With too few GPUs to go round, slots share them."""
    if slots == 1:
        return {}
    if not gpus:
        return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, usable_cores() // (slots * nproc))))}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible[(slot * nproc + k) % gpus] for k in range(min(nproc, gpus)))}


def held_by(folder: Path) -> str | None:
    try:
        return occupant(folder, Queue())
    except RunError:  # no SLURM here; the folder's lock still keeps two starts apart
        return None


def _start(trial: Trial, scratch: Path, slot: int, slots: int, nproc: int) -> subprocess.Popen[bytes]:
    file = scratch / f"{slot}.yaml"
    file.write_text(trial.config.as_yaml())
    environment = os.environ | slot_variables(slot, slots, nproc, torch.cuda.device_count())
    with ExitStack() as stack, writing(trial.folder):
        trial.folder.mkdir(parents=True, exist_ok=True)
        log = stack.enter_context((trial.folder / "run.log").open("a")) if slots > 1 else None
        options = [f"--out={trial.folder}", f"--from={trial.folder.parent}", f"--nproc={nproc}"]
        environment[PARENT_VARIABLE] = str(os.getpid())
        # The trial inherits the mask, so a Ctrl-C waits until its interpreter has started and can end quietly.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
        return subprocess.Popen(cil_command(["run", str(file), *options]), env=environment, stdout=log, stderr=log)


def run_here(trials: Sequence[Trial], slots: int, nproc: int) -> dict[Path, str]:
    """Run trials on this machine, passing signals on. Returns "failed" or "stopped" for each that ended unfinished."""
    waiting, outcomes = deque((trial, 0.0) for trial in trials), {}
    running: dict[int, tuple[Trial, subprocess.Popen[bytes]]] = {}
    slots, relay = min(slots, len(trials)), SignalRelay()
    with tempfile.TemporaryDirectory(prefix="cil-") as scratch, signals.catching():
        while running or (waiting and not signals.stop_requested()):
            for slot, (trial, process) in list(running.items()):
                if (status := process.poll()) is not None:
                    del running[slot]
                    if status:
                        stopped = status in (STOPPED, 128 + signal.SIGINT) or -status in signals.STOP_SIGNALS
                        outcomes[trial.folder] = "stopped" if stopped else "failed"
                    where = f" See {trial.folder / 'run.log'}" if status and slots > 1 else ""
                    print(f"Trial {trial.label}: {outcomes.get(trial.folder, 'complete')}.{where}", flush=True)
            if waiting and len(running) < slots and waiting[0][1] <= time.monotonic() and not signals.stop_requested():
                trial, was_busy = waiting.popleft()
                if holder := held_by(trial.folder):
                    if not was_busy:
                        print(f"Trial {trial.label} is left to {holder}.", flush=True)
                    waiting.append((trial, time.monotonic() + BUSY_SECONDS))
                elif not finished_results(trial.folder):
                    print(f"Trial {trial.label}: starting in {trial.folder}", flush=True)
                    slot = min(set(range(slots)) - running.keys())
                    running[slot] = trial, _start(trial, Path(scratch), slot, slots, nproc)
            relay.pause([process for _, process in running.values()])
    return outcomes


@dataclass(frozen=True)
class Placement:
    """Where and how trials run."""

    out: Path
    resources: Resources | None  # None: on this machine
    parallel: int | None
    nproc: int
    wait: bool
    preflight: Preflight


def check_trials(trials: Sequence[Trial], preflight: Preflight) -> dict[Path, Forecast | None]:
    forecasts: dict[Path, Forecast | None] = {}
    for trial in trials:
        try:
            if not finished_results(trial.folder) or preflight.dry_run:
                forecasts[trial.folder] = preflight.check(trial.config, trial.folder)
        except InputError as error:
            raise InputError(f"Trial {trial.label}: {error}") from None
    return forecasts


def show(trials: Sequence[Trial], place: Placement) -> None:
    print_plan(trials, check_trials(trials, place.preflight), place.out, place.preflight)
    if place.resources and (left := unfinished(trials)):
        print(f"\n{_submission(left, place).executor.script()}", end="")


def _submission(trials: Sequence[Trial], place: Placement) -> Submission:
    assert place.resources
    runs = {trial.folder: trial.config for trial in trials}
    return Submission(place.out, runs, place.resources, place.parallel or len(runs))


def _submit(trials: Sequence[Trial], place: Placement) -> None:
    with submitting(place.out):
        queue = Queue()
        # Again, and in this order: a trial that ends meanwhile is then either still held or seen to be finished.
        if idle := unfinished([trial for trial in trials if not occupant(trial.folder, queue)]):
            jobs = _submission(idle, place).queue()
            print(f"Submitted {len(jobs)} trial(s) as job {jobs[0].id.partition('_')[0]}.", flush=True)


def _wait_on_slurm(trials: Sequence[Trial]) -> dict[Path, str]:
    """Wait for the trials' jobs, and return the state that each trial ends in."""
    queue = Queue()
    wait_for_jobs({trial.folder: job for trial in trials if (job := queue.live_job(trial.folder))})
    queue = Queue()
    return {trial.folder: describe(trial.folder, queue)["state"] for trial in trials}


def write_page(out: Path, folders: Sequence[Path]) -> None:
    try:
        if any(read_results(folder) for folder in folders):
            from harness.report import write_report

            write_report([out], out / "report.html")
            print(f"The report is {out / 'report.html'}")
    except NotOurs as error:
        log.warning(f"The results are saved, but the page was not written. {error}")
    except Exception as error:
        retry = command("cil", "report", out)
        log.warning(f"The results are saved, but the page was not written ({error}). Try: {retry}")


def _listings(trials: Sequence[Trial]) -> Iterator[Listing]:
    """A study's rows by their settings, also as a run has stored them, perhaps with its code in another place."""
    for trial in trials:
        if trial.row:
            stored = [read_config(trial.folder)] if (trial.folder / "config.yaml").exists() else []
            folder = trial.folder.name if trial.winner else None
            yield from (Listing(trial.row, digest(config), trial.winner, folder) for config in (trial.config, *stored))


def run_trials(trials: Sequence[Trial], place: Placement, metric: Metric | None) -> list[tuple[str, str]]:
    """Run the unfinished trials and sum up. Returns the label and state of each that ends without a current result."""
    check_trials(trials, place.preflight)
    left, states = unfinished(trials), {}
    print(f"{len(trials)} trials, {len(left)} to run.", flush=True)
    print_outdated(left)
    if left and place.resources:
        _submit(left, place)
    record_labels(place.out, _listings(trials))  # only now, so that a refusal leaves nothing
    if left and place.resources:
        if not place.wait:
            print(f"To see how far they are: {command('cil', 'status', place.out)}")
            return []
        states = _wait_on_slurm(left)
    with signals.catching():
        if left and not place.resources:
            states = run_here(left, place.parallel or 1, place.nproc)
        states |= {one.folder: "outdated" for one in trials if outdated(one.config, one.folder, place.preflight)}
        print_outcome(trials, states, metric)
        if signals.stop_requested() and unfinished(trials):
            raise Interrupted(STOPPED_MESSAGE)
    write_page(place.out, [trial.folder for trial in trials])
    left = unfinished(trials) + [trial for trial in trials if states.get(trial.folder) == "outdated"]
    known = {folder: state for folder, state in states.items() if state in ("failed", "outdated")}
    return [(trial.label, known.get(trial.folder, "stopped")) for trial in left]


def require_finished(outcomes: Sequence[tuple[str, str]]) -> None:
    """End the command as failed or as stopped, if any trial is. Each has its label and its state."""
    states = [state for _, state in outcomes]
    if failed := [label for label, state in outcomes if state == "failed"]:
        raise RunError(f"{len(failed)} trial(s) failed: {'; '.join(failed)}. The same command tries only those again.")
    if "outdated" in states:
        raise RunError(
            "The code or the data changed while the trials ran, so they are not ranked. Run the same command."
        )
    if stopped := states.count("stopped"):
        raise Interrupted(f"{stopped} trial(s) are unfinished. Run the same command to continue.")
