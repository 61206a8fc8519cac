"""The optimisers that `train.optimizer` names, the schedule of their rate, and their state in a checkpoint."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.config import Schedule
from harness.config.plugins import failing_line, load_object
from harness.errors import RunError
from sharding.errors import InputError

OptimizerState = dict[str, Tensor]  # "<parameter name>/<kind>" at full size, and scalars: the same at any ZeRO stage
Group = dict[str, Any]  # PyTorch's parameter group. Its "factor" is its rate as a multiple of the schedule's.
MOMENTS = {
    "sgd": ("momentum_buffer",),
    "adam": ("exp_avg", "exp_avg_sq"),
    "adamw": ("exp_avg", "exp_avg_sq"),
    "muon": ("momentum_buffer",),
}
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 3
MUON_OVER_SGD = 0.5  # the ratio of rates that suits both
ADAM_UPDATE_RMS = 0.2  # Liu et al., 2025, "Muon is Scalable for LLM Training"


def learning_rate(schedule: Schedule, step: int, steps_per_epoch: int) -> float:
    epoch, warmup, peak = step / steps_per_epoch, schedule.warmup, schedule.lr
    if epoch < warmup:
        if schedule.warmup_from is not None:
            return schedule.warmup_from + (peak - schedule.warmup_from) * epoch / warmup
        # DER's staircase. A warm-up scaled to a fraction of an epoch climbs by steps instead.
        stair = math.floor(epoch) + 1 if warmup.is_integer() else (step + 1) / steps_per_epoch
        return peak * min(1, stair / warmup)
    if schedule.decay == "milestones":
        return peak * schedule.milestone_factor ** sum(epoch >= milestone for milestone in schedule.milestones)
    if schedule.decay == "quarter-cosine":  # CODA-Prompt's, whose last epoch stops just short of zero
        return peak * math.cos(0.99 * math.pi / 2 * math.floor(epoch) / max(1, schedule.epochs - 1))
    elapsed = max(0, (math.floor(epoch) if schedule.decay == "cosine-by-epoch" else epoch) - warmup)
    if schedule.decay == "linear":
        share = 1 - elapsed / (schedule.epochs - warmup)
    else:
        share = (1 + math.cos(math.pi * elapsed / (schedule.epochs - warmup))) / 2
    return schedule.final_lr + (peak - schedule.final_lr) * share


def orthogonalised(update: Tensor, dtype: torch.dtype) -> Tensor:
    """`update` with its singular values moved towards 1. A convolution counts as one row for each filter."""
    rows = update.movedim(1, -1)  # a view of a channels-last tensor
    matrix = rows.flatten(1)
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = (x / (x.norm() + 1e-7)).to(dtype)
    a, b, c = NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):  # x <- (a + b G + c G²) x
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if is_tall else x).reshape(rows.shape).movedim(-1, 1).to(update.dtype)


class Muon(Optimizer):
    """Muon (Jordan et al., 2024): Nesterov momentum, orthogonalised, for weight matrices. `rest` has the others.

    A group's rate may be a tensor on the device, so a CUDA graph can hold the step.
    """

    def __init__(self, matrices: list[Group], momentum: float, rest: Optimizer | None, dtype: torch.dtype) -> None:
        self.matrices, self.momentum, self.rest, self.dtype = matrices, momentum, rest, dtype
        super().__init__([*matrices, *(rest.param_groups if rest else [])], {})
        if rest:
            rest.state = self.state

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.matrices:
            weights, gradients = group["params"], [weight.grad for weight in group["params"]]
            buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
            torch._foreach_mul_(buffers, self.momentum)
            torch._foreach_add_(buffers, gradients)
            nesterov = torch._foreach_add(gradients, buffers, alpha=self.momentum)
            updates = [orthogonalised(update, self.dtype) for update in nesterov]
            torch._foreach_add_(updates, weights, alpha=group["weight_decay"])
            torch._foreach_mul_(updates, group["lr"])
            torch._foreach_sub_(weights, updates)
        if self.rest:
            self.rest.step()


@dataclass(frozen=True)
class Trained:
    """A stage's parameters, and those of them that the optimiser treats in their own way."""

    parameters: Mapping[str, nn.Parameter]
    no_decay: Collection[nn.Parameter]
    rate_factors: Mapping[nn.Parameter, float]
    matrices: Collection[nn.Parameter]  # Muon's

    def optimizer_name(self, parameter: nn.Parameter, schedule: Schedule) -> str:
        if schedule.optimizer == "muon" and parameter not in self.matrices:
            return schedule.muon_rest
        return schedule.optimizer

    def moments(self, parameter: nn.Parameter, schedule: Schedule) -> tuple[str, ...]:
        """The state that has the parameter's shape. That of a user's optimiser is not known beforehand."""
        return MOMENTS.get(self.optimizer_name(parameter, schedule), ())


def _muon_factor(matrix: Tensor, schedule: Schedule) -> float:
    """Muon's rate as a multiple of the other parameters'. Beside Adam, its updates get the size of Adam's."""
    if schedule.muon_rest == "sgd":
        return schedule.muon_factor * MUON_OVER_SGD
    return schedule.muon_factor * ADAM_UPDATE_RMS * math.sqrt(max(len(matrix), matrix[0].numel()))


def _groups(trained: Trained, schedule: Schedule, optimizer_name: str) -> list[Group]:
    kinds = defaultdict(list)
    for parameter in trained.parameters.values():
        if trained.optimizer_name(parameter, schedule) == optimizer_name:
            factor = trained.rate_factors.get(parameter, 1.0)
            factor *= _muon_factor(parameter, schedule) if optimizer_name == "muon" else 1
            kinds[parameter in trained.no_decay, factor].append(parameter)
    decay = schedule.muon_weight_decay if optimizer_name == "muon" else schedule.weight_decay
    return [
        {"params": own, "lr": factor * schedule.lr, "weight_decay": 0.0 if is_exempt else decay, "factor": factor}
        for (is_exempt, factor), own in sorted(kinds.items())
    ]


def _from_pytorch(name: str, groups: list[Group], schedule: Schedule, capturable: bool) -> Optimizer:
    fused = capturable or None  # False would also rule out the usual multi-tensor kernels
    if name == "sgd":
        nesterov = schedule.nesterov and schedule.momentum > 0
        return torch.optim.SGD(groups, schedule.lr, schedule.momentum, nesterov=nesterov, fused=fused)
    kind = torch.optim.Adam if name == "adam" else torch.optim.AdamW
    return kind(groups, schedule.lr, (schedule.momentum, 0.999), fused=fused, capturable=capturable)


def build_optimizer(trained: Trained, schedule: Schedule, capturable: bool = False, in_bf16: bool = False) -> Optimizer:
    """`in_bf16` lets Muon orthogonalise in that precision."""
    groups = _groups(trained, schedule, schedule.optimizer)
    if schedule.has_own_optimizer:
        optimizer = load_object(schedule.optimizer)(groups, lr=schedule.lr)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"it gives a {type(optimizer).__name__}")
        for group in optimizer.param_groups:  # it may have made groups of its own, at other rates
            group["factor"] = float(group["lr"]) / schedule.lr
        return optimizer
    if schedule.optimizer != "muon":
        return _from_pytorch(schedule.optimizer, groups, schedule, capturable)
    others = _groups(trained, schedule, schedule.muon_rest)
    rest = _from_pytorch(schedule.muon_rest, others, schedule, capturable) if others else None
    if rest and not groups:
        return rest
    return Muon(groups, schedule.muon_momentum, rest, torch.bfloat16 if in_bf16 else torch.float32)


def check_optimizer(trained: Trained, schedule: Schedule, zero_stage: int) -> None:
    """Refuse an optimiser that would fail once training has begun. A user's own takes one step on stand-ins."""
    name = schedule.optimizer
    uses_muon = name == "muon" and any(parameter in trained.matrices for parameter in trained.parameters.values())
    if zero_stage and (uses_muon or schedule.has_own_optimizer):
        raise InputError(
            f"engine.zero_stage={zero_stage} gives each rank a flat slice of the weights, and the optimiser {name} "
            f"{'needs' if uses_muon else 'may need'} whole ones. Use engine.zero_stage=0, which is the same experiment."
        )
    if not schedule.has_own_optimizer:
        return
    load_object(name)
    with torch.random.fork_rng([]):
        stand_ins = {
            key: nn.Parameter(torch.randn([min(n, 3) for n in p.shape])) for key, p in trained.parameters.items()
        }
        try:
            optimizer = build_optimizer(Trained(stand_ins, (), {}, ()), schedule)
            for parameter in stand_ins.values():
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
            own_state(optimizer)
        except Exception as error:
            raise InputError(
                f"The optimiser {name} fails: {error}. It is called as in torch.optim, with parameter groups and `lr`, "
                f"and should give a torch.optim.Optimizer whose step needs no closure.{failing_line(error)}"
            ) from error


def own_state(optimizer: Optimizer) -> OptimizerState:
    """A user's optimiser's `state_dict` without pickling: its tensors, and the rest as the bytes of a JSON text."""
    tensors: OptimizerState = {}

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[name := f"own/{len(tensors)}"] = value.detach()
            return {"tensor": name}
        if isinstance(value, dict):
            return {"dict": [[plain(key), plain(entry)] for key, entry in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [plain(entry) for entry in value]}
        if value is None or isinstance(value, int | float | str):
            return value
        raise RunError(f"the optimiser's state_dict holds a {type(value).__name__}, which a checkpoint cannot store")

    layout = json.dumps(plain(optimizer.state_dict())).encode()
    return tensors | {"own/layout": torch.frombuffer(bytearray(layout), dtype=torch.uint8)}


def load_own_state(optimizer: Optimizer, state: OptimizerState) -> None:
    def restored(tagged: dict[str, Any]) -> Any:
        [(kind, content)] = tagged.items()
        return state[content] if kind == "tensor" else {"dict": dict, "list": list, "tuple": tuple}[kind](content)

    optimizer.load_state_dict(json.loads(bytes(state["own/layout"].tolist()), object_hook=restored))
    for parameter, slots in optimizer.state.items():  # as they were made, since a sum's rounding follows the layout
        for kind, value in slots.items():
            if isinstance(value, Tensor) and value.dim() == 4 and value.shape == parameter.shape:
                slots[kind] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
