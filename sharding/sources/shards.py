"""Images inside tars, used in place through an index: our packs, others' WebDataset shards, and ImageNet's own tars."""

import tarfile
import threading
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharding.dataset import Dataset, Hashes, Loader, LoaderOptions, Reading, Split
from sharding.errors import InputError
from sharding.files import images, transport
from sharding.files.node_cache import open_cache
from sharding.files.notes import digest
from sharding.files.places import Place
from sharding.files.transport import StoredFile, is_remote
from sharding.loaders.threads import thread_pool
from sharding.plan import Ids
from sharding.sources import imagenet, tar_index
from sharding.sources.file_names import require_whole_series
from sharding.sources.rows import Labels, Layout, Rows, SplitLabels
from sharding.sources.source import MAX_HELD_BYTES, SPLITS, Source
from sharding.sources.tar_index import Records, tar_chunks

SCANS_AT_ONCE, FIRST_MEMBERS = 4, 64
ENDINGS = (".tar", *tar_index.GZIPPED)


class ShardSource(Source):
    """Images in tars. Gzipped ones give up their images only as a whole, and `shards` describes them uncompressed.

    `suspects` are the only samples that `check` must decode; None if nobody has decoded any yet.
    """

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
        self.compressed = any(tar_index.is_gzipped(shard.address) for shard in shards)
        self.seekable = not (self.remote or self.compressed)
        self._whole, self._lock = lru_cache(2)(transport.read_whole), threading.Lock()
        if self.compressed:
            self.held_bytes = sum(shard.size for shard in shards)
            self.held_files = f"The gzipped shards, such as {shards[0].address},"
            self._whole = lru_cache(None if self.held_bytes <= MAX_HELD_BYTES else 2)(_uncompressed)

    def name(self, split: Split, sample: int) -> str:
        member = self._names[split][sample].decode() if self._names else member_key(split, sample)
        return f"{member} in {self.shards[self.records[split]['shard'][sample]].address}"

    def stored(self, split: Split, sample: int) -> bytes:
        _, number, offset, size, crc, _ = self.records[split][sample].item()
        shard, data = self.shards[number], None
        if size > images.MAX_FILE_BYTES:
            raise images.too_large(self.name(split, sample))
        if transport.is_remote(shard.address) or self.compressed:
            with self._lock:
                data = self._whole(shard)[offset : offset + size]
        else:
            with suppress(FileNotFoundError):
                data = transport.read_range(shard.address, offset, size)
        if data is None or zlib.crc32(data) != crc:
            if not self.compressed:
                transport.require_size(shard)
            raise InputError(f"{self.name(split, sample)} does not match its checksum. Copy the shard again.")
        return data

    def places(self, split: Split, ids: Ids) -> list[Place] | None:
        if not self.seekable:
            return None
        return [
            (self.shards[number].address, offset, size, crc, plain, None)
            for _, number, offset, size, crc, plain in self.records[split].take(ids).tolist()
        ]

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
        if not self.compressed:
            for number in np.unique(self.records[split]["shard"][ids]):
                transport.require_size(self.shards[number])
        if self._suspects is None or self.compressed:
            super().check(split, ids)
        elif self._decode(split, np.intersect1d(self._suspects[split], ids)):
            self.details["transparent"] = True

    def are_alike(self, ids: Ids) -> bool:
        return Dataset.are_alike(self, ids) if self.remote else super().are_alike(ids)

    def loader(self, options: LoaderOptions) -> Loader:
        if self.compressed or (cache := open_cache(options, self.remote)) is None:
            return super().loader(options)
        from sharding.loaders.staging import StagingLoader

        return StagingLoader(self, options, cache)


def _uncompressed(shard: transport.StoredFile) -> bytes:
    return transport.retrying(shard.address, lambda: b"".join(tar_chunks(shard.address)))


def member_key(split: Split, sample: int) -> str:
    """A sample's WebDataset key in our packs."""
    return f"{split}-{sample:09d}"


class Indexed:
    """The images of one split's shards."""

    def __init__(self, addresses: Sequence[str], reading: Reading) -> None:
        with thread_pool("index", SCANS_AT_ONCE) as pool:
            scans = list(pool.map(partial(tar_index.remembered_scan, reading=reading), addresses))
        self.remote_checksums = [(scan.file.address, scan.fetched) for scan in scans if scan.fetched]
        suspects, first = [], 0
        for number, scan in enumerate(scans):
            if not len(scan.records):
                raise InputError(
                    f"{scan.file.address} holds no images (.jpg, .png, .webp ...), so it is no shard. If it is an "
                    "archive, unpack it into a folder of your own. Otherwise name the shards by a pattern without it."
                )
            scan.records["shard"] = number
            suspects.append(scan.suspects + first)
            first += len(scan.records)
        self.shards, self.suspects = [scan.file for scan in scans], np.concatenate(suspects)
        self.records = np.concatenate([scan.records for scan in scans])
        self.names = np.concatenate([scan.names for scan in scans])
        self.hashes = np.concatenate([scan.hashes for scan in scans])
        self.labels = np.concatenate([scan.labels for scan in scans])

    def require_labels(self, missing: np.ndarray, remedy: str) -> None:
        if missing.any():
            row = missing.argmax()
            shard = self.shards[self.records["shard"][row]]
            raise InputError(f"{self.names[row].decode()} in {shard.address} has no label. {remedy}")


def _source(kind: str, class_names: list[str], labels: SplitLabels, parts: dict[Split, Indexed]) -> ShardSource:
    shards: list[StoredFile] = []
    records = {split: np.zeros(0, tar_index.RECORD) for split in SPLITS}
    hashes = {split: np.zeros(0, np.uint64) for split in SPLITS}
    for split, part in parts.items():
        records[split], hashes[split] = part.records, part.hashes
        records[split]["label"] = labels[split]
        records[split]["shard"] += len(shards)
        shards += part.shards
    fingerprint = digest(class_names, *(rows[field] for rows in records.values() for field in ("label", "crc")))
    details = {"format": kind, "max_side": None, "skipped": 0}
    names = {split: part.names for split, part in parts.items()}
    suspects = {split: part.suspects for split, part in parts.items()}
    decoded = all(is_remote(shard.address) for shard in shards)
    found = ShardSource(
        class_names, shards, records, hashes, fingerprint, details, names, suspects if decoded else None
    )
    found.remote_checksums = tuple(pair for part in parts.values() for pair in part.remote_checksums)
    return found


def is_shard(path: Path) -> bool:
    """False if no label is among its first members. A damaged tar is refused as such when it is read."""
    with suppress(tarfile.TarError, EOFError), tarfile.open(path, "r|*") as tar:
        return any(
            member.name.lower().endswith((".cls", ".json", ".label", ".label.txt"))
            for member in islice(tar, FIRST_MEMBERS)
        )
    return True


def layout(addresses: Mapping[str, Sequence[str | Path]], reading: Reading, whole: bool) -> Layout:
    """Ids follow the order of the shards and of their members. If `whole`, each split must be a full series."""

    def rows(own: Sequence[str | Path]) -> Rows:
        if whole and not reading.accepted:
            require_whole_series([Path(address) for address in own])
        part = Indexed([str(address) for address in own], reading)
        part.require_labels(
            part.labels == ("-1" if part.labels.dtype.kind == "U" else -1),
            "Expected is a .cls or .json file of the same name, or data.label_column to name another ending. If the "
            "tar is an archive of class folders, unpack it into a folder of your own.",
        )
        return Rows(part, Labels.of(part.labels, own[0]))

    return Layout("webdataset", {name: partial(rows, own) for name, own in addresses.items()}, _source)


def ilsvrc_layout(folder: Path) -> Layout:
    """Ids are those of the same images unpacked into class folders."""

    def in_class_order(part: Indexed, wnids: list[str]) -> Rows:
        labels = Labels.of(wnids, folder)
        order = np.lexsort((part.names, labels.codes))
        part.records, part.names, part.hashes = part.records[order], part.names[order], part.hashes[order]
        return Rows(part, Labels(labels.codes[order], labels.values))

    def train() -> Rows:
        part = Indexed([str(folder / imagenet.TRAIN_TAR)], Reading())
        return in_class_order(part, [name.partition(b".tar/")[0].rpartition(b"/")[2].decode() for name in part.names])

    def val() -> Rows:
        solution = imagenet.validation_classes(folder)
        if solution is None or not (folder / imagenet.VAL_TAR).exists():
            raise InputError(f"{folder} has {imagenet.TRAIN_TAR}, and needs {imagenet.VAL_TAR} and {imagenet.DEVKIT}.")
        part = Indexed([str(folder / imagenet.VAL_TAR)], Reading())
        stems = [Path(name.decode()).stem for name in part.names]
        imagenet.require_all_present(solution, stems, folder / imagenet.VAL_TAR)
        part.require_labels(np.array([stem not in solution for stem in stems]), "Use the devkit of ILSVRC2012.")
        return in_class_order(part, [solution[stem] for stem in stems])

    return Layout("ilsvrc", {"train": train, "val": val}, _source)
