"""What the harness needs of a dataset and of its loader, whatever the files look like."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from sharding.plan import Draw, Ids

if TYPE_CHECKING:
    from torch import Tensor

Split = Literal["train", "test"]
ValueRange = tuple[float, float]  # the values that become black and white, in images of more than 8 bits
Hashes = NDArray[np.uint64]
RemoteChecksums = tuple[tuple[str, str], ...]  # the address and the SHA-256 of each remote shard
# The layouts that a folder may be read as, by their names in data.layout and in the results.
LAYOUT_NAMES = {
    **{"folder": "class folders", "list": "images with label files", "parquet": "Parquet", "arrow": "Arrow"},
    **{"arrays": "NumPy arrays", "cifar": "CIFAR's own files", "ilsvrc": "ImageNet's tars"},
    **{"webdataset": "WebDataset shards", "beton": "FFCV files"},
}


@dataclass(frozen=True)
class Reading:
    """What a dataset's layout leaves open."""

    test_split: str | None = None
    # "wanted" does without a test split that is not there, and "unused" also without one that cannot be read.
    test: Literal["required", "wanted", "unused"] = "required"
    image_column: str | None = None
    label_column: str | None = None
    value_range: ValueRange | None = None
    accepted: bool = False  # a run has begun on this data, so missing shards or lost grey levels no longer stop it
    layout: str | None = None  # which of a folder's readings to take
    earlier_layout: str | None = None  # the one that a run began with, which it keeps while the folder has it
    drops_alpha: bool = False  # ignore transparency, as the releases did
    remote_checksums: RemoteChecksums = ()  # as another rank has just found them, which spares fetching the shards


@dataclass(frozen=True)
class Crop:
    """Which part of an image a loader cuts and resizes to `size` × `size`.

    whole   all of it, as one view, whatever the draw's keys
    random  a random box for each key: a share `area` of the image, with an aspect between 3/4 and 4/3
    squash  the middle `share` of each side (7/8 in DER: resize to 256 × 256, cut 224)
    centre  the middle square, a `share` of the shorter side (7/8: resize the shorter side to 256, cut 224)
    """

    kind: Literal["whole", "random", "squash", "centre"]
    size: int
    area: tuple[float, float] = (0.08, 1.0)
    share: float = 7 / 8
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"


@dataclass(frozen=True)
class LoaderOptions:
    workers: int = 1  # decoding processes of this rank; with 0, one thread decodes
    pin_memory: bool = False
    reduced_jpeg: bool = False  # decode a JPEG at a half, quarter or eighth of its size where the crop allows
    cache_dir: Path | None = None  # a node-local folder for copies of shards; None reads local shards in place
    cache_bytes: int = 200 * 10**9
    processes_after: int = 16_384  # images. Threads decode those, since processes take seconds to start


@dataclass(frozen=True)
class Needs:
    """All that the ranks will fetch during one task."""

    new: Ids  # training images of the task's own classes
    exemplars: Ids  # training images kept from earlier tasks
    held_out: Ids  # images to evaluate on: those of every class seen so far
    held_out_split: Split = "test"


class Loader(ABC):
    """Fetches exactly what it is asked for. It never shuffles or shards, and keeps no state that a resume needs."""

    def stage(self, needs: Needs) -> None:  # noqa: B027 - most loaders read in place
        """Bring a task's images near. Every rank calls it, off the main thread. It may be slow; no collectives."""

    @abstractmethod
    def fetch(self, split: Split, crop: Crop, draws: Iterable[Draw]) -> Generator["Tensor", None, None]:
        """For each draw, in order, its RGB pixels: uint8 [views, n, size, size, 3]. Only a random crop has views > 1.

        A draw may be empty, and draws differ in length. `draws` is lazy and long, and is read ahead. The
        caller owns each tensor. Closing the generator stops all work on it.
        """

    def close(self) -> None:  # noqa: B027 - most loaders hold nothing between fetches
        """Release files, threads and processes."""


class Dataset(ABC):
    """A labelled image set. A sample's id is its index in its split, and is the same in every packed format."""

    class_names: list[str]
    labels: dict[Split, NDArray[np.int32]]  # by sample id; an index into class_names
    fingerprint: str  # of a sample of the images. It only serves to compare with stored work that has no `content`
    # For the results: "format", "max_side" (None unless resized), "skipped", "value_range" if one is applied, and
    # "transparent" once `check` has met such an image.
    details: dict[str, Any]
    test_split: str | None = None  # the dataset's own name for it. Without one, labels["test"] is empty
    layout: str = ""  # how it was read, in words
    unused_splits: tuple[str, ...] = ()
    unused_files: tuple[Path, ...] = ()  # label files and other data that lie beside it
    notices: tuple[str, ...] = ()  # what the user should know of how it was read
    remote_checksums: RemoteChecksums = ()

    @property
    def content(self) -> str | None:
        """The data's identity: a digest of its class names, its labels and every image, wherever they lie.

        A pack has its source's, unless it resized or skipped images. None for a pack that did not record it.
        """
        return None

    def hashes(self, split: Split) -> Hashes:
        """The `image_hash` of each original image, by sample id, or 0 where it is unknown. Copies have equal ones.

        A pack with no `content` knows only the size and the CRC-32 of what it stores, and gives those.
        """
        return np.zeros(len(self.labels[split]), np.uint64)

    def typical_side(self) -> int | None:
        """The shorter side of its images in pixels, judged by a few. None if that is costly to find out."""
        return None

    def check(self, split: Split, ids: Ids) -> None:  # noqa: B027 - packed and in-memory data were checked when read
        """Refuse, by name, any of these images that could not be loaded. Called before training starts."""

    def are_alike(self, ids: Ids) -> bool:
        """Whether these training images all show the same."""
        return not np.ptp(self.checksums("train", ids))

    def checksums(self, split: Split, ids: Ids) -> NDArray[np.uint32]:
        """The CRC-32 of each of these images, as it is stored."""
        raise NotImplementedError

    @abstractmethod
    def loader(self, options: LoaderOptions) -> Loader: ...
