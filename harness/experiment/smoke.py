"""`--smoke`: every phase of every task on a few images, with one step for each stage. Nothing is kept."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from harness.benchmark.data import checked_benchmark
from harness.config import Config
from harness.errors import Interrupted, RunError
from harness.experiment.forecast import MOST_PHASES
from harness.experiment.runner import Experiment
from harness.experiment.startup import checked_start
from harness.methods import Herd, Stage, Task
from harness.methods.phases import Phase
from harness.training.distributed import Control, start_runtime
from sharding.randomness import make_key, shuffled

TRAIN_PER_CLASS, TEST_PER_CLASS, BATCH_SIZE = 4, 1, 16


def run_smoke(config: Config) -> None:
    per_class = min(config.data.train_per_class or TRAIN_PER_CLASS, TRAIN_PER_CLASS)
    config = config.changed("data", train_per_class=per_class, test_per_class=TEST_PER_CLASS)
    config = config.changed("engine", compile=False, cuda_graphs=False).changed("wandb", mode="off")
    config = config.changed("protocol", budget_tflop=None)
    control = Control(start_runtime(config))
    try:
        benchmark = control.wait_for(lambda: checked_benchmark(config))
        with ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="cil-smoke-"))  # only rank 0 writes
            SmokeTest(checked_start(config, benchmark, Path(scratch), control, stack), stack).run()
    except Interrupted:
        raise Interrupted("The smoke test was stopped.") from None


def _one_step(stage: Stage) -> Stage:
    """All of the stage's events come before that step."""

    def all_events() -> None:
        for epoch in sorted(stage.events):
            stage.events[epoch]()

    size = min(stage.schedule.batch_size, BATCH_SIZE)
    return replace(
        stage,
        samples=shuffled(make_key("smoke"), stage.samples)[:size],
        schedule=stage.schedule.model_copy(update={"epochs": 1, "steps": None, "batch_size": size}),
        events={0: all_events} if stage.events else {},
    )


class SmokeTest(Experiment):
    """It says which phases have run, and nothing of speed or accuracy."""

    shows_steps = False
    names: list[str]  # of the task's phases so far

    def _learn(self, task: Task) -> None:
        self.names = []
        try:
            super()._learn(task)
        except Exception as error:
            error.add_note(f"The smoke test was in task {task.index + 1}, after starting: {self._listed()}.")
            raise

    def _perform(self, task: Task, phase: Phase) -> None:
        self.names.append("herding" if isinstance(phase, Herd) else phase.name)
        if len(self.names) > MOST_PHASES:
            raise RunError(
                f"Task {task.index + 1} has not ended after {MOST_PHASES} phases. If it waits for a good score, which "
                "single steps do not reach, limit its rounds."
            )
        super()._perform(task, _one_step(phase) if isinstance(phase, Stage) else phase)

    def _warn(self, warnings: Iterable[str]) -> None:
        if self.state.trainer is None:  # of course a stage has learned nothing
            super()._warn(warnings)

    def _outcome(self, task: Task) -> str:
        return self._listed()

    def _listed(self) -> str:
        return ", ".join(self.names) or "no phase"
