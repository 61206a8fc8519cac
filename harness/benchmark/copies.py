"""Finding images that are copies of each other, by their hashes. A hash of 0 is unknown, and matches nothing."""

import numpy as np
from numpy.typing import NDArray

from sharding.dataset import Hashes


def are_among(hashes: Hashes, others: Hashes) -> NDArray[np.bool_]:
    ordered = np.sort(np.append(others, np.uint64(0)))
    return (ordered.take(ordered.searchsorted(hashes), mode="clip") == hashes) & (hashes != 0)


def repeated(hashes: Hashes, labels: NDArray[np.int32]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """For each image, whether it has a copy, and whether it has one with another label."""
    order = hashes.argsort()
    ordered = hashes[order]
    again = ordered[1:] == ordered[:-1]
    disputed = again & (np.diff(labels[order]) != 0)
    return are_among(hashes, ordered[1:][again]), are_among(hashes, ordered[1:][disputed])
