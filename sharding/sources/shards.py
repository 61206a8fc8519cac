"""Images inside tars, found by an index: our WebDataset packs, other people's shards, and ImageNet's own tars."""

import threading
import zlib
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharding.dataset import Hashes, Loader, LoaderOptions, Split
from sharding.errors import InputError
from sharding.files import images, transport
from sharding.files.node_cache import open_cache
from sharding.files.notes import digest
from sharding.files.places import Place
from sharding.plan import Ids
from sharding.sources.source import MAX_HELD_BYTES, Source, require_small
from sharding.sources.tar_index import Records, tar_chunks


class ShardSource(Source):
    """`suspects` are the only samples that `check` must decode; None if nobody has decoded any yet."""

    def __init__(
        self,
        class_names: list[str],
        shards: list[transport.StoredFile],
        records: dict[Split, Records],
        hashes: dict[Split, Hashes],
        fingerprint: str,
        details: dict[str, Any],
        names: dict[Split, NDArray[np.bytes_]] | None = None,
        suspects: dict[Split, Ids] | None = None,
    ) -> None:
        self.class_names, self.fingerprint, self.details = class_names, fingerprint, details
        self.shards, self.records, self._names, self._suspects = shards, records, names, suspects
        self._hashes = hashes
        self.labels = {split: np.ascontiguousarray(rows["label"]) for split, rows in records.items()}
        self.remote = any(transport.is_remote(shard.address) for shard in shards)
        self.seekable = not self.remote
        self._whole, self._lock = lru_cache(2)(transport.read_whole), threading.Lock()

    def name(self, split: Split, sample: int) -> str:
        member = self._names[split][sample].decode() if self._names else member_key(split, sample)
        return f"{member} in {self.shards[self.records[split]['shard'][sample]].address}"

    def stored(self, split: Split, sample: int) -> bytes:
        _, number, offset, size, crc, _ = self.records[split][sample].item()
        shard, data = self.shards[number], None
        if size > images.MAX_FILE_BYTES:
            raise images.too_large(self.name(split, sample))
        if transport.is_remote(shard.address):
            with self._lock:
                data = self._whole(shard)[offset : offset + size]
        else:
            with suppress(FileNotFoundError):
                data = transport.read_range(shard.address, offset, size)
        if data is None or zlib.crc32(data) != crc:
            transport.require_size(shard)
            raise InputError(f"{self.name(split, sample)} does not match its checksum. Copy the shard again.")
        return data

    def places(self, split: Split, ids: Ids) -> list[Place] | None:
        if self.remote:
            return None
        return [
            (self.shards[number].address, offset, size, crc, plain, None)
            for _, number, offset, size, crc, plain in self.records[split].take(ids).tolist()
        ]

    def picture(self, split: Split, sample: int) -> images.Pixels:
        return self.decode(split, sample, self.stored(split, sample))

    def decode(self, split: Split, sample: int, data: bytes) -> images.Pixels:
        if self.records[split]["plain"][sample]:
            return images.decode_plain(data, self.name(split, sample))
        return images.decode(data, self.name(split, sample), self.value_range)

    def maybe_deep(self, sample: int) -> bool:
        if self._names:
            return not self._names["train"][sample].lower().endswith((b".jpg", b".jpeg", b".webp"))
        return not self.records["train"]["plain"][sample]

    def typical_side(self) -> int | None:
        return None if self.remote else super().typical_side()

    def hashes(self, split: Split) -> Hashes:
        return self._hashes[split]

    def stamp(self, split: Split, ids: Ids) -> str:
        return digest(self.hashes(split)[ids], self.checksums(split, ids))

    def checksums(self, split: Split, ids: Ids) -> NDArray[np.uint32]:
        return self.records[split]["crc"][ids]

    def check(self, split: Split, ids: Ids) -> None:
        for number in np.unique(self.records[split]["shard"][ids]):
            transport.require_size(self.shards[number])
        if self._suspects is None:
            super().check(split, ids)
        else:
            for sample in self._suspects[split][np.isin(self._suspects[split], ids)].tolist():
                self.picture(split, sample)

    def loader(self, options: LoaderOptions) -> Loader:
        if (cache := open_cache(options, self.remote)) is None:
            return super().loader(options)
        from sharding.loaders.staging import StagingLoader

        return StagingLoader(self, options, self, cache)


class GzipSource(ShardSource):
    """Compressed shards, whose `shards` describe them uncompressed. Each gives up its images only as a whole."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.seekable, self._bytes = False, sum(shard.size for shard in self.shards)
        self._whole = lru_cache(None if self._bytes <= MAX_HELD_BYTES else 2)(_uncompressed)

    def stored(self, split: Split, sample: int) -> bytes:
        _, number, offset, size, crc, _ = self.records[split][sample].item()
        if size > images.MAX_FILE_BYTES:
            raise images.too_large(self.name(split, sample))
        with self._lock:
            data = self._whole(self.shards[number])[offset : offset + size]
        if zlib.crc32(data) != crc:
            raise InputError(f"{self.name(split, sample)} does not match its checksum. Copy the shard again.")
        return data

    def places(self, split: Split, ids: Ids) -> None:
        return None

    def check(self, split: Split, ids: Ids) -> None:
        require_small(self._bytes, f"The gzipped shards, such as {self.shards[0].address},")
        Source.check(self, split, ids)

    def loader(self, options: LoaderOptions) -> Loader:
        self.check("train", np.empty(0, np.int64))
        return Source.loader(self, options)


def _uncompressed(shard: transport.StoredFile) -> bytes:
    return transport.retrying(shard.address, lambda: b"".join(tar_chunks(shard.address)))


def member_key(split: Split, sample: int) -> str:
    """A sample's WebDataset key in our packs."""
    return f"{split}-{sample:09d}"
