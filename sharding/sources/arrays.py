"""Datasets that are stored as pixels: the demo, CIFAR, and NumPy's .npz and .npy files."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import resources
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from sharding.dataset import Reading, Split
from sharding.errors import InputError, some
from sharding.files.notes import digest
from sharding.plan import Ids
from sharding.sources import columns, splits
from sharding.sources.rows import Images, Labels, Layout, Rows, RowSource, SplitLabels

ENDINGS = (".npz", ".npy")
CLASS_LISTS = ("class_names", "classes", "label_names")
Array = tuple[Path, str | None]  # a file, and a key if it is an .npz


class ArrayImages(Images):
    def __init__(self, values: np.ndarray, origin: str) -> None:
        self.values, self._origin = values, origin  # [n, height, width] or [n, height, width, channels]

    def stored(self, row: int) -> np.ndarray:
        return self.values[row]

    def name(self, row: int) -> str:
        return f"{self._origin} image {row}"

    def stamp(self, rows: Ids) -> str:
        return digest(self.values.shape, self.values.dtype, rows)


class PixelSource(RowSource):
    def _fingerprint(self) -> str:
        pixels = [part.values for part in self.parts.values() if isinstance(part, ArrayImages)]
        return digest(self.class_names, *self.labels.values(), *pixels)

    def check(self, split: Split, ids: Ids) -> None:
        if len(ids) and self.stored(split, 0).shape[2:] == (4,):  # type: ignore[union-attr]
            super().check(split, ids)  # nothing can fail, but some may be transparent

    def stamp(self, split: Split, ids: Ids) -> str:
        return digest(self.fingerprint, split, super().stamp(split, ids))  # this fingerprint is of every value


class ArraySource(PixelSource):
    """Pixels [n, height, width, 3] that a program has made."""

    def __init__(
        self, kind: str, class_names: list[str], pixels: Mapping[Split, np.ndarray], labels: Mapping[Split, ArrayLike]
    ) -> None:
        own: SplitLabels = {split: np.asarray(values, np.int32) for split, values in labels.items()}
        super().__init__(kind, class_names, own, {split: ArrayImages(pixels[split], split) for split in pixels})


def demo_layout() -> Layout:
    """The Fashion-MNIST subset that ships in the package."""

    def rows(split: str) -> Rows:
        with (resources.files("sharding.sources") / "fashion_mnist.npz").open("rb") as file, np.load(file) as stored:
            pixels = ArrayImages(stored[f"{split}_images"][..., None].repeat(3, axis=-1), split)
            return Rows(pixels, Labels.among(stored["class_names"].tolist(), stored[f"{split}_labels"], "demo"))

    return Layout("demo", {split: partial(rows, split) for split in ("train", "test")}, PixelSource)


def layout(files: Mapping[str, Sequence[Path]], reading: Reading) -> Layout:
    """An array's split is named by its key (`x_train`, `val_images`), or else by its file."""
    found: dict[str, dict[str, list[Array]]] = {}
    class_list = None
    for split, paths in files.items():
        for path in paths:
            for key in _keys(path):
                name = key or path.stem
                if name.lower() in CLASS_LISTS:
                    class_list = path, key
                else:
                    own = (splits.word_of(key) if key else None) or split
                    found.setdefault(own, {}).setdefault(_column(name), []).append((path, key))
    if len(found) > 1:
        found.pop(splits.UNSPLIT, None)
    rows: dict[str, Callable[[], Rows]] = {s: partial(_rows, own, class_list, reading) for s, own in found.items()}
    return Layout("arrays", rows, PixelSource)


def _column(name: str) -> str:
    """An array's name without the word for its split."""
    word = splits.word_of(name)
    return (re.sub(word, "", name, flags=re.IGNORECASE).strip("_-. ") or name) if word else name


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a readable NumPy file of plain arrays ({error}).") from error


def _keys(path: Path) -> list[str | None]:
    if path.suffix.lower() == ".npy":
        return [None]
    with _reading(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def _load(path: Path, key: str | None) -> np.ndarray:
    with _reading(path):
        if key is None:
            return np.asarray(np.load(path, mmap_mode="r"))
        with np.load(path) as archive:
            return archive[key]


def _rows(arrays: dict[str, list[Array]], class_list: Array | None, reading: Reading) -> Rows:
    if several := next((own for own in arrays.values() if len(own) > 1), None):
        raise InputError(f"{some(path for path, _ in several)} have the same arrays. Give one file as data.path.")
    loaded = {column: _load(*own[0]) for column, own in arrays.items()}
    path = next(iter(arrays.values()))[0][0]
    where = f"{path}, with the shapes {some((list(values.shape) for values in loaded.values()), 20)},"
    pictures = [column for column, values in loaded.items() if values.ndim >= 3]
    image = columns.image_column(list(loaded), pictures, reading.image_column and _column(reading.image_column), where)
    possible = [c for c, values in loaded.items() if values.ndim < 3 and values.shape[:1] == loaded[image].shape[:1]]
    label = columns.label_column(list(loaded), possible, reading.label_column and _column(reading.label_column), where)
    if label not in possible:
        raise InputError(f"{where} has not one label in {label} for each image in {image}.")
    labels = _one_each(loaded[label], f"{label} in {path}")
    pixels = ArrayImages(_channels_last(loaded[image], f"{image} in {path}"), f"{path}: {image}")
    if class_list and labels.dtype.kind in "iu":
        return Rows(pixels, Labels.among(_load(*class_list).astype(str).ravel().tolist(), labels, path))
    return Rows(pixels, Labels.of(labels, path))


def _one_each(labels: np.ndarray, where: str) -> np.ndarray:
    """From [n], [n, 1], or one-hot [n, classes]."""
    if labels.ndim == 2 and labels.shape[1] > 1:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise InputError(f"{where} has {labels.shape[1]} labels for each image, where one class is expected.")
        return labels.argmax(1)
    labels = labels.ravel()
    return labels.astype(np.int64) if labels.dtype.kind == "f" and (labels == labels.round()).all() else labels


def _channels_last(values: np.ndarray, where: str) -> np.ndarray:
    if values.dtype.kind in "buif":
        if values.ndim == 3 or (values.ndim == 4 and values.shape[3] in (1, 3, 4)):
            return values
        if values.ndim == 4 and values.shape[1] in (1, 3, 4):
            return values.transpose(0, 2, 3, 1)
    raise InputError(
        f"{where} is {values.dtype} {list(values.shape)}. Expected are numbers [n, height, width], or the same with "
        "1, 3 or 4 channels, first or last."
    )
