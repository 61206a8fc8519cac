"""The first half of packing: decode every image once, in the source's order, and shrink those that are too large.

The outcome is kept in parts, so a stopped job loses one part at most. A part holds an image's bytes only if they
changed or are costly to read again; the second half can then take the samples in any order.
"""

import zlib
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from sharding.dataset import Hashes, Split
from sharding.errors import InputError
from sharding.files import images, transport
from sharding.files.atomic import atomically
from sharding.plan import Ids
from sharding.sources.source import SPLITS, Source

IMAGES_PER_PART = 512
# `offset` is within the part, or -1 where the source's own file is used. A bad image has size 0.
FACTS = np.dtype(
    [
        *[("offset", "i8"), ("size", "u4"), ("crc", "u4"), ("height", "u2"), ("width", "u2")],
        *[("plain", "?"), ("transparent", "?"), ("type", "S4")],
    ]
)


class Conversion:
    """The samples that go into a pack. Without the skipped ones, they are numbered as in the source."""

    def __init__(self, source: Source, folder: Path, max_side: int | None, quality: int | None) -> None:
        self.source = source
        self._folder, self._max_side, self._quality = folder, max_side, quality
        self._source_ids: dict[Split, Ids] = {}
        self.facts: dict[Split, np.ndarray] = {}
        self.labels: dict[Split, np.ndarray] = {}
        self.hashes: dict[Split, Hashes] = {}
        self.skipped: list[dict[str, str | int]] = []

    def run(self, pool: Executor, skip_bad: bool, advance: Callable[[int], None]) -> None:
        for split in SPLITS:
            count, parts = len(self.source.labels[split]), []
            for first in range(0, count, IMAGES_PER_PART):
                path, samples = self._part(split, first), range(first, min(first + IMAGES_PER_PART, count))
                if path.with_suffix(".npz").exists():
                    advance(len(samples))
                else:
                    self._write_part(path, pool, split, samples, advance)
                with np.load(path.with_suffix(".npz")) as stored:
                    parts.append(stored["facts"])
                    bad = (first + np.flatnonzero(parts[-1]["size"] == 0)).tolist()
                    for sample, problem in zip(bad, stored["problems"].tolist(), strict=True):
                        name = self.source.name(split, sample)
                        if not skip_bad:
                            raise images.BadImageError(name, problem)
                        self.skipped.append({"split": split, "id": sample, "name": name, "problem": problem})
            facts = np.concatenate([np.zeros(0, FACTS), *parts])
            kept = self._source_ids[split] = np.flatnonzero(facts["size"])
            self.facts[split], self.labels[split] = facts[kept], self.source.labels[split][kept]
            self.hashes[split] = self.source.hashes(split)[kept]

    def read(self, split: Split, sample: int) -> bytes:
        offset, size, crc = self.facts[split][sample].item()[:3]
        original = int(self._source_ids[split][sample])
        if offset < 0:
            data: bytes | None = self.source.read(split, original)
        else:
            data = transport.read_range(str(self._part(split, original)), offset, size)
        if data is None or zlib.crc32(data) != crc:
            raise InputError(f"{self.source.name(split, original)} changed during packing. Pack into a new folder.")
        return data

    def _part(self, split: Split, sample: int) -> Path:
        return self._folder / f"part-{split}-{sample // IMAGES_PER_PART:06d}.bin"

    def _write_part(
        self, path: Path, pool: Executor, split: Split, samples: range, advance: Callable[[int], None]
    ) -> None:
        facts, problems = np.zeros(len(samples), FACTS), []
        with atomically(path) as unfinished, unfinished.open("wb") as file:
            for row, outcome in enumerate(
                pool.map(partial(convert, self.source, self._max_side, self._quality, split), samples)
            ):
                if isinstance(outcome, images.BadImageError):
                    problems.append(outcome.problem)
                else:
                    data, is_own, fact = outcome
                    data = b"" if is_own and self.source.seekable else data
                    facts[row] = (file.tell() if data else -1, *fact)
                    file.write(data)
                advance(1)
        with atomically(path.with_suffix(".npz")) as unfinished, unfinished.open("wb") as file:
            np.savez(file, facts=facts, problems=np.array(problems, str))


def convert(
    source: Source, max_side: int | None, quality: int | None, split: Split, sample: int
) -> tuple[bytes, bool, tuple[Any, ...]] | images.BadImageError:
    """The file that goes into the pack, whether `source.read` gives that too, and its FACTS after the offset."""
    name = source.name(split, sample)
    try:
        data = source.read(split, sample)
        pixels = images.decode(data, name, None, source.drops_alpha)
    except images.BadImageError as error:
        return error
    (height, width), transparent = pixels.shape[:2], images.is_transparent(data)
    scale = 1.0 if max_side is None else max_side / max(height, width)
    if scale < 1:
        height, width = max(1, round(height * scale)), max(1, round(width * scale))
        smaller = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
        data = images.encode(np.asarray(smaller, np.uint8), quality)
    header = images.header(data, name)
    return data, scale >= 1, (len(data), zlib.crc32(data), height, width, header.plain, transparent, header.extension)
