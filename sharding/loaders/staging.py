"""The shard loader for a slow disk or a remote store: it reads a task's images from the node's cache.

Shards with new or test images are copied whole. From the others only the exemplars are copied, into an *extract*:
a count, that many (offset in the shard, size) pairs, all as int64, and then the images. The memory only ever drops
exemplars of old classes, so one extract serves all later tasks.
"""

import zlib
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from sharding.dataset import LoaderOptions, Needs, Split
from sharding.errors import InputError
from sharding.files import transport
from sharding.files.images import Stored
from sharding.files.node_cache import NodeCache
from sharding.files.notes import digest
from sharding.files.places import Place
from sharding.loaders.prefetch import Readable, SourceLoader
from sharding.plan import Ids

Records = NDArray[np.void]


class Sharded(Readable, Protocol):
    """Images in shards. A record has a sample's label, shard, offset, size, crc, and whether it is a plain JPEG."""

    shards: list[transport.StoredFile]
    records: dict[Split, Records]


class Copy(NamedTuple):
    path: Path
    positions: dict[int, int] | None = None  # in an extract, of each offset of the shard

    def position(self, offset: int) -> int | None:
        return offset if self.positions is None else self.positions.get(offset)


class StagingLoader(SourceLoader):
    def __init__(self, source: Sharded, options: LoaderOptions, cache: NodeCache) -> None:
        super().__init__(source, options)
        self.source, self._cache = source, cache
        self._copies: dict[int, Copy] = {}

    def stage(self, needs: Needs) -> None:
        records, shards = self.source.records, self.source.shards
        wanted_whole, scattered = [records["train"]["shard"][needs.new]], needs.exemplars
        if needs.held_out_split == "test":
            wanted_whole.append(records["test"]["shard"][needs.held_out])
        else:
            scattered = np.concatenate([scattered, needs.held_out])
        whole = np.unique(np.concatenate(wanted_whole)).tolist()
        few = records["train"][np.unique(scattered)]
        few = np.sort(few[~np.isin(few["shard"], whole)], order=["shard", "offset"])
        numbers, starts = np.unique(few["shard"], return_index=True)
        extracts = dict(zip(numbers.tolist(), np.split(few, starts)[1:], strict=True))
        self._cache.require_room(sum(shards[n].size for n in whole) + sum(map(_extract_size, extracts.values())))

        earlier = defaultdict(list)
        for path in sorted(self._cache.entries.glob("*.extract")):
            earlier[path.name.partition(".")[0]].append(path)
        whole_names = [shards[number].sha256 for number in whole]
        self._cache.hold(whole_names + [path.name for number in extracts for path in earlier[shards[number].sha256]])
        paths = {n: self._extract_path(n, rows, earlier[shards[n].sha256]) for n, rows in extracts.items()}
        self._cache.hold(whole_names + [path.name for path in paths.values()])

        # Extracts come first, while the last task's shards are still here to be cut from.
        for number, rows in extracts.items():
            if not paths[number].exists():
                content = partial(self._extract, shards[number], rows)
                self._cache.ensure(paths[number].name, _extract_size(rows), shards[number].address, content)
        copies = {number: Copy(path, _positions(path)) for number, path in paths.items()}
        self._copies = copies | {number: Copy(self._cache.copy(shards[number])) for number in whole}

    def _extract_path(self, number: int, rows: Records, earlier: list[Path]) -> Path:
        for path in earlier:
            if _positions(path).keys() >= set(rows["offset"].tolist()):
                return path
        return self._cache.entries / f"{self.source.shards[number].sha256}.{digest(rows['offset'])}.extract"

    def _extract(self, shard: transport.StoredFile, rows: Records) -> transport.Chunks:
        yield np.append(len(rows), np.stack([rows["offset"], rows["size"]], axis=1)).astype("<i8").tobytes()
        local, whole = str(self._cache.entries / shard.sha256), None
        for offset, size, crc in rows[["offset", "size", "crc"]].tolist():
            data = _read_intact(local, offset, size, crc)
            if data is None and whole is None:
                data = transport.read_range(shard.address, offset, size)
            if data is None:
                whole = whole or b"".join(transport.verified_chunks(shard))
                data = whole[offset : offset + size]
            if zlib.crc32(data) != crc:
                raise OSError(f"the image at byte {offset:,} does not match its checksum")
            yield data

    def places(self, split: Split, ids: Ids) -> list[Place]:
        found: list[Place] = []
        for _, number, offset, size, crc, plain in self.source.records[split].take(ids).tolist():
            copy = self._copies.get(number)
            position = copy.position(offset) if copy else None
            if copy and position is not None:
                found.append((str(copy.path), position, size, crc, plain, None))
            else:
                shard = self.source.shards[number]
                path = f"{self._cache.entries}/{shard.sha256}" if transport.is_remote(shard.address) else shard.address
                found.append((path, offset, size, crc, plain, None))
        return found

    def stored(self, split: Split, sample: int) -> Stored:
        _, number, offset, size, crc, _ = self.source.records[split][sample].item()
        if copy := self._copies.get(number):
            position = copy.position(offset)
            if position is not None:
                if data := _read_intact(str(copy.path), position, size, crc):
                    return data
                self._copies.pop(number, None)
                copy.path.unlink(missing_ok=True)
        # It was not staged, or its copy was damaged or swept away.
        shard = self.source.shards[number]
        if not transport.is_remote(shard.address):
            return self.source.stored(split, sample)
        for _ in range(3):
            path = self._cache.copy(shard)
            if data := _read_intact(str(path), offset, size, crc):
                return data
            path.unlink(missing_ok=True)
        raise InputError(f"Copies of {shard.address} do not last in {path.parent}. Set another data.cache_dir.")

    def close(self) -> None:
        super().close()
        self._cache.close()


def _read_intact(path: str, offset: int, size: int, crc: int) -> bytes | None:
    with suppress(FileNotFoundError):
        data = transport.read_range(path, offset, size)
        if data and zlib.crc32(data) == crc:
            return data
    return None


def _extract_size(rows: Records) -> int:
    return 8 + 16 * len(rows) + int(rows["size"].sum())


def _positions(path: Path) -> dict[int, int]:
    """Empty for an extract that is gone or damaged."""
    with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        count = min(int.from_bytes(file.read(8), "little"), path.stat().st_size // 16)
        offsets, sizes = np.frombuffer(file.read(16 * count), "<i8").reshape(count, 2).T
        return dict(zip(offsets.tolist(), (file.tell() + sizes.cumsum() - sizes).tolist(), strict=True))
    return {}
