"""Going on in a dataset that has changed: an earlier run's classes are found by name, and their images by content."""

from collections import defaultdict, deque
from copy import copy
from dataclasses import dataclass

import numpy as np

from harness.benchmark.orders import class_order
from harness.benchmark.protocol import Benchmark
from harness.config import Config
from harness.reuse.earlier import Earlier
from harness.storage.images import ROLES, TaskImages, split_of
from sharding.errors import some
from sharding.plan import Ids


@dataclass(frozen=True)
class Grown:
    """A benchmark whose first tasks hold exactly the images that they held in the earlier run."""

    benchmark: Benchmark
    kept_tasks: int
    reason: str  # why there are no more, if the earlier run has more
    new_ids: dict[int, int]  # of the training images of those tasks, by their ids in the earlier run
    warnings: list[str]


def _old_classes_first(config: Config, plain: Benchmark, old: Earlier) -> Benchmark:
    """What the user has not chosen anew stays as it was: the order of the old classes, and the sizes of their tasks."""
    protocol, names = config.protocol, plain.dataset.class_names
    order, sizes = plain.class_order, plain.tasks[-1].sizes
    present = {name: label for label, name in enumerate(names)}
    old_names, old_sizes = old.results["class_names"], old.results["classes_per_task"]
    if not present.keys() >= set(old_names):
        return plain
    if protocol.order == old.config.protocol.order and not isinstance(protocol.order, list):
        first = [present[name] for name in old_names]
        everything = class_order(protocol.model_copy(update={"classes": None}), names, plain.empty_classes)
        order = list(dict.fromkeys(first + everything))[: protocol.classes]
    if not (protocol.base or protocol.increment or protocol.tasks) and len(order) >= len(old_names):
        step = old_sizes[min(1, len(old_sizes) - 1)]
        whole, rest = divmod(len(order) - len(old_names), step)
        sizes = old_sizes + [step] * whole + ([rest] if rest else [])
    return Benchmark(config.changed("protocol", tasks=sizes), plain.dataset, order)


def _found_again(benchmark: Benchmark, task: TaskImages) -> dict[str, Ids]:
    """Each image's id in the new data, or -1. Equal images of one class are matched one to one."""
    pools: dict[tuple[str, int, int], deque[int]] = defaultdict(deque)
    for split in {split_of(benchmark, role) for role in ROLES}:
        ids = np.flatnonzero(np.isin(benchmark.labels[split], task["train"].labels))
        labels, checksums = benchmark.labels[split][ids], benchmark.dataset.checksums(split, ids)
        for sample, label, checksum in zip(ids.tolist(), labels.tolist(), checksums.tolist(), strict=True):
            pools[split, label, checksum].append(sample)
    found = {}
    for role, images in task.items():
        keys = zip(images.labels.tolist(), images.checksums.tolist(), strict=True)
        wanted = (pools[split_of(benchmark, role), label, checksum] for label, checksum in keys)
        found[role] = np.array([pool.popleft() if pool else -1 for pool in wanted], dtype=np.int64)
    return found


def _scored_copies(benchmark: Benchmark, index: int, found: dict[str, Ids]) -> int:
    """How many scored images would be copies of trained ones, if the task `index` had the images `found`."""
    trial = copy(benchmark)
    trial.train = [*benchmark.train[:index], found["train"], *benchmark.train[index + 1 :]]
    trial.held_out = [*benchmark.held_out[:index], found["held_out"], *benchmark.held_out[index + 1 :]]
    return 0 if benchmark.scores_copies else trial.copies()["scored"]


def grown_from(old: Earlier, config: Config, plain: Benchmark) -> Grown:
    """The tasks that keep `old`'s images, as far as can be. `plain` is what `config` gives with no earlier run."""
    if old.images is None:
        return Grown(plain, 0, "its data differs, and it kept no checksums by which to find its images", {}, [])
    if config.protocol.imbalance:
        return Grown(plain, 0, "its data differs, and a long tail depends on all the classes", {}, [])
    benchmark = _old_classes_first(config, plain, old)
    has_new_classes = not set(benchmark.class_names) <= set(old.results["class_names"])
    kept, reason, unused = 0, "", 0
    new_ids: dict[int, int] = {}
    for task, names, images in zip(benchmark.tasks, old.classes, old.images, strict=False):
        now = benchmark.class_names[task.old_classes : task.seen_classes]
        if now != names:
            reason = f"the list of its classes differs ([{some(names, 3)}] -> [{some(now, 3)}])"
            break
        found = _found_again(benchmark, images)
        if lost := np.concatenate([images[role].labels[found[role] < 0] for role in ROLES]).tolist():
            classes = some(benchmark.class_names[label] for label in sorted(set(lost)))
            reason = f"{len(lost):,} of its images are gone or changed, in {classes}"
            break
        if leaked := _scored_copies(benchmark, kept, found):
            reason = f"{leaked:,} images would be both trained on and scored, as copies"
            break
        added = len(benchmark.train[kept]) + len(benchmark.held_out[kept]) - sum(map(len, found.values()))
        if added and not has_new_classes:
            reason = f"its classes have {added:,} more images now"
            break
        if benchmark is plain:
            benchmark = Benchmark(config, plain.dataset, plain.class_order)
        benchmark.train[kept], benchmark.held_out[kept] = found["train"], found["held_out"]
        new_ids |= dict(zip(images["train"].ids.tolist(), found["train"].tolist(), strict=True))
        kept, unused = kept + 1, unused + added
    warning = f"{unused:,} images were added to classes of {old.folder}. They are neither learned nor scored."
    return Grown(benchmark, kept, reason, new_ids, [warning] if unused else [])
