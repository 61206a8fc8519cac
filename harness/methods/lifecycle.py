"""A method's life: it is made once, and in each task it is expanded and then asked for its phases.

Each step seeds torch's generator, so that doing it again gives the same modules. Resuming and loading rely on that.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import count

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
    if data.stored or data.next_stored:
        stage = supplied(stage, stored_with=data.values)
    return _with_fixed_views(method.config, _with_floor(method.config, stage))


def supplied(stage: Stage, **fields: object) -> Stage:
    """The same stage, whose batches have these fields set."""

    def losses(batch: Batch) -> Losses:
        vars(batch).update(fields)
        return stage.losses(batch)

    return replace(stage, losses=losses)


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
    saves_work = stage.views <= views < stage.views * stage.schedule.epochs
    if stage.classifier_only and stage.frozen and not stage.view_bank and saves_work:
        return replace(stage, view_bank=views)
    return stage
