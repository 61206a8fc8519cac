"""The training loop. Every stage of every method runs through it.

Read `StageTrainer` from the top: the loop, then one step, then the set-up and the checks of the fast paths.
"""

import functools
import gc
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.errors import RunError
from harness.methods import Batch, Losses, Method, Stage
from harness.methods.lifecycle import apply_transform, named_losses
from harness.training.bank import ViewBank, bank_folder
from harness.training.cuda_graphs import Graph, can_capture, on_side_stream
from harness.training.distributed import Control, seed_torch
from harness.training.fast_paths import CUDA_GRAPHS, PLAIN, Effects, Paths, Reference, kernels_of
from harness.training.feed import Feed, Inputs, Tensors
from harness.training.frozen import Extract, FrozenPath
from harness.training.int8 import device_takes_int8, stage_takes_int8
from harness.training.modes import rolled_back, to_optimise, training_mode, weights_checksum
from harness.training.monitors import ChanceCheck, DataWait, LossWatch
from harness.training.optimizer import Engine, OptimizerState, learning_rate
from sharding.plan import Draw
from sharding.randomness import derive, make_key, shuffled

CALIBRATION_VIEWS, CALIBRATION_PIXELS = 128, 1 << 21  # for int8; at most, so larger images get fewer views
# A loss that has one of these names is logged as <name>_term.
LOG_FIELDS = ("loss", "task", "stage", "step", "lr", "data_wait", "images_per_second", "seconds_left")
Event = Callable[[], None]


@dataclass
class Outcome:
    """Of one step."""

    batch: Batch
    losses: Losses  # this rank's, still on the device. "loss" is their weighted sum.
    finite: bool  # whether the gradients were usable
    next_tensors: Tensors | None  # the following step's, with its frozen features


class StageTrainer:
    """Trains one stage, from any step. A checkpoint needs only the weights, `done` and `optimizer_state()`."""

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
        self.config, self.runtime, self.device = method.config, control.runtime, control.runtime.device
        self.plan, self.done = stage.plan(key), done
        self.trained = to_optimise(method, stage)
        self.parameters = self.trained.parameters
        self.teacher = None if stage.teacher is None else frozen_path.teacher(stage.teacher)
        self.extract = self._frozen_features(frozen_path)
        self.watch = LossWatch(f"task {method.task.index + 1}, stage {stage.name}", self.device)
        self.data_wait = DataWait(self.runtime)
        self.overlaps = self.config.engine.overlap and self.runtime.tuned and self.runtime.world_size > 1
        self.looks_ahead = self.overlaps and bool(stage.frozen) and not stage.transform
        self.warnings: list[str] = []  # known by the time the last step is reported
        self.bank: ViewBank | None = None
        self.engine: Engine | None = None
        self.state_for_next_engine = optimizer_state or {}
        # Two different steps of each shape: a fast path is built on the first, and checked on the second.
        self.examples: list[tuple[Inputs, Inputs]] = []
        self.graphs: dict[tuple[int, ...], Graph[Outcome]] = {}  # whole steps, by `Inputs.shapes`

    # The loop

    def run(self, steps_before: int, report: Callable[[Batch, dict[str, Any] | None], None]) -> None:
        """Train to the stage's end. `report` hears of every step, with a line for the log on some.

        `steps_before` counts the steps of the run's earlier stages.
        """
        stage, plan, watch, events = self.stage, self.plan, self.watch, self._events_by_step()
        chance = ChanceCheck(self.feed.labels[plan.ids], plan.steps, type(self.method))
        teacher_checksum = None if stage.teacher is None else weights_checksum(stage.teacher)
        with self.session() as remaining:
            for inputs in remaining:
                self._apply(events.get(self.done, ()))
                lr = learning_rate(stage.schedule, self.done, plan.steps / stage.schedule.epochs)
                outcome = self.step(inputs, lr)
                self.data_wait.start()
                chance.record(self.done, outcome.batch, outcome.losses)
                self.done += 1
                step, line = steps_before + self.done, None
                watch.record(step, outcome.losses["loss"], outcome.finite)
                if step % self.config.train.log_every == 0 or self.done == plan.steps:
                    logged = {f"logged/{name}": value for name, value in outcome.batch.logged.items()}
                    values = watch.read(step, outcome.losses | logged)
                    line = {"stage": stage.name, "step": step, **values, "lr": lr}
                    line["data_wait"] = self.data_wait.share()
                if self.done == plan.steps:
                    self.warnings = [self._with_advice(finding) for finding in chance.findings()]
                report(outcome.batch, line)
                self.control.after_step()
            self._apply(events.get(self.done, ()))
        if stage.teacher is not None and weights_checksum(stage.teacher) != teacher_checksum:
            raise RunError(
                f"The teacher of stage {stage.name!r} has changed during the stage, and batch.teacher runs a copy "
                "from its start. Call a module that changes, such as a moving average, in the losses."
            )
        watch.check(steps_before + self.done, self.parameters.values())
        if self.config.model.batch_norm == "per-rank":  # from here on there is one model: rank 0's
            for buffer in self.method.buffers():
                dist.broadcast(buffer, 0)

    def _events_by_step(self) -> dict[int, list[Event]]:
        """The events that come before each step, in the order of their epochs. Those of `plan.steps` come last."""
        steps, epochs, events = self.plan.steps, self.stage.schedule.epochs, defaultdict(list)
        for epoch in sorted(self.stage.events):
            nearest = min(max(0, round(epoch * (steps / epochs))), steps - 1)
            events[nearest if epoch < epochs else steps].append(self.stage.events[epoch])
        return events

    def _apply(self, events: Sequence[Event]) -> None:
        """Let them edit the weights between two engines, since ZeRO would overwrite the edit. Momentum carries over."""
        if not events:
            return
        self.state_for_next_engine = self.optimizer_state()
        self._close_engine()
        seed_torch(make_key(self.plan.key, "event", self.done), self.device)
        with torch.no_grad():
            for event in events:
                event()

    # One step

    def step(self, inputs: Inputs, lr: float) -> Outcome:
        """Train on one batch. With several ranks, prepare the next one meanwhile."""
        is_first = self.engine is None
        self.open_engine().set_rate(lr)
        outcome = self._replay(inputs) if self.graphs else self._train(self._prepared(inputs))
        if inputs.following and outcome.next_tensors:
            inputs.following.tensors = outcome.next_tensors
        if is_first and self.bank:
            self.bank.move_to_gpu_if_it_fits()
        return outcome

    def _train(self, inputs: Inputs) -> Outcome:
        """The forward pass, the backward pass and the update, with the next step's frozen work in their waits.

        A GPU does that work on a second stream from the start. A CPU does it while the gradients travel.
        """
        engine, following, next_tensors = self.open_engine(), inputs.following, None
        with ExitStack() as streams:
            if following and self.device.type == "cuda":
                next_tensors = streams.enter_context(on_side_stream(lambda: self._prepare(following), self.device))
            self._seed(inputs)
            batch = self.batch(inputs)
            losses = engine.forward(lambda: self.losses(batch, self._paths(inputs)))
            engine.backward(losses["loss"])
            if following and self.device.type == "cpu":
                next_tensors = self._prepare(following)
            if self.stage.schedule.has_own_optimizer:  # whatever it draws must be the same on every rank
                seed_torch(make_key(batch.key, "update"), self.device)
            finite = engine.update()
        return Outcome(batch, {name: value.detach() for name, value in losses.items()}, finite, next_tensors)

    def batch(self, inputs: Inputs) -> Batch:
        return self.feed.batch(inputs, self.method.task.old_classes)

    def losses(self, batch: Batch, paths: Paths) -> Losses:
        """The stage's named losses as scalars, and their weighted sum as "loss"."""
        if self.teacher:
            batch.teacher = functools.partial(self.teacher, paths=paths)
        apply_transform(self.stage, batch)
        self.add_frozen_features(batch, paths)
        with kernels_of(paths), self.runtime.autocast():
            terms = named_losses(self.method, self.stage, batch)
            named = {name: _scalar(name, value, batch) for name, value in terms.items()}
            total = torch.stack([self._weight(name) * value for name, value in named.items()]).sum()
        if named.keys() == {"loss"}:
            return {"loss": total}
        return {"loss": total} | {f"{name}_term" if name in LOG_FIELDS else name: term for name, term in named.items()}

    def _weight(self, name: str) -> float:
        return self.stage.weights.get(name, getattr(self.method.settings, f"{name}_weight", 1.0))

    def add_frozen_features(self, batch: Batch, paths: Paths) -> None:
        if self.extract and batch.frozen is None:
            batch.frozen = self.extract(batch.images, paths)

    def _prepare(self, inputs: Inputs) -> Tensors:
        """Augment a step's images and add their frozen features. Neither depends on the weights that train."""
        self._seed(inputs)
        batch = self.batch(inputs)
        self.add_frozen_features(batch, self._paths(inputs))
        assert batch.frozen is not None
        return {"images": batch.images, "frozen": batch.frozen, "labels": batch.all_labels}

    def _prepared(self, inputs: Inputs) -> Inputs:
        """Where each step prepares the next, the first prepares itself. So a checkpoint needs nothing of that."""
        is_ready = not self.looks_ahead or inputs.is_prepared
        return inputs if is_ready else replace(inputs, tensors=self._prepare(inputs))

    def _seed(self, inputs: Inputs) -> None:
        """Seed PyTorch for dropout in a user's backbone. A graph takes the seed that is set when it is replayed."""
        if not inputs.recording:
            seed_torch(make_key(inputs.key, self.runtime.rank), self.device)

    def _replay(self, inputs: Inputs) -> Outcome:
        """The same step from its graph. The outcome's batch has an earlier step's labels and keys on the host."""
        self.open_engine().updates += 1
        stand_in = self.examples[0][0] if self.looks_ahead else None  # even the last step's graph prepares a next one
        inputs = replace(self._prepared(inputs), following=inputs.following or stand_in)
        self._seed(inputs)
        return self.graphs[inputs.shapes](inputs.with_following())

    # Setting up

    def _frozen_features(self, frozen_path: FrozenPath) -> Extract | None:
        extractors = self.stage.frozen
        if not (stage_takes_int8(self.config, self.stage) and device_takes_int8(self.config, self.device)):
            return frozen_path.features(extractors) if extractors else None
        # These views depend only on the plan, so every rank and every start finds the same scales.
        key, count = make_key(self.plan.key, "calibration"), CALIBRATION_PIXELS // self.config.data.image_size**2
        ids = shuffled(key, self.plan.ids)[: min(count, CALIBRATION_VIEWS)]
        [(_, sample)] = self.feed.images("train", [Draw(ids, derive(key, ids)[None])], True, self.stage.randaugment)
        return frozen_path.int8_features(extractors, sample)

    def fill_bank(self) -> None:
        if self.stage.view_bank and self.extract and self.done < self.plan.steps:
            size = self.config.data.image_size
            width = self.extract(torch.zeros(1, 3, size, size, device=self.device)).shape[1]
            self.bank = ViewBank(self.plan, width, bank_folder(self.config.engine.bank_dir), self.control)
            self.bank.fill(self.feed, self.extract, self.stage.randaugment)

    @contextmanager
    def session(self) -> Iterator[Iterator[Inputs]]:
        """Put the modules in training mode, and yield the inputs of the steps that remain."""
        with ExitStack() as stack:
            stack.enter_context(training_mode(self.method, self.stage, self.runtime))
            stack.callback(self._close_engine)
            try:
                self.examples = self._examples() if self.runtime.fast_paths.open else []
                remaining = stack.enter_context(closing(self._inputs(range(self.done, self.plan.steps))))
                yield _linked(remaining) if self.looks_ahead else remaining
            except torch.OutOfMemoryError as error:
                raise RunError(self._out_of_memory()) from error

    def _inputs(self, steps: Sequence[int]) -> Generator[Inputs, None, None]:
        with closing(self.feed.inputs(self.plan, steps, self.stage, self.data_wait)) as fetched:
            for inputs in fetched:
                if self.bank:
                    with self.data_wait.waiting():
                        inputs.tensors["banked"] = self.bank.lookup(inputs.draw)
                yield inputs

    def open_engine(self) -> Engine:
        """The stage's DeepSpeed engine. A new one moves the parameters, so the fast paths are built after it."""
        if self.engine is not None:
            return self.engine
        schedule, whole = self.stage.schedule, can_capture(self.stage, self.config, self.runtime)
        zero_stage, state = self.config.engine.zero_stage, self.state_for_next_engine
        self.engine = engine = Engine(self.trained, schedule, self.runtime, zero_stage, state, whole, self.overlaps)
        if self.examples and self._paths(self.examples[0][0]):  # only the first can have the usual shape
            self.runtime.fast_paths.check(self.piecewise_paths(), self._effects_of_backward, *self.examples[0])
        if whole and not self._record_steps(engine):
            self._close_engine()
            return self.open_engine()  # with the plain optimiser, now that the graphs are dropped
        self.state_for_next_engine = {}
        return engine

    def _close_engine(self) -> None:
        while self.graphs:
            self.graphs.popitem()[1].close()
        if self.engine is not None:
            self.engine.close()
        self.engine = None

    def optimizer_state(self) -> OptimizerState:
        return self.state_for_next_engine if self.engine is None else self.engine.state()

    def _with_advice(self, finding: str) -> str:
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

    # Fast paths: each is built on some example steps, and compared there with the plain step

    def piecewise_paths(self) -> Paths:
        """The fast paths for the parts of a step. Frozen work has graphs of its own unless the whole step is one."""
        stage, paths = self.stage, self.runtime.piecewise_paths
        has_frozen_work = stage.teacher is not None or (stage.frozen and not stage.view_bank)
        return paths if has_frozen_work and not can_capture(stage, self.config, self.runtime) else paths - {CUDA_GRAPHS}

    def _paths(self, inputs: Inputs) -> Paths:
        """Kernels are compiled only for steps in which every rank has the stage's usual number of rows."""
        usual_rows = self.plan.batch_size * self.stage.views / self.runtime.world_size
        return self.piecewise_paths() if set(inputs.counts) == {usual_rows} else PLAIN

    def _examples(self) -> list[tuple[Inputs, Inputs]]:
        """For each shape that a step can have, such a step of the first epoch and the same one of the second."""
        epoch, reach = self.plan.steps_per_epoch, 2 if self.looks_ahead else 1
        places = sorted({0, max(0, epoch - reach), epoch - 1})  # only an epoch's last batch can be short
        steps = sorted({start + place + ahead for start in (0, epoch) for place in places for ahead in range(reach)})
        fetched = dict(zip(steps, self._inputs(steps), strict=True))

        def example(step: int) -> Inputs:
            return replace(fetched[step], following=fetched[step + 1] if self.looks_ahead else None)

        return list({example(place).shapes: (example(place), example(epoch + place)) for place in places}.values())

    def _effects_of_backward(self, inputs: Inputs, paths: Paths) -> Effects:
        """The losses, gradients and statistics that a step computes on these `paths`. Nothing is changed."""
        engine = self.open_engine()
        with rolled_back(self.method, self.stage, engine) as changes:
            self._seed(inputs)
            losses = self.losses(self.batch(inputs), paths)
            scaled = losses["loss"] * min(engine.loss_scale.value, 256)  # clear of fp16's underflow and overflow
            found = torch.autograd.grad(scaled, list(self.parameters.values()), materialize_grads=True)
            gradients = dict(zip(self.parameters, found, strict=True))
            return {"losses": {"the step": torch.stack(list(losses.values()))}, "gradients": gradients, **changes()}

    def _effects_of_step(self, take_step: Callable[[Inputs], Outcome], inputs: Inputs) -> Effects:
        """All that a whole step computes and changes. The changes are then undone."""
        with rolled_back(self.method, self.stage, self.open_engine()) as changes:
            outcome = take_step(inputs)
            ahead = {"the next step": outcome.next_tensors["frozen"].clone()} if outcome.next_tensors else {}
            return {"losses": {"the step": torch.stack(list(outcome.losses.values()))}, "features": ahead, **changes()}

    def _record_steps(self, engine: Engine) -> bool:
        """Record each shape of step as one graph, and check it on other rows and at another rate. False if that fails.

        NCCL wants all ranks to replay graphs of the same capture. So a graph is chosen by all ranks' row counts, and
        the ranks vote before any of them replays.
        """
        fast_paths, rate = self.runtime.fast_paths, self.stage.schedule.lr
        references: list[Reference] = []

        def work(example: Inputs, tensors: Tensors) -> Outcome:
            return self._train(example.recorded_on(tensors))

        def warm_up() -> None:
            engine.set_rate(rate)
            plain = functools.partial(self._effects_of_step, self._train)
            references.extend(Reference(plain, second, self.runtime.precision) for _, second in self.examples)
            engine.set_rate(rate / 10)
            gc.collect()  # PyTorch: an autograd node that survives from the main stream would be run there
            for first in (self._prepared(first) for first, _ in self.examples):
                self.graphs[first.shapes] = Graph(functools.partial(work, first), first.with_following(), self.device)
                with rolled_back(self.method, self.stage, engine):
                    self.graphs[first.shapes].warm_up()

        def record() -> None:  # after all the warm-ups, which would otherwise need their memory beside the graphs' pool
            pool = torch.cuda.graph_pool_handle()
            with rolled_back(self.method, self.stage, engine):
                for graph in self.graphs.values():
                    graph.record(pool)

        def compare() -> None:
            engine.set_rate(rate)
            replayed = [self._effects_of_step(self._replay, second) for _, second in self.examples]
            for reference, effects in zip(references, replayed, strict=True):
                reference.check(effects)

        trials = (warm_up, True), (record, False), (compare, True)
        return all(fast_paths.attempt(CUDA_GRAPHS, trial, communicates) for trial, communicates in trials)


def _linked(steps: Iterator[Inputs]) -> Iterator[Inputs]:
    for inputs, following in itertools.pairwise(itertools.chain(steps, [None])):
        assert inputs is not None
        inputs.following = following
        yield inputs


def _scalar(name: str, loss: Tensor, batch: Batch) -> Tensor:
    if not loss.dim():
        return loss.float()
    if loss.shape != batch.labels.shape:
        raise ValueError(f"Loss {name!r} should be a scalar or one term per row, not {list(loss.shape)}.")
    return batch.mean(loss)
