"""Turning any source into a pack. The manifest is written last, and until then the folder is no dataset."""

import json
import logging
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from sharding.dataset import Dataset, Reading
from sharding.errors import InputError, some, suggestion
from sharding.files import images
from sharding.files.atomic import atomically
from sharding.files.lock import Busy, FolderLock
from sharding.files.notes import digest
from sharding.loaders.threads import thread_pool
from sharding.packs import beton, repair
from sharding.packs.conversion import Conversion
from sharding.packs.manifest import FORMATS, MANIFEST, UNFINISHED, VERSION, Entry, Manifest, read_manifest, write_index
from sharding.packs.reader import open_dataset
from sharding.packs.shard_writer import write_shards
from sharding.sources.file_names import is_clutter
from sharding.sources.source import SPLITS, Source

log = logging.getLogger(__name__)
JOB = Path(UNFINISHED, "job.json")  # what an unfinished pack is being made of
# Told the phase, its total number of images or files, and how many more are done. It may raise, to stop the packing.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Packing:
    format: str
    max_side: int | None = None
    quality: int = 90
    skip_bad: bool = False
    workers: int | None = None  # all cores
    reading: Reading = Reading()  # noqa: RUF009 - a frozen value

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise InputError(f"--format {self.format} is unknown. {suggestion(self.format, FORMATS)}")
        ranges = {
            "--max-side": (self.max_side, 8, images.MAX_SIDE),
            "--quality": (self.quality, 1, 100),
            "--workers": (self.workers, 1, 1024),
        }
        for option, (value, least, most) in ranges.items():
            if value is not None and not least <= value <= most:
                raise InputError(f"{option} is {value}. Give a number from {least} to {most}.")
        if self.reading.value_range and not self.reading.value_range[0] < self.reading.value_range[1]:
            raise InputError(f"--value-range is {self.reading.value_range}. Give the lower value first.")

    @property
    def resized_quality(self) -> int | None:
        return None if self.max_side is None else self.quality


def pack(path: str, out: Path, packing: Packing, progress: Progress = lambda *_: None) -> Manifest:
    """Pack the dataset at `path` into `out`, go on from where the same call stopped, or verify and repair its pack."""
    out = out.expanduser()
    is_finished = (out / MANIFEST).exists()
    if is_finished and os.path.realpath(Path(path).expanduser()) == os.path.realpath(out):
        return repair.verified(out, progress)
    if packing.format == "ffcv":
        beton.adapter()
    _require_usable(out, path)
    reading = replace(packing.reading, test="wanted", accepted=is_finished or (out / JOB).exists())
    if is_finished:  # the releases, whose packs have no content, ignored transparency
        reading = replace(reading, drops_alpha=not read_manifest(str(out / MANIFEST)).source_content)
    source = _opened(path, reading)
    if not isinstance(source, Source):
        raise InputError(f"{path} is an FFCV pack, which cannot be packed again. Give its source.")
    for notice in source.notices:
        log.warning(notice)
    if source.unused_files:
        log.warning(f"It is read as {source.layout}, without {some(own.name for own in source.unused_files)}.")
    if source.test_split and source.unused_splits:
        log.warning(
            f"{source.test_split} is packed as the test split, not {some(source.unused_splits)}. See --test-split."
        )
    if is_finished:
        manifest = _same_pack(out, source, packing)
        if not (damaged := repair.damaged_files(out, manifest, progress)):
            shutil.rmtree(out / UNFINISHED, ignore_errors=True)
            return manifest
    elif source.details["format"] in FORMATS and (source.details["max_side"] or source.details["skipped"]):
        raise InputError(f"{path} was resized or has images left out, which a new pack would hide. Give its source.")
    try:
        with FolderLock(out / UNFINISHED):
            if is_finished and manifest.format == "webdataset" and manifest.index not in damaged:
                repair.rewrite_shards(source, out, manifest, damaged)
            else:
                _claim(out, path, source, packing)
                skip_bad = packing.skip_bad or (is_finished and bool(manifest.skipped))
                manifest = _write(source, out, replace(packing, skip_bad=skip_bad), progress)
    except Busy as error:
        raise InputError(f"Another `cil pack` is writing {out}. Wait for it, or choose another --out.") from error
    except OSError as error:
        raise InputError(f"Cannot write {out} ({error}). Make room or choose another --out, and run again.") from error
    shutil.rmtree(out / UNFINISHED, ignore_errors=True)
    if is_finished:
        log.warning(f"Repaired what was damaged or missing in {out}: {some(entry.name for entry in damaged)}.")
    return manifest


def _opened(path: str, reading: Reading) -> Dataset:
    """`open_dataset`, with advice that names this command's options in place of a run's keys."""
    try:
        return open_dataset(path, reading=reading)
    except InputError as error:
        message = re.sub(
            r"data\.(layout|test_split|\w+_column)(=?)", lambda key: f"--{key[1].replace('_', '-')}{key[2]}", str(error)
        )
        raise InputError(message.replace("data.path=", "").replace("data.path", "the source")) from error


def _require_usable(out: Path, path: str) -> None:
    source = Path(path).expanduser()
    if os.path.isdir(source) and out.resolve().is_relative_to(source.resolve()):  # noqa: PTH112 - `path` may be no path
        raise InputError(f"--out {out} is inside the source. Choose a folder outside it.")
    ours = (out / MANIFEST).exists() or (out / UNFINISHED).exists()
    if out.exists() and not ours and (out.is_file() or not all(is_clutter(child.name) for child in out.iterdir())):
        raise InputError(f"--out {out} is not an empty folder. Choose a new one.")


def _same_pack(out: Path, source: Source, packing: Packing) -> Manifest:
    found = read_manifest(str(out / MANIFEST))
    wanted = packing.format, packing.max_side, packing.resized_quality
    if (found.format, found.max_side, found.quality) != wanted or not repair.is_made_from(source, out, found):
        raise InputError(f"--out {out} holds a pack of other data, or with other options. Choose a new folder.")
    return found


def _claim(out: Path, path: str, source: Source, packing: Packing) -> None:
    """Keep earlier work if it was this job's. If the source has been edited since, start again."""
    local = os.path.exists(Path(path).expanduser())  # noqa: PTH110 - `path` may be no path
    job = {
        "version": VERSION,
        "source": str(Path(path).expanduser().resolve()) if local else path,
        "format": packing.format,
        "max_side": packing.max_side,
        "quality": packing.resized_quality,
    }
    stamps = [source.content or digest(source.fingerprint, *map(source.hashes, SPLITS))]
    note = out / JOB
    if note.exists():
        earlier = json.loads(note.read_text())
        if earlier["job"] != job:
            raise InputError(f"--out {out} holds an unfinished pack of {earlier['job']}. Finish it, or choose another.")
        if earlier["stamps"] != stamps:
            shards = [shard for split in SPLITS for shard in out.glob(f"{split}-{'[0-9]' * 6}.tar")]
            for stale in (*note.parent.glob("*.npz"), *note.parent.glob("*.bin"), *shards):
                stale.unlink()
    with atomically(note) as unfinished:
        unfinished.write_text(json.dumps({"job": job, "stamps": stamps}))


def _write(source: Source, out: Path, packing: Packing, progress: Progress) -> Manifest:
    samples = Conversion(source, out / UNFINISHED, packing.max_side, packing.resized_quality)
    with thread_pool("pack", packing.workers) as pool:
        samples.run(pool, packing.skip_bad, partial(progress, "Decoding", sum(map(len, source.labels.values()))))
        for split, labels in samples.labels.items():
            if lost := [source.class_names[label] for label in np.setdiff1d(source.labels[split], labels)]:
                raise InputError(f"Without its bad images, the source has no {split} images of {some(lost)}.")
        counts = {split: len(labels) for split, labels in samples.labels.items()}
        advance, table_checksum = partial(progress, "Writing", sum(counts.values())), None
        if packing.format == "ffcv":
            with atomically(out / beton.FILE) as unfinished:
                records, table_checksum = beton.adapter().write(samples, unfinished, pool, advance)
            files = [Entry.of(out / beton.FILE)]
        else:
            files, records = write_shards(samples, out, pool, advance)
    manifest = Manifest(
        version=VERSION,
        format=packing.format,
        source_fingerprint=source.fingerprint,
        max_side=packing.max_side,
        quality=packing.resized_quality,
        counts=counts,
        skipped=samples.skipped,
        class_names=source.class_names,
        index=write_index(out, records, samples.hashes),
        files=files,
        table_checksum=table_checksum,
        test_split=source.test_split,
        value_range=source.details.get("value_range"),
        source_max_side=source.details["max_side"],
        source_content=None if source.drops_alpha else source.content,
        transparent=any(facts["transparent"].any() for facts in samples.facts.values()),
    )
    manifest.write(out)
    return manifest
