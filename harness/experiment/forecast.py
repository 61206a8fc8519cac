"""What a run will do, found by walking through its tasks without training. It also finds what would fail later."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import psutil
import torch

from harness.benchmark.memory import first_of_each_class
from harness.benchmark.protocol import Benchmark
from harness.benchmark.stored import Stored
from harness.config import Config
from harness.experiment.costs import Costs
from harness.experiment.price import StagePrice, steps_within
from harness.experiment.probe import LossProbe
from harness.methods import Chunk, Features, Herd, Method, Stage, Task, TaskData
from harness.methods.lifecycle import expand, new_method, phases
from harness.methods.memory_size import BYTES_PER_PARAMETER, exemplar_quota
from harness.methods.phases import Phase
from harness.models.network import Extractor, parameters_in_use
from harness.reuse.choice import classes_of
from harness.reuse.prefix import HERDING, Classes, Position, Step
from harness.training.bank import BYTES_PER_VALUE
from harness.training.int8 import stage_takes_int8
from harness.training.modes import to_optimise, trained_modules
from harness.training.optimizer import check_optimizer
from sharding.errors import InputError

MOST_PHASES = 256  # of a task. A loop that waits for a good score would never end here, where nothing is scored
MOST_PARAMETERS = 4 * 10**9
MOST_IN_FIRST_TASK = 10**9


@dataclass(frozen=True)
class StageForecast:
    task: int
    phase: int
    name: str
    images: int
    epochs: int
    steps: int
    views: int  # over the whole stage
    trained: int  # extractors that learn
    frozen: int  # extractors, and teachers, that only run forward
    bank_views: int
    bank_bytes: int
    takes_int8: bool  # for its frozen extractors, on a device that has it
    classifier_views: int  # of its bank, if it trains only a classifier

    @property
    def work(self) -> float:
        """In forward passes of one extractor. A training pass costs about 3.5."""
        return 3.5 * self.trained * self.views + self.frozen * (self.bank_views or self.views) + 0.01 * self.views


@dataclass(frozen=True)
class Forecast:
    stages: list[StageForecast]
    parameters: list[int]  # at test time, after each task
    outline: list[list[Step]]  # each task's phases
    classes: Classes
    prices: dict[Position, tuple[Stage, StagePrice | None]]
    feature_flops: dict[Position, float]  # of the `Features` phases
    lengths: dict[Position, int]  # in steps, as `protocol.budget_tflop` has set them

    @property
    def tflop(self) -> float | None:
        """All training arithmetic. None if some stage's losses could not be tried."""
        flops = [price.flops(stage) for stage, price in self.prices.values() if price]
        return sum([*flops, *self.feature_flops.values()]) / 1e12 if len(flops) == len(self.prices) else None

    def flops_of(self, at: Position, phase: Phase) -> float | None:
        """Of a phase as it has really come. None for one that was not foreseen."""
        if not isinstance(phase, Stage):
            return self.feature_flops.get(at) if isinstance(phase, Features) else 0
        foreseen, price = self.prices.get(at, (phase, None))
        return price.flops(phase) if price and foreseen.name == phase.name else None

    def within_budget(self, at: Position, stage: Stage) -> Stage:
        if not self.lengths:
            return stage
        if self.flops_of(at, stage) is None:
            raise InputError(
                f"Stage {stage.name!r} of task {at[0] + 1} depends on an earlier result, so protocol.budget_tflop has "
                "no share for it. Give the stages their lengths in `steps` instead."
            )
        return stage.in_steps(self.lengths[at])

    def starved(self) -> list[str]:
        """A warning if the budget leaves a stage less than an epoch. It names the one that is left the least."""
        plans = {at: self.prices[at][0].plan(0) for at in self.lengths}
        epochs = {at: plan.steps / plan.steps_per_epoch for at, plan in plans.items()}
        if min(epochs.values(), default=1) >= 1:
            return []
        at = min(epochs, key=lambda own: epochs[own])
        return [
            f"protocol.budget_tflop leaves stage {self.prices[at][0].name!r} of task {at[0] + 1} only "
            f"{plans[at].steps:,} of the {plans[at].steps_per_epoch:,} steps of one epoch, so it misses some images."
        ]

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    @property
    def work(self) -> float:
        return sum(stage.work for stage in self.stages)

    @property
    def bank_bytes(self) -> int:
        return max((stage.bank_bytes for stage in self.stages), default=0)

    def before(self, end: Position) -> "Forecast":
        """Of the part of the run up to that phase."""
        stages = [stage for stage in self.stages if (stage.task, stage.phase) < end]
        prices = {at: price for at, price in self.prices.items() if at < end}
        features = {at: flops for at, flops in self.feature_flops.items() if at < end}
        return replace(self, stages=stages, prices=prices, feature_flops=features)

    def steps_from(self, task: int, phase: int) -> int:
        return sum(stage.steps for stage in self.stages if (stage.task, stage.phase) >= (task, phase))

    def correct(self, method: Method, index: int, stage: Stage) -> None:
        """Put in a stage that is about to train. If it depends on an earlier phase's result, it was not foreseen."""
        others = [own for own in self.stages if (own.task, own.phase) != (method.task.index, index)]
        self.stages[:] = sorted([*others, _stage_forecast(method, index, stage)], key=lambda own: (own.task, own.phase))


def require_images(method: Method, phase: Phase) -> None:
    if not isinstance(phase, Herd) and not len(phase.samples):
        raise InputError(
            f"{type(phase).__name__} {phase.name!r} of task {method.task.index} has no images. Use more data or memory."
        )


def _stage_forecast(method: Method, index: int, stage: Stage) -> StageForecast:
    check_optimizer(to_optimise(method, stage), stage.schedule, method.config.engine.zero_stage)
    plan = stage.plan(0)
    teachers = 0 if stage.teacher is None else sum(isinstance(part, Extractor) for part in stage.teacher.modules())
    bank_views = stage.view_bank * len(stage.samples) if stage.frozen else 0
    return StageForecast(
        task=method.task.index,
        phase=index,
        name=stage.name,
        images=len(stage.samples),
        epochs=plan.epochs,
        steps=plan.steps,
        views=stage.total_views(),
        trained=sum(isinstance(module, Extractor) for module in trained_modules(stage)),
        frozen=len(stage.frozen) + teachers,
        bank_views=bank_views,
        bank_bytes=bank_views * sum(getattr(part, "dim", 0) for part in stage.frozen) * BYTES_PER_VALUE,
        takes_int8=stage_takes_int8(method.config, stage),
        classifier_views=stage.view_bank if stage.classifier_only else 0,
    )


def forecast(config: Config, benchmark: Benchmark, costs: Costs | None = None) -> Forecast:
    """Walk through the run, with its stages fitted to any budget. It also fills in `costs`, if they are wanted."""
    _check_size(config, benchmark.tasks)
    lengths = _fitted_lengths(config, _walk(config, benchmark, None, {})) if config.protocol.budget_tflop else {}
    return _walk(config, benchmark, costs, lengths)


def _fitted_lengths(config: Config, usual: Forecast) -> dict[Position, int]:
    """Each stage's steps, so that every task spends an equal share of `protocol.budget_tflop`.

    A classifier on looked-up features keeps its length. Fewer steps would save next to nothing, and underfit it.
    """
    budget, tasks = config.protocol.budget_tflop or 0, len(usual.outline)
    lengths: dict[Position, int] = {}
    if usual.tflop is None:
        raise InputError(
            f"The losses of {config.method.name} fail on an untrained model, so protocol.budget_tflop cannot count "
            "their arithmetic. If --smoke finds no error in them, give the stages their lengths in `steps` instead."
        )
    for task in range(tasks):
        stages = {at: (stage, price) for at, (stage, price) in usual.prices.items() if price and at[0] == task}
        fixed = sum(flops for at, flops in usual.feature_flops.items() if at[0] == task)
        for at, (stage, price) in list(stages.items()):
            if stage.classifier_only and stage.view_bank:
                lengths[at] = stage.plan(0).steps
                fixed += price.flops(stage)
                del stages[at]
        if (steps := steps_within(budget * 1e12 / tasks - fixed, list(stages.values()))) is None:
            least = fixed + sum(price.flops(stage.in_steps(1)) for stage, price in stages.values())
            raise InputError(
                f"protocol.budget_tflop={budget:g} is shared equally by {tasks} tasks, and task {task + 1} needs "
                f"{least / 1e12:.3g} TFLOP even with the fewest steps. Raise it."
            )
        lengths |= dict(zip(stages, steps, strict=True))
    return lengths


def _walk(config: Config, benchmark: Benchmark, costs: Costs | None, lengths: dict[Position, int]) -> Forecast:
    method, protocol, classes = new_method(config), config.protocol, len(benchmark.class_order)
    if not exemplar_quota(config, benchmark.tasks[-1]) and method.uses_memory:
        key, least = ("memory_per_class", 1) if protocol.memory is None else ("memory", classes)
        raise InputError(
            f"{config.method.name} needs exemplars, and this memory leaves none for each of {classes} classes. "
            f"Set protocol.{key} to at least {least * protocol.memories}, or use method=finetune."
        )
    if protocol.exemplars == "own" and not method.chooses_exemplars:
        raise InputError(
            f"{config.method.name} has no rule of its own for exemplars. Leave out protocol.exemplars=own."
        )
    stages, parameters, measured, probe = [], [], False, LossProbe(method)
    prices, feature_flops = {}, {}
    outline: list[list[Step]] = [[] for _ in benchmark.tasks]
    memory, stored = np.empty(0, dtype=np.int64), Stored()
    for task in benchmark.tasks:
        expand(method, task)
        data = replace(benchmark.data(task, memory, method.sees_past), stored=stored)
        for index, phase in enumerate(islice(phases(method, data), MOST_PHASES)):
            name = HERDING if isinstance(phase, Herd) else phase.name
            outline[task.index].append(Step(name, len(phase.samples) if isinstance(phase, Stage) else None))
            if not measured:  # later on, its images may be chosen by a result that is not known here
                require_images(method, phase)
            if isinstance(phase, Herd):
                _pretend_to_herd(method, data)
            elif not isinstance(phase, Stage):
                measured = True
                if isinstance(phase, Features):
                    feature_flops[task.index, index] = float(len(phase.samples) * probe.forward_flops(phase.extractors))
            elif len(phase.samples):
                phase = phase.in_steps(lengths[task.index, index]) if lengths else phase
                stages.append(_stage_forecast(method, index, phase))
                prices[task.index, index] = _without_modules(phase), probe.try_stage(phase, data)
                if costs:
                    costs.add_stage(method, phase)
        if method.uses_memory and data.next_memory is None:  # its phases went on for ever
            _pretend_to_herd(method, data)
        if data.next_memory is not None:
            memory, stored = data.next_memory, data.next_stored
        parameters.append(parameters_in_use(method.model))
        if costs:
            costs.add_checkpoint(method)
    probe.check_weights(len(benchmark.tasks))
    return Forecast(stages, parameters, outline, classes_of(benchmark), prices, feature_flops, lengths)


def _without_modules(stage: Stage) -> Stage:
    """Enough of it for its plan, so that a forecast does not keep its copy of the network alive."""
    bare = Stage(stage.name, stage.samples, (), vars, stage.schedule, stage.views)
    return replace(bare, view_bank=stage.view_bank, classifier_only=stage.classifier_only)


@torch.no_grad()
def _pretend_to_herd(method: Method, data: TaskData) -> None:
    """A memory of the right size, whose stored values are those of a blank image."""
    config, values = method.config, {}
    memory = first_of_each_class(data.samples, data.labels, exemplar_quota(config, method.task))
    if method.stores_values:
        image = torch.zeros(1, 3, config.data.image_size, config.data.image_size)
        blocks = [extractor(image) for extractor in method.model.frozen_extractors()]
        labels = torch.tensor(data.labels[memory[-1:]]).long()
        blank = method.exemplar_values(Chunk(image, labels, memory[-1:], torch.cat(blocks, dim=1) if blocks else None))
        values = {name: rows.expand(len(memory), *rows.shape[1:]) for name, rows in blank.items()}
    data.remember(memory, memory, values)


def _check_size(config: Config, tasks: Sequence[Task]) -> None:
    """Refuse a network that is too large to build, by building it from shapes alone, as far as that can be done."""
    if ":" in config.model.backbone + config.method.name:  # a user's code may load or keep weights of its own
        return
    room = min(MOST_PARAMETERS, psutil.virtual_memory().total // BYTES_PER_PARAMETER // 2)
    with suppress(RuntimeError), torch.device("meta"):
        method = new_method(config)
        for task in tasks:
            method.task = task
            method.expand(task)
            count = sum(parameter.numel() for parameter in method.parameters())
            if count > (limit := room if task.index else min(room, MOST_IN_FIRST_TASK)):
                raise InputError(
                    f"The network would have {count / 1e6:,.0f} M parameters in task {task.index + 1}, and the limit "
                    f"there, on this machine, is {limit / 1e6:,.0f} M. Lower model.width or model.blocks."
                )
