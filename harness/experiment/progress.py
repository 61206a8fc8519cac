"""Speed and time left, as a bar on a terminal and as plain lines anywhere else."""

import logging
import sys
import time
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from harness.experiment.forecast import Forecast, StageForecast
from harness.terminal import printable, printable_lines, unescaped

log = logging.getLogger(__name__)
PLAIN_LINE_SECONDS = 15
MOST_DATA_WAIT = 0.1
# Start-up explains the waiting in a stage that is shorter than this. A long stage is judged before its end.
JUDGED_STEPS, JUDGED_SECONDS, JUDGED_EARLY_SECONDS = 20, 2, 60


class Meter:
    """Steps differ in cost from task to task, so time left is counted in the forecast's units of work."""

    def __init__(self, forecast: Forecast, tasks: int, visible: bool, shows_steps: bool = True) -> None:
        self.forecast, self.tasks, self.shows_steps = forecast, tasks, shows_steps
        self.console = Console(
            file=unescaped(sys.stderr), quiet=not visible, highlight=False, markup=False, soft_wrap=True
        )
        self.bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[figures]}"),
            console=self.console,
            transient=True,
            expand=True,
            refresh_per_second=2,
        )
        self.row = self.bar.add_task("starting", total=forecast.work, figures="")
        self.live = visible and shows_steps and self.console.is_terminal
        self.images, self.warned_of_waiting = 0, False
        self.work_timed = self.seconds_timed = self.printed_at = 0.0
        if self.live:
            self.bar.start()

    def begin(self, task: int, phase: int, done: int) -> None:
        index = next(i for i, stage in enumerate(self.forecast.stages) if (stage.task, stage.phase) == (task, phase))
        self.stage: StageForecast = self.forecast.stages[index]
        self.work_before = sum(stage.work for stage in self.forecast.stages[:index])
        self.images, self.lined_at, self.lined_step = 0, time.perf_counter(), done
        self.began_at, self.first_step = self.lined_at, done
        self.show(task, self.stage.name)

    def show(self, task: int, activity: str) -> None:
        self.title = f"task {task + 1}/{self.tasks} {printable(activity)}"
        self.bar.update(self.row, description=self.title)

    def complete(self, line: dict[str, Any], done: int) -> dict[str, Any]:
        """Add the speed since the previous line, and show it."""
        now, stage = time.perf_counter(), self.stage
        seconds = max(now - self.lined_at, 1e-9)
        # Old lines fade, so that compilation and start-up soon stop counting.
        self.seconds_timed = 0.95 * self.seconds_timed + seconds
        self.work_timed = 0.95 * self.work_timed + stage.work * (done - self.lined_step) / stage.steps
        work_done = self.work_before + stage.work * done / stage.steps
        left = max(0, round((self.forecast.work - work_done) * self.seconds_timed / self.work_timed))
        speed = self.images / seconds
        self.images, self.lined_at, self.lined_step = 0, now, done

        figures = f"loss {line['loss']:.3f}  {speed:,.0f} images/s  {timedelta(seconds=left)} left"
        self.bar.update(self.row, completed=work_done, figures=figures)
        if self.shows_steps and not self.live and now - self.printed_at >= PLAIN_LINE_SECONDS:
            self.printed_at = now
            self.say(f"{self.title}  step {line['step']}/{self.forecast.steps}  {figures}")
        needed_seconds = JUDGED_SECONDS if done == stage.steps else JUDGED_EARLY_SECONDS
        if done - self.first_step >= JUDGED_STEPS and now - self.began_at >= needed_seconds:
            self._warn_of_waiting(line["data_wait"])
        return {"task": stage.task, **line, "images_per_second": speed, "seconds_left": left}

    def _warn_of_waiting(self, share: float) -> None:
        """Once, and not among the results' warnings: it says nothing against the result."""
        if share <= MOST_DATA_WAIT or self.warned_of_waiting:
            return
        self.warned_of_waiting, stage = True, self.stage
        bank = " Keep engine.bank_dir on a fast local disk." if stage.bank_bytes else ""
        log.warning(
            f"Stage {stage.name} of task {stage.task + 1} has spent {share:.0%} of its time waiting for data. "
            "Give each rank more cores, and raise data.workers if you have set it. If the disk is slow, pack the data "
            f"and set data.cache_dir to a local one.{bank} `cil pack --max-side 256` makes large images several "
            "times faster to decode, but changes their pixels."
        )

    def say(self, text: str) -> None:
        self.console.print(printable_lines(text))

    def close(self) -> None:
        if self.live:
            self.bar.stop()
