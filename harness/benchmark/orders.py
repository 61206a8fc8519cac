"""Which classes of a dataset are learned, and in what order."""

import hashlib
import re
from collections.abc import Collection

import numpy as np

from harness.config.files import CONFIGS, read_yaml
from harness.config.schema import Protocol
from sharding.errors import InputError, some, suggestion

SEEDED = {"pycil": 1993, "imagenet": 1993}  # PyCIL's order on any data, and every code base's on ImageNet
CLASSES = {"cifar100": 100, "imagenet100": 100, "imagenet1000": 1000}
CLASSES |= {"tiny-imagenet": 200, "cub200": 200, "cub200-pilot": 200, "imagenet-r": 200, "imagenet-r-pilot": 200}
ORDERS = ("natural", "der-1", "der-2", "der-3", *SEEDED)


def _published() -> dict[str, dict]:
    return read_yaml(CONFIGS / "orders.yaml")


def _shuffled(seed: int, count: int) -> list[int]:
    return np.random.RandomState(seed).permutation(count).tolist()


def imagenet100_labels(subset: str) -> list[int]:
    """DER takes the first hundred sorted wnids; PyCIL the first hundred of the ImageNet-1000 order. They share nine."""
    return list(range(100)) if subset == "der" else sorted(_shuffled(1993, 1000)[:100])


def imagenet100_of(names: Collection[str]) -> str | None:
    """Whose ImageNet-100 these class names are, if they are the wnids of a published one."""
    digest = hashlib.sha256(" ".join(sorted(names)).encode()).hexdigest()[:16]
    return next((name for name, known in _published()["imagenet100"].items() if known == digest), None)


def _numbers(names: list[str]) -> list[int | None]:
    return [int(name) if re.fullmatch(r"-?[0-9]{1,18}", name) else None for name in names]


def in_sequence(names: list[str]) -> list[int]:
    """The labels, as they are unless every class is named by a number. Folders sort as 0, 1, 10, 11, 2."""
    numbers = [number for number in _numbers(names) if number is not None]
    return np.argsort(numbers, kind="stable").tolist() if len(numbers) == len(names) else list(range(len(names)))


def _candidates(protocol: Protocol, names: list[str], labels: list[int]) -> list[int]:
    """Those of the dataset's `labels` that the protocol's own labels stand for."""
    if protocol.dataset == "imagenet100" and len(names) == 1000:
        return [labels[place] for place in imagenet100_labels(protocol.subset)]
    expected = CLASSES.get(protocol.dataset, len(names))
    if len(names) != expected:
        raise InputError(
            f"This preset is for {protocol.dataset}, which has {expected} classes, but data.path has {len(names)} "
            f"({some(names)}). Check the path; for other data use the preset `custom`, or add protocol.dataset=any."
        )
    if protocol.dataset == "imagenet100" and all(re.fullmatch(r"n\d{8}", name) for name in names):
        found = imagenet100_of(names)
        if found != protocol.subset:
            remedy = f"They are {found}'s: add protocol.subset={found}" if found else "Add protocol.dataset=any"
            raise InputError(
                f"The 100 classes in data.path are not {protocol.subset}'s ImageNet-100, so scores would not be "
                f"comparable. {remedy}, or point data.path at the full ImageNet."
            )
    return labels


def means_names(order: list[int] | list[str], names: list[str]) -> bool:
    """Whether a list of integers gives classes by their names, and not by their places."""
    return set(order) <= set(_numbers(names))


def _listed(order: list[int] | list[str], names: list[str], by_number: bool) -> list[int]:
    index: dict[int | str | None, int] = {name: label for label, name in enumerate(names)}
    if by_number and means_names(order, names):
        index |= {number: label for label, number in enumerate(_numbers(names))}
    else:
        index |= {label: label for label in range(len(names))}
    for entry in order:
        if isinstance(entry, str) and entry not in index:
            raise InputError(f"protocol.order names {entry!r}, which is not a class. {suggestion(entry, names)[:300]}")
        if entry not in index:
            raise InputError(
                f"protocol.order has label {entry}, but the labels run from 0 to {len(names) - 1}, and not all of its "
                f"numbers are class names ({some(names)})."
            )
    labels = [index[entry] for entry in order]
    if len(set(labels)) < len(labels) or not labels:
        raise InputError("protocol.order should list at least one class, and each class only once.")
    return labels


def class_order(
    protocol: Protocol, class_names: list[str], empty: Collection[int] = (), by_number: bool = True
) -> list[int]:
    """The dataset's label of each class learned, first to last.

    `empty` classes are left out where the protocol takes whatever classes there are. Without `by_number`, names that
    are numbers count as any others do.
    """
    labels = in_sequence(class_names) if by_number else list(range(len(class_names)))
    candidates, order = _candidates(protocol, class_names, labels), protocol.order
    if protocol.dataset == "any" and not isinstance(order, list):
        candidates = [label for label in candidates if label not in empty]
    count = len(candidates)
    if isinstance(order, list):
        positions = _listed(order, [class_names[label] for label in candidates], by_number)
    elif isinstance(order, int):
        if order >= 1 << 32:
            raise InputError(f"protocol.order={order} is too large for a seed. Use one below {1 << 32}.")
        positions = _shuffled(order, count)
    elif order not in ORDERS:
        raise InputError(
            f"protocol.order={order} is not a named order, a seed or a [list]. {suggestion(order, ORDERS)}"
        )
    elif order in SEEDED:
        positions = _shuffled(SEEDED[order], count)
    elif order == "natural":
        positions = list(range(count))
    elif count == 100:
        positions = [int(label) for label in _published()["cifar100"][order]]
    else:
        raise InputError(f"protocol.order={order} orders 100 classes, but there are {count}. Use a seed or `natural`.")
    if protocol.classes and protocol.classes > len(positions):
        raise InputError(f"protocol.classes={protocol.classes}, but there are only {len(positions)}. Lower it.")
    return [candidates[position] for position in positions[: protocol.classes]]
