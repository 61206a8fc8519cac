"""Which sample goes to which rank, and getting it there. Knows nothing of incremental learning."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sharding.dataset import Dataset, Reading


def open_dataset(path: str, *, download: bool = False, reading: "Reading | None" = None) -> "Dataset":
    """The dataset at `path`, whose layout says how it is read. `download` fetches CIFAR-100 there if it is missing."""
    from sharding.packs import reader

    return reader.open_dataset(path, download=download, reading=reading)
