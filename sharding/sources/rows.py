"""What every format is reduced to: named splits of rows, each with an image and a label."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharding.dataset import Hashes, Split
from sharding.files import images
from sharding.files.notes import digest, remembered_together
from sharding.files.places import Place
from sharding.loaders.threads import thread_pool
from sharding.plan import Ids
from sharding.sources import columns, splits
from sharding.sources.classes import Labels
from sharding.sources.source import Source, blocks

FILES_HASHED = 256  # of each split
SplitLabels = dict[Split, NDArray[np.int32]]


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
    notices: list[str] = field(default_factory=list)

    @property
    def has_both_splits(self) -> bool:
        return bool(splits.training_names(self.splits) and splits.held_out_names(self.splits))


def rows_by_split(column: str, cells: Labels, where: object) -> dict[str, Ids]:
    """The rows of each split, from a table's split column."""
    names = [columns.split_name(column, value, where) for value in cells.values]
    codes = {name: [code for code, other in enumerate(names) if other == name] for name in names}
    return {name: np.flatnonzero(np.isin(cells.codes, own)) for name, own in codes.items()}
