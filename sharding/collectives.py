"""Collectives over the ranks. Without a process group, or with one rank, each is the identity.

The differentiable ones follow data parallelism's convention: the objective is the *mean over ranks* of what each rank
calls `backward` on. So a loss built from them, equal on all ranks, gets exactly its single-process gradient.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
_thread = threading.local()


@contextmanager
def alone() -> Iterator[None]:
    """Within it, this thread is rank 0 of 1, so it can call a loss without the other ranks."""
    _thread.alone = True
    try:
        yield
    finally:
        del _thread.alone


def _has_group() -> bool:
    return dist.is_initialized() and (torch.compiler.is_compiling() or not hasattr(_thread, "alone"))


def world_size() -> int:
    return dist.get_world_size() if _has_group() else 1


def rank() -> int:
    return dist.get_rank() if _has_group() else 0


def all_sum(values: Tensor) -> Tensor:
    """The sum over ranks, outside autograd."""
    if world_size() == 1:
        return values.detach()
    total = values.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return all_sum(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return all_sum(grad)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Sequence[int]) -> Tensor:
        ctx.start, ctx.count = sum(counts[: rank()]), len(rows)
        padded = rows.new_zeros(max(1, *counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_sum(grad).narrow(0, ctx.start, ctx.count), None


def exchange_counts(rows: Tensor) -> list[int]:
    """How many rows each rank holds. This waits for the device, so a caller that has the plan uses that instead."""
    counts = torch.zeros(world_size(), dtype=torch.int64, device=rows.device)
    counts[rank()] = len(rows)
    return all_sum(counts).tolist()


def gather(rows: Tensor, counts: Sequence[int] | None = None) -> Tensor:
    """All ranks' rows in rank order. Ranks may hold different numbers, or none. Gradients flow back to their owner."""
    if world_size() == 1:
        return rows
    return _Gather.apply(rows, exchange_counts(rows) if counts is None else counts)


def global_sum(rows: Tensor) -> Tensor:
    """The sum over every rank's rows: [n, ...] -> [...]. Differentiable."""
    total = rows.sum(0)
    return total if world_size() == 1 else _Sum.apply(total)


def global_mean(rows: Tensor) -> Tensor:
    """The mean over every rank's rows, or 0 if no rank has any: [n, ...] -> [...]. Differentiable."""
    count = all_sum(torch.full((), len(rows), device=rows.device))
    return global_sum(rows) / count.clamp(min=1)


def gather_objects(value: T, group: "dist.ProcessGroup | None" = None) -> list[T]:
    """Each rank's `value`, in rank order."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=group)
    return values
