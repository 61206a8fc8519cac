"""What a result has cost in memory and in arithmetic, and fitting a run to a budget of either."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from harness.benchmark.protocol import Benchmark
from harness.benchmark.stored import Stored
from harness.config import Config
from harness.methods import Method, Stage
from harness.methods.memory_size import MB, backbone_bytes, fitted_protocol, image_bytes

SMALL_PRODUCT = 1 << 16  # values in its operands


class FlopCount(TorchDispatchMode):
    """Counts products and convolutions by PyTorch's formulas. It gives zeros for the large ones, and so is quick."""

    total = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        formula, kwargs = flop_registry.get(operation._overloadpacket), kwargs or {}
        if formula is None:
            return operation(*args, **kwargs)
        if sum(part.numel() for part in tree_leaves(args) if isinstance(part, Tensor)) <= SMALL_PRODUCT:
            output = operation(*args, **kwargs)
        else:
            shapes = operation(
                *tree_map_only(Tensor, lambda part: torch.empty_like(part, device="meta"), args), **kwargs
            )
            output = tree_map_only(Tensor, lambda part: torch.zeros(part.shape, dtype=part.dtype), shapes)
        self.total += formula(*args, **kwargs, out_val=output)
        return output


@dataclass(frozen=True)
class StagePrice:
    """A stage's arithmetic, in FLOP."""

    per_view: float  # the losses with their teacher, and the backward pass
    frozen_per_view: float
    per_step: float  # whatever does not grow with the batch

    def flops(self, stage: Stage) -> float:
        steps, views = stage.plan(0).steps, stage.total_views()
        frozen_views = stage.view_bank * len(stage.samples) or views
        return steps * self.per_step + views * self.per_view + frozen_views * self.frozen_per_view


def steps_within(budget: float, stages: Sequence[tuple[Stage, StagePrice]]) -> list[int] | None:
    """Lengths in the stages' own proportions that spend the budget to within a step. None if one step each is over."""

    def spent(lengths: list[int]) -> float:
        return sum(price.flops(stage.in_steps(steps)) for (stage, price), steps in zip(stages, lengths, strict=True))

    usual = [stage.plan(0).steps for stage, _ in stages]
    if spent([1] * len(stages)) > budget:
        return None
    if not stages or spent(usual) == spent([2 * steps for steps in usual]):  # no length would spend anything
        return usual
    low, high = 0.0, 1.0
    while spent([max(1, int(high * steps)) for steps in usual]) <= budget:
        high *= 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if spent([max(1, int(middle * n)) for n in usual]) <= budget else (low, middle)
    lengths = [max(1, int(low * steps)) for steps in usual]
    for index in range(len(lengths)):  # several stages may have been about to gain a step at once
        longer = [steps + (place == index) for place, steps in enumerate(lengths)]
        lengths = longer if spent(longer) <= budget else lengths
    return lengths


def memory_price(method: Method, exemplars: int, stored: Stored) -> dict[str, float]:
    """What the method holds between tasks: in full, and by MEMO's count of backbones and images alone."""
    images = exemplars * image_bytes(method.config)
    scored = method.model.state_dict(keep_vars=True)  # it makes the predictions, even if no later task needs it
    state = sum(tensor.nbytes for tensor in {*scored.values(), *method.kept_state().values(), *stored.values()})
    return {
        "exemplars": exemplars,
        "memory_mb": (state + images) / MB,
        "memory_mb_backbones": (backbone_bytes(method) + images) / MB,
    }


def budget_notices(config: Config, benchmark: Benchmark) -> list[str]:
    """What `protocol.budget_mb` has come to."""
    if not (memory := config.protocol.budget_mb and fitted_protocol(config, benchmark.tasks[-1]).memory):
        return []
    notice, images = f"{config.protocol.budget_mb:g} MB hold the network and {memory:,} exemplars.", benchmark.train
    if memory >= sum(map(len, images)):
        notice += f" That is room for all {sum(map(len, images)):,} training images, so the budget limits nothing."
    return [notice]
