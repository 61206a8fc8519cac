"""Tars that others wrote, indexed once and then used in place: WebDataset shards, and the ILSVRC2012 downloads."""

import tarfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from sharding.dataset import Reading, Split
from sharding.errors import InputError
from sharding.files.notes import digest
from sharding.files.transport import StoredFile, is_remote
from sharding.loaders.threads import thread_pool
from sharding.sources import imagenet, tar_index
from sharding.sources.classes import Labels
from sharding.sources.file_names import require_whole_series
from sharding.sources.rows import Layout, Rows, SplitLabels
from sharding.sources.shards import GzipSource, ShardSource
from sharding.sources.source import SPLITS

SCANS_AT_ONCE, FIRST_MEMBERS = 4, 64
ENDINGS = (".tar", *tar_index.GZIPPED)


class Indexed:
    """The images of one split's shards."""

    def __init__(self, addresses: Sequence[str], reading: Reading) -> None:
        with thread_pool("index", SCANS_AT_ONCE) as pool:
            scans = list(pool.map(partial(tar_index.remembered_scan, reading=reading), addresses))
        self.remote_checksums = [(scan.file.address, scan.fetched) for scan in scans if scan.fetched]
        undecodable, first = [], 0
        for number, scan in enumerate(scans):
            if not len(scan.records):
                raise InputError(
                    f"{scan.file.address} holds no images (.jpg, .png, .webp ...), so it is no shard. If it is an "
                    "archive, unpack it into a folder of your own. Otherwise name the shards by a pattern without it."
                )
            scan.records["shard"] = number
            undecodable.append(scan.undecodable + first)
            first += len(scan.records)
        self.shards, self.undecodable = [scan.file for scan in scans], np.concatenate(undecodable)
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
    suspects = {split: part.undecodable for split, part in parts.items()}
    decoded = all(is_remote(shard.address) for shard in shards)
    source = GzipSource if any(tar_index.is_gzipped(shard.address) for shard in shards) else ShardSource
    found = source(class_names, shards, records, hashes, fingerprint, details, names, suspects if decoded else None)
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
