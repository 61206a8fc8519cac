"""How far two experiments are the same computation, going by their settings and classes.

A key counts from the very first step, unless the method's class declares that it takes effect later.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from harness.config import Config, Schedule, experiment_settings
from harness.config.files import Settings
from harness.config.recipes import method_class
from harness.config.short_stages import KEYS as FLOOR_KEYS
from harness.config.short_stages import lengthened
from harness.methods import SECOND_TASK, Task
from harness.methods.memory_size import exemplar_quota
from sharding.errors import some

Position = tuple[int, int]  # a task, and a phase of it
START: Position = (0, 0)
HERDING = "herding"

# These only choose each task's classes, which are compared themselves.
CLASS_KEYS = ("protocol.classes", "protocol.base", "protocol.increment", "protocol.tasks", "protocol.order")
# These only make each stage's schedule. `train.batch_size` also divides the work of herding and evaluation.
SCHEDULE_KEYS = ("stages.", *FLOOR_KEYS, *(f"train.{key}" for key in Schedule.model_fields if key != "batch_size"))
MEMORY_KEYS = ("protocol.memory", "protocol.memory_per_class", "protocol.budget_mb")


@dataclass(frozen=True)
class Step:
    """A phase of the new experiment."""

    name: str
    images: int | None = None  # of a training stage


Outline = Sequence[Sequence[Step]]  # by task
Classes = Sequence[Sequence[str]]  # each task's, by name


@dataclass(frozen=True)
class Parting:
    """The first phase that two experiments do not share."""

    at: Position
    reason: str


def _late_keys(config: Config) -> Mapping[str, str] | None:
    """None if the class declares nothing, not even that it ignores later tasks, or if all tasks share a budget."""
    method = method_class(config.method.name)
    if config.protocol.budget_tflop or (method.late_keys is None and method.unused_in_first_task is None):
        return None
    return dict.fromkeys(method.unused_in_first_task or (), SECOND_TASK) | dict(method.late_keys or {})


def _has_plain_schedules(config: Config) -> bool:
    return method_class(config.method.name).late_keys is not None and not config.protocol.budget_tflop


def from_the_start(config: Config) -> Settings:
    """The settings that two experiments must share to have anything in common."""
    method, settings = method_class(config.method.name), experiment_settings(config)
    late = _late_keys(config)
    placed = () if late is None else (*CLASS_KEYS, *MEMORY_KEYS, "protocol.shots", *late)
    if _has_plain_schedules(config):
        settings["method.name"] = method.__name__  # a recipe is only a set of keys
        settings = {key: value for key, value in settings.items() if not key.startswith(SCHEDULE_KEYS)}
    settings["the number of views"] = getattr(config.method, "views", 1)
    return {key: value for key, value in settings.items() if key not in placed}


def _dependencies(config: Config, classes: Classes, outline: Outline) -> dict[Position, Settings]:
    """For each phase of `outline`, what it depends on that no earlier one does."""
    method, settings = method_class(config.method.name), experiment_settings(config)
    late = _late_keys(config)
    found: dict[Position, dict[str, Any]] = defaultdict(dict, {START: from_the_start(config)})
    if late is None:
        found[START]["the list of tasks"] = classes
    found[1, 0]["protocol.shots"] = config.protocol.shots
    waiting, bounds = dict(late or {}), (0, *accumulate(map(len, classes)))
    for task, (steps, names) in enumerate(zip(outline, classes, strict=False)):
        found[task, 0]["the list of its classes"] = list(names)
        found[task, 0] |= method.reads_ahead(config, Task(task, bounds))
        quota = {"the number of exemplars a class": exemplar_quota(config, Task(task, bounds))}
        # Its phases may depend on results, which no outline knows.
        if method.uses_memory and not _has_plain_schedules(config):
            found[task, 0] |= quota
        for phase, step in enumerate(steps):
            due = [key for key, stage in waiting.items() if stage == step.name or (task and stage == SECOND_TASK)]
            for key in due:
                del waiting[key]
                found[task, phase][key] = settings.get(key)
            if step.name == HERDING:
                found[task, phase] |= quota
            elif step.images is not None and _has_plain_schedules(config):
                schedule = config.schedule("first" if (task, step.name) == (0, "train") else step.name)
                values = lengthened(config, step.name, schedule, step.images).model_dump()
                found[task, phase] |= {f"the stage's {key}": value for key, value in values.items()}
    return found


def parting(old: Config, old_classes: Classes, new: Config, new_classes: Classes, outline: Outline) -> Parting:
    """Where two experiments first differ. `outline` is the new one's."""
    before, after = _dependencies(old, old_classes, outline), _dependencies(new, new_classes, outline)
    shared = min(len(old_classes), len(new_classes))
    for at in sorted(position for position in before.keys() | after.keys() if position[0] < shared):
        for key in before[at] | after[at]:
            if (was := before[at].get(key)) != (now := after[at].get(key)):
                return Parting(at, f"{key} differs ({_shown(was)} -> {_shown(now)}){_hint(new, key)}")
    return Parting((shared, 0), "it has no more tasks" if shared < len(new_classes) else "this run has no more tasks")


def _shown(value: Any) -> str:
    return f"[{some(value, 3)}]" if isinstance(value, list) else str(value)


def _hint(config: Config, key: str) -> str:
    if key in (*CLASS_KEYS, *MEMORY_KEYS, "protocol.shots", "the list of tasks") and not config.protocol.budget_tflop:
        name = method_class(config.method.name).__name__
        return f", which {name} might read at any time, as it does not declare `unused_in_first_task`"
    return ""
