"""The trials that W&B's server has handed out, and what became of each. The agent itself reports nothing of that.

In `wandb/sweep-<id>/` under the sweep's folder, for each W&B run:

config-<run>.yaml   its parameters, as the agent wrote them
trial-<run>.json    how its latest start ended
.lock-<run>.*       held while it runs
"""

import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import signals
from launchers.processes.exits import FAILED
from launchers.processes.lifeline import end_with_parent
from sharding.files.atomic import writing
from sharding.files.lock import FolderLock, live_holder
from sharding.files.records import Record

PARAMETERS_VARIABLE = "WANDB_SWEEP_PARAM_PATH"  # set by the agent, for the command that it runs
DISMISSED = "stopped by W&B"  # a state from which a trial is not started again


@dataclass(frozen=True)
class Handout:
    out: Path
    sweep: str
    run: str

    @property
    def file(self) -> Path:
        return _folder(self.out, self.sweep) / f"config-{self.run}.yaml"

    @property
    def _record(self) -> Record:
        return Record(f"trial-{self.run}.json", 1, "Delete it, and an unfinished trial is tried again.")

    def read(self) -> dict[str, Any]:
        """Its `state`, its `point` and the name of its `folder`, as far as they are known."""
        return self._record.read(self.file.parent) or {}

    def note(self, **facts: Any) -> None:
        self._record.write(self.file.parent, self.read() | facts)

    def hold(self) -> FolderLock:
        with writing(self.file.parent):
            return FolderLock(self.file.parent, f".lock-{self.run}", wait=True)

    def is_running(self) -> bool:
        return bool(live_holder(self.file.parent, f".lock-{self.run}"))


def _folder(out: Path, sweep: str) -> Path:
    return out / "wandb" / f"sweep-{sweep}"


def handouts(out: Path, sweep: str) -> list[Handout]:
    """All that a sweep has handed out, the oldest first."""
    files = sorted(_folder(out, sweep).glob("config-*.yaml"), key=lambda file: file.stat().st_mtime_ns)
    return [Handout(out, sweep, file.stem.removeprefix("config-")) for file in files]


def own_handout(out: Path) -> Handout:
    """The handout that an agent has started this process for."""
    return Handout(out, os.environ.get("WANDB_SWEEP_ID", ""), os.environ.get("WANDB_RUN_ID", ""))


def outlive_the_agents_kill() -> None:
    """Return in a child process, to which this one's death is a stop signal. Call it before any slow import.

    The agent sends SIGKILL when the sweep is cancelled, and 30 s into a stop. A trial must still save, cancel its job
    and tell the server. So the process that the agent knows only passes signals on, and exits as its child does.
    """
    signals.catch_until_exit()
    sys.stdout.flush()
    parent, passed_on = os.getpid(), len(signals.received)
    if not (child := os.fork()):
        end_with_parent(parent, signal.SIGTERM)
        return
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        time.sleep(0.02)
        if len(signals.received) > passed_on:
            passed_on = len(signals.received)
            os.kill(child, signal.SIGTERM)
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(FAILED if status < 0 else status)
