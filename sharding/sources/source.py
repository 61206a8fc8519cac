"""A dataset whose samples can be read one by one as image files: what `cil pack` takes."""

from abc import abstractmethod
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from sharding.dataset import Dataset, Loader, LoaderOptions, Split, ValueRange
from sharding.errors import InputError
from sharding.files import images
from sharding.files.notes import digest, remembered_together
from sharding.files.places import Place
from sharding.loaders.threads import thread_pool
from sharding.plan import Ids

SPLITS: tuple[Split, Split] = ("train", "test")
IDS_PER_NOTE = 4096
# Parquet and gzip give up their images only many at a time, so training needs them all in memory.
MAX_HELD_BYTES = 2 * 10**9


class Source(Dataset):
    seekable = True  # whether samples are as cheap to read in any order as in their own
    value_range: ValueRange | None = None
    drops_alpha = False
    held_bytes, held_files = 0, ""  # what training must hold in memory, and its name in a message

    @abstractmethod
    def stored(self, split: Split, sample: int) -> images.Stored:
        """The sample's image as the dataset has it. Called from many threads."""

    @abstractmethod
    def name(self, split: Split, sample: int) -> str:
        """Where the user finds the sample."""

    def places(self, split: Split, ids: Ids) -> list[Place] | None:
        """Where other processes find what `stored` gives. None if only this one can read it. Must be quick."""
        return None

    @abstractmethod
    def stamp(self, split: Split, ids: Ids) -> str | None:
        """A key that changes when one of these samples does, found without reading them. None if there is none."""

    @property
    def content(self) -> str | None:
        unscaled = self.unscaled_content
        return digest(unscaled, list(map(float, self.value_range))) if unscaled and self.value_range else unscaled

    @cached_property
    def unscaled_content(self) -> str | None:
        return digest(self.class_names, *(own for split in SPLITS for own in (self.labels[split], self.hashes(split))))

    def picture(self, split: Split, sample: int) -> images.Pixels:
        return images.decode(self.stored(split, sample), self.name(split, sample), self.value_range, self.drops_alpha)

    def read(self, split: Split, sample: int) -> bytes:
        """An image file that gives the sample's picture: the dataset's own, where that does."""
        data = self.stored(split, sample)
        if isinstance(data, bytes) and (self.value_range is None or images.deep_values(data) is None):
            return data
        return images.encode(self.picture(split, sample))

    def examples(self, count: int) -> list[int]:
        """Training images from all over the dataset, or its first ones where seeking is costly."""
        total = len(self.labels["train"])
        return list(range(0, total, total // count + 1) if self.seekable else range(min(total, count)))

    def maybe_deep(self, sample: int) -> bool:
        """False if this training image is known to have 8 bits a channel, without reading it."""
        return True

    def typical_side(self) -> int | None:
        with suppress(images.BadImageError):
            return int(np.median([min(self.picture("train", sample).shape[:2]) for sample in self.examples(5)]))
        return None

    def check(self, split: Split, ids: Ids) -> None:
        """Decodes the images that have not passed before."""
        self._require_small()
        hashes, parts = self.hashes(split), blocks(np.flatnonzero(np.bincount(ids)))
        with thread_pool("check") as pool:
            key, work = (lambda some: digest(hashes[some], self.value_range)), partial(self._decode, split)
            if any(remembered_together("decoded", parts, key, work, pool)):
                self.details["transparent"] = True

    def _decode(self, split: Split, ids: Ids) -> bytes:
        """Refuses a bad image. The result is empty unless one is transparent."""
        is_transparent = False
        for sample in ids.tolist():
            images.decode(data := self.stored(split, sample), self.name(split, sample), self.value_range)
            is_transparent = is_transparent or images.is_transparent(data)
        return b"transparent" * is_transparent

    def are_alike(self, ids: Ids) -> bool:
        pictures = (self.picture("train", int(sample)) for sample in ids)
        shown = (own if np.ptp(own, axis=(0, 1)).any() else own[:1, :1] for own in pictures)  # blank, at any size
        return all(np.array_equal(*pair) for pair in pairwise(shown))

    def checksums(self, split: Split, ids: Ids) -> NDArray[np.uint32]:
        return self.hashes(split)[ids].astype(np.uint32)

    def loader(self, options: LoaderOptions) -> Loader:
        from sharding.loaders.prefetch import SourceLoader

        self._require_small()
        return SourceLoader(self, options)

    def _require_small(self) -> None:
        if self.held_bytes > MAX_HELD_BYTES:
            raise InputError(
                f"{self.held_files} hold {self.held_bytes / 1e9:.1f} GB, and training reads up to "
                f"{MAX_HELD_BYTES / 1e9:g} GB in that form. Convert them with `cil pack`, and train on the pack."
            )


def blocks(ids: Ids) -> list[Ids]:
    return [ids[start : start + IDS_PER_NOTE] for start in range(0, len(ids), IDS_PER_NOTE)]
