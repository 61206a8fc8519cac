"""Verifying a finished pack, and writing its damaged shards again from the source."""

import hashlib
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from sharding.dataset import Split
from sharding.errors import InputError, some
from sharding.files.atomic import atomically
from sharding.files.images import BadImageError, decode
from sharding.loaders.threads import thread_pool
from sharding.packs.conversion import convert
from sharding.packs.manifest import MANIFEST, Entry, Manifest, read_index, read_manifest
from sharding.packs.shard_writer import write_shard
from sharding.sources.source import SPLITS, Source, blocks

VERIFYING = "Verifying"  # the phase that counts files


def damaged_files(folder: Path, manifest: Manifest, progress: Callable[[str, int, int], None]) -> list[Entry]:
    def is_intact(entry: Entry) -> bool:
        return (folder / entry.name).is_file() and Entry.of(folder / entry.name) == entry

    entries, damaged = [manifest.index, *manifest.files], []
    with thread_pool("verify") as pool:
        for entry, intact in zip(entries, pool.map(is_intact, entries), strict=True):
            if not intact:
                damaged.append(entry)
            progress(VERIFYING, len(entries), 1)
    return damaged


def verified(folder: Path, progress: Callable[[str, int, int], None]) -> Manifest:
    """The manifest of a pack whose source is not at hand, if all its files are intact."""
    manifest = read_manifest(str(folder / MANIFEST))
    if damaged := damaged_files(folder, manifest, progress):
        raise InputError(
            f"In {folder}, these do not match their checksums: {some(entry.name for entry in damaged)}. "
            "To repair them, run the `cil pack` command that made it, with its source."
        )
    return manifest


def is_made_from(source: Source, folder: Path, manifest: Manifest) -> bool:
    """Whether the source has the images that were packed. A pack with no `content` is compared image by image."""
    if manifest.source_content and source.content:
        return manifest.source_content == source.content
    if manifest.source_fingerprint != source.fingerprint:
        return False
    try:
        records, _ = read_index(manifest.index.beside(str(folder / MANIFEST)))
    except InputError:  # then the whole pack is written again
        return True

    def checksum(split: Split, sample: int) -> int | None:
        """Of the image as it would be packed now."""
        outcome = convert(source, manifest.max_side, manifest.quality, split, sample)
        if isinstance(outcome, BadImageError):
            return None
        data, _, (*_, is_plain, _, _) = outcome
        is_raw = manifest.format == "ffcv" and not is_plain
        return zlib.crc32(decode(data, "", None, source.drops_alpha).tobytes() if is_raw else data)

    with thread_pool("compare") as pool:
        for split in SPLITS:
            ids, packed = manifest.source_ids(split), records[split]["crc"]
            skipped = np.delete(np.arange(len(source.labels[split])), ids).tolist()
            if any(checksum(split, sample) is not None for sample in skipped):
                return False
            for rows in blocks(np.flatnonzero(source.checksums(split, ids) != packed)):
                if list(pool.map(partial(checksum, split), ids[rows].tolist())) != packed[rows].tolist():
                    return False
    return True


def rewrite_shards(source: Source, folder: Path, manifest: Manifest, damaged: list[Entry]) -> None:
    records, _ = read_index(manifest.index.beside(str(folder / MANIFEST)))

    def samples(split: Split, shard: int) -> Iterator[tuple[int, int, str, bytes]]:
        ids = np.flatnonzero(records[split]["shard"] == shard)
        for sample, original in zip(ids.tolist(), manifest.source_ids(split)[ids].tolist(), strict=True):
            outcome = convert(source, manifest.max_side, manifest.quality, split, original)
            if isinstance(outcome, BadImageError):
                raise outcome
            data, _, facts = outcome
            yield sample, records[split]["label"][sample], facts[-1], data

    for entry in damaged:
        split: Split = "train" if entry.name.startswith("train") else "test"
        with atomically(folder / entry.name) as unfinished:
            write_shard(unfinished, split, samples(split, manifest.files.index(entry)))
            with unfinished.open("rb") as file:
                checksum = hashlib.file_digest(file, "sha256").hexdigest()
            if checksum != entry.sha256:
                raise InputError(f"The source no longer gives the same {entry.name}. Pack it into a new folder.")
