"""The W&B adapter. Nothing else imports wandb."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb

from harness.errors import RunError
from harness.storage.folder import read_results
from harness.storage.outputs import is_ours
from harness.tracking.history import SO_FAR, History, Link, Row, final_metrics, read_link, wandb_runs

KILLED = 255  # the exit code that W&B's client gives a run which was stopped, and did not fail
STOP_FLAGS = """query StopFlags($entity: String, $project: String, $run: String!) {
    project(entityName: $entity, name: $project) { run(name: $run) { stopped shouldStop sweep { state } } }
}"""


class Connection:
    """One W&B run, continued from wherever the server has got to. `settings` is the flat config."""

    def __init__(
        self, folder: Path, settings: dict[str, Any], live: bool, rising: str | None, on_stop: Callable[[], None]
    ) -> None:
        self.folder, self.history, self.online = folder, History(folder, rising), settings["wandb.mode"] == "online"
        self.live, self.on_stop, self.stopped = live, on_stop, False
        self.defined = {"step", "eval/classes"}
        self.in_sweep = "WANDB_SWEEP_ID" in os.environ
        self.final: tuple[int, Row] | None = None
        link, project, entity = read_link(folder), settings["wandb.project"], settings["wandb.entity"]
        # W&B makes a folder at every start, and cannot resume offline. So each start replaces the last one's.
        for earlier in wandb_runs(folder, link, self.online):
            shutil.rmtree(earlier, ignore_errors=True)
        place: dict[str, Any] = {}
        if self.in_sweep:  # the agent has chosen the run, and W&B would ignore ours
            link = Link(os.environ["WANDB_RUN_ID"])
        else:
            if link.stopped and live:  # the server may keep asking that run to stop
                link = Link(project=link.project, entity=link.entity)
            place = {"id": link.id, "project": link.project or project, "entity": link.entity or entity}
        self.link = link
        link.record(folder)

        self.run = wandb.init(
            **place,
            dir=folder,
            mode=settings["wandb.mode"],
            resume="allow" if self.online else None,
            name=settings["wandb.name"] or folder.name,
            group=settings["wandb.group"],
            config=settings,
            allow_val_change=True,
            settings=wandb.Settings(
                console="off",
                silent=True,
                symlink=False,
                disable_git=True,
                stop_fn=self._stop,
                x_disable_meta=True,  # it would describe this process, not the trainer
                x_disable_stats=not live,
                x_save_requirements=False,
            ),
        )
        self.next_position = self.run.step
        if self.online:
            link.project, link.entity, link.url = self.run.project, self.run.entity or None, self.run.url
            link.record(folder)

    def _stop(self) -> None:
        """W&B calls this from a thread, after "Stop run". An upload goes on, as it has nothing to stop."""
        if self.live:
            self.stopped = True
            self.on_stop()

    def send(self, ending: bool = False) -> None:
        """Log the new rows. The last waits for `ending`, when its figures have been drawn."""
        for position, row in self.history.read():
            if "stage" in row or "eval/classes" in row:
                self._log(position, row)
            else:
                self.final = position, row
        if ending and self.final:
            figures = sorted(filter(is_ours, self.folder.glob("wandb/figures/*.png")))
            self._log(self.final[0], self.final[1] | {f"figures/{png.stem}": wandb.Image(str(png)) for png in figures})

    def _log(self, position: int, row: Row) -> None:
        # By name, because W&B takes either of two patterns that match. It reads a name with * as a pattern.
        for name in (name for name in row if name not in self.defined and "*" not in name):
            self.defined.add(name)
            axis = "eval/classes" if name.startswith("eval/") or name in SO_FAR else "step"
            # W&B's tables rank by the summary, where a run that has done one task would beat all finished ones.
            self.run.define_metric(name, step_metric=axis, summary="none" if name in SO_FAR else None)
        if position >= self.next_position:
            self.run.log(row, step=position, commit=True)
            self.next_position = position + 1

    def _is_wanted_again(self) -> bool:
        """Ask the server whether it still wants this trial. The agent's TERM does not say who has stopped it."""
        names = {"entity": self.run.entity, "project": self.run.project, "run": self.run.id}
        try:  # the public interface does not show these flags
            answer: dict[str, Any] = wandb.Api()._service_api.execute_graphql(STOP_FLAGS, variables=names, timeout=10)
            flags = answer["project"]["run"]
        except Exception as error:
            print(f"W&B did not say whether it has stopped this trial: {error}", file=sys.stderr)
            return True
        if flags["stopped"] or flags["shouldStop"]:
            self._stop()
        return not self.stopped and (flags["sweep"] or {}).get("state") != "CANCELED"

    def finish(self, interrupted: bool) -> None:
        self.send(ending=True)
        exit_code = 1
        if self.final and (results := read_results(self.folder)):
            kept = ("evaluated_on", "step_accuracy", "restarts", "world_size", "code_hash")
            self.run.summary.update(final_metrics(results) | {name: results[name] for name in kept})
            exit_code = 0
        elif interrupted and self.in_sweep and not self.stopped and self._is_wanted_again():
            self.run.mark_preempting()  # so that the sweep hands this trial out again
        elif interrupted:
            exit_code = KILLED
        if self.stopped:
            self.link.stopped = True
            self.link.record(self.folder)
        self.run.finish(exit_code=exit_code)
        if self.online and self.final:
            self.link.complete = True
            self.link.record(self.folder)


def register_sweep(sweep: dict[str, Any], project: str, entity: str | None) -> str:
    """Create the sweep on the server, and return its entity/project/id."""
    try:
        name = wandb.sweep(sweep, entity=entity, project=project)
    except wandb.Error as error:
        raise RunError(f"W&B did not create the sweep: {error}") from None
    finally:
        wandb.teardown()
    return "/".join(filter(None, (os.environ.get("WANDB_ENTITY", entity), project, name)))


def sweep_state(path: str) -> str:
    """Such as RUNNING, PAUSED, FINISHED or CANCELED."""
    try:
        return wandb.Api().sweep(path).state.upper()
    except wandb.Error as error:
        raise RunError(f"W&B did not give the state of the sweep {path}: {str(error).rstrip('.')}.") from None
    finally:
        wandb.teardown()
