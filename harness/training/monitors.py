"""Observers of the loop: losses that are not finite, a stage that has learned nothing, and waiting for data.

None of them makes a step wait for the device.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from harness.errors import RunError
from harness.methods import Batch, Losses, Method
from harness.training.distributed import Runtime
from sharding.collectives import all_sum, gather, world_size

NEVER = 1 << 62
LAST_STEPS = 20
NEAR_CHANCE = 0.95
# Of the most that a contrastive loss can fall, which is the labels' entropy. With two classes it falls little and late.
COLLAPSED = 0.0005


class LossWatch:
    """Notes on the device the first step whose loss or gradients are not finite."""

    def __init__(self, place: str, device: torch.device) -> None:
        self.place = place
        self.first_bad = torch.full((1,), NEVER, device=device)

    def record(self, step: int, loss: Tensor, gradients_finite: bool) -> None:
        bad = self.first_bad.clamp(max=step)
        self.first_bad = torch.where(loss.detach().isfinite(), self.first_bad, bad) if gradients_finite else bad

    def check(self, step: int, weights: Iterable[Tensor] = ()) -> None:
        """Raise on every rank if any has seen a non-finite value. This waits for the device."""
        for tensor in weights:
            self.record(step, tensor.detach().sum(), True)
        first = int(gather(self.first_bad, [1] * world_size()).min())
        if first < NEVER:
            error = RunError(
                f"The loss or its gradient is not finite at step {first} ({self.place}). "
                "Lower train.lr or the loss weights, and start again in a new folder."
            )
            error.on_every_rank = True  # type: ignore[attr-defined]
            raise error

    def read(self, step: int, losses: Losses) -> dict[str, float]:
        """The losses of the global batch."""
        self.check(step)
        means = all_sum(torch.stack(list(losses.values()))) / world_size()
        return dict(zip(losses, means.tolist(), strict=True))


def _entropy(shares: NDArray[np.float64]) -> float:
    return float(-(shares[shares > 0] * np.log(shares[shares > 0])).sum())


class ChanceCheck:
    """Notices a stage that has learned nothing, by the means of its last steps. One batch can be lucky or hard."""

    def __init__(self, labels: NDArray[np.integer], steps: int, method: type[Method]) -> None:
        shares = np.bincount(labels) / len(labels)
        # What a model scores that knows only how common each class is.
        self.entropy = _entropy(shares)
        binary = (self.entropy + _entropy(1 - shares)) / len(shares)
        self.levels = dict.fromkeys(method.cross_entropies, self.entropy)
        self.levels |= dict.fromkeys(method.binary_cross_entropies, binary)
        self.steps, self.first = steps, steps - max(1, min(LAST_STEPS, steps // 4))
        self.sums: dict[str, Tensor] = {}  # of a loss less its chance value, over the rows
        self.rows = 0

    def record(self, step: int, batch: Batch, losses: Losses) -> None:
        """Add the losses of `step`, which counts from 0 in the stage, if it is among the last."""
        if step < self.first:
            return
        self.levels |= {name: float(level) for name, level in batch.chance.items() if name in self.levels}
        rows, levels = sum(batch.counts), self.levels | batch.chance
        self.rows += rows
        for name, loss in losses.items():
            if name in levels:
                self.sums[name] = self.sums.get(name, 0) + rows * (loss - levels[name])

    def findings(self) -> list[str]:
        """A sentence for each loss that has stayed at chance. Every rank must call it."""
        if not self.sums or not self.entropy:
            return []
        gaps = (all_sum(torch.stack(list(self.sums.values()))) / world_size() / self.rows).tolist()
        found = []
        for name, gap in zip(self.sums, gaps, strict=True):
            if name in self.levels and self.levels[name] + gap > NEAR_CHANCE * self.levels[name]:
                found.append(
                    f"ended with {name} at {self.levels[name] + gap:.3f} after {self.steps:,} steps, and guessing "
                    f"gives {self.levels[name]:.3f}. It has learned next to nothing."
                )
            elif name not in self.levels and abs(gap) < COLLAPSED * self.entropy:
                found.append(f"ended with {name} stuck at its chance value, so its projections tell no images apart.")
        return found


class DataWait:
    """Measures the share of a stage's time in which the device waits for data.

    The host may wait for the loader while a GPU is still busy, which costs nothing. So there we take the time between
    two events in the GPU's queue. It is zero unless the queue ran empty.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.seconds = runtime, 0.0
        self.started_at: float | None = None
        self.events: list[tuple[Any, Any]] = []

    def start(self) -> None:
        """Start the clock, once. Call it after a stage's first step, which waits for start-up."""
        if self.started_at is None:
            self.started_at = time.perf_counter()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        if self.started_at is None:
            yield
        elif self.runtime.device.type == "cuda":
            before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            before.record()
            yield
            after.record()
            self.events.append((before, after))
        else:
            began = time.perf_counter()
            yield
            self.seconds += time.perf_counter() - began

    def share(self) -> float:
        """The largest of any rank, since the others wait for that one. All call it, once the device has caught up."""
        assert self.started_at is not None
        self.seconds += sum(before.elapsed_time(after) for before, after in self.events) / 1000
        self.events.clear()
        share = torch.tensor(min(1.0, self.seconds / (time.perf_counter() - self.started_at)))
        if self.runtime.world_size > 1:
            dist.all_reduce(share, dist.ReduceOp.MAX, group=self.runtime.host_group)
        return round(share.item(), 4)
