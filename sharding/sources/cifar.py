"""CIFAR in its authors' two layouts: the Python one, which is what torchvision downloads, and the binary one."""

import http.client
import pickle
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sharding.dataset import Split
from sharding.errors import InputError
from sharding.files.lock import FolderLock
from sharding.sources.arrays import ArrayImages, PixelSource
from sharding.sources.rows import Labels, Layout, Rows, Splits

URL = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
MD5 = "eb9058c3a382ffc7106e4002c42a8d85"
FOLDER = "cifar-100-python"
FILES: dict[Split, list[str]] = {"train": ["train"], "test": ["test"]}
CIFAR10_FILES: dict[Split, list[str]] = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}


class _Inert:
    """Stands in for each NumPy object in a pickle, and only keeps the data that it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.parts = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.parts = state

    def pixels(self) -> np.ndarray:
        data = max((part for part in self.parts if isinstance(part, bytes | bytearray | str)), key=len)
        flat = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, np.uint8)
        return flat.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


class _DataUnpickler(pickle.Unpickler):
    """Imports nothing and calls nothing that a file names, so a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes under protocol 2
            return lambda text, _: text
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def find(path: Path) -> Path | None:
    for folder in (path, path / FOLDER, path / "cifar-10-batches-py"):
        if (folder / "meta").is_file() or (folder / "batches.meta").is_file():
            return folder
    return None


def layout(path: Path) -> Layout | None:
    if folder := find(path):
        return Layout("cifar", {split: partial(_pickled_rows, folder, split) for split in FILES}, PixelSource)
    for folder in (path, path / "cifar-100-binary", path / "cifar-10-batches-bin"):
        for names, files in (("fine_label_names.txt", FILES), ("batches.meta.txt", CIFAR10_FILES)):
            if (folder / f"{files['train'][0]}.bin").is_file() and (folder / names).is_file():
                rows: Splits = {split: partial(_binary_rows, folder / names, files[split]) for split in FILES}
                return Layout("cifar", rows, PixelSource)
    return None


def _pickled_rows(folder: Path, split: Split) -> Rows:
    hundred = (folder / "meta").is_file()
    prefix, files = ("fine_", FILES) if hundred else ("", CIFAR10_FILES)
    path = folder / ("meta" if hundred else "batches.meta")
    parts, labels = [], []
    try:
        class_names = [_text(name) for name in _load(path)[f"{prefix}label_names"]]
        for name in files[split]:
            path = folder / name
            batch = _load(path)
            parts.append(batch["data"].pixels())
            labels += [int(label) for label in batch[f"{prefix}labels"]]
        pixels = np.ascontiguousarray(np.concatenate(parts))
        if len(pixels) != len(labels):
            raise ValueError("it has not one label for each image")
    except Exception as error:  # a damaged pickle can raise any type
        raise InputError(f"{path} is not a readable CIFAR file ({error}). Download the dataset again.") from error
    return Rows(ArrayImages(pixels, split), Labels.among(class_names, labels, path))


def _binary_rows(names: Path, files: list[str]) -> Rows:
    """A record is the label, after the coarse one in CIFAR-100, and then the red, green and blue planes."""
    label_bytes = 2 if names.name.startswith("fine") else 1
    size, parts = label_bytes + 3 * 32 * 32, []
    for path in (names.with_name(f"{file}.bin") for file in files):
        content = np.fromfile(path, np.uint8)
        if not len(content) or len(content) % size:
            raise InputError(f"{path} has {len(content):,} bytes, not whole records of {size:,}. Download it again.")
        parts.append(content.reshape(-1, size))
    records = np.concatenate(parts)
    pixels = np.ascontiguousarray(records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    labels = Labels.among(names.read_text(errors="replace").split(), records[:, label_bytes - 1], names.parent)
    return Rows(ArrayImages(pixels, files[0]), labels)


def _load(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {_text(key): value for key, value in _DataUnpickler(file, encoding="bytes").load().items()}


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


def download(path: Path) -> None:
    """Put `cifar-100-python` into `path`. Of several ranks, one downloads and the others wait."""
    from torchvision.datasets.utils import download_and_extract_archive

    target = path if path.name == FOLDER else path / FOLDER
    try:
        with FolderLock(target.parent, ".download-lock", wait=True):
            if not find(target):
                with tempfile.TemporaryDirectory(prefix=".download", dir=target.parent) as scratch:
                    download_and_extract_archive(URL, scratch, md5=MD5)
                    Path(scratch, FOLDER).replace(target)
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        raise InputError(f"Could not download {URL} ({error}). Try again, or unpack a copy into {path}.") from error
