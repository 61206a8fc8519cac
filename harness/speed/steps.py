"""Time one task's full training step: on the tuned path, with a view bank, and as the baseline takes it."""

import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from harness.benchmark.protocol import Benchmark
from harness.config import Config
from harness.methods import Batch, Herd, Method, Stage
from harness.methods.der import DER
from harness.speed import baseline
from harness.speed.meters import alternated, counted_collectives, forward_flops, peak_memory, timed
from harness.speed.workload import main_stage
from harness.storage.checkpoints import Checkpoints
from harness.training.distributed import Control, Runtime
from harness.training.executor import Executor
from harness.training.fast_paths import PLAIN
from harness.training.feed import Inputs
from harness.training.frozen import FrozenPath
from harness.training.int8 import device_takes_int8, stage_takes_int8
from harness.training.trainer import StageTrainer
from sharding.loaders.prefetch import PrefetchingLoader

Figures = dict[str, Any]
LR = 0.01


@dataclass(frozen=True)
class Effort:
    batches: int  # in an epoch
    warm_up: int
    rounds: int
    steps: int  # in a round, between which the host does not wait for the device
    bank_views: int  # the fill's cost for a view, and a lookup's, do not depend on it
    lead_in: int = 0  # steps before those, which use up what our loader has fetched during the other sides' turns


@dataclass
class Side:
    """One way to take a step, ready for its turns."""

    step: Callable[[], object]
    figures: Figures = field(default_factory=dict)
    ours: tuple[StageTrainer, Iterator[Inputs]] | None = None


@dataclass
class StepTimer:
    """The sides of a comparison all exist at once, each with its own model and loader, and take turns."""

    config: Config
    runtime: Runtime
    benchmark: Benchmark
    images: Sequence[Any]  # the training images by sample id, as the baseline takes them
    memory_share: float
    effort: Effort

    @property
    def batch_size(self) -> int:
        return self.config.train.batch_size

    def measure(self, task: int) -> Figures:
        """`task` counts from 1. Task 10 is also compared with task 1, and its bank is filled in every round."""
        method, stage = self._stage(task)
        flops = forward_flops(method.model.get_submodule(f"extractors.{task - 1}"), self.config.data.image_size)
        ways: dict[str, Callable[[ExitStack], Side]] = {"exact": functools.partial(self._ours, method, stage)}
        if task > 1:
            ways["bank"] = lambda stack: self._ours(*self._stage(task, banked=True), stack)
        if task == 10:
            ways["task_1"] = lambda stack: self._ours(*self._stage(1), stack)
        ways["baseline"] = lambda stack: self._baseline(method, stage)

        figures: Figures = {"task": task, "forward_flops": flops}
        with ExitStack() as stack:
            sides = self._warmed_up(ways, stack)
            turns = {name: functools.partial(self._turn, side) for name, side in sides.items()}
            if task == 10:
                turns["fill"] = functools.partial(self._fill, self._trainer(method, self._banked(stage), stack))
            rounds = alternated(turns, self.effort.rounds)
            figures |= {name: self._summary(side, rounds[name]) for name, side in sides.items()}
            figures["exact"]["split"] = self._median_split(sides["exact"])
            del sides, turns
        figures["exact"]["flops_per_second"] = (2 + task) * flops * 2 * figures["exact"]["images_per_second"]
        if task == 10:
            figures["bank"] |= {"fill_seconds_per_view": median(rounds["fill"]), "fill_rounds": rounds["fill"]}
            figures |= self._strategies(stage) | {"outside": self._outside(method, stage)}
        return figures

    def _stage(self, task: int, banked: bool = False) -> tuple[Method, Stage]:
        samples = self.effort.batches * self.batch_size
        method, stage = main_stage(self.config, self.benchmark, task - 1, samples, self.memory_share)
        return method.to(self.runtime.device), self._banked(stage) if banked else stage

    def _banked(self, stage: Stage) -> Stage:
        return dataclasses.replace(stage, view_bank=self.effort.bank_views)

    def _executor(self, method: Method, stage: Stage, stack: ExitStack) -> Executor:
        executor = stack.enter_context(closing(Executor(self.config, self.benchmark, Control(self.runtime))))
        loader = executor.inference.feed.loader
        if self.runtime.device.type == "cuda" and isinstance(loader, PrefetchingLoader):
            loader.options = dataclasses.replace(loader.options, processes_after=0)  # as for all but a run's start
        executor.prefetch(method.task, np.setdiff1d(stage.samples, self.benchmark.train[method.task.index]))
        return executor

    def _trainer(self, method: Method, stage: Stage, stack: ExitStack) -> StageTrainer:
        return self._executor(method, stage, stack).trainer(method, stage, key=0)

    def _ours(self, method: Method, stage: Stage, stack: ExitStack) -> Side:
        trainer = self._trainer(method, stage, stack)
        figures = {"fill_seconds_per_view": self._fill(trainer)} if stage.view_bank else {}
        batches = stack.enter_context(trainer.session())
        return Side(lambda: trainer.step(next(batches), LR), figures, (trainer, batches))

    def _fill(self, trainer: StageTrainer) -> float:
        """Seconds for each view."""
        return timed(self.runtime, trainer.fill_bank) / len(trainer.stage.samples) / trainer.stage.view_bank

    def _warmed_up(self, ways: Mapping[str, Callable[[ExitStack], Side]], stack: ExitStack) -> dict[str, Side]:
        """A side's peak of memory leaves out what the sides before it hold."""
        sides, levels = {}, []
        for name, way in ways.items():
            with peak_memory(self.runtime.device) as peak:
                levels.append(peak())
                side = sides[name] = way(stack)
                side.figures["start_seconds"] = (
                    timed(self.runtime, side.step, self.effort.warm_up) * self.effort.warm_up
                )
                side.figures["peak_bytes"] = peak() - (levels[-1] - levels[0])
        return sides

    def _turn(self, side: Side) -> float:
        for _ in range(self.effort.lead_in if side.ours else 0):
            side.step()
        return timed(self.runtime, side.step, self.effort.steps)

    def _summary(self, side: Side, rounds: list[float]) -> Figures:
        seconds = median(rounds)
        figures = {"seconds": seconds, "images_per_second": self.batch_size / seconds, "rounds": rounds, **side.figures}
        figures["start_seconds"] = max(0, side.figures["start_seconds"] - self.effort.warm_up * seconds)
        return figures | ({"captured": bool(side.ours[0].graphs)} if side.ours else {})

    def _median_split(self, side: Side) -> dict[str, float]:
        assert side.ours is not None
        trainer, batches = side.ours
        next(batches)  # the last step may have prepared this one
        parts = [self._split(trainer, batches) for _ in range(min(self.effort.steps, 5))]
        return {name: median(part[name] for part in parts) for name in parts[0]}

    def _split(self, trainer: StageTrainer, batches: Iterator[Inputs]) -> dict[str, float]:
        """One step taken apart. Each part waits for the device, so on a GPU they add up to more than a step."""
        runtime, engine, paths = self.runtime, trainer.open_engine(), trainer.piecewise_paths()
        fetched: list[Batch] = []
        loading = timed(runtime, lambda: fetched.append(trainer.batch(next(batches))))
        [batch] = fetched
        frozen = timed(runtime, lambda: trainer.add_frozen_features(batch, paths))

        def train() -> None:
            seen = paths if runtime.world_size == 1 else PLAIN  # a compiled graph would hide its collectives
            engine.backward(engine.forward(lambda: trainer.losses(batch, seen))["loss"])

        with counted_collectives(runtime) as calls:
            training = timed(runtime, train)
            in_training = sum(seconds for _, seconds in calls)
            stepping = timed(runtime, engine.update)
        communication = sum(seconds for _, seconds in calls)
        losses = self._contrastive_seconds(trainer.method, batch)
        return {
            "loading": loading,
            "frozen": frozen,
            "training": max(0, training - in_training - losses),
            "losses": losses,
            "communication": communication,
            "engine": stepping - (communication - in_training),
            "collectives": len(calls) if runtime.world_size > 1 else 0,
            "collective_bytes": sum(size for size, _ in calls) if runtime.world_size > 1 else 0,
        }

    def _contrastive_seconds(self, method: Method, batch: Batch) -> float:
        assert isinstance(method, DER)
        new = torch.randn(len(batch.images), method.model.dim, device=self.runtime.device, requires_grad=True)

        def losses() -> None:
            with self.runtime.autocast():
                total = torch.cat(list(method.feature_losses(batch, new, batch.frozen).values())).sum()
            torch.autograd.grad(total, [new, *method.heads.parameters()])

        with counted_collectives(self.runtime) as calls:
            return timed(self.runtime, losses) - sum(seconds for _, seconds in calls)

    def _strategies(self, stage: Stage) -> Figures:
        """The nine frozen extractors, in each of the ways that `engine.frozen` names."""
        runtime, size = self.runtime, self.config.data.image_size
        rows, on_gpu = max(1, 2 * self.batch_size // runtime.world_size), runtime.device.type == "cuda"
        rows = rows if on_gpu else min(rows, 16)
        images = torch.randn(rows, size, size, 3, device=runtime.device).permute(0, 3, 1, 2)
        turns, left_out = {}, {}
        for strategy in ("loop", "streams", "grouped", "cudnn") if on_gpu else ("loop", "grouped"):
            extract = FrozenPath(runtime, strategy).features(stage.frozen)
            once = functools.partial(extract, images, runtime.piecewise_paths)
            try:
                once()
                turns[strategy] = functools.partial(timed, runtime, once, min(self.effort.steps, 3))
            except RuntimeError as error:  # it does not fit, or this cuDNN has no such kernel
                left_out[strategy] = str(error).partition("\n")[0]
        if stage_takes_int8(self.config, stage) and device_takes_int8(self.config, runtime.device):
            once = functools.partial(FrozenPath(runtime).int8_features(stage.frozen, images), images)
            once()
            turns["loop in int8"] = functools.partial(timed, runtime, once)
        rounds = alternated(turns, self.effort.rounds)
        seconds = {strategy: median(values) for strategy, values in rounds.items()}
        return {"frozen_views": rows, "frozen_seconds": seconds, "frozen_rounds": rounds, "frozen_left_out": left_out}

    def _outside(self, method: Method, stage: Stage) -> dict[str, float]:
        """The costs of a run that are not training steps."""
        some = stage.samples[: max(1, len(stage.samples) // 2)]
        with ExitStack() as stack:
            inference = self._executor(method, stage, stack).inference
            inference.exemplars(method, some[:2], 1, 0, Herd())  # starts the loader, and prepares the extractors
            herding = timed(self.runtime, lambda: inference.exemplars(method, some, 20, 0, Herd()))
        momentum = {name: p for name, p in method.named_parameters() if name.startswith("model.extractors.9.")}
        with tempfile.TemporaryDirectory(prefix="cil-bench-") as folder:
            store = Checkpoints(Path(folder))
            saves = [timed(self.runtime, lambda: store.save(9, False, {}, method, momentum)) for _ in range(2)]
        return {"inference_seconds_per_pass": herding / len(some) / 10, "checkpoint_seconds": saves[1]}

    def _baseline(self, method: Method, stage: Stage) -> Side:
        runtime, effort, labels = self.runtime, self.effort, self.benchmark.labels["train"]
        plain = baseline.PlainDER(self.config)
        for old, seen in itertools.pairwise(method.task.bounds[: method.task.index + 2]):
            plain.add_task(old, seen)
        model: torch.nn.Module = plain.to(runtime.device)
        if runtime.world_size > 1:
            model = DistributedDataParallel(model, broadcast_buffers=False)
        # One long epoch, so that its workers never pause.
        own = np.tile(stage.samples, effort.warm_up + effort.rounds * effort.steps)
        views = baseline.Views(
            [self.images[i] for i in own], labels[own].tolist(), baseline.transform(self.config, True), 2
        )
        loader = baseline.data_loader(views, max(1, self.batch_size // runtime.world_size), runtime.workers)
        batches, optimizer = iter(loader), baseline.optimizer_for(plain.parameters(), self.config)
        return Side(lambda: baseline.train_step(model, optimizer, next(batches), runtime.device))
