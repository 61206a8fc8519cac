"""A stage's optimiser: the rate's schedule, the optimisers that `train.optimizer` names, and DeepSpeed's engine.

Nothing else imports DeepSpeed.
"""

import functools
import json
import logging
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.config import Schedule
from harness.config.plugins import failing_line, load_object
from harness.errors import RunError
from harness.methods import Losses
from harness.training.distributed import Runtime
from harness.training.gradients import GradientExchange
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
ZERO_BUCKET = 1 << 24  # elements; DeepSpeed's default allocates 2 GB
OVERLAPPED_ZERO_BUCKET = 1 << 22  # a ResNet-18 must fill several, or none could leave before the backward pass ends
FIRST_SCALE, LEAST_SCALE, STEPS_TO_DOUBLE = 2.0**14, 2.0**-4, 2000


def learning_rate(schedule: Schedule, step: int, steps_per_epoch: float) -> float:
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


def orthogonalising_flops(matrix: Tensor) -> int:
    short, long = sorted([len(matrix), matrix[0].numel()])
    return NEWTON_SCHULZ_STEPS * (4 * short * short * long + 2 * short**3)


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
    non_negative: Collection[nn.Parameter] = ()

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
    """The optimiser that the schedule names. `in_bf16` lets Muon orthogonalise in that precision."""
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


@functools.cache
def _deepspeed(device_type: str) -> ModuleType:
    os.environ["DS_ACCELERATOR"] = device_type
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # On a CPU it would spend minutes compiling this op, or fail for want of a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # Its own clone of the world group would wait half an hour for a dead rank, whatever our timeout.
    deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD
    return deepspeed


class _Objective(nn.Module):
    """The only parameters that the engine sees. It switches an outer autocast off, so `compute` starts its own."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.trained = nn.ParameterList(parameters)

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


@dataclass
class LossScale:
    """fp16's factor on the loss. DeepSpeed's own misses the steps that ZeRO skips, and is tied to one ZeRO stage."""

    value: float = 1.0
    steps: int = 0  # that have succeeded at this value

    def adapt(self, step_applied: bool) -> None:
        self.steps += 1
        if not step_applied:
            self.value, self.steps = self.value / 2, 0
        elif self.steps == STEPS_TO_DOUBLE:
            self.value, self.steps = self.value * 2, 0


class Engine:
    """Optimises one stage through DeepSpeed. Load weights before it is made, and edit them only after it is closed.

    A `capturable` one has a fused optimiser that reads its rate on the device, so a CUDA graph can hold its update.
    With `overlap`, gradients may leave for the other ranks during the backward pass.
    """

    def __init__(
        self,
        trained: Trained,
        schedule: Schedule,
        runtime: Runtime,
        zero_stage: int,
        state: OptimizerState,
        capturable: bool,
        overlap: bool,
    ) -> None:
        self.trained, self.schedule, self.zero_stage, self.runtime = trained, schedule, zero_stage, runtime
        self.parameters = parameters = trained.parameters
        self.clip, self.updates = schedule.clip, 0
        self.optimizer = build_optimizer(trained, schedule, capturable, runtime.precision == "bf16")
        factors = [group["factor"] for group in self.optimizer.param_groups if capturable]
        self.rates = {factor: torch.full((), factor * schedule.lr, device=runtime.device) for factor in factors}
        self.deepspeed = _deepspeed(runtime.device.type)
        warnings.filterwarnings("ignore", r"`torch\.distributed\.all_gather_into_tensor` is deprecated")  # ZeRO's call
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")  # a graph's warm-up
        zero_overlaps = overlap and zero_stage > 0 and runtime.device.type == "cuda"  # it needs streams
        self.engine, *_ = self.deepspeed.initialize(
            args=SimpleNamespace(device_rank=runtime.device.index or 0),  # or it takes GPU number LOCAL_RANK
            model=_Objective(list(parameters.values())),
            optimizer=self.optimizer,
            config={
                "train_micro_batch_size_per_gpu": 1,  # only for its throughput log; the plan sets the real rows
                "gradient_clipping": schedule.clip if zero_stage else 0.0,  # the default is 1.0, not off
                "zero_allow_untested_optimizer": True,
                "zero_optimization": {
                    "stage": zero_stage,
                    "overlap_comm": zero_overlaps,
                    "reduce_bucket_size": OVERLAPPED_ZERO_BUCKET if zero_overlaps else ZERO_BUCKET,
                    "allgather_bucket_size": ZERO_BUCKET,
                },
                "timers": {"throughput": {"enabled": False}},  # they synchronise with the GPU
            },
        )
        if runtime.tuned and not zero_stage:  # `initialize` cannot take channels-last, and ZeRO's flat buffer never
            for parameter in parameters.values():
                if parameter.dim() == 4:
                    parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        early = overlap and runtime.device.type == "cpu"
        self.exchange = GradientExchange([] if zero_stage else list(parameters.values()), runtime, early)

        # ZeRO links every group's state to its parameters once the first group has stepped, so all must exist by then.
        for tensor in (tensor for group in self.optimizer.param_groups for tensor in group["params"]):
            if moments := trained.moments(tensor, schedule):
                self.optimizer.state[tensor] = {kind: torch.zeros_like(tensor) for kind in moments}
            if "exp_avg" in moments:
                self.optimizer.state[tensor]["step"] = torch.zeros((), device=tensor.device if capturable else "cpu")

        # Each gradient is unscaled before DeepSpeed sees it.
        self.scaled = runtime.precision == "fp16"
        self.loss_scale = LossScale(FIRST_SCALE if self.scaled else 1.0)
        self.hooks = [p.register_hook(self._unscale) for p in parameters.values()] if self.scaled else []
        if state:
            self._load(state)

    def _unscale(self, gradient: Tensor) -> Tensor:
        return gradient / self.loss_scale.value

    def set_rate(self, lr: float) -> None:
        for factor, rate in self.rates.items():
            rate.fill_(factor * lr)
        for group in self.optimizer.param_groups:
            group["lr"] = self.rates.get(group["factor"], group["factor"] * lr)

    def forward(self, compute: Callable[[], Losses]) -> Losses:
        """Run `compute` inside the engine. It gives named losses, of which "loss" is optimised."""
        losses: Losses = {}

        def total() -> Tensor:
            losses.update(compute())
            return losses["loss"]

        losses["loss"] = self.engine(total)
        return losses

    def backward(self, loss: Tensor) -> None:
        """Compute the gradients and send them off. They are the ranks' mean when `update` or `gradient` reads them."""
        with nullcontext() if self.zero_stage else self.engine.no_sync(), self.exchange.sending():
            self.engine.backward(loss * self.loss_scale.value if self.scaled else loss)

    def update(self) -> bool:
        """Change the weights. False means non-finite gradients that no smaller loss scale can explain."""
        applied = self._step_under_zero() if self.zero_stage else self._step_on_whole_gradients()
        self.updates += applied
        for parameter in self.trained.non_negative:
            parameter.data.clamp_(min=0)
            if self.zero_stage:  # the next update starts from ZeRO's own copy
                self.deepspeed.utils.safe_set_full_fp32_param(parameter, parameter.data)
        if not self.scaled:
            return applied
        self.loss_scale.adapt(applied)
        return self.loss_scale.value >= LEAST_SCALE

    def _step_under_zero(self) -> bool:
        self.engine.step()
        return self.engine.was_step_applied()  # ZeRO skips a step with non-finite gradients, in silence

    def _step_on_whole_gradients(self) -> bool:
        self.exchange.finish()
        if self.scaled or self.clip:
            gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
            norm = torch.stack(torch._foreach_norm(gradients)).square().sum().sqrt()
            if self.scaled and not norm.isfinite():
                self.engine.zero_grad()
                return False
            if self.clip:  # DeepSpeed's clipping waits for the device twice, and launches two kernels a parameter
                nn.utils.clip_grads_with_norm_(self.parameters.values(), self.clip, norm)
        self.engine.step()
        return True

    def gradient(self, name: str) -> Tensor:
        """A parameter's full gradient, between `backward` and `update`. Every rank must call it."""
        self.exchange.finish()
        return self.deepspeed.utils.safe_get_full_grad(self.parameters[name])

    def state_tensors(self) -> list[Tensor]:
        """This rank's optimiser state, as it is held."""
        held = (value for slots in self.optimizer.state.values() for value in slots.values())
        return [value for value in held if isinstance(value, Tensor)]

    def state(self) -> OptimizerState:
        """The optimiser's state for a checkpoint. Every rank must call it, before `close`."""
        counters = [self.loss_scale.value, self.loss_scale.steps, self.updates]
        state = {"counters": torch.tensor(counters, dtype=torch.float64)}
        if not self.updates:
            return state
        if self.schedule.has_own_optimizer:
            return state | own_state(self.optimizer)
        for name, parameter in self.parameters.items():
            for kind in self.trained.moments(parameter, self.schedule):
                if self.zero_stage:
                    state[f"{name}/{kind}"] = self.deepspeed.utils.safe_get_full_optimizer_state(parameter, kind)
                else:
                    state[f"{name}/{kind}"] = self.optimizer.state[parameter][kind]
        return state

    def _load(self, state: OptimizerState) -> None:
        scale, steps_at_scale, updates = state["counters"].tolist()
        if updates and self.schedule.has_own_optimizer:
            load_own_state(self.optimizer, state)
        elif updates:
            self._load_moments(state, updates)
        self.updates = int(updates)
        if self.scaled:  # a stored scale of 1 means that the run was at another precision
            self.loss_scale = LossScale(FIRST_SCALE if scale == 1 else scale, int(steps_at_scale))

    def _load_moments(self, state: OptimizerState, updates: float) -> None:
        if self.zero_stage:  # its state can be set only after a first step, so take one that changes nothing
            self.backward(self.engine(lambda: torch.stack([p.sum() for p in self.parameters.values()]).sum() * 0))
            self.set_rate(0.0)
            self.engine.step()
        for name, parameter in self.parameters.items():
            for kind in self.trained.moments(parameter, self.schedule):
                value = state[f"{name}/{kind}"].to(parameter.device)
                if self.zero_stage:
                    self.deepspeed.utils.safe_set_full_optimizer_state(parameter, value, kind)
                else:
                    self.optimizer.state[parameter][kind].copy_(value)
        for slots in self.optimizer.state.values():
            if "step" in slots:
                slots["step"].fill_(updates)

    def close(self) -> None:
        """Hand the parameters back as ordinary tensors, not views of one flat buffer with ZeRO's methods attached."""
        self.engine.destroy()
        for hook in self.hooks:
            hook.remove()
        for parameter in self.parameters.values():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
            parameter.grad = None
            vars(parameter).clear()
