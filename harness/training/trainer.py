"""The training loop. Every stage of every method runs through it."""

import functools
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from harness.errors import RunError
from harness.methods import Batch, Losses, Method, Stage
from harness.training.bank import ViewBank, bank_folder
from harness.training.control import Control
from harness.training.engine import Engine, OptimizerState
from harness.training.feed import Feed
from harness.training.frozen import FrozenPath
from harness.training.modes import trained_parameters, training_mode
from harness.training.schedule import learning_rate
from harness.training.watch import LossWatch
from sharding.plan import Draw, Plan
from sharding.randomness import make_key


def stage_plan(stage: Stage, key: int) -> Plan:
    schedule = stage.schedule
    return Plan(
        stage.samples,
        key,
        schedule.batch_size,
        schedule.epochs,
        stage.views,
        drop_last=schedule.drop_last,
        repeats=stage.repeats,
        fixed_views=stage.view_bank,
    )


def seed_torch(key: int, device: torch.device | None = None) -> None:
    torch.default_generator.manual_seed(key)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(key)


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
        self.plan, self.done = stage_plan(stage, key), done
        self.parameters = trained_parameters(method, stage)
        self.extract = frozen_path.features(stage.frozen) if stage.frozen else None
        self.teacher = None if stage.teacher is None else frozen_path.teacher(stage.teacher)
        self.watch = LossWatch(f"task {method.task.index}, stage {stage.name}", self.runtime.device)
        self.bank: ViewBank | None = None
        self.engine: Engine | None = None
        self.carried = optimizer_state or {}

    def optimizer_state(self) -> OptimizerState:
        return self.carried if self.engine is None else self.engine.state()

    def fill_bank(self) -> None:
        if self.stage.view_bank and self.extract and self.done < self.plan.steps:
            size = self.config.data.image_size
            width = self.extract(torch.zeros(1, 3, size, size, device=self.runtime.device)).shape[1]
            self.bank = ViewBank(self.plan, width, bank_folder(self.config.engine.bank_dir), self.control)
            self.bank.fill(self.feed, self.extract, self.stage.randaugment)

    def run(self, steps_before: int, report: Callable[[Batch, dict[str, Any] | None], None]) -> None:
        """`report` hears of every step, with a line for the log on some. `steps_before` counts earlier stages'."""
        plan, watch = self.plan, self.watch
        events = {round(epoch * plan.steps_per_epoch): event for epoch, event in self.stage.events.items()}
        with self.session() as batches:
            for draw, batch in batches:
                if self.done in events:
                    self._apply(events[self.done])
                lr = learning_rate(self.stage.schedule, self.done, plan.steps_per_epoch)
                losses, finite = self.step(draw, batch, lr)
                self.done += 1
                step, line = steps_before + self.done, None
                watch.record(step, losses["loss"], finite)
                if step % self.config.train.log_every == 0 or self.done == plan.steps:
                    values = watch.read(step, losses)
                    line = {"stage": self.stage.name, "step": step, **values, "lr": lr}
                    if self.done > max(20, plan.steps // 4) and self.runtime.rank == 0:
                        watch.compare_with_chance(step, values, batch.chance)
                report(batch, line)
                self.control.after_step()
        watch.check(steps_before + self.done, self.parameters.values())
        if self.config.model.batch_norm == "per-rank":  # from here on there is one model: rank 0's
            for buffer in self.method.buffers():
                dist.broadcast(buffer, 0)

    @contextmanager
    def session(self) -> Iterator[Generator[tuple[Draw, Batch], None, None]]:
        """The modules in training mode, and the batches that remain."""
        with ExitStack() as stack:
            stack.enter_context(training_mode(self.method, self.stage, self.runtime))
            stack.callback(self._close_engine)
            batches = self.feed.batches(self.plan, self.done, self.method.task.old_classes, self.stage.randaugment)
            try:
                yield stack.enter_context(closing(batches))
            except torch.OutOfMemoryError as error:
                raise RunError(self._out_of_memory()) from error

    def step(self, draw: Draw, batch: Batch, lr: float) -> tuple[Losses, bool]:
        """The step's losses on this rank, still on the device, and whether its gradients were usable."""
        engine = self.open_engine()
        # Compiled graphs are built for one shape. An epoch's short last batch runs eagerly, on all ranks alike.
        regular = set(batch.counts) == {self.plan.batch_size * self.plan.views / self.runtime.world_size}
        seed_torch(make_key(batch.key, self.runtime.rank), self.runtime.device)  # for dropout in a user's backbone
        if self.runtime.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        self.attach_frozen(draw, batch, regular)
        with torch.compiler.set_stance("force_eager") if self.runtime.compiled and not regular else nullcontext():
            losses = engine.forward(batch, self.stage.losses, self.weight)
            engine.backward(losses["loss"])
        return {name: value.detach() for name, value in losses.items()}, engine.step(lr)

    def attach_frozen(self, draw: Draw, batch: Batch, regular: bool) -> None:
        if self.extract:
            batch.frozen = self.bank.lookup(draw) if self.bank else self.extract(batch.images, regular)
        if self.teacher:
            batch.teacher = functools.partial(self.teacher, regular=regular)

    def open_engine(self) -> Engine:
        if self.engine is None:
            stage, zero_stage = self.stage, self.config.engine.zero_stage
            self.engine = Engine(
                self.parameters, stage.no_decay, stage.schedule, self.runtime, zero_stage, self.carried
            )
            self.carried = {}
        return self.engine

    def _close_engine(self) -> None:
        if self.engine is not None:
            self.engine.close()
            self.engine = None

    def _apply(self, event: Callable[[], None]) -> None:
        """ZeRO would overwrite an edit of the weights, so it is made between two engines. Momentum carries over."""
        self.carried = self.optimizer_state()
        self._close_engine()
        seed_torch(make_key(self.plan.key, "event", self.done), self.runtime.device)
        with torch.no_grad():
            event()

    def weight(self, name: str) -> float:
        return self.stage.weights.get(name, getattr(self.method.settings, f"{name}_weight", 1.0))

    def _out_of_memory(self) -> str:
        ranks = self.runtime.world_size
        recompute = "" if self.config.engine.recompute else "add engine.recompute=true, or "
        return (
            f"A global batch of {self.plan.batch_size} does not fit on {ranks} GPU(s). The experiment stays the same "
            f"if you {recompute}use {2 * ranks} GPUs or more; run it again in the same folder to continue."
        )
