"""Wait for queued runs, through all their restarts."""

import logging
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from harness import signals
from harness.errors import Interrupted, RunError
from harness.storage.folder import finished_results
from launchers.processes.exits import REFUSED, STOPPED
from launchers.slurm.batch import results_mark
from launchers.slurm.jobs import Job, JobState, Queue, log_file, read_starts
from sharding.errors import InputError

log = logging.getLogger(__name__)
LONGEST_PAUSE = 30.0  # between two questions to SLURM; the pause grows to this from a second


def wait_for_jobs(jobs: Mapping[Path, Job], meanwhile: Callable[[], None] = lambda: None) -> dict[Path, JobState]:
    """Print each change of state, and return how the jobs ended."""
    states: dict[Path, JobState] = {}
    began = time.monotonic()
    with signals.catching():
        while True:
            queue = Queue()
            try:
                now = {folder: queue.state(job) for folder, job in jobs.items()}
            except RunError as error:  # a busy controller says nothing about the job
                log.warning(f"{error} Trying again.")
            else:
                meanwhile()
                for folder, state in now.items():
                    if folder not in states or state.name != states[folder].name:
                        print(f"Job {jobs[folder].id} ({folder.name}) is {state}.", flush=True)
                states = now
                if not any(state.live for state in states.values()):
                    return states
            until = time.monotonic() + min(LONGEST_PAUSE, max(1.0, (time.monotonic() - began) / 30))
            while time.monotonic() < until:
                if signals.stop_requested():
                    raise RunError("No longer waiting. What was queued goes on; `cil status` shows it.")
                time.sleep(0.2)
                meanwhile()


def follow(folder: Path, job: Job, replaces: str | None = None) -> None:
    """Copy the job's log to the terminal until it has ended, and end as it did. `replaces` is as in `Batch`."""
    path, copied = log_file(folder, job.id), 0

    def copy_log() -> None:
        nonlocal copied
        if path.exists():
            with path.open("rb") as file:
                file.seek(copied)
                copied += sys.stdout.buffer.write(file.read())
            sys.stdout.buffer.flush()

    state = wait_for_jobs({folder: job}, copy_log)[folder]
    status = read_starts(folder, job.id).status
    if status == REFUSED:
        raise InputError(f"Job {job.id} refused its input. The reason is above, and in {path}.")
    if status == 0 or (replaces != results_mark(folder) and finished_results(folder)):
        return
    if status == STOPPED:
        raise Interrupted(f"Job {job.id} is {state}, with a checkpoint saved. Submit it again to continue.")
    raise RunError(f"Job {job.id} is {state}, and the run is unfinished. See {path}. Submit it again to continue.")
