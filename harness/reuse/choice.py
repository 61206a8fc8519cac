"""Which checkpoint of which earlier run a new one starts from."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.benchmark.protocol import Benchmark
from harness.config import Config
from harness.reuse.earlier import Earlier, by_task
from harness.reuse.grown import Grown
from harness.reuse.prefix import HERDING, START, Classes, Outline, Parting, Position, parting
from harness.storage.entries import Damaged, Entry, entries, frozen_files, header, verified
from harness.storage.identity import differences, planned_identity
from harness.storage.images import TaskImages


@dataclass(frozen=True)
class Choice:
    old: Earlier
    parting: Parting
    entry: Entry | None = None  # None: there is nothing to reuse
    reaches: Position = START
    steps: int = 0
    grown: Grown | None = None

    @property
    def rewinds(self) -> bool:
        """The entry is a task's final state, taken as it was before that task's herding."""
        return self.entry is not None and self.entry.final and self.reaches[0] == self.entry.task

    def sentence(self, outline: Outline, all_steps: int) -> str:
        if self.entry is None:
            start = f"Reused nothing from {self.old.folder}"
        else:
            tasks, phase = self.reaches
            parts = [f"{tasks} of {len(outline)} tasks"] if tasks else []
            if phase or not self.entry.final:
                parts.append(f"task {tasks + 1} up to {_place((tasks, phase), outline)}")
            start = f"Reused {' and '.join(parts)} from {self.old.folder}, {self.steps:,} of {all_steps:,} steps"
        task, _ = at = self.parting.at
        if task == len(outline) and self.reaches == at:
            return f"{start}."
        if task >= len(self.old.classes) and self.reaches == at:
            return f"{start}: it has no more tasks."
        if self.reaches[0] < task:
            return f"{start}: it has no later checkpoint that is whole."
        return f"{start}: in task {task + 1}, at {_place(at, outline)}, {self.parting.reason}."


def _place(position: Position, outline: Outline) -> str:
    task, phase = position
    if phase >= len(outline[task]):
        return "evaluation"
    step = outline[task][phase]
    return step.name if step.images is None else f"stage {step.name}"


def classes_of(benchmark: Benchmark) -> Classes:
    return by_task(benchmark.class_names, benchmark.tasks[-1].sizes)


def furthest(limit: Position, outline: Outline) -> Position:
    """What a finished run can give, before `limit`. A last phase of herding leaves the weights as they were."""
    task, phase = limit
    is_last_herding = task < len(outline) and phase and [step.name for step in outline[task][phase:]] == [HERDING]
    return limit if is_last_herding else (task, 0)


def _usable(old: Earlier, limit: Position, outline: Outline, whole_tasks: bool) -> Iterator[tuple[Entry, Position]]:
    """Newest first, each with the position that it reaches."""
    for entry in reversed(entries(old.folder / "checkpoints")):
        if entry.final and entry.task < limit[0]:
            yield entry, (entry.task + 1, 0)
        elif entry.final and not whole_tasks and entry.task == limit[0] and furthest(limit, outline)[1]:
            yield entry, limit
        elif not entry.final and not whole_tasks:
            with suppress(Damaged):
                if (position := (entry.task, header(entry.path)["progress"]["phase"])) < limit:
                    yield entry, position


def _whole(entry: Entry) -> dict[str, Any]:
    """Its progress, if it and the files that it needs are intact."""
    verified(entry.path)
    for path in frozen_files(entry).values():
        verified(path)
    return header(entry.path)["progress"]


def _other_images(old: Earlier, images: Sequence[TaskImages], benchmark: Benchmark) -> Iterator[Parting]:
    """In the same data, tasks may still hold out or leave out other images."""
    for index, (was, now) in enumerate(zip(old.images_in(benchmark.dataset) or [], images, strict=False)):
        if not all(np.array_equal(was[role].ids, now[role].ids) for role in was):
            yield Parting((index, 0), "its images differ")


def choose(
    old: Earlier,
    config: Config,
    benchmark: Benchmark,
    images: Sequence[TaskImages],
    outline: Outline,
    grown: Grown | None = None,
) -> Choice:
    """The furthest checkpoint to take from `old`, which ran the same code, and without `grown` the same data."""
    partings = [parting(old.config, old.classes, config, classes_of(benchmark), outline)]
    if "weights" in differences(old.identity, planned_identity(config)):
        partings.append(Parting(START, "the backbone's pretrained weights differ"))
    dropped_alpha = "dropped-alpha" in old.config.kept_rules and "dropped-alpha" not in config.kept_rules
    if dropped_alpha and benchmark.dataset.details.get("transparent"):
        partings.append(Parting(START, "it ignored the transparency of its images"))
    if grown and grown.reason:
        partings.append(Parting((grown.kept_tasks, 0), grown.reason))
    if not grown:
        partings.extend(_other_images(old, images, benchmark))
    first = min(partings, key=lambda found: found.at)
    # With other ids, the batches of a stage that is under way would be other ones.
    for entry, reaches in _usable(old, first.at, outline, whole_tasks=grown is not None):
        with suppress(Damaged):
            progress = _whole(entry)
            return Choice(old, first, entry, reaches, progress["earlier_steps"] + progress["stage_steps"], grown)
    return Choice(old, first)
