"""Averaging the gradients over the ranks, where ZeRO does not."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.errors import RunError
from harness.training.distributed import Runtime

EARLY_BUCKET_BYTES = 8 << 20  # gradients that leave during the backward pass wait until they are this many


class _Bucket:
    """Some parameters' gradients in one flat tensor, each laid out as its parameter is."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.parameters, sizes = parameters, [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_empty(sum(sizes))
        self.views = [
            part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for part, parameter in zip(self.flat.split(sizes), parameters, strict=True)
        ]

    @torch.no_grad()
    def send(self, group: dist.ProcessGroup | None) -> dist.Work:
        torch._foreach_copy_(self.views, [cast(Tensor, parameter.grad) for parameter in self.parameters])
        for parameter, view in zip(self.parameters, self.views, strict=True):
            parameter.grad = view
        return dist.all_reduce(self.flat, group=group, async_op=True)


class GradientExchange:
    """Averages the gradients over the ranks while other work goes on. Without ZeRO, DeepSpeed could only wait for that.

    They leave in one message after the backward pass. On a CPU, where nothing runs beside that pass, `early` ones
    leave in buckets during it. Those take the hosts' gloo group, so that BatchNorm's sums do not queue behind them.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], runtime: Runtime, early: bool) -> None:
        self.parameters, self.early, self.ranks = parameters, early, runtime.world_size
        self.group = runtime.host_group if early else None
        self.sent: list[dist.Work] = []
        parts: list[list[nn.Parameter]] = []
        for parameter in reversed(parameters if self.ranks > 1 else []):  # about the order of a backward pass
            is_full = early and parts and sum(own.nbytes for own in parts[-1]) >= EARLY_BUCKET_BYTES
            if not parts or is_full or parameter.dtype != parts[-1][0].dtype:
                parts.append([])
            parts[-1].append(parameter)
        self.buckets = [_Bucket(part) for part in parts]

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Around a backward pass. Every rank sends the same buckets in the same order, whatever its pass reached."""
        awaited = [set(bucket.parameters) for bucket in self.buckets if self.early]
        self.sent = []

        def arrived(index: int, parameter: nn.Parameter) -> None:
            if index < len(self.sent):
                raise RunError(
                    "A gradient grew after it was sent to the other ranks, as with checkpoint(use_reentrant=True). "
                    "Set engine.overlap=false."
                )
            awaited[index].discard(parameter)
            while len(self.sent) < len(self.buckets) and not awaited[len(self.sent)]:
                self.sent.append(self.buckets[len(self.sent)].send(self.group))

        with ExitStack() as hooks:
            for index, parameters in enumerate(awaited):
                for parameter in parameters:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(functools.partial(arrived, index)))
            yield
        for parameter in self.parameters:
            if parameter.grad is None:  # so that one that the loss did not reach decays alike on any number of ranks
                parameter.grad = torch.zeros_like(parameter)
        self.sent += [bucket.send(self.group) for bucket in self.buckets[len(self.sent) :]]

    def finish(self) -> None:
        """After this, each parameter's gradient is the mean. On a GPU only the stream waits, and not the host."""
        for bucket, work in zip(self.buckets, self.sent, strict=False):
            work.wait()
            bucket.flat.mul_(1 / self.ranks)
        self.sent = []
