"""The DeepSpeed adapter: one engine optimises one stage. Nothing else imports DeepSpeed."""

import functools
import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.config import Schedule
from harness.methods import Batch, Losses
from harness.training.runtime import Runtime

OptimizerState = dict[str, Tensor]  # "<parameter name>/<kind>" at full size, and scalars: the same at any ZeRO stage
BUCKET = 1 << 24  # elements; DeepSpeed's default allocates 2 GB
MOMENTS = {"sgd": ("momentum_buffer",), "adamw": ("exp_avg", "exp_avg_sq")}
FIRST_SCALE, STEPS_TO_DOUBLE = 2.0**14, 2000


@functools.cache
def _deepspeed(device_type: str) -> ModuleType:
    os.environ["DS_ACCELERATOR"] = device_type
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.all_gather_into_tensor` is deprecated")  # ZeRO's call
    # On a CPU it would spend minutes compiling this op, or fail for want of a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # Its own clone of the world group would wait half an hour for a dead rank, whatever our timeout.
    deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD
    return deepspeed


class _Objective(nn.Module):
    """The only parameters that the engine sees. Autocast starts in here, as the engine switches an outer one off."""

    def __init__(self, parameters: Sequence[nn.Parameter], runtime: Runtime) -> None:
        super().__init__()
        self.trained, self.runtime = nn.ParameterList(parameters), runtime

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        with self.runtime.autocast():
            return compute()


class Engine:
    """Weights must be loaded before an engine is made, and edited only after it is closed: ZeRO keeps its own copy."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        no_decay: Sequence[nn.Parameter],
        schedule: Schedule,
        runtime: Runtime,
        zero_stage: int,
        state: OptimizerState | None = None,
    ) -> None:
        self.parameters, self.zero_stage, self.runtime = dict(parameters), zero_stage, runtime
        self.moments = MOMENTS[schedule.optimizer]
        self.deepspeed = _deepspeed(runtime.device.type)
        self.optimizer = self._optimizer(schedule, no_decay)
        self.engine, *_ = self.deepspeed.initialize(
            model=_Objective(list(parameters.values()), runtime),
            optimizer=self.optimizer,
            config={
                "train_micro_batch_size_per_gpu": 1,  # only for its throughput log; the plan sets the real rows
                "gradient_clipping": schedule.clip,  # the default is 1.0, not off
                "zero_allow_untested_optimizer": True,
                "zero_optimization": {
                    "stage": zero_stage,
                    "reduce_bucket_size": BUCKET,
                    "allgather_bucket_size": BUCKET,
                },
                "timers": {"throughput": {"enabled": False}},  # they synchronise with the GPU
            },
        )
        if runtime.tuned and not zero_stage:  # `initialize` cannot take channels-last, and ZeRO's flat buffer never
            for parameter in parameters.values():
                if parameter.dim() == 4:
                    parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)

        # ZeRO links every group's state to its parameters once the first group has stepped, so all must exist by then.
        for tensor in (tensor for group in self.optimizer.param_groups for tensor in group["params"]):
            self.optimizer.state[tensor] = {kind: torch.zeros_like(tensor) for kind in self.moments}
            self.optimizer.state[tensor] |= {"step": torch.tensor(0.0)} if schedule.optimizer == "adamw" else {}

        # DeepSpeed's autocast scaler never hears of a step that ZeRO skips, and its scale cannot be moved between ZeRO
        # stages. So we scale the loss ourselves, and unscale each gradient before the engine sees it.
        self.scaled = runtime.precision == "fp16"
        self.scale, self.steps_at_scale, self.updates = FIRST_SCALE if self.scaled else 1.0, 0, 0
        self.hooks = [p.register_hook(lambda grad: grad / self.scale) for p in parameters.values() if self.scaled]
        if state:
            self._load(state)

    def _optimizer(self, schedule: Schedule, no_decay: Sequence[nn.Parameter]) -> torch.optim.Optimizer:
        exempt, parameters = set(no_decay), self.parameters.values()
        groups: list[dict[str, Any]] = [
            {"params": [p for p in parameters if p not in exempt], "weight_decay": schedule.weight_decay},
            {"params": [p for p in parameters if p in exempt], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        if schedule.optimizer == "sgd":
            return torch.optim.SGD(groups, schedule.lr, schedule.momentum)
        return torch.optim.AdamW(groups, schedule.lr, (schedule.momentum, 0.999))

    def forward(self, batch: Batch, losses: Callable[[Batch], Losses], weight: Callable[[str], float]) -> Losses:
        """The named losses as scalars, and their weighted sum as "loss"."""
        named: Losses = {}

        def total() -> Tensor:
            for name, value in losses(batch).items():
                if value.dim() and value.shape != batch.labels.shape:
                    raise ValueError(f"Loss {name!r} should be a scalar or one term per row, not {list(value.shape)}.")
                named[name] = batch.mean(value) if value.dim() else value.float()
            return torch.stack([weight(name) * value for name, value in named.items()]).sum()

        return {"loss": self.engine(total), **named}

    def backward(self, loss: Tensor) -> None:
        """Leaves the gradients averaged over the ranks."""
        self.engine.backward(loss * self.scale if self.scaled else loss)

    def step(self, lr: float) -> bool:
        """Update the weights. False means non-finite gradients that no smaller loss scale can explain."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        if self.scaled and not self.zero_stage and not self._gradients_finite():
            self.engine.zero_grad()
            applied = False
        else:
            self.engine.step()
            applied = self.engine.was_step_applied()  # ZeRO skips a step with non-finite gradients, in silence
        self.updates += applied
        if not self.scaled:
            return applied
        self.steps_at_scale = (self.steps_at_scale + 1) % STEPS_TO_DOUBLE if applied else 0
        self.scale *= 0.5 if not applied else 1 if self.steps_at_scale else 2
        return self.scale >= 2.0**-4

    def _gradients_finite(self) -> bool:
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        return bool(torch.nn.utils.get_total_norm(gradients).isfinite())

    def gradient(self, name: str) -> Tensor:
        """A parameter's full gradient, between `backward` and `step`. Every rank must call it."""
        return self.deepspeed.utils.safe_get_full_grad(self.parameters[name])

    def state(self) -> OptimizerState:
        """Every rank must call it, before `close`."""
        state = {"counters": torch.tensor([self.scale, self.steps_at_scale, self.updates], dtype=torch.float64)}
        for name, parameter in self.parameters.items():
            for kind in self.moments if self.updates else ():
                if self.zero_stage:
                    state[f"{name}/{kind}"] = self.deepspeed.utils.safe_get_full_optimizer_state(parameter, kind)
                else:
                    state[f"{name}/{kind}"] = self.optimizer.state[parameter][kind]
        return state

    def _load(self, state: OptimizerState) -> None:
        scale, steps_at_scale, updates = state["counters"].tolist()
        if updates:
            # ZeRO's state can be set only after a first step, so take one that changes nothing.
            self.backward(self.engine(lambda: torch.stack([p.sum() for p in self.parameters.values()]).sum() * 0))
            self.step(0.0)
            for name, parameter in self.parameters.items():
                for kind in self.moments:
                    value = state[f"{name}/{kind}"].to(parameter.device)
                    if self.zero_stage:
                        self.deepspeed.utils.safe_set_full_optimizer_state(parameter, value, kind)
                    else:
                        self.optimizer.state[parameter][kind].copy_(value)
            for slots in self.optimizer.state.values():
                if "step" in slots:
                    slots["step"].fill_(updates)
        self.scale = scale if self.scaled and scale != 1 else FIRST_SCALE if self.scaled else 1.0
        self.steps_at_scale, self.updates = int(steps_at_scale), int(updates)

    def close(self) -> None:
        """Hand the parameters back as ordinary tensors, not views of one flat buffer with ZeRO's methods attached."""
        self.engine.destroy()
        for hook in self.hooks:
            hook.remove()
        for parameter in self.parameters.values():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
            parameter.grad = None
            vars(parameter).clear()
