"""The DeepSpeed adapter: one engine optimises one stage. Nothing else imports DeepSpeed."""

import functools
import logging
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.config import Schedule
from harness.methods import Losses
from harness.training.gradients import GradientExchange
from harness.training.groups import gradient_group
from harness.training.optimizers import OptimizerState, Trained, build_optimizer, load_own_state, own_state
from harness.training.runtime import Runtime

BUCKET = 1 << 24  # elements; DeepSpeed's default allocates 2 GB
OVERLAPPED_BUCKET = 1 << 22  # a ResNet-18 must fill several, or none could leave before the backward pass ends
FIRST_SCALE, LEAST_SCALE, STEPS_TO_DOUBLE = 2.0**14, 2.0**-4, 2000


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
    """For fp16. DeepSpeed's own never hears of a step that ZeRO skips, and cannot be moved between ZeRO stages."""

    value: float = 1.0
    steps: int = 0  # that have succeeded at this value

    def adapt(self, step_applied: bool) -> None:
        self.steps += 1
        if not step_applied:
            self.value, self.steps = self.value / 2, 0
        elif self.steps == STEPS_TO_DOUBLE:
            self.value, self.steps = self.value * 2, 0


class Engine:
    """Weights must be loaded before an engine is made, and edited only after it is closed: ZeRO keeps its own copy.

    A `capturable` one has a fused optimiser that reads its rate on the device, so a CUDA graph can hold its update.
    With `overlap`, the gradients travel between the ranks during the backward pass and until `update`.
    """

    def __init__(
        self,
        trained: Trained,
        schedule: Schedule,
        runtime: Runtime,
        zero_stage: int,
        state: OptimizerState | None = None,
        capturable: bool = False,
        overlap: bool = False,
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
                    "reduce_bucket_size": OVERLAPPED_BUCKET if zero_overlaps else BUCKET,
                    "allgather_bucket_size": BUCKET,
                },
                "timers": {"throughput": {"enabled": False}},  # they synchronise with the GPU
            },
        )
        if runtime.tuned and not zero_stage:  # `initialize` cannot take channels-last, and ZeRO's flat buffer never
            for parameter in parameters.values():
                if parameter.dim() == 4:
                    parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        self.exchange: GradientExchange | None = None
        if overlap and not zero_stage:
            self.exchange = GradientExchange(list(parameters.values()), gradient_group())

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
        """`compute` gives named losses, of which "loss" is optimised."""
        losses: Losses = {}

        def total() -> Tensor:
            losses.update(compute())
            return losses["loss"]

        losses["loss"] = self.engine(total)
        return losses

    def backward(self, loss: Tensor) -> None:
        """The gradients are averaged over the ranks by the time that `update` or `gradient` reads them."""
        loss = loss * self.loss_scale.value if self.scaled else loss
        if self.exchange:
            with self.engine.no_sync(), self.exchange.sending():
                self.engine.backward(loss)
            return
        if self.zero_stage or self.runtime.world_size > 1:
            self.engine.backward(loss)
            return
        with self.engine.no_sync():  # it would copy every gradient twice, for an all-reduce with nobody
            self.engine.backward(loss)
        for parameter in self.parameters.values():  # as that all-reduce does, so that unused ones decay alike
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def update(self) -> bool:
        """Change the weights. False means non-finite gradients that no smaller loss scale can explain."""
        applied = self._step_under_zero() if self.zero_stage else self._step_on_whole_gradients()
        self.updates += applied
        if not self.scaled:
            return applied
        self.loss_scale.adapt(applied)
        return self.loss_scale.value >= LEAST_SCALE

    def _step_under_zero(self) -> bool:
        self.engine.step()
        return self.engine.was_step_applied()  # ZeRO skips a step with non-finite gradients, in silence

    def _step_on_whole_gradients(self) -> bool:
        if self.exchange:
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
        if self.exchange:
            self.exchange.finish()
        return self.deepspeed.utils.safe_get_full_grad(self.parameters[name])

    def state_tensors(self) -> list[Tensor]:
        """This rank's optimiser state, as it is held."""
        held = (value for slots in self.optimizer.state.values() for value in slots.values())
        return [value for value in held if isinstance(value, Tensor)]

    def state(self) -> OptimizerState:
        """Every rank must call it, before `close`."""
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
