"""What a run will cost in GPU memory, disk and arithmetic, worked out from shapes alone."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from harness.config import Config
from harness.methods import Method, Stage
from harness.models.network import Extractor, frozen_parts, parameter_count
from harness.training.modes import recomputed, to_optimise, trained_modules

log = logging.getLogger(__name__)
CUDA_OWN_BYTES = 10**9  # its context and the libraries' workspaces, which no tensor accounts for


@dataclass(frozen=True)
class Pass:
    """One view through one extractor."""

    flops: int = 0  # forward
    kept: int = 0  # bytes that wait for the backward pass
    largest: int = 0  # bytes of the largest activation


def _trace(extractor: nn.Module, image_size: int, value_bytes: int) -> Pass:
    """On tensors that have shapes and no values. Three views less two leaves out what does not grow with the batch."""

    def saved_by(views: int) -> tuple[int, list[int]]:
        saved: dict[torch.UntypedStorage, int] = {}

        def note(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            size = value_bytes if tensor.is_floating_point() else tensor.element_size()
            saved[storage] = storage.nbytes() // tensor.element_size() * size
            return tensor

        with (
            FakeTensorMode(allow_non_fake_inputs=True),
            torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
            FlopCounterMode(display=False) as counter,
        ):
            extractor(torch.empty(views, 3, image_size, image_size))
        return counter.get_total_flops(), list(saved.values())

    (flops, two), (_, three) = saved_by(2), saved_by(3)
    per_view = [more - less for less, more in zip(two, three, strict=True)]
    return Pass(flops // 2, sum(per_view), max(per_view, default=0))


def _extractors(modules: Iterable[nn.Module | None]) -> list[Extractor]:
    parts = (part for module in modules if module is not None for part in module.modules())
    return [part for part in parts if isinstance(part, Extractor)]


def _bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


@dataclass(frozen=True)
class StageMemory:
    task: int
    name: str
    batch_size: int
    fixed_bytes: int  # weights, gradients and the optimiser's state
    image_bytes: int  # for each image of the batch, with all its views
    ahead_bytes: int = 0  # and what several ranks need besides, to prepare the next step on a stream of its own

    def peak(self, ranks: int) -> int:
        """On one rank."""
        image_bytes = self.image_bytes + (self.ahead_bytes if ranks > 1 else 0)
        return self.fixed_bytes + math.ceil(self.batch_size / ranks) * image_bytes


@dataclass
class Costs:
    """`forecast` fills it in as it walks through the tasks."""

    config: Config
    stages: list[StageMemory] = field(default_factory=list)
    trained_flops: int = 0  # of the forward passes alone, here and below
    frozen_flops: int = 0
    untraceable: bool = False  # a backbone's operations depend on its values, so only the disk's figure holds
    _finished_bytes: int = 0
    _partial_bytes: int = 0
    _stored: set[nn.Module] = field(default_factory=set)
    _passes: dict[tuple[type, int], Pass] = field(default_factory=dict)

    @property
    def flops(self) -> int:
        """A backward pass has twice the arithmetic of a forward one."""
        return 3 * self.trained_flops + self.frozen_flops

    @property
    def checkpoint_bytes(self) -> int:
        """Every task's own, and up to three from within a task: the two newest stay while the next is written."""
        return self._finished_bytes + 3 * self._partial_bytes

    @property
    def view_flops(self) -> int:
        return max((found.flops for found in self._passes.values()), default=0)

    def largest_stage(self, ranks: int) -> StageMemory:
        return max(self.stages, key=lambda stage: stage.peak(ranks))

    def add_stage(self, method: Method, stage: Stage) -> None:
        trained = [self._pass(part) for part in trained_modules(stage) if isinstance(part, Extractor)]
        fixed = _extractors([*stage.frozen, stage.teacher])
        frozen = [self._pass(part) for part in fixed]
        plan, views = stage.plan(0), stage.total_views()
        self.trained_flops += views * stage.passes * sum(own.flops for own in trained)
        self.frozen_flops += (stage.view_bank * len(plan.ids) or views) * sum(own.flops for own in frozen)

        optimised = to_optimise(method, stage)
        weights = sum(own.nbytes for own in optimised.parameters.values())
        # A user's optimiser is taken to have two moments, as Adam has.
        moments = sum(
            own.nbytes * (len(optimised.moments(own, stage.schedule)) or 2) for own in optimised.parameters.values()
        )
        self._partial_bytes = max(self._partial_bytes, self._changing_bytes(method) + moments)
        fast_copies = self._value_bytes * sum(map(parameter_count, fixed))
        # A layer holds its input, its output and a shortcut at once. That is the peak where little is kept.
        working = 3 * max((own.largest for own in trained + frozen), default=0)
        activations = max(working, stage.passes * sum(own.kept for own in trained))
        image = 4 * 3 * self.config.data.image_size**2  # in float32
        fixed_bytes = _bytes(method) + fast_copies + weights + moments
        batch_size, image_bytes = min(plan.batch_size, len(plan.ids)), plan.views * (image + activations)
        looks_ahead = self.config.engine.overlap and stage.frozen and not stage.transform
        ahead = plan.views * (image + (0 if stage.view_bank else working)) if looks_ahead else 0
        self.stages.append(StageMemory(method.task.index, stage.name, batch_size, fixed_bytes, image_bytes, ahead))

    def add_checkpoint(self, method: Method) -> None:
        """At a task's end. A frozen module is stored once, and the rest each time."""
        frozen = set(frozen_parts(method).values())
        self._finished_bytes += self._changing_bytes(method) + sum(map(_bytes, frozen - self._stored))
        self._stored = frozen

    def warn_if_too_large(self, device: torch.device, ranks: int) -> None:
        if not self.stages:
            return
        stage, card = self.largest_stage(ranks), torch.cuda.get_device_properties(device)
        room = card.total_memory - CUDA_OWN_BYTES
        if self.untraceable or stage.peak(ranks) <= room:
            return
        enough = next((more for more in range(ranks, stage.batch_size + 1) if stage.peak(more) <= room), None)
        remedies = [f"use {enough} GPUs"] if enough else []
        remedies += [] if self.config.engine.recompute else ["add engine.recompute=true"]
        log.warning(
            f"This run is not expected to fit. Stage {stage.name} of task {stage.task + 1} needs about "
            f"{stage.peak(ranks) / 1e9:.1f} GB on each GPU, and the {card.name} has {card.total_memory / 1e9:.1f} GB. "
            f"The experiment stays the same if you {' or '.join(remedies) or 'move it to a larger GPU'}."
        )

    @property
    def _value_bytes(self) -> int:
        return 4 if self.config.train.precision == "fp32" else 2

    @staticmethod
    def _changing_bytes(method: Method) -> int:
        return _bytes(method) - sum(map(_bytes, frozen_parts(method).values()))

    def _pass(self, extractor: Extractor) -> Pass:
        kind = type(extractor), parameter_count(extractor)
        if kind not in self._passes:
            try:
                self._passes[kind] = self._measure(extractor)
            except Exception:  # whatever a user's backbone raises when it looks for a value
                self._passes[kind], self.untraceable = Pass(), True
        return self._passes[kind]

    def _measure(self, extractor: Extractor) -> Pass:
        whole = _trace(extractor, self.config.data.image_size, self._value_bytes)
        if not self.config.engine.recompute:
            return whole
        with recomputed(extractor) as blocks:
            between_blocks = _trace(extractor, self.config.data.image_size, self._value_bytes).kept
        return Pass(whole.flops, between_blocks + (whole.kept - between_blocks) // len(blocks), whole.largest)
