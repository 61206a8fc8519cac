"""Linear classifiers that grow with the classes and the features."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def fresh_linear(inputs: int, outputs: int) -> nn.Linear:
    """DER's: no bias, weights N(0, 1 / fan-in)."""
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    return layer


def grown_linear(old: nn.Module | None, inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """PyCIL's: weights U(±√(3 / fan-in)) and a zero bias, with the `old` layer's block copied in."""
    layer = nn.Linear(inputs, outputs, bias)
    with torch.no_grad():
        layer.weight.uniform_(-math.sqrt(3 / inputs), math.sqrt(3 / inputs))
        if bias:
            layer.bias.zero_()
        if isinstance(old, nn.Linear):
            layer.weight[: old.out_features, : old.in_features] = old.weight
            if bias:
                layer.bias[: old.out_features] = old.bias
    return layer


@torch.no_grad()
def align_weights(weight: Tensor, old_classes: int) -> None:
    """Weight aligning: scale the new classes' rows to the old rows' mean norm."""
    norms = weight.norm(dim=1)
    weight[old_classes:] *= norms[:old_classes].mean() / norms[old_classes:].mean()


@torch.enable_grad()
def fit_linear(
    head: nn.Module,
    examples: Callable[[Tensor], Tensor],
    targets: Tensor,
    key: int,
    *,
    epochs: int,
    batch_size: int,
    lr: float,
    momentum: float,
    weight_decay: float,
) -> None:
    """Train a linear layer on features at hand, by SGD with a cosine schedule. `examples` gives a batch's rows."""
    weight, bias = (own.detach().clone().requires_grad_() for own in head.parameters())
    optimizer = torch.optim.SGD([weight, bias], momentum=momentum, weight_decay=weight_decay)
    generator = torch.Generator().manual_seed(key)
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = lr * math.cos(math.pi / 2 * epoch / epochs) ** 2
        for batch in torch.randperm(len(targets), generator=generator).to(targets.device).split(batch_size):
            optimizer.zero_grad()
            F.cross_entropy(F.linear(examples(batch), weight, bias), targets[batch]).backward()
            optimizer.step()
    head.load_state_dict({"weight": weight, "bias": bias})
