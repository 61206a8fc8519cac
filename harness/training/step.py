"""The arithmetic of one training step on this rank: augmentation, frozen features, losses, gradients, the update."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.methods import Batch, Losses, Method, Stage
from harness.methods.lifecycle import apply_transform, named_losses
from harness.training.compilation import kernels_of
from harness.training.engine import Engine
from harness.training.fast_paths import COMPILE, CUDA_GRAPHS, Paths
from harness.training.feed import Feed, Inputs
from harness.training.frozen import Extract
from sharding.randomness import make_key

# A loss that has one of these names is logged as <name>_term.
LOG_FIELDS = ("loss", "task", "stage", "step", "lr", "data_wait", "images_per_second", "seconds_left")
Prepared = dict[str, Tensor]  # a step's tensors on the device, once all is done that does not depend on the weights


def seed_torch(key: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(key)
    if device.type == "cuda":
        torch.cuda.manual_seed(key)


@functools.cache
def _ahead_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _beside(work: Callable[[], Prepared] | None, device: torch.device) -> Iterator[Prepared | None]:
    """Yields the result of `work`. On a GPU it runs beside the block, on another stream, and is ready only after it.

    That stream always waits for the main one first, so it cannot reuse memory that an earlier step is still reading.
    """
    if work is None or device.type != "cuda":
        yield work() if work else None
        return
    main, side = torch.cuda.current_stream(), _ahead_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            prepared = work()
        yield prepared
    finally:
        main.wait_stream(side)


@dataclass
class Outcome:
    batch: Batch
    losses: Losses  # this rank's, still on the device. "loss" is their weighted sum.
    finite: bool  # whether the gradients were usable
    ahead: Prepared | None = None  # for the next step


class Step:
    def __init__(
        self, method: Method, stage: Stage, feed: Feed, extract: Extract | None, teacher: Extract | None
    ) -> None:
        self.method, self.stage, self.feed, self.runtime = method, stage, feed, feed.runtime
        self.extract, self.teacher = extract, teacher

    def is_regular(self, inputs: Inputs) -> bool:
        """Whether every rank has the stage's usual number of rows. Kernels are compiled for that shape alone."""
        return set(inputs.counts) == {self.stage.schedule.batch_size * self.stage.views / self.runtime.world_size}

    def seed(self, inputs: Inputs) -> None:
        """For dropout in a user's backbone."""
        seed_torch(make_key(inputs.key, self.runtime.rank), self.runtime.device)

    def batch(self, inputs: Inputs, tensors: Mapping[str, Tensor] | None = None) -> Batch:
        """`tensors` stand in for the inputs' own, if they are already on the device."""
        if tensors is None:
            tensors = {name: t.to(self.runtime.device, non_blocking=True) for name, t in inputs.tensors.items()}
        batch = self.feed.batch(inputs, tensors, self.method.task.old_classes)
        if "frozen" in tensors:
            batch.frozen = tensors["frozen"].float()
        return batch

    def prepare(self, inputs: Inputs, paths: Paths, tensors: Mapping[str, Tensor] | None = None) -> Prepared:
        """The augmentation and the frozen features. They depend only on the plan, so they can be a step ahead."""
        batch = self.batch(inputs, tensors)
        self.add_frozen_features(batch, paths)
        assert batch.frozen is not None
        return {"images": batch.images, "frozen": batch.frozen, "labels": batch.all_labels}

    def add_frozen_features(self, batch: Batch, paths: Paths) -> None:
        if self.extract and batch.frozen is None:
            batch.frozen = self.extract(batch.images, paths)

    def losses(self, batch: Batch, paths: Paths) -> Losses:
        """The named losses as scalars, and their weighted sum as "loss"."""
        if paths == {COMPILE, CUDA_GRAPHS}:  # the compiler's own graphs may now reuse the last step's memory
            torch.compiler.cudagraph_mark_step_begin()
        if self.teacher:
            batch.teacher = functools.partial(self.teacher, paths=paths)
        apply_transform(self.stage, batch)
        self.add_frozen_features(batch, paths)
        with kernels_of(paths), self.runtime.autocast():
            named = {
                name: _scalar(name, value, batch)
                for name, value in named_losses(self.method, self.stage, batch).items()
            }
            total = torch.stack([self.weight(name) * value for name, value in named.items()]).sum()
        if named.keys() == {"loss"}:
            return {"loss": total}
        return {"loss": total} | {f"{name}_term" if name in LOG_FIELDS else name: term for name, term in named.items()}

    def train(self, engine: Engine, batch: Batch, paths: Paths, ahead: Callable[[], Prepared] | None = None) -> Outcome:
        """`ahead` is done while the gradients are on the wire."""
        losses = engine.forward(lambda: self.losses(batch, paths))
        engine.backward(losses["loss"])
        with _beside(ahead, self.runtime.device) as prepared:
            if self.stage.schedule.has_own_optimizer:  # whatever it draws must be the same on every rank
                seed_torch(make_key(batch.key, "update"), self.runtime.device)
            finite = engine.update()
        return Outcome(batch, {name: value.detach() for name, value in losses.items()}, finite, prepared)

    def weight(self, name: str) -> float:
        return self.stage.weights.get(name, getattr(self.method.settings, f"{name}_weight", 1.0))


def _scalar(name: str, loss: Tensor, batch: Batch) -> Tensor:
    if not loss.dim():
        return loss.float()
    if loss.shape != batch.labels.shape:
        raise ValueError(f"Loss {name!r} should be a scalar or one term per row, not {list(loss.shape)}.")
    return batch.mean(loss)
