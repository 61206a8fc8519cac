"""Frozen extractors' features of images without augmentation, and the cache of them that all runs share."""

import logging
import zlib
from collections import ChainMap
from collections.abc import Sequence
from contextlib import closing, suppress
from importlib import metadata
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from harness.benchmark.memory import by_class
from harness.benchmark.protocol import Benchmark
from harness.benchmark.stored import rows_of
from harness.config.views import evaluation_crop
from harness.models.network import AS_PUBLISHED, is_frozen
from harness.training.distributed import Control
from harness.training.feed import Feed
from harness.training.frozen import FrozenPath
from harness.training.modes import weights_checksum
from harness.version import __version__
from sharding.collectives import gather_objects
from sharding.dataset import Split
from sharding.files.notes import digest, user_cache
from sharding.plan import Draw, Ids

log = logging.getLogger(__name__)
CHECKSUM_BYTES = 4
CHUNK = 64  # images of one class. So an image meets the same batch under any class order, task size or seed
LIBRARIES = ("torch", "timm", "harness")


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(CHECKSUM_BYTES, "little")


class FeatureCache:
    """Files of float32 rows after their checksum. One that is deleted or half written is a miss, so none is locked."""

    def __init__(self, most_bytes: int) -> None:
        self.folder, self.most_bytes = user_cache() / "features-v1", most_bytes
        self.writable = True

    def read(self, key: str, rows: int) -> NDArray[np.float32] | None:
        try:
            content = (self.folder / key).read_bytes()
        except OSError:
            return None
        values = content[CHECKSUM_BYTES:]
        if not values or content[:CHECKSUM_BYTES] != _checksum(values):
            return None
        with suppress(OSError):
            (self.folder / key).touch()
        return np.frombuffer(values, "<f4").reshape(rows, -1)

    def write(self, key: str, features: NDArray[np.float32]) -> None:
        if not self.writable:
            return
        values = features.astype("<f4").tobytes()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / key).write_bytes(_checksum(values) + values)
        except OSError as error:
            self.writable = False
            log.warning(
                f"Cannot write in {self.folder} ({error.strerror}), so the next run computes these features anew. Set "
                "XDG_CACHE_HOME to another folder."
            )

    def trim(self) -> None:
        """Remove the files that were used longest ago, until the rest fit."""
        files = []
        for path in self.folder.glob("*"):
            with suppress(OSError):  # another run may be trimming too
                files.append((path.stat().st_mtime_ns, path.stat().st_size, path))
        room = self.most_bytes
        for _, size, path in sorted(files, reverse=True):
            room -= size
            if room < 0:
                with suppress(OSError):
                    path.unlink()


def is_shared(extractor: nn.Module) -> bool:
    """Whether other runs may have the same extractor: a frozen pretrained backbone with none of a user's code in it."""
    return (
        is_frozen(extractor)
        and getattr(extractor, AS_PUBLISHED, None) is not None
        and all(type(part).__module__.partition(".")[0] in LIBRARIES for part in extractor.modules())
        and not any(part._forward_hooks or part._forward_pre_hooks for part in extractor.modules())
        and not any("forward" in vars(part) for part in extractor.modules())
    )


def _contents(extractor: nn.Module) -> str:
    """A hash of its weights and its layers' settings as they are now, since a method may have edited them."""
    settings = [
        (type(part), sorted((key, value) for key, value in vars(part).items() if isinstance(value, str | int | float)))
        for part in extractor.modules()
    ]
    return digest(getattr(extractor, AS_PUBLISHED), repr(extractor), settings, weights_checksum(extractor))


class FixedFeatures:
    """Computes the features on all ranks, and takes those of a shared backbone from the cache."""

    def __init__(self, benchmark: Benchmark, feed: Feed, frozen_path: FrozenPath, control: Control) -> None:
        self.benchmark, self.feed, self.frozen_path, self.control = benchmark, feed, frozen_path, control
        config, runtime = feed.config, control.runtime
        self.cache = FeatureCache(int(config.data.feature_cache_gb * 1e9))
        stored_as = [benchmark.dataset.details.get(key) for key in ("format", "max_side", "value_range")]
        transform = evaluation_crop(config), config.augment.mean, config.augment.std, config.data.jpeg
        stored_as.append("dropped-alpha" in config.kept_rules)
        precision = runtime.device.type, runtime.dtype, runtime.tuned
        self.circumstances = digest(stored_as, transform, precision, __version__, torch.__version__)
        self.identities: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()

    def of(self, extractors: Sequence[nn.Module], split: Split, ids: Ids) -> Tensor:
        """[len(ids), k * d], on the CPU. Every rank must call it, and does a share of the work."""
        classes = by_class(np.unique(ids), self.benchmark.labels[split]).values()
        chunks = [own[start : start + CHUNK] for own in classes for start in range(0, len(own), CHUNK)]
        rows = rows_of(ids, np.concatenate(chunks))
        return torch.cat([torch.from_numpy(self._all(part, split, chunks)[rows]) for part in extractors], dim=1)

    def _all(self, extractor: nn.Module, split: Split, chunks: list[Ids]) -> NDArray[np.floating]:
        if self.cache.most_bytes and is_shared(extractor) and extractor not in self.identities:
            self.identities[extractor] = digest(_contents(extractor), metadata.version("timm"))
        runtime, identity = self.control.runtime, self.identities.get(extractor) if is_frozen(extractor) else None
        own, keys, found = range(runtime.rank, len(chunks), runtime.world_size), {}, {}
        dataset = self.benchmark.dataset
        hashes = dataset.hashes(split) if identity else np.empty(0)  # of the originals, and the checksums as stored
        for index in self.control.each(own if identity else ()):
            ids = chunks[index]
            keys[index] = digest(identity, self.circumstances, dataset.checksums(split, ids), hashes[ids])
            if (cached := self.cache.read(keys[index], len(chunks[index]))) is not None:
                found[index] = cached
        missing = [index for index in own if index not in found]
        extract = self.frozen_path.features([extractor]) if missing else None
        with closing(self.feed.images(split, (Draw(chunks[index]) for index in missing), False)) as fetched:
            for index, (_, images) in self.control.each(zip(missing, fetched, strict=True)):
                assert extract is not None
                found[index] = extract(images).cpu().numpy()
                if identity:
                    self.cache.write(keys[index], found[index])
        everyone = ChainMap(*gather_objects(found, runtime.host_group))
        if identity and not runtime.local_rank:
            self.cache.trim()
        return np.concatenate([everyone[index] for index in range(len(chunks))])
