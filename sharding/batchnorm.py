"""BatchNorm over the global batch, on CPU and GPU alike. `torch.nn.SyncBatchNorm` cannot train on a CPU.

We replace the function `F.batch_norm` inside each layer, and not the layer. So a subclass keeps whatever else it does,
such as the activation in timm's `BatchNormAct2d`.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.overrides import TorchFunctionMode

from sharding.collectives import all_sum, rank, world_size

Sum = Callable[[Tensor], Tensor]  # over the ranks that share the statistics


def _moments(x: Tensor, add_up: Sum) -> tuple[Tensor, Tensor, Tensor]:
    """Per-channel mean and biased variance, and the number of values behind each."""
    channels = x.shape[1]
    count = x.numel() // channels
    # float64, because the variance is recovered from a difference of squares. The count travels in the same message,
    # so a layer needs to know nothing about how the batch was divided, and a rank with no rows adds zeros.
    sums = x.new_zeros(3, channels, dtype=torch.float64)
    if count:
        if x.is_cuda:
            var, mean = torch.var_mean(x.float(), [0, *range(2, x.dim())], correction=0)
        else:  # several times as fast on a CPU, but opaque to the compiler
            mean, var = torch.batch_norm_update_stats(x.float(), None, None, 0.0)
        mean = mean.double()
        sums = torch.stack([torch.ones_like(mean), mean, var + mean.square()]) * count
    total, first, second = add_up(sums)
    mean = first / total
    return mean.float(), (second / total - mean.square()).clamp(min=0).float(), total.float()


class _Normalise(torch.autograd.Function):
    """y = (x - mean) / std * weight + bias, differentiated through the global mean and variance."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, moments: Tensor, eps: float, add_up: Sum) -> Tensor:
        ctx.save_for_backward(x, weight, moments)
        ctx.eps, ctx.add_up = eps, add_up
        return F.batch_norm(x, moments[0], moments[1], weight, bias, False, 0.0, eps) if len(x) else x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None, None]:
        x, weight, (mean, var, count) = ctx.saved_tensors
        inverse_std = (var + ctx.eps).rsqrt()
        if len(x):  # the gradients with the statistics held fixed
            grad_x, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
                grad, x, weight, mean, var, mean, inverse_std, False, ctx.eps, [True, True, True]
            )
        else:
            grad_x, grad_weight, grad_bias = grad.clone(), torch.zeros_like(weight), torch.zeros_like(weight)
        sums = ctx.add_up(torch.stack([grad_weight, grad_bias]))
        through_var, through_mean = sums * (weight * inverse_std / -count)
        if len(x):  # normalised x * through_var + through_mean, by the one kernel that is fast at this broadcast
            grad_x += F.batch_norm(x, mean, var, through_var, through_mean, False, 0.0, ctx.eps)
        return grad_x, grad_weight, grad_bias, None, None, None


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous(memory_format=torch.channels_last) else x.contiguous()


class _Fused(torch.autograd.Function):
    """The same with the CUDA kernels of `SyncBatchNorm`, whose own function waits for the device in every layer."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, means: Tensor, variances: Tensor, momentum: float, eps: float
    ) -> Tensor:
        x, channels = _dense(x), x.shape[1]
        count = x.numel() // channels
        # The kernel that combines the ranks divides by each one's inverse deviation, and by the count so far. So a
        # rank with no rows sends ones, and a count that is next to nothing.
        own = torch.batch_norm_stats(x, eps) if count else (torch.zeros_like(means), torch.ones_like(means))
        table = means.new_zeros(world_size(), 2 * channels + 1)
        torch.cat([*own, means.new_full((1,), count or 1e-20)], out=table[rank()])
        dist.all_reduce(table)
        rank_means, rank_inverse_stds, counts = table[:, :channels], table[:, channels:-1], table[:, -1]
        # One value in the whole batch has no unbiased variance. Only ranks with at most one can be in such a batch.
        after_one_value = variances * (1 - momentum) if count <= 1 else None
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            x, rank_means, rank_inverse_stds, means, variances, momentum, eps, counts
        )
        if after_one_value is not None:
            variances.copy_(torch.where(counts.sum() > 1, variances, after_one_value))
        ctx.save_for_backward(x, weight, mean, inverse_std, counts.int())
        return torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, eps) if count else x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std, counts = ctx.saved_tensors
        given = _dense(grad), x, mean, inverse_std, weight
        if len(x):
            *own, grad_weight, grad_bias = torch.batch_norm_backward_reduce(*given, True, True, True)
        else:
            *own, grad_weight, grad_bias = (torch.zeros_like(mean) for _ in range(4))
        sums = torch.stack(own)
        dist.all_reduce(sums)
        grad_x = torch.batch_norm_backward_elemt(*given, sums[0], sums[1], counts) if len(x) else grad
        return grad_x, grad_weight, grad_bias, None, None, None, None


class _OwnBatchNorm(TorchFunctionMode):
    def __init__(self, across_ranks: bool) -> None:
        super().__init__()
        self.across_ranks = across_ranks

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.batch_norm if function is F.batch_norm else function)(*args, **(kwargs or {}))

    def batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """`F.batch_norm`, which in training makes one all-reduce forward and one backward."""
        if not training:
            return F.batch_norm(x, running_mean, running_var, weight, bias, False, momentum, eps)
        weight = torch.ones(x.shape[1], device=x.device) if weight is None else weight
        bias = torch.zeros(x.shape[1], device=x.device) if bias is None else bias
        # The compiler cannot trace the fused kernels, and fuses the plain operations itself.
        if self.across_ranks and x.is_cuda and running_mean is not None and not torch.compiler.is_compiling():
            return _Fused.apply(x, weight, bias, running_mean, running_var, momentum, eps)
        add_up = all_sum if self.across_ranks else torch.detach
        with torch.no_grad():
            mean, var, count = _moments(x, add_up)
            if running_mean is not None and running_var is not None:
                running_mean += momentum * (mean - running_mean)
                running_var += momentum * (var * count / (count - 1).clamp(min=1) - running_var)
        return _Normalise.apply(x, weight, bias, torch.stack([mean, var, count]), eps, add_up)


@functools.cache  # one class for all layers of a kind, so that they share compiled graphs
def _adapted(kind: Any, across_ranks: bool) -> type[BatchNorm]:
    usual: Callable[..., Any] = BatchNorm.forward if kind is nn.SyncBatchNorm else kind.forward

    def forward(layer: BatchNorm, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not across_ranks and x.numel() != x.shape[1]:
            return usual(layer, x, *args, **kwargs)
        with _OwnBatchNorm(across_ranks):
            return usual(layer, x, *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward})


@contextmanager
def adapted_batch_norm(layer: BatchNorm, across_ranks: bool) -> Iterator[None]:
    """For a while, let `layer` take a batch of any size, and with `across_ranks` use the global batch's statistics.

    PyTorch's own refuses one value per channel, which a last batch of one image has on a 1 × 1 map.
    """
    kind: Any = type(layer)
    layer.__class__ = _adapted(kind, across_ranks)
    try:
        yield
    finally:
        layer.__class__ = kind
