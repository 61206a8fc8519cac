"""One start of an experiment: from the newest checkpoint, phase by phase, to the end or to a stop signal."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import nn

from harness.benchmark.memory import first_of_each_class
from harness.benchmark.notices import doubts, notices
from harness.benchmark.tasks import Task
from harness.config import Config
from harness.config.advice import stranded_milestones
from harness.experiment.audit import Audit
from harness.experiment.forecast import require_images
from harness.experiment.price import budget_notices, memory_price
from harness.experiment.progress import Meter
from harness.experiment.startup import Start, start_up
from harness.experiment.state import RunState
from harness.methods import Batch, Features, Herd, Score, Stage, Statistics, Survey
from harness.methods.memory_size import exemplar_quota
from harness.methods.phases import Phase
from harness.models.network import parameters_in_use
from harness.storage.backbone import store_backbone
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import Results, recorded_results
from harness.storage.identity import check_same_experiment, differences, planned_identity, stored_identity
from harness.storage.images import record_images
from harness.storage.results import StartRecord, summarise
from harness.storage.writer import RunWriter
from harness.tracking.supervisor import mirror
from sharding.collectives import gather_objects
from sharding.randomness import make_key

log = logging.getLogger(__name__)
CARRIED_OVER = ("dropped_fast_paths", "reused_from", "kept_tasks", "earlier_code")  # from start to start


def run_experiment(
    config: Config, out: Path, source: Path | None = None, overwrite: bool = False, audit: bool = True
) -> Results:
    """`source` holds earlier work to start from, if `out` has none of its own. `audit` checks the method as it runs."""
    with ExitStack() as stack:
        start = start_up(config, out, source, overwrite, stack)
        return Experiment(start, stack, audit).run() if isinstance(start, Start) else start


class Experiment:
    """Every rank runs this in step. Only rank 0 has a `writer`. What it opens is closed with `stack`."""

    shows_steps = True

    def __init__(self, start: Start, stack: ExitStack, audit: bool = True) -> None:
        self.config, self.benchmark, self.out, self.stack = start.config, start.benchmark, start.out, stack
        self.control, self.runtime, self.executor = start.control, start.control.runtime, start.executor
        self.record, self.is_restart = start.record, not start.has_reused
        self.control.save = self._save_within_task
        self.state = RunState(self.config, self.benchmark, self.runtime.device)
        with self.control.together():
            self.writer = stack.enter_context(closing(RunWriter(self.out))) if self.runtime.rank == 0 else None
            if self.writer:  # again, now that no other start can come between
                check_same_experiment(self.out, self.config, self.benchmark.dataset)
        self.checkpoints = Checkpoints(self.out / "checkpoints", self.record)
        meter = Meter(start.forecast, len(self.benchmark.tasks), bool(self.writer), self.shows_steps)
        self.meter = stack.enter_context(closing(meter))
        self.audit = Audit(self.state.method, self.benchmark.tasks) if audit and self.writer else None
        self.activity, self.clocked_at, self.cpu_clock = "setup", time.perf_counter(), time.process_time()

    def run(self) -> Results:
        self._take_up_folder()
        for task in self.benchmark.tasks[self.state.progress.task :]:
            self._learn(task)
        if self.writer:
            self.checkpoints.tidy()
        return gather_objects(self._publish(), self.runtime.host_group)[0]

    def _take_up_folder(self) -> None:
        """Restore the newest intact checkpoint, if there is one, and cut the folder's records back to it."""
        entry, checkpoint, previous = None, None, None
        with self.control.together():
            if self.writer:
                previous = recorded_results(self.out)
                finished_tasks = len(previous["step_accuracy"]) if previous else 0
                entry, checkpoint = self.checkpoints.newest_intact(finished_tasks) or (None, None)
        if entry := gather_objects(entry, self.runtime.host_group)[0]:
            checkpoint = checkpoint or self.checkpoints.load(entry)
            self.state.restore(checkpoint)
            self.checkpoints.note_written(self.state.method, checkpoint)
        progress = self.state.progress
        if entry and self.is_restart:
            steps = progress.earlier_steps + progress.stage_steps
            self.meter.say(f"Continuing {self.out} after step {steps} of {self.record['steps']}.")
        if self.writer:
            for notice in [*notices(self.config, self.benchmark), *budget_notices(self.config, self.benchmark)]:
                self.meter.say(notice)
        self._warn([*doubts(self.config, self.benchmark), *stranded_milestones(self.config)])
        self._warn(self.meter.forecast.starved())
        self.record["restarts"] = previous["restarts"] + self.is_restart if previous else int(entry is not None)
        if previous:
            self._carry_over(previous)
        if checkpoint and progress.task == len(self.benchmark.tasks):  # this start only rebuilds the results
            self.record |= cast(StartRecord, checkpoint.start)
        with self.control.together():
            if self.writer:
                self.checkpoints.tidy(after=entry)
                self.writer.record_settings(self.config)
                self.writer.open_log(progress.metrics_bytes)
                store_backbone(self.out, self.config)
                self.record["images"] = record_images(self.out, self.benchmark, previous)
                self._publish()
        if self.writer:
            self.stack.enter_context(mirror(self.config, self.out))

    def _carry_over(self, previous: Results) -> None:
        """Keep what earlier starts have recorded, and note an edit of the user's code that they have accepted."""
        self.record |= cast(StartRecord, {key: previous[key] for key in CARRIED_OVER if key in previous})
        progress, run = self.state.progress, stored_identity(self.out, self.config, previous)
        steps = progress.earlier_steps + progress.stage_steps
        if (steps or progress.task) and "code" in differences(run, planned_identity(self.config)):
            edit = {"plugin_hashes": previous["plugin_hashes"], "until_step": steps}
            self.record["earlier_code"] = [*previous.get("earlier_code", []), edit]
            self._warn([f"The first {steps:,} steps were trained by an earlier version of your code."])

    def _learn(self, task: Task) -> None:
        state, method, tasks = self.state, self.state.method, self.benchmark.tasks
        with self._timed("staging"):
            self.executor.prefetch(task, state.memory, method.sees_past)
        if state.progress.phase is None:
            state.begin_task()
        while state.phase is not None:
            self._check_frozen(getattr(state.phase, "frozen", ()))
            self._perform(task, state.phase)
            state.finish_phase()
        self._check_frozen()
        self.meter.show(task.index, "evaluation")
        with self._timed("evaluation"):
            memory = state.memory if state.data.next_memory is None else state.data.next_memory
            right, scores = self.executor.inference.evaluation(method, memory)
        self._check_saved()
        size = parameters_in_use(method.model)
        state.finish_task({"right": right, "scores": scores, "parameters": size, "measurements": method.measurements()})
        held = sum(map(len, self.benchmark.train[: task.index + 1])) if method.sees_past else len(state.memory)
        state.progress.evaluations[-1] |= memory_price(method, held, state.stored)
        self._save(final=True)
        if task is not tasks[-1]:  # "complete" is published only once the folder is tidy
            self._publish()
        self.meter.say(f"task {task.index + 1}/{len(tasks)}: {self._outcome(task)}")

    def _outcome(self, task: Task) -> str:
        accuracy = summarise(self.record, vars(self.state.progress))["last"]
        return f"{accuracy:.2f} % on {task.seen_classes} classes"

    def _check_frozen(self, also: Iterable[nn.Module] = ()) -> None:
        with self._timed("audit"), self.control.together():
            if self.audit:
                self.audit.check_frozen(also)

    def _check_saved(self) -> None:
        with self._timed("audit"), self.control.together():
            if self.audit:
                self._warn(self.audit.check_saved(self.executor.inference.few_images(self.state.method.task)))

    def _perform(self, task: Task, phase: Phase) -> None:
        method, index = self.state.method, self.state.progress.phase
        assert index is not None
        key = make_key(self.state.data.key, index)
        require_images(method, phase)
        if isinstance(phase, Stage):
            phase = self.meter.forecast.within_budget((task.index, index), phase)
            self.meter.forecast.correct(method, index, phase)
            self._train(phase, index, key)
        else:
            self._measure(task, phase, key)
        progress, flops = self.state.progress, self.meter.forecast.flops_of((task.index, index), phase)
        progress.flops = None if progress.flops is None or flops is None else progress.flops + flops

    def _measure(self, task: Task, phase: Herd | Survey | Features | Statistics | Score, key: int) -> None:
        method, inference = self.state.method, self.executor.inference
        name = "herding" if isinstance(phase, Herd) else phase.name
        self.meter.show(task.index, name)
        with self._timed(name):
            if isinstance(phase, Herd):
                self._herd(phase, key)
            elif isinstance(phase, Statistics):
                inference.statistics(method, phase, key)
            elif isinstance(phase, Features):
                inference.features(phase)
            elif isinstance(phase, Score):
                inference.score(method, phase, key)
            else:
                inference.survey(phase)

    def _herd(self, phase: Herd, key: int) -> None:
        method, data, inference = self.state.method, self.state.data, self.executor.inference
        quota = exemplar_quota(self.config, method.task)
        new = inference.exemplars(method, data.new, quota, key, phase)
        memory = np.concatenate([first_of_each_class(data.memory, data.labels, quota), new])
        measured = memory if phase.refresh else new
        data.remember(memory, measured, inference.exemplar_values(method, measured, key))

    def _train(self, stage: Stage, index: int, key: int) -> None:
        state, progress, meter = self.state, self.state.progress, self.meter
        trainer = self.executor.trainer(state.method, stage, key, progress.stage_steps, state.optimizer)
        state.trainer, state.optimizer = trainer, {}

        def report(batch: Batch, line: dict[str, Any] | None) -> None:
            meter.images += sum(batch.counts) // batch.views
            if line and self.writer:
                self.writer.log(meter.complete(line, trainer.done))
            self._warn(trainer.warnings)

        if stage.view_bank and stage.frozen:
            meter.show(progress.task, "view bank")
            with self._timed("view_bank"):
                trainer.fill_bank()
        meter.begin(progress.task, index, trainer.done)
        with self._timed(stage.name):
            trainer.run(progress.earlier_steps, report)

    def _warn(self, warnings: Iterable[str]) -> None:
        """Each is shown once, and kept with the results."""
        for warning in warnings:
            if warning not in self.state.progress.warnings:
                self.state.progress.warnings.append(warning)
                if self.writer:
                    log.warning(warning)

    def _save_within_task(self) -> None:
        if self.state.progress.phase is not None:  # between tasks, the newest checkpoint is up to date
            self._save(final=False)

    def _save(self, final: bool) -> None:
        method, progress = self.state.method, self.state.progress
        with self._timed("checkpoint"):
            if trainer := self.state.trainer:
                progress.stage_steps = trainer.done
                trainer.watch.check(progress.earlier_steps + trainer.done, trainer.parameters.values())
            extras = self.state.extras()
            with self.control.together():
                if self.writer:
                    progress.metrics_bytes = self.writer.logged_bytes()
                    self.checkpoints.save(method.task.index, final, vars(progress), method, extras)
        self.control.saved_at = time.monotonic()

    def _publish(self) -> dict[str, Any]:
        progress = self.state.progress
        steps_left = self.meter.forecast.steps_from(progress.task, progress.phase or 0)
        self.record["steps"] = progress.earlier_steps + steps_left
        self.record["dropped_fast_paths"] |= self.runtime.fast_paths.dropped
        results = summarise(self.record, vars(self.state.progress))
        if self.writer:
            self.writer.write_results(results)
        return results

    @contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        """Every second counts towards exactly one activity."""
        outer = self._switch(activity)
        yield
        self._switch(outer)

    def _switch(self, activity: str) -> str:
        now, seconds, previous = time.perf_counter(), self.state.progress.seconds, self.activity
        seconds[previous] = seconds.get(previous, 0.0) + now - self.clocked_at
        self.state.progress.cpu_seconds += time.process_time() - self.cpu_clock
        self.activity, self.clocked_at, self.cpu_clock = activity, now, time.process_time()
        return previous
