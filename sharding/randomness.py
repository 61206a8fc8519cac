"""Counter-based randomness: each draw is a pure function of a 64-bit key, so there is no generator state to save."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

Keys = NDArray[np.uint64]


def make_key(*parts: int | str) -> int:
    """The key of a place in the experiment, such as (seed, task, stage)."""
    text = "/".join(str(part) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def derive(keys: ArrayLike, counters: ArrayLike) -> Keys:
    """Child keys, broadcast: output number `counter` of the SplitMix64 stream that starts at each key."""
    steps = np.atleast_1d(counters).astype(np.uint64) + np.uint64(1)
    x = np.asarray(keys, dtype=np.uint64) + steps * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniform(keys: Keys, purpose: str, count: int) -> NDArray[np.float32]:
    """`count` numbers in [0, 1) for each key, [*keys.shape, count]. Different purposes are independent."""
    bits = derive((keys ^ np.uint64(make_key(purpose)))[..., None], np.arange(count))
    return (bits >> np.uint64(40)).astype(np.float32) * np.float32(2.0**-24)


def shuffled(key: int, values: NDArray[np.int64]) -> NDArray[np.int64]:
    # RandomState, unlike Generator, promises the same stream in every NumPy release.
    return np.random.RandomState([key >> 32, key & 0xFFFFFFFF]).permutation(values)
