"""One start of an experiment: from the newest checkpoint, phase by phase, to the end or to a stop signal."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from torch import nn

from harness.benchmark.memory import first_of_each_class
from harness.benchmark.notices import doubts, notices
from harness.benchmark.protocol import Benchmark, exemplars_per_class
from harness.benchmark.tasks import Task
from harness.config import Config
from harness.config.advice import stranded_milestones
from harness.experiment import opening
from harness.experiment.audit import Audit
from harness.experiment.costs import Costs
from harness.experiment.forecast import forecast, require_images
from harness.experiment.progress import Meter
from harness.experiment.results import describe_start
from harness.experiment.state import RunState
from harness.methods import Batch, Features, Herd, Score, Stage, Statistics
from harness.methods.phases import Phase
from harness.models.network import parameters_in_use
from harness.reuse.earlier import building_on, check_source
from harness.storage.backbone import backbone_summary, store_backbone
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import (
    Results,
    check_may_overwrite,
    check_same_data,
    check_same_experiment,
    for_folder,
    recorded_results,
)
from harness.storage.images import benchmark_of, record_images
from harness.storage.results import summarise
from harness.storage.writer import RunWriter
from harness.tracking.supervisor import mirror
from harness.training.bank import bank_folder, check_room
from harness.training.control import Control
from harness.training.executor import Executor
from harness.training.int8 import device_takes_int8
from harness.training.runtime import Runtime, start_runtime
from sharding.collectives import gather_objects
from sharding.randomness import make_key

log = logging.getLogger(__name__)
T = TypeVar("T")
CARRIED_OVER = ("dropped_fast_paths", "reused_from", "kept_tasks")  # from start to start


def run_experiment(config: Config, out: Path, source: Path | None = None, overwrite: bool = False) -> dict[str, Any]:
    """`source` holds earlier work to start from, if `out` has none of its own."""
    runtime = start_runtime(config)
    control = Control(runtime)  # there is nothing to save yet

    def on_first_rank(work: Callable[[], T], doing: str) -> T:
        found = control.wait_for(lambda: work() if runtime.rank == 0 else None, doing)
        return cast(T, gather_objects(found, runtime.host_group)[0])

    def read_benchmark(begun: Results | None) -> Benchmark:
        return control.wait_for(lambda: benchmark_of(out, config, begun), "reading and checking the data")

    begun, reused = None, False
    if overwrite:
        on_first_rank(lambda: check_may_overwrite(out), "reading the folder")
    else:
        with control.together():
            config = for_folder(out, config)
        if finished := on_first_rank(lambda: opening.finished(config, out), "reading the data"):
            return finished
        begun = on_first_rank(lambda: recorded_results(out), "reading the folder")
    with control.together():
        device_takes_int8(config, runtime.device)
    # The other ranks then find the weights in the cache.
    on_first_rank(lambda: backbone_summary(config), "fetching the backbone")
    if source and not overwrite and on_first_rank(lambda: opening.has_begun(out), "reading the folder"):
        source = None
    if source:
        on_first_rank(lambda: check_source(source, out), "reading the earlier run")
        with control.together():
            config = building_on(source, config)
    benchmark = read_benchmark(begun)
    if overwrite:
        on_first_rank(lambda: opening.overwrite(config, benchmark, out), "removing the run")
    if source:
        reused = on_first_rank(lambda: opening.start_from(source, config, benchmark, runtime, out), "copying")
        if reused and (begun := on_first_rank(lambda: recorded_results(out), "reading")) and begun["kept_tasks"]:
            benchmark = read_benchmark(begun)
    with ExitStack() as stack:
        return Experiment(config, benchmark, runtime, out, stack).run(is_restart=not reused)


class Experiment:
    """Every rank runs this in step. Only rank 0 has a `writer`. What it opens is closed with `stack`."""

    shows_steps = True

    def __init__(self, config: Config, benchmark: Benchmark, runtime: Runtime, out: Path, stack: ExitStack) -> None:
        self.config, self.benchmark, self.runtime, self.out = config, benchmark, runtime, out
        self.control = Control(runtime, config.checkpoint.every_seconds, self._save_within_task)
        with self.control.together():  # what can be refused is refused before the folder is made
            costs = Costs(config) if runtime.device.type == "cuda" and runtime.rank == 0 else None
            expected = forecast(config, benchmark, costs)
            if costs:
                costs.warn_if_too_large(runtime.device, runtime.world_size)
            if expected.bank_bytes:
                check_room(bank_folder(config.engine.bank_dir), expected.bank_bytes)
            self.executor = stack.enter_context(closing(Executor(config, benchmark, self.control)))
        with self.control.together():
            self.writer = stack.enter_context(closing(RunWriter(out))) if runtime.rank == 0 else None
            if self.writer:
                check_same_experiment(out, config)  # again, now that no other start can come between
                check_same_data(out, benchmark.dataset.fingerprint)
        self.start = describe_start(config, benchmark, runtime, expected)
        self.checkpoints, self.stack = Checkpoints(out / "checkpoints", self.start), stack
        meter = Meter(expected, len(benchmark.tasks), visible=runtime.rank == 0, shows_steps=self.shows_steps)
        self.meter = stack.enter_context(closing(meter))
        self.state = RunState(config, benchmark, runtime.device)
        self.audit = Audit(self.state.method, benchmark.tasks)
        self.activity, self.clocked_at, self.cpu_clock = "setup", time.perf_counter(), time.process_time()

    def run(self, is_restart: bool = True) -> dict[str, Any]:
        self._take_up_folder(is_restart)
        for task in self.benchmark.tasks[self.state.progress.task :]:
            self._learn(task)
        if self.writer:
            self.checkpoints.tidy()
        return gather_objects(self._publish(), self.runtime.host_group)[0]

    def _take_up_folder(self, is_restart: bool) -> None:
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
        if entry and is_restart:
            steps = progress.earlier_steps + progress.stage_steps
            self.meter.say(f"Continuing {self.out} after step {steps} of {self.start['steps']}.")
        for notice in notices(self.config, self.benchmark) if self.writer else ():
            self.meter.say(notice)
        self._warn([*doubts(self.config, self.benchmark), *stranded_milestones(self.config)])
        self.start["restarts"] = previous["restarts"] + is_restart if previous else int(entry is not None)
        self.start |= {key: previous[key] for key in CARRIED_OVER if previous and key in previous}
        if checkpoint and progress.task == len(self.benchmark.tasks):  # this start only rebuilds the results
            self.start |= checkpoint.start
        with self.control.together():
            if self.writer:
                self.checkpoints.tidy(after=entry)
                self.writer.begin(self.config, progress.metrics_bytes)
                store_backbone(self.out, self.config)
                self.start["images"] = record_images(self.out, self.benchmark, previous)
                self._publish()
        if self.writer:
            self.stack.enter_context(mirror(self.config, self.out))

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
            right = self.executor.inference.evaluate(method)
        self._check_saved()
        size = parameters_in_use(method.model)
        state.finish_task({"right": right, "parameters": size, "measurements": method.measurements()})
        self._save(final=True)
        if task is not tasks[-1]:  # "complete" is published only once the folder is tidy
            self._publish()
        self.meter.say(f"task {task.index + 1}/{len(tasks)}: {self._outcome(task)}")

    def _outcome(self, task: Task) -> str:
        accuracy = summarise(self.start, vars(self.state.progress))["last"]
        return f"{accuracy:.2f} % on {task.seen_classes} classes"

    def _check_frozen(self, also: Iterable[nn.Module] = ()) -> None:
        with self._timed("audit"), self.control.together():
            if self.writer:
                self.audit.check_frozen(also)

    def _check_saved(self) -> None:
        with self._timed("audit"), self.control.together():
            if self.writer:
                self._warn(self.audit.check_saved(self.executor.inference.few_images(self.state.method.task)))

    def _perform(self, task: Task, phase: Phase) -> None:
        method, inference, index = self.state.method, self.executor.inference, self.state.progress.phase
        assert index is not None
        key = make_key(self.state.data.key, index)
        require_images(method, phase)
        if isinstance(phase, Stage):
            self.meter.forecast.correct(method, index, phase)
            self._train(phase, index, key)
            return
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
        quota = exemplars_per_class(self.config.protocol, method.task.seen_classes)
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
        self.start["steps"] = progress.earlier_steps + steps_left
        self.start["dropped_fast_paths"] |= self.runtime.fast_paths.dropped
        results = summarise(self.start, vars(self.state.progress))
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
