"""The training loop. Every stage of every method runs through it."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from harness.errors import RunError
from harness.methods import Batch, Method, Stage
from harness.training.bank import ViewBank, bank_folder
from harness.training.capture import CapturedSteps, can_capture
from harness.training.chance import ChanceCheck
from harness.training.control import Control
from harness.training.engine import Engine
from harness.training.fast_paths import CUDA_GRAPHS, PLAIN, Paths
from harness.training.feed import Feed, Inputs
from harness.training.fixed_features import weights_checksum
from harness.training.frozen import Extract, FrozenPath
from harness.training.int8 import device_takes_int8, stage_takes_int8
from harness.training.modes import to_optimise, training_mode
from harness.training.optimizers import OptimizerState, learning_rate
from harness.training.proof import Pair, prove_step
from harness.training.step import Outcome, Prepared, Step, seed_torch
from harness.training.waiting import DataWait
from harness.training.watch import LossWatch
from sharding.plan import Draw, Plan
from sharding.randomness import derive, make_key, shuffled

CALIBRATION_VIEWS, CALIBRATION_PIXELS = 128, 1 << 21  # at most, so larger images get fewer views


def _events_by_step(stage: Stage, plan: Plan) -> dict[int, list[Callable[[], None]]]:
    """The events that come before each step, in the order of their epochs. Those of `plan.steps` follow the stage."""
    events = defaultdict(list)
    for epoch in sorted(stage.events):
        nearest = min(max(0, round(epoch * plan.steps_per_epoch)), plan.steps - 1)
        events[nearest if epoch < plan.epochs else plan.steps].append(stage.events[epoch])
    return events


def _linked(steps: Iterator[Inputs]) -> Iterator[Inputs]:
    for inputs, following in itertools.pairwise(itertools.chain(steps, [None])):
        assert inputs is not None
        inputs.following = following
        yield inputs


class StageTrainer:
    """One stage, from any step. `done` and `optimizer_state()` are all that a checkpoint needs besides the weights."""

    def __init__(
        self,
        method: Method,
        stage: Stage,
        key: int,
        feed: Feed,
        frozen_path: FrozenPath,
        control: Control,
        done: int = 0,
        optimizer_state: OptimizerState | None = None,
    ) -> None:
        self.method, self.stage, self.feed, self.control = method, stage, feed, control
        self.config, self.runtime = method.config, control.runtime
        self.plan, self.done = stage.plan(key), done
        self.trained = to_optimise(method, stage)
        self.parameters = self.trained.parameters
        teacher = None if stage.teacher is None else frozen_path.teacher(stage.teacher)
        self.arithmetic = Step(method, stage, feed, self._frozen_features(frozen_path), teacher)
        self.watch = LossWatch(f"task {method.task.index + 1}, stage {stage.name}", self.runtime.device)
        self.data_wait = DataWait(self.runtime)
        self.overlaps = self.config.engine.overlap and self.runtime.tuned and self.runtime.world_size > 1
        self.looks_ahead = self.overlaps and bool(stage.frozen) and not stage.transform
        self.warnings: list[str] = []  # known by the time the last step is reported
        self.bank: ViewBank | None = None
        self.engine: Engine | None = None
        self.captured: CapturedSteps | None = None
        self.examples: list[Pair] = []  # of each shape, for building and checking the fast paths
        self.carried = optimizer_state or {}

    def _frozen_features(self, frozen_path: FrozenPath) -> Extract | None:
        extractors = self.stage.frozen
        if not (stage_takes_int8(self.config, self.stage) and device_takes_int8(self.config, self.runtime.device)):
            return frozen_path.features(extractors) if extractors else None
        # These views depend only on the plan, so every rank and every start finds the same scales.
        key, count = make_key(self.plan.key, "calibration"), CALIBRATION_PIXELS // self.config.data.image_size**2
        ids = shuffled(key, self.plan.ids)[: min(count, CALIBRATION_VIEWS)]
        [(_, sample)] = self.feed.images("train", [Draw(ids, derive(key, ids)[None])], True, self.stage.randaugment)
        return frozen_path.int8_features(extractors, sample)

    def optimizer_state(self) -> OptimizerState:
        return self.carried if self.engine is None else self.engine.state()

    def fill_bank(self) -> None:
        extract = self.arithmetic.extract
        if self.stage.view_bank and extract and self.done < self.plan.steps:
            size = self.config.data.image_size
            width = extract(torch.zeros(1, 3, size, size, device=self.runtime.device)).shape[1]
            self.bank = ViewBank(self.plan, width, bank_folder(self.config.engine.bank_dir), self.control)
            self.bank.fill(self.feed, extract, self.stage.randaugment)

    def run(self, steps_before: int, report: Callable[[Batch, dict[str, Any] | None], None]) -> None:
        """`report` hears of every step, with a line for the log on some. `steps_before` counts earlier stages'."""
        plan, watch = self.plan, self.watch
        chance = ChanceCheck(self.feed.labels[plan.ids], plan.steps)
        events = _events_by_step(self.stage, plan)
        teacher = None if self.stage.teacher is None else weights_checksum(self.stage.teacher)
        with self.session() as remaining:
            for inputs in remaining:
                if self.done in events:
                    self._apply(events[self.done])
                lr = learning_rate(self.stage.schedule, self.done, plan.steps_per_epoch)
                outcome = self.step(inputs, lr)
                self.data_wait.start()
                chance.record(self.done, outcome)
                self.done += 1
                step, line = steps_before + self.done, None
                watch.record(step, outcome.losses["loss"], outcome.finite)
                if step % self.config.train.log_every == 0 or self.done == plan.steps:
                    values = watch.read(step, outcome.losses)
                    line = {"stage": self.stage.name, "step": step, **values, "lr": lr}
                    line["data_wait"] = self.data_wait.share()
                if self.done == plan.steps:
                    self.warnings = [self._advised(finding) for finding in chance.findings()]
                report(outcome.batch, line)
                self.control.after_step()
            if self.done in events:
                self._apply(events[self.done])
        if self.stage.teacher is not None and weights_checksum(self.stage.teacher) != teacher:
            raise RunError(
                f"The teacher of stage {self.stage.name!r} has changed during the stage, and batch.teacher runs a copy "
                "from its start. Call a module that changes, such as a moving average, in the losses."
            )
        watch.check(steps_before + self.done, self.parameters.values())
        if self.config.model.batch_norm == "per-rank":  # from here on there is one model: rank 0's
            for buffer in self.method.buffers():
                dist.broadcast(buffer, 0)

    @contextmanager
    def session(self) -> Iterator[Iterator[Inputs]]:
        """The modules in training mode, and the inputs of the steps that remain."""
        with ExitStack() as stack:
            stack.enter_context(training_mode(self.method, self.stage, self.runtime, self.piecewise_paths()))
            stack.callback(self._close_engine)
            try:
                self.examples = self._examples() if self.runtime.fast_paths.open else []
                remaining = stack.enter_context(closing(self._inputs(range(self.done, self.plan.steps))))
                yield _linked(remaining) if self.looks_ahead else remaining
            except torch.OutOfMemoryError as error:
                raise RunError(self._out_of_memory()) from error

    def step(self, inputs: Inputs, lr: float) -> Outcome:
        """It also prepares `inputs.following`. Nothing of that needs saving: a first step prepares itself."""
        is_first = self.engine is None
        engine, following = self.open_engine(), inputs.following
        engine.set_rate(lr)
        if self.looks_ahead and not inputs.prepared:
            inputs.tensors, inputs.prepared = self._prepare(inputs), True
        self.arithmetic.seed(inputs)
        if self.captured:
            outcome = self.captured(inputs)
        else:
            ahead = functools.partial(self._prepare, following) if following else None
            outcome = self.arithmetic.train(engine, self.arithmetic.batch(inputs), self._paths(inputs), ahead)
        if following and outcome.ahead:
            following.tensors, following.prepared = outcome.ahead, True
        if is_first and self.bank:
            self.bank.move_to_gpu_if_it_fits()
        return outcome

    def _prepare(self, inputs: Inputs) -> Prepared:
        self.arithmetic.seed(inputs)
        return self.arithmetic.prepare(inputs, self._paths(inputs))

    def _paths(self, inputs: Inputs) -> Paths:
        return self.piecewise_paths() if self.arithmetic.is_regular(inputs) else PLAIN

    def open_engine(self) -> Engine:
        """A new engine moves the parameters, so the fast paths are built and checked after it, each time."""
        if self.engine is not None:
            return self.engine
        stage, whole = self.stage, can_capture(self.stage, self.config, self.runtime)
        self.engine = engine = Engine(
            self.trained,
            stage.schedule,
            self.runtime,
            self.config.engine.zero_stage,
            self.carried,
            capturable=whole,
            overlap=self.overlaps,
        )
        for pair in self.examples[:1]:  # only the first can have the usual shape
            if self.arithmetic.is_regular(pair[0]):
                prove_step(self.arithmetic, engine, self.piecewise_paths(), pair)
        if whole:
            self.captured = CapturedSteps(self.arithmetic, engine)
            if not self.captured.build(self.examples):
                self._close_engine()
                return self.open_engine()  # with the plain optimiser, now that the graphs are dropped
        self.carried = {}
        return engine

    def _close_engine(self) -> None:
        if self.captured is not None:
            self.captured.close()
        if self.engine is not None:
            self.engine.close()
        self.engine = self.captured = None

    def piecewise_paths(self) -> Paths:
        """Those for the parts of a step. A part cannot be a graph of its own inside the whole step's."""
        has_frozen_work = self.stage.teacher is not None or (self.stage.frozen and not self.stage.view_bank)
        paths = self.runtime.piecewise_paths
        if can_capture(self.stage, self.config, self.runtime) or not (has_frozen_work or self.runtime.compiled):
            return paths - {CUDA_GRAPHS}
        return paths

    def _inputs(self, steps: Sequence[int]) -> Generator[Inputs, None, None]:
        with closing(self.feed.inputs(self.plan, steps, self.stage, self.data_wait)) as fetched:
            for inputs in fetched:
                if self.bank:
                    with self.data_wait.waiting():
                        inputs.tensors["frozen"] = self.bank.lookup(inputs.draw)
                yield inputs

    def _examples(self) -> list[Pair]:
        """For each shape that a step can have, such a step of the first epoch and the same one of the second."""
        epoch, reach = self.plan.steps_per_epoch, 2 if self.looks_ahead else 1
        places = sorted({0, max(0, epoch - reach), epoch - 1})  # only an epoch's last batch can be short
        steps = sorted({start + place + ahead for start in (0, epoch) for place in places for ahead in range(reach)})
        fetched = dict(zip(steps, self._inputs(steps), strict=True))

        def example(step: int) -> Inputs:
            return dataclasses.replace(fetched[step], following=fetched[step + 1] if self.looks_ahead else None)

        return list({example(place).shapes: (example(place), example(epoch + place)) for place in places}.values())

    def _apply(self, events: list[Callable[[], None]]) -> None:
        """ZeRO would overwrite an edit of the weights, so it is made between two engines. Momentum carries over."""
        self.carried = self.optimizer_state()
        self._close_engine()
        seed_torch(make_key(self.plan.key, "event", self.done), self.runtime.device)
        with torch.no_grad():
            for event in events:
                event()

    def _advised(self, finding: str) -> str:
        name = self.stage.name
        longer = "train.min_steps" if name in self.config.train.short_stages else "train.epochs"
        place = f"Stage {name} of task {self.method.task.index + 1}"
        return f"{place} {finding} Try a higher {longer}, or another learning rate."

    def _out_of_memory(self) -> str:
        ranks = self.runtime.world_size
        recompute = "" if self.config.engine.recompute else "add engine.recompute=true, or "
        overlap = "add engine.overlap=false, or " if self.looks_ahead else ""
        return (
            f"A global batch of {self.plan.batch_size} does not fit on {ranks} GPU(s). The experiment stays the same "
            f"if you {overlap}{recompute}use {2 * ranks} GPUs or more; "
            "run it again in the same folder to continue."
        )
