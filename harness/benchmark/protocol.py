"""A protocol applied to a dataset: the tasks, and the images that each may train and be scored on."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np

from harness.benchmark.copies import are_among, repeated
from harness.benchmark.memory import by_class
from harness.benchmark.orders import class_order, in_sequence
from harness.benchmark.tasks import Task, TaskData
from harness.config.schema import Config, Protocol
from sharding.dataset import Dataset, Hashes, Split
from sharding.errors import InputError, some
from sharding.plan import Ids
from sharding.randomness import derive, make_key

MOST_PUBLISHED_COPIES = 0.05  # of a test split. With more, the data is not the benchmark that it is named as


def task_bounds(protocol: Protocol, classes: int) -> tuple[int, ...]:
    if protocol.tasks:
        if (total := sum(protocol.tasks)) != classes:
            fewer = f", or learn only the first {total} with protocol.classes={total}" if total < classes else ""
            raise InputError(f"protocol.tasks adds up to {total} classes, but there are {classes}. Change it{fewer}.")
        return (0, *accumulate(protocol.tasks))
    base, increment = protocol.base or None, protocol.increment
    if increment is None:  # up to five tasks, of two classes or more
        later = max(1, min(5, classes // 2)) - 1
        increment = classes // (later + 1) if base is None else max(1, (classes - base) // max(1, later))
        base = base or classes - increment * later
    base = base or increment
    if base > classes:
        key = "protocol.base" if protocol.base else "protocol.increment"
        raise InputError(f"{key}={base} makes a first task larger than all {classes} classes. Lower it.")
    return (0, *range(base, classes, increment), classes)  # as in PyCIL, the last task takes what is left


def exemplars_per_class(protocol: Protocol, seen_classes: int) -> int:
    """The quota after a task, a whole number for each of the separate memories."""
    quota = protocol.memory_per_class if protocol.memory is None else protocol.memory // seen_classes
    return (quota or 0) // protocol.memories * protocol.memories


class Benchmark:
    """The tasks with their training and held-out ids. Held out is the test split, or images set aside from training.

    A copy of a training image is not scored, except in a named benchmark's published test split. `planning` spares
    reading such a benchmark's images.
    """

    def __init__(
        self, config: Config, dataset: Dataset, recorded_order: list[int] | None = None, planning: bool = False
    ) -> None:
        self.dataset, self.seed = dataset, config.seed
        data = config.data
        self.held_out_split: Split = "train" if data.validation_per_class or data.test_fraction else "test"
        used = (dataset.labels["train"], dataset.labels[self.held_out_split])
        counts = sum(np.bincount(labels, minlength=len(dataset.class_names)) for labels in used)
        self.empty_classes = np.flatnonzero(counts == 0).tolist()
        by_number = not config.is_from_first_release
        self.class_order = recorded_order or class_order(
            config.protocol, dataset.class_names, self.empty_classes, by_number
        )
        self.class_names = [dataset.class_names[label] for label in self.class_order]
        is_listed = isinstance(config.protocol.order, list)
        self.learns_unlabelled = "-1" in self.class_names and "0" in dataset.class_names and not is_listed
        bounds = task_bounds(config.protocol, len(self.class_order))
        self.tasks = [Task(index, bounds) for index in range(len(bounds) - 1)]

        renumbered = np.full(len(dataset.class_names), -1, dtype=np.int32)
        renumbered[self.class_order] = np.arange(len(self.class_order))
        self.labels = {split: renumbered[labels] for split, labels in dataset.labels.items()}

        self.is_published = config.protocol.dataset != "any" and self.held_out_split == "test"
        self._is_unread = (planning and self.is_published) or dataset.details.get("format") == "synthetic"
        self._left_out = 0
        self.scores_copies = "scored-copies" in config.kept_rules
        train = self._classes("train")
        held_out: list[Ids] = []
        if share := data.test_fraction:  # first, so that tuning on a validation set never sees these
            key = f"data.test_fraction={share}"
            train, held_out = self._hold_out(train, lambda n: max(1, min(round(share * n), n - 1)), "test", key)
        if count := data.validation_per_class:
            key = f"data.validation_per_class={count}"
            train, held_out = self._hold_out(
                train, lambda n: max(1, n // 10) if count == "auto" else count, "validation", key
            )
        if self.held_out_split == "test":
            held_out = self._without_copies(self._classes("test"))
        train = self._scarce([ids[: data.train_per_class] for ids in train], config.protocol)
        self.train = [self._of_task(task, train) for task in self.tasks]
        self.held_out = [self._of_task(task, held_out, data.test_per_class) for task in self.tasks]

    def data(self, task: Task, memory: Ids, sees_past: bool = False) -> TaskData:
        past = self.train[: task.index] if sees_past else []
        return TaskData(self.train[task.index], memory, self.labels["train"], make_key(self.seed, task.index), past)

    def copies(self) -> dict[str, int]:
        """How many images were left out as copies, and how many scored ones are copies of trained ones."""
        trained = self._hashes("train")[np.concatenate(self.train)]
        scored = are_among(self._hashes(self.held_out_split)[np.concatenate(self.held_out)], trained)
        return {"left_out": self._left_out, "scored": int(scored.sum())}

    def _hashes(self, split: Split) -> Hashes:
        return np.zeros(len(self.labels[split]), np.uint64) if self._is_unread else self.dataset.hashes(split)

    def _classes(self, split: Split) -> list[Ids]:
        groups = by_class(np.flatnonzero(self.labels[split] >= 0), self.labels[split])
        if missing := [name for label, name in enumerate(self.class_names) if label not in groups]:
            found = f"data.path has no {split} images of {some(missing)}, and has some of {len(groups)} other classes."
            train, test = (np.unique(self.dataset.labels[own]) for own in ("train", "test"))
            only_train, only_test = (
                some(self.dataset.class_names[label] for label in np.setdiff1d(*pair))
                for pair in ((train, test), (test, train))
            )
            if only_train and only_test:
                raise InputError(
                    f"{found} Only the training split has {only_train}, and only the test split has {only_test}. If a "
                    "class is spelt in two ways, rename one. Otherwise list the classes to learn in protocol.order."
                )
            only = f" Only the test split has {only_test}." if only_test else ""
            other = ", or test on a share of the training images with data.test_fraction=0.2" if split == "test" else ""
            raise InputError(f"{found}{only} List the classes to learn in protocol.order{other}.")
        return list(groups.values())

    def _without_copies(self, classes: list[Ids]) -> list[Ids]:
        """The test images of each class that are not in the training split too, under any label."""
        is_copy, scored = are_among(self._hashes("test"), self._hashes("train")), np.concatenate(classes)
        self.scores_copies |= self.is_published and bool(is_copy[scored].mean() <= MOST_PUBLISHED_COPIES)
        if self.scores_copies:
            return classes
        self._left_out = int(is_copy[scored].sum())
        if emptied := [name for name, ids in zip(self.class_names, classes, strict=True) if is_copy[ids].all()]:
            raise InputError(
                f"{self._left_out:,} of the {len(scored):,} test images are copies of training images, which are never "
                f"scored. That leaves none of {some(emptied)}. Give data.path other test images, or set a share of "
                "the training images aside with data.test_fraction=0.2."
            )
        return [ids[~is_copy[ids]] for ids in classes]

    def _hold_out(
        self, classes: list[Ids], count_of: Callable[[int], int], purpose: str, key: str
    ) -> tuple[list[Ids], list[Ids]]:
        """The images of each class to train on, and `count_of` its size to score on.

        They are the same for every seed and class order, so that runs are compared on one set. An image is held out
        once, and its copies are not trained on. Copies that differ in their labels stay in training.
        """
        hashes = self._hashes("train")
        has_copy, is_disputed = repeated(hashes, self.dataset.labels["train"])
        kept, held_out = [], []
        for name, ids in zip(self.class_names, classes, strict=True):
            shuffled = ids[derive(make_key(purpose), ids).argsort()]
            size, drawn = len(ids), shuffled[: count_of(len(ids))]
            left = np.sort(shuffled[len(drawn) :])
            if has_copy[drawn].any() and not self.scores_copies:
                distinct = shuffled[np.sort(np.unique(hashes[shuffled], return_index=True)[1])]
                size, drawn = len(distinct), distinct[~is_disputed[distinct]][: count_of(len(distinct))]
                left = ids[~np.isin(hashes[ids], hashes[drawn])]
                self._left_out += len(ids) - len(left) - len(drawn)
            if not len(drawn):
                raise InputError(
                    f"{key} finds nothing to hold out of class {name!r}: each of its images has a copy in another "
                    "class. Remove the copies, or leave the class out of protocol.order."
                )
            if not len(left):
                images = f"{size} images" if size == len(ids) else f"{size} different images among its {len(ids)}"
                raise InputError(
                    f"{key} leaves class {name!r}, with {images}, nothing to train on. "
                    f"{'Lower it' if size > 1 else 'Add images'}, or leave the class out of protocol.order."
                )
            kept.append(left)
            held_out.append(np.sort(drawn))
        return kept, held_out

    def _scarce(self, classes: list[Ids], protocol: Protocol) -> list[Ids]:
        """The training images that a long tail and the shots leave of each class, the same for every seed and order."""
        if not (protocol.imbalance or protocol.shots):
            return classes
        counts = np.array([len(ids) for ids in classes])
        if protocol.imbalance:
            ranks = np.argsort(in_sequence(self.dataset.class_names))[self.class_order].argsort().argsort()
            wanted = counts.max() * protocol.imbalance ** (ranks / max(1, len(classes) - 1))
            counts = np.maximum(1, wanted + 1e-9).astype(int)  # 100 * 0.29 is just below 29 in floating point
        if protocol.shots:
            later = slice(self.tasks[0].seen_classes, None)
            counts[later] = np.minimum(counts[later], protocol.shots)
        orders = (derive(make_key("scarce"), ids).argsort() for ids in classes)
        return [np.sort(ids[order[:count]]) for ids, order, count in zip(classes, orders, counts, strict=True)]

    @staticmethod
    def _of_task(task: Task, classes: list[Ids], cap: int | None = None) -> Ids:
        return np.concatenate([ids[:cap] for ids in classes[task.old_classes : task.seen_classes]])
