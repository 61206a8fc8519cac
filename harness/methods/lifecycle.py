"""A method's life: it is made once, and in each task it is expanded and then asked for its phases.

Each step seeds torch's generator, so that doing it again gives the same modules. Resuming and loading rely on that.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import nn

from harness.benchmark.tasks import Task, TaskData
from harness.config import Config
from harness.config.recipes import method_class
from harness.config.short_stages import lengthened
from harness.methods.base import Method
from harness.methods.batch import Batch
from harness.methods.phases import Herd, Losses, Phase, Phases, Stage
from harness.models.network import frozen_parts, note_learning, unfrozen
from sharding.errors import InputError
from sharding.randomness import make_key

CLASSIFIER_VIEWS = 4


def new_method(config: Config, tasks: Iterable[Task] = ()) -> Method:
    """The configured method, untrained, with the modules of `tasks`."""
    torch.default_generator.manual_seed(make_key(config.seed, "method"))
    method = method_class(config.method.name)(config)
    for task in tasks:
        expand(method, task)
    return method


def expand(method: Method, task: Task) -> None:
    """On the CPU, so that a network starts from the same values on any device."""
    torch.default_generator.manual_seed(make_key(method.config.seed, task.index, "expand"))
    method.cpu().task = task
    frozen = {part: _contents(part) for part in frozen_parts(method).values()}
    method.expand(task)
    # What it has added inside a frozen module, such as an adapter, is not in that module's file or its cached features.
    if added := {new for part, old in frozen.items() for new in _contents(part) - old}:
        note_learning(method, added)
    method.eval()


def _contents(module: nn.Module) -> set[nn.Module | nn.Parameter]:
    return {*module.modules(), *module.parameters()}


def phases(method: Method, data: TaskData) -> Phases:
    """The current task's phases, and herding if the method leaves that to the end."""
    described, herded = iter(method.stages(method.task, data) or ()), not method.uses_memory
    for index in count():
        torch.default_generator.manual_seed(make_key(data.key, index, "setup"))
        phase = next(described, None)
        if phase is None:
            break
        if not isinstance(phase, Phase):
            raise InputError(
                f"{type(method).__name__}.stages should yield phases, such as a Stage, and gave a "
                f"{type(phase).__name__}. To pass on those of another function, write `yield from`."
            )
        herded |= isinstance(phase, Herd)
        yield _prepared(method, data, phase) if isinstance(phase, Stage) else phase
    if not herded:
        yield Herd()


def _prepared(method: Method, data: TaskData, stage: Stage) -> Stage:
    trained = {own for part in stage.trains for own in (unfrozen(part) if isinstance(part, nn.Module) else [part])}
    note_learning(method, trained)
    for fixed in stage.frozen:
        if trained & _contents(fixed):
            raise InputError(
                f"Stage {stage.name!r} trains a part of one of its `frozen` extractors, whose features would not "
                "follow. Leave that one out of `frozen`, and call it in the losses."
            )
    if stage.teacher is not None and trained & _contents(stage.teacher):
        raise InputError(f"Stage {stage.name!r} trains a part of its own teacher. Give it a frozen_copy from `expand`.")
    if stage.transform and stage.view_bank and stage.frozen:
        raise InputError(
            f"Stage {stage.name!r} transforms its images in each step, so a view bank cannot hold their features. "
            "Set method.view_bank=0."
        )
    if data.stored or data.next_stored:
        stage = supplied(stage, stored_with=data.values)
    return _with_fixed_views(method.config, _with_floor(method.config, stage))


def supplied(stage: Stage, **fields: object) -> Stage:
    """The same stage, whose batches have these fields set."""

    def supplying(function: Callable[[Batch], Any]) -> Callable[[Batch], Any]:
        def call(batch: Batch) -> Any:
            vars(batch).update(fields)
            return function(batch)

        return call

    return replace(stage, losses=supplying(stage.losses), transform=stage.transform and supplying(stage.transform))


def apply_transform(stage: Stage, batch: Batch) -> None:
    if stage.transform is None:
        return
    images = stage.transform(batch)
    if not isinstance(images, torch.Tensor) or images.shape != batch.images.shape:
        raise InputError(f"The transform of stage {stage.name!r} should return a tensor shaped like batch.images.")
    batch.images = images


def named_losses(method: Method, stage: Stage, batch: Batch) -> Losses:
    """The stage's losses of a batch. It refuses those that would use stale features, or ignore a setting."""
    batch.label_smoothing = stage.schedule.label_smoothing
    if batch.frozen is not None:
        batch.frozen_from = batch.frozen, batch.images, batch.images._version
    losses = stage.losses(batch)
    batch.check_frozen()
    if batch.label_smoothing and not batch.has_smoothed and stage.name == "train":
        raise InputError(
            f"train.label_smoothing would change nothing: the losses of {type(method).__name__} call neither "
            "batch.cross_entropy nor batch.smoothed. Set it to 0."
        )
    return losses


def _with_floor(config: Config, stage: Stage) -> Stage:
    schedule = lengthened(config, stage.name, stage.schedule, len(stage.samples))
    if schedule is stage.schedule:
        return stage
    events = {epoch * schedule.epochs / stage.schedule.epochs: event for epoch, event in stage.events.items()}
    return replace(stage, schedule=schedule, events=events)


def _with_fixed_views(config: Config, stage: Stage) -> Stage:
    """A stage that trains only a classifier would run every extractor again in each step. A bank runs them once."""
    asked = config.train.classifier_views
    views = CLASSIFIER_VIEWS if asked == "auto" else asked or 0
    saves_work = stage.views <= views < stage.views * stage.plan(0).epochs
    if stage.classifier_only and stage.frozen and not stage.view_bank and not stage.transform and saves_work:
        return replace(stage, view_bank=views)
    return stage
