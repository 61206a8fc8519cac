"""FFCV files that others wrote, such as ffcv-imagenet's pair. NumPy reads their tables, so FFCV is not needed."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sharding.dataset import Reading
from sharding.errors import InputError, some
from sharding.files import images, transport
from sharding.files.notes import digest, files_stamp
from sharding.files.places import Place
from sharding.plan import Ids
from sharding.sources import columns
from sharding.sources.rows import Images, Labels, Layout, Rows

ENDINGS = (".beton", ".ffcv")
# A file is a header, a description of each field, a row for each sample, the pages of data, and their allocations.
VERSION, JPEG = 2, 0
HEADER = np.dtype([("version", "<u2"), ("fields", "<u2"), ("page", "<u4"), ("samples", "<u8"), ("allocations", "<u8")])
FIELD = np.dtype([("type", "u1"), ("name", "S16"), ("arguments", "V1024")])
ALLOCATION = np.dtype([("sample", "<u8"), ("start", "<u8"), ("size", "<u8")])
INTEGER, IMAGE = 1, 2
_IMAGE = np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("start", "<u8")])
_BYTES = np.dtype([("start", "<u8"), ("size", "<u8")])
CELLS = {0: np.dtype("<f8"), INTEGER: np.dtype("<i8"), IMAGE: _IMAGE, 3: _BYTES, 4: "<u8", 5: _BYTES, 6: "<u8"}


class BetonImages(Images):
    def __init__(self, path: Path, cells: NDArray[np.void], sizes: NDArray[np.uint32]) -> None:
        self._path, self._cells, self._sizes = path, cells, sizes
        longer = np.maximum(cells["width"], cells["height"])
        # A writer's `max_resolution` is not recorded, but it leaves many images of several shapes with that side.
        if np.mean(longer == longer.max()) > 0.1 and np.ptp(np.minimum(cells["width"], cells["height"])):
            self.max_side = int(longer.max())

    def stored(self, row: int) -> images.Stored:
        mode, width, height, start = self._cells[row].item()
        data = transport.read_range(str(self._path), start, int(self._sizes[row])) or b""
        if mode == JPEG:
            return data
        if len(data) != height * width * 3:
            raise images.BadImageError(self.name(row), f"has {len(data):,} bytes for {width} × {height} pixels")
        return np.frombuffer(bytearray(data), np.uint8).reshape(height, width, 3)

    def name(self, row: int) -> str:
        return f"Image {row} of {self._path}"

    def places(self, rows: Ids) -> list[Place]:
        path, found = str(self._path), zip(self._cells[rows].tolist(), self._sizes[rows].tolist(), strict=True)
        return [
            (path, start, size, None, False, None if mode == JPEG else (height, width))
            for (mode, width, height, start), size in found
        ]

    def typical_side(self) -> int:
        return int(np.median(np.minimum(self._cells["width"], self._cells["height"])))

    def stamp(self, rows: Ids) -> str | None:
        return files_stamp([self._path], self._cells["start"][rows])

    def summary(self, labels: NDArray[np.int32]) -> str:
        return digest(labels, self._sizes, self.contents(len(labels)))


def layout(files: Mapping[str, Sequence[Path]], reading: Reading) -> Layout:
    return Layout("beton", {split: partial(read, paths, reading) for split, paths in files.items()})


def read(paths: Sequence[Path], reading: Reading) -> Rows:
    if len(paths) > 1:
        raise InputError(f"{some(paths)} are of one split, which takes one FFCV file. Give data.path=TRAIN::TEST.")
    path = paths[0]
    try:
        types, table, allocations = read_tables(path)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise InputError(f"{path} is truncated, or not an FFCV file ({error}). Copy it again.") from error
    names = list(types)
    image = columns.image_column(names, [n for n in names if types[n] == IMAGE], reading.image_column, path)
    label = columns.label_column(names, [n for n in names if types[n] == INTEGER], reading.label_column, path)
    if (types[image], types[label]) != (IMAGE, INTEGER):
        raise InputError(f"In {path}, {image} is expected to be an RGBImageField, and {label} an IntField.")
    cells, order = np.array(table[image]), allocations["start"].argsort()
    starts = allocations["start"][order]
    places = starts.searchsorted(cells["start"]).clip(max=len(starts) - 1)
    if (starts[places] != cells["start"]).any():
        raise InputError(f"{path} is truncated or damaged: it does not say where all its images are. Copy it again.")
    sizes = allocations["size"][order[places]].astype(np.uint32)
    return Rows(BetonImages(path, cells, sizes), Labels.of(table[label], path))


def read_tables(path: Path) -> tuple[dict[str, int], np.ndarray, np.ndarray]:
    """The fields' types, the samples and the allocations. They are mapped, so the ranks of a node share one copy."""
    header = np.fromfile(path, HEADER, 1)[0]
    if header["version"] != VERSION:
        raise ValueError(f"it has format {header['version']}, not {VERSION}")
    fields = np.fromfile(path, FIELD, header["fields"], offset=HEADER.itemsize)
    types = {name.partition(b"\0")[0].decode(): kind for kind, name in fields[["type", "name"]].tolist()}
    if custom := [name for name, kind in types.items() if kind not in CELLS]:
        raise ValueError(f"only its writer's code can read {some(custom)}")
    row = np.dtype([(name, CELLS[kind]) for name, kind in types.items()], align=True)
    table = np.memmap(path, row, "r", HEADER.itemsize + fields.nbytes, (int(header["samples"]),))
    if not 0 < header["allocations"] < path.stat().st_size:
        raise ValueError(f"it ends at byte {path.stat().st_size:,}, and its last table at {header['allocations']:,}")
    return types, np.asarray(table), np.asarray(np.memmap(path, ALLOCATION, "r", int(header["allocations"])))


def tables_checksum(path: Path) -> str:
    """Of the sizes and addresses of the images in one of our packs."""
    _, table, allocations = read_tables(path)
    cells = (table["image"][name] for name in ("mode", "height", "width", "start"))
    return digest(*cells, allocations["start"], allocations["size"])
