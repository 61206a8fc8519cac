"""BatchNorm over the global batch, on CPU and GPU alike. `torch.nn.SyncBatchNorm` cannot train on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sharding.collectives import all_sum

PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def _global_moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Per-channel mean and biased variance over all ranks, and the number of values behind each."""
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
    total, first, second = all_sum(sums)
    mean = first / total
    return mean.float(), (second / total - mean.square()).clamp(min=0).float(), total.float()


class _Normalise(torch.autograd.Function):
    """y = (x - mean) / std * weight + bias, differentiated through the global mean and variance."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, moments: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight, moments)
        ctx.eps = eps
        return F.batch_norm(x, moments[0], moments[1], weight, bias, False, 0.0, eps) if len(x) else x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        x, weight, (mean, var, count) = ctx.saved_tensors
        inverse_std = (var + ctx.eps).rsqrt()
        if len(x):  # the gradients with the statistics held fixed
            grad_x, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
                grad, x, weight, mean, var, mean, inverse_std, False, ctx.eps, [True, True, True]
            )
        else:
            grad_x, grad_weight, grad_bias = grad.clone(), torch.zeros_like(weight), torch.zeros_like(weight)
        through_var, through_mean = all_sum(torch.stack([grad_weight, grad_bias])) * (weight * inverse_std / -count)
        if len(x):  # normalised x * through_var + through_mean, by the one kernel that is fast at this broadcast
            grad_x += F.batch_norm(x, mean, var, through_var, through_mean, False, 0.0, ctx.eps)
        return grad_x, grad_weight, grad_bias, None, None


class GlobalBatchNorm(nn.modules.batchnorm._BatchNorm):
    """One all-reduce forward and one backward. The running statistics stay equal on all ranks."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training and self.track_running_stats:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, False, 0.0, self.eps)
        with torch.no_grad():
            mean, var, count = _global_moments(x)
            if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
                self.num_batches_tracked += 1
                momentum = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
                self.running_mean += momentum * (mean - self.running_mean)
                self.running_var += momentum * (var * count / (count - 1).clamp(min=1) - self.running_var)
        weight = torch.ones_like(mean) if self.weight is None else self.weight
        bias = torch.zeros_like(mean) if self.bias is None else self.bias
        return _Normalise.apply(x, weight, bias, torch.stack([mean, var, count]), self.eps)


@contextmanager
def global_batch_norm(module: nn.Module) -> Iterator[None]:
    """Synchronise the BatchNorm layers of `module` for a while. What is saved or handed out stays plain PyTorch."""
    layers = [(layer, type(layer)) for layer in module.modules() if type(layer) in PLAIN]
    for layer, _ in layers:
        layer.__class__ = GlobalBatchNorm
    try:
        yield
    finally:
        for layer, plain in layers:
            layer.__class__ = plain
