"""A run folder as W&B gets it: the run that mirrors it, and the rows of that run's history.

A row's position depends on the run alone, never on the start or the upload that sends it. So a sender that skips the
positions which the server already has sends each row exactly once.
"""

import secrets
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from harness.storage.folder import logged_step, read_results
from harness.storage.outputs import is_ours
from sharding.errors import InputError
from sharding.files.records import Record

LINK = Record("wandb/run.json", 1, "Delete it, and the run is uploaded as a new one.")
Row = dict[str, Any]
EACH_STEP = ("loss", "lr", "step", "images_per_second", "data_wait")  # and the method's named losses
EACH_TASK = ("eval/accuracy", "eval/top5")  # and eval/task_0, eval/task_1, ..., and the method's other scores
SO_FAR = ("avg", "last", "avg_top5", "last_top5")  # after each task too, as Hyperband counts a metric's rows
FINAL = (*SO_FAR, "bwt", "fwt", "forgetting", "params_millions")


@dataclass
class Link:
    """Which W&B run mirrors the folder."""

    id: str = field(default_factory=lambda: secrets.token_hex(6))
    project: str | None = None  # these three are known once the run has been online
    entity: str | None = None
    url: str | None = None
    complete: bool = False  # the server has all of the finished run
    stopped: bool = False  # from W&B's side

    def record(self, folder: Path) -> None:
        LINK.write(folder, asdict(self))


def read_link(folder: Path) -> Link:
    """The run's link to W&B, or a new one if it has none."""
    return Link(**LINK.read(folder) or {})


def wandb_runs(folder: Path, link: Link, online: bool) -> list[Path]:
    """The folders that W&B's client has made for this run, one at each start."""
    runs = folder.glob("wandb/run-*" if online else "wandb/offline-run-*")
    return sorted(run for run in runs if run.name.endswith(f"-{link.id}") and not run.is_symlink())


def wandb_files(folder: Path) -> list[Path]:
    """Our files and folders under `wandb/`, which the user's own W&B runs may share. The link comes last."""
    try:
        link = Link(**fields) if (fields := LINK.read(folder)) else None
    except (InputError, TypeError):
        link = None
    if not link:
        return []
    runs = wandb_runs(folder, link, online=True) + wandb_runs(folder, link, online=False)
    figures = sorted(filter(is_ours, folder.glob("wandb/figures/*.png")))
    logs = [log for log in (folder / "wandb" / "online.log", folder / "wandb" / "offline.log") if log.is_file()]
    return [*runs, *figures, *logs, folder / LINK.name]


def final_metrics(results: dict[str, Any]) -> Row:
    return {name: results[name] for name in FINAL if results[name] is not None}


class History:
    """Each call of `read` gives what has been added since the last, as (position, row).

    The position is the step, plus one for each task evaluated before. Rows come again after a resume has cut the log.

    W&B's Bayesian search scores a trial by the highest value logged, which would be the first task's. So the metric
    named `rising` is lowered by 100 for each task to come. Trials keep their order at every task, and the end is exact.
    """

    def __init__(self, folder: Path, rising: str | None = None) -> None:
        self.folder, self.rising = folder, rising
        self._rewind()

    def _rewind(self) -> None:
        self.offset, self.last_line, self.step, self.evaluated = 0, b"", 0, 0

    def _new_lines(self) -> list[bytes]:
        try:
            with (self.folder / "metrics.jsonl").open("rb") as file:
                file.seek(self.offset - len(self.last_line))
                if file.read(len(self.last_line)) != self.last_line:
                    self._rewind()
                    file.seek(0)
                return [line + b"\n" for line in file.read().split(b"\n")[:-1]]
        except FileNotFoundError:
            return []

    def read(self) -> Iterator[tuple[int, Row]]:
        # The results first: then every step of a task that they score is already in the log.
        results = read_results(self.folder)
        if not results:
            return
        scored = len(results["step_accuracy"])
        for text in self._new_lines():
            if (line := logged_step(text)) is None:
                self.offset, self.last_line = self.offset + len(text), text
                continue
            yield from self._evaluations(results, min(line["task"], scored))
            if line["task"] > scored:  # the results have moved on since they were read
                return
            self.offset, self.last_line, self.step = self.offset + len(text), text, line["step"]
            yield self.step + self.evaluated, line
        yield from self._evaluations(results, scored)
        if results["status"] == "complete" and self.evaluated == scored:
            self.evaluated += 1
            yield self.step + self.evaluated, {"step": self.step, **final_metrics(results)}

    def _evaluations(self, results: dict[str, Any], until: int) -> Iterator[tuple[int, Row]]:
        for task in range(self.evaluated, until):
            row = {
                "step": self.step,
                "eval/classes": sum(results["classes_per_task"][: task + 1]),
                "eval/accuracy": results["step_accuracy"][task],
                "eval/top5": results["step_accuracy_top5"][task],
            }
            row |= {f"eval/{name}": steps[task] for name, steps in results["other_step_accuracy"].items()}
            row |= {f"eval/task_{index}": value for index, value in enumerate(results["accuracy_matrix"][task])}
            top1, top5 = results["step_accuracy"][: task + 1], results["step_accuracy_top5"][: task + 1]
            row |= {"avg": fmean(top1), "last": top1[-1], "avg_top5": fmean(top5), "last_top5": top5[-1]}
            if self.rising and self.rising in SO_FAR:
                row[self.rising] -= 100 * (results["tasks"] - task - 1)
            self.evaluated += 1
            yield self.step + self.evaluated, row
