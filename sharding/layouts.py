"""Telling from its layout what kind of dataset a path holds."""

from pathlib import Path

from sharding import cifar, folders
from sharding.arrays import open_demo
from sharding.dataset import Dataset
from sharding.errors import InputError
from sharding.naming import by_split, is_clutter
from sharding.source import require_every_class


def open_dataset(path: str, *, download: bool = False) -> Dataset:
    if path == "demo":
        return open_demo()
    folder = Path(path).expanduser()
    dataset = _open_folder(folder) if folder.is_dir() else None
    if dataset is None and download:
        cifar.download(folder)
        dataset = _open_folder(folder)
    if dataset is None:
        raise InputError(
            f"{path} holds no dataset. Give a folder with train/ and val/ class folders, Parquet or CIFAR."
        )
    require_every_class(dataset, path)
    return dataset


def _open_folder(folder: Path) -> Dataset | None:
    if found := cifar.find(folder):
        return cifar.open_cifar(found)
    if files := by_split(sorted(f.name for f in folder.glob("*.parquet") if not is_clutter(f.name))):
        from sharding.parquet import ParquetSource

        return ParquetSource({split: [folder / name for name in names] for split, names in files.items()})
    if splits := folders.find(folder):
        return folders.open_folders(splits)
    return None
