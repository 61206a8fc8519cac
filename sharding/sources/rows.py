"""What every format is reduced to: named splits of rows, each with an image and a label, and one list of classes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sharding.dataset import LAYOUT_NAMES, Hashes, Split
from sharding.errors import InputError, some
from sharding.files import images
from sharding.files.notes import digest, remembered_together
from sharding.files.places import Place
from sharding.loaders.threads import thread_pool
from sharding.plan import Ids
from sharding.sources import columns, splits
from sharding.sources.source import Source, blocks

FILES_HASHED = 256  # of each split
SplitLabels = dict[Split, NDArray[np.int32]]


@dataclass(frozen=True)
class Labels:
    """Row k has the label `values[codes[k]]`, which is a number or a name."""

    codes: NDArray[np.integer]
    values: list[Any]
    declared: bool = False  # the values are the dataset's own list of its classes, in its own order
    titles: Mapping[Any, str] = field(default_factory=dict)  # names for numbers

    @classmethod
    def of(cls, column: ArrayLike, where: object) -> "Labels":
        values, codes = np.unique(np.asarray(column), return_inverse=True)
        if values.dtype.kind == "f" and not np.array_equal(values, values.round()):
            raise InputError(f"{where} has labels such as {some(values[values != values.round()])}, not classes.")
        return cls(codes, [value.decode() if isinstance(value, bytes) else value for value in values])

    @classmethod
    def among(cls, names: Sequence[str], column: ArrayLike, where: object) -> "Labels":
        """Numbers that are places in the dataset's list of classes."""
        codes = np.asarray(column, np.int64)
        if len(codes) and (codes.min() < 0 or codes.max() >= len(names)):
            raise InputError(
                f"{where} has labels from {codes.min()} to {codes.max()}, but its {len(names)} classes are numbered "
                f"from 0 to {len(names) - 1}. (-1 usually means that the labels were withheld.)"
            )
        return cls(codes, list(names), declared=True)

    @property
    def numeric(self) -> bool:
        return all(isinstance(value, Number | np.bool_) for value in self.values)

    def take(self, rows: NDArray[np.integer]) -> "Labels":
        """Of some rows, with only the values that these have."""
        if self.declared:
            return replace(self, codes=self.codes[rows])
        codes, is_used = self.codes[rows], np.zeros(len(self.values), bool)
        is_used[codes] = True
        places = is_used.cumsum(dtype=np.int32) - 1
        return replace(self, codes=places[codes], values=list(compress(self.values, is_used)))


def name_classes(by_split: dict[Split, Labels], where: str) -> tuple[list[str], dict[Split, NDArray[np.int32]]]:
    """The class names, and each row's place among them. Unless the dataset declares an order, they are sorted."""
    train = by_split["train"]
    test = by_split.get("test", Labels(np.empty(0, np.int32), []))
    theirs = _spelt_like(train, test, where)
    if theirs and not set(theirs) & set(train.values):
        raise InputError(
            f"The class names of the two splits of {where} differ: training has {some(sorted(train.values))}, and "
            f"the test split has {some(sorted(test.values))}. Both are expected to name the same classes."
        )
    classes = train.values + sorted(set(theirs) - set(train.values), key=str)
    if not train.declared:
        classes = sorted(set(classes))
    place = {value: label for label, value in enumerate(classes)}

    def labels(codes: NDArray[np.integer], values: list[Any]) -> NDArray[np.int32]:
        if values == classes:  # a declared list may have one name twice, as ImageNet's has "crane"
            return codes.astype(np.int32)
        return np.array([place[value] for value in values], np.int32)[codes]

    names = [train.titles.get(value, str(value)) for value in classes]
    return names, {"train": labels(train.codes, train.values), "test": labels(test.codes, theirs)}


def _spelt_like(train: Labels, test: Labels, where: str) -> list[Any]:
    """The test split's values, as the training split would write them."""
    if train.numeric == test.numeric or not test.values:
        return test.values
    if train.numeric:
        number = {name: value for value in train.values for name in (str(value), train.titles.get(value))}
        if unknown := [value for value in test.values if value not in number]:
            raise InputError(
                f"The class names of the two splits of {where} differ: training has the numbers "
                f"{some(sorted(train.values))}, and the test split has {some(unknown)}."
            )
        return [number[value] for value in test.values]
    if not train.declared and all(name.isdecimal() for name in train.values):
        spelling = {int(name): name for name in train.values}
        return [spelling.get(value, str(value)) for value in test.values]
    names = train.values if train.declared else sorted(train.values)
    if min(test.values) < 0 or max(test.values) >= len(names):
        raise InputError(
            f"The test labels of {where} run from {min(test.values)} to {max(test.values)}. A number is a place among "
            f"the {len(names)} training classes ({some(names)}), so 0 to {len(names) - 1} is expected. Give the test "
            "images a label file that names their classes, as data.path=TRAIN::FILE."
        )
    return [names[int(value)] for value in test.values]


class Images(ABC):
    """The images of one split, by row."""

    seekable = True
    max_side: int | None = None  # if they were shrunk to it

    @abstractmethod
    def stored(self, row: int) -> images.Stored:
        """Called from many threads."""

    @abstractmethod
    def name(self, row: int) -> str:
        """Where the user finds the image."""

    def places(self, rows: Ids) -> list[Place] | None:
        """Where other processes find what `stored` gives. None if only this one can read it."""
        return None

    @abstractmethod
    def stamp(self, rows: Ids) -> str | None:
        """As `Source.stamp`."""

    def hash(self, row: int, to_remember: bool = False) -> int:
        """0 for an unreadable image, and for one that `stamp` does not cover if the hash is to be remembered."""
        with suppress(images.BadImageError):  # refused when it is checked or packed
            return images.image_hash(self.stored(row))
        return 0

    def summary(self, labels: NDArray[np.int32]) -> str:
        """This split's part of the fingerprint."""
        return digest(labels, self.contents(len(labels)))

    def contents(self, count: int) -> list[str]:
        """Hashes of evenly spaced images."""
        hashes = []
        for row in range(0, count, count // FILES_HASHED + 1):
            try:
                hashes.append(digest(self.stored(row)))
            except images.BadImageError:  # refused when it is checked or packed
                hashes.append("unreadable")
        return hashes


@dataclass(frozen=True)
class Rows:
    images: Any  # what the layout's `source` takes: `Images`, or an index of tars
    labels: Labels


class RowSource(Source):
    def __init__(self, kind: str, class_names: list[str], labels: SplitLabels, parts: dict[Split, Images]) -> None:
        self.class_names, self.labels, self.parts = class_names, labels, parts
        self.seekable = all(part.seekable for part in parts.values())
        self.details = {"format": kind, "max_side": parts["train"].max_side, "skipped": 0}
        self.fingerprint = self._fingerprint()
        self._hashes: dict[Split, Hashes] = {}

    def _fingerprint(self) -> str:
        return digest(self.class_names, *(part.summary(self.labels[split]) for split, part in self.parts.items()))

    def stored(self, split: Split, sample: int) -> images.Stored:
        return self.parts[split].stored(sample)

    def name(self, split: Split, sample: int) -> str:
        return self.parts[split].name(sample)

    def places(self, split: Split, ids: Ids) -> list[Place] | None:
        return self.parts[split].places(ids)

    def stamp(self, split: Split, ids: Ids) -> str | None:
        return self.parts[split].stamp(ids)

    def hashes(self, split: Split) -> Hashes:
        def read(ids: Ids) -> bytes:
            return np.array([self.parts[split].hash(row, True) for row in ids.tolist()], np.uint64).tobytes()

        if split not in self._hashes:
            parts = blocks(np.arange(len(self.labels[split])))
            with thread_pool("hash", None if self.seekable else 1) as pool:
                notes = remembered_together("hashes", parts, partial(self.stamp, split), read, pool)
            found = np.frombuffer(bytearray().join(notes), np.uint64)
            found[found == 0] = [self.parts[split].hash(row) for row in np.flatnonzero(found == 0).tolist()]
            self._hashes[split] = found
        return self._hashes[split]


Splits = dict[str, Callable[[], Rows]]  # by the dataset's own names; a split is read only if it is used


@dataclass(frozen=True)
class Layout:
    """A dataset that has been recognised, but not yet read."""

    kind: str
    splits: Splits
    source: Callable[[str, list[str], SplitLabels, dict[Split, Any]], Source] = RowSource
    files: list[Path] = field(default_factory=list)  # or folders, that it reads
    unused: list[Path] = field(default_factory=list)  # label files and other data that lie beside them
    doubt: int = 0  # of two readings of one folder, the one with less is taken

    def __str__(self) -> str:
        names = some((f"{path.parent.name}/{path.name}" for path in self.files), 4)
        return LAYOUT_NAMES.get(self.kind, self.kind) + (f" ({names})" if names else "")

    @property
    def rank(self) -> tuple[bool, int]:
        return not self.has_both_splits, self.doubt

    @property
    def has_both_splits(self) -> bool:
        return splits.has_both(self.splits)


def rows_by_split(column: str, cells: Labels, where: object) -> dict[str, Ids]:
    """The rows of each split, from a table's split column."""
    names = [columns.split_name(column, value, where) for value in cells.values]
    codes = {name: [code for code, other in enumerate(names) if other == name] for name in names}
    return {name: np.flatnonzero(np.isin(cells.codes, own)) for name, own in codes.items()}
