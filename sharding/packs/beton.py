"""An FFCV pack as a dataset. One .beton holds the training images and then the test images."""

import importlib
import shlex
import sys
from collections.abc import Generator, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sharding.dataset import Crop, Dataset, Hashes, Loader, LoaderOptions, Needs, Reading, Split
from sharding.errors import InputError
from sharding.files import transport
from sharding.files.images import Stored
from sharding.files.node_cache import open_cache
from sharding.files.places import Place, PlaceReader
from sharding.loaders.ffcv_cutter import FfcvCutter
from sharding.loaders.prefetch import PrefetchingLoader
from sharding.packs.manifest import Manifest
from sharding.plan import Draw, Ids
from sharding.sources import betons
from sharding.sources.tar_index import Records

FILE = "images.beton"


def adapter() -> ModuleType:
    threads = torch.get_num_threads()  # importing FFCV sets it to 1
    try:
        return importlib.import_module("sharding.packs.ffcv_adapter")
    except ImportError as error:
        command = f"scripts/install-ffcv.sh {shlex.quote(sys.executable)}"
        raise InputError(
            f"FFCV cannot be imported ({error}). In a checkout of cil-harness, run one of:\n"
            f"  {command}           (Debian or Ubuntu; installs OpenCV's and libjpeg-turbo's headers as root)\n"
            f"  {command} --conda   (no root; takes them from conda-forge with micromamba, mamba or conda)\n"
            "Or pack with --format webdataset, which needs nothing more."
        ) from error
    finally:
        torch.set_num_threads(threads)


class BetonDataset(Dataset):
    def __init__(
        self,
        manifest: Manifest,
        file: transport.StoredFile,
        records: dict[Split, Records],
        hashes: dict[Split, Hashes],
        details: dict[str, Any],
    ) -> None:
        self.class_names, self.fingerprint, self.details = manifest.class_names, manifest.fingerprint, details
        self.file, self.table_checksum = file, manifest.table_checksum
        self._content, self._hashes = manifest.content, hashes
        self.crcs = {split: np.ascontiguousarray(rows["crc"]) for split, rows in records.items()}
        self.labels = {split: np.ascontiguousarray(rows["label"]) for split, rows in records.items()}

    @property
    def content(self) -> str | None:
        return self._content

    def hashes(self, split: Split) -> Hashes:
        return self._hashes[split]

    def checksums(self, split: Split, ids: Ids) -> NDArray[np.uint32]:
        return self.crcs[split][ids]

    def check(self, split: Split, ids: Ids) -> None:
        adapter()
        transport.require_size(self.file)

    def typical_side(self) -> int | None:
        if transport.is_remote(self.file.address):
            return None
        return betons.read([Path(self.file.address)], Reading()).images.typical_side()

    def loader(self, options: LoaderOptions) -> Loader:
        return BetonLoader(self, options)


class BetonLoader(PrefetchingLoader):
    def __init__(self, dataset: BetonDataset, options: LoaderOptions) -> None:
        super().__init__(
            dataset.labels, options, FfcvCutter(reduced_jpeg=options.reduced_jpeg, library=adapter().LIBRARY)
        )
        self._dataset, self._path = dataset, ""  # until it is open
        self._cache = open_cache(options, transport.is_remote(dataset.file.address))

    def stage(self, needs: Needs) -> None:
        self._local_path()

    def _local_path(self) -> str:
        file = self._dataset.file
        if self._cache is None:
            transport.require_size(file)  # reading past the end of a mapped file would kill the process
            return file.address
        self._cache.hold([file.sha256])
        return str(self._cache.copy(file))

    def fetch(self, split: Split, crop: Crop, draws: Iterable[Draw]) -> Generator[torch.Tensor, None, None]:
        if not self._path:
            self._open()
        return super().fetch(split, crop, draws)

    def _open(self) -> None:
        path = self._local_path()
        try:
            intact = betons.tables_checksum(Path(path)) == self._dataset.table_checksum
        except Exception:  # a damaged header fails in many ways
            intact = False
        if not intact:
            raise InputError(f"{path} has a damaged header. Replace that file.")
        _, self._table, allocations = betons.read_tables(Path(path))
        self._sizes = allocations["size"].astype(np.uint32)  # we write one allocation a sample, in order
        self._path = path

    def places(self, split: Split, ids: Ids) -> list[Place]:
        rows = ids + self.counts["train"] if split == "test" else ids
        cells, sizes = self._table.take(rows)["image"].tolist(), self._sizes[rows].tolist()
        crcs, jpeg = self._dataset.crcs[split][ids].tolist(), betons.JPEG
        return [
            (self._path, start, size, crc, mode == jpeg, None if mode == jpeg else (height, width))
            for (mode, width, height, start), size, crc in zip(cells, sizes, crcs, strict=True)
        ]

    def name(self, split: Split, sample: int) -> str:
        return f"The {split} image {sample} in {self._path}"

    def stored(self, split: Split, sample: int) -> Stored:
        """Checked, because FFCV decodes a damaged JPEG without a word."""
        if not Path(self._path).exists():
            self._local_path()  # the copy was swept away
        try:
            with PlaceReader() as reader:
                return reader.read(self.places(split, np.array([sample]))[0])
        except OSError as error:
            problem = f"cannot be read ({error.strerror})" if error.errno else "fails its checksum"
            raise InputError(f"{self.name(split, sample)} {problem}. Replace that file.") from error

    def close(self) -> None:
        super().close()
        if self._path:
            self._path = ""
            del self._table
        if self._cache:
            self._cache.close()
