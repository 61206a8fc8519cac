"""A pack's description of itself: `manifest.json`, written last, and `index.npz`, which says where each sample is."""

import hashlib
import io
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from sharding.dataset import Hashes, Split
from sharding.errors import InputError
from sharding.files import transport
from sharding.files.atomic import atomically
from sharding.files.notes import digest
from sharding.files.records import require_format
from sharding.plan import Ids
from sharding.sources.source import SPLITS
from sharding.sources.tar_index import Records

VERSION = 1
MANIFEST, INDEX, UNFINISHED = "manifest.json", "index.npz", ".unfinished"
FORMATS = ("webdataset", "ffcv")


@dataclass(frozen=True)
class Entry:
    name: str
    size: int
    sha256: str

    def __post_init__(self) -> None:
        # Names go into `pipe:` commands, and checksums name files in the cache.
        if not re.fullmatch(r"\w[\w.-]*", self.name, re.ASCII) or not re.fullmatch("[0-9a-f]{64}", self.sha256):
            raise ValueError(f"the entry {self.name!r} is malformed")

    @classmethod
    def of(cls, path: Path) -> "Entry":
        with path.open("rb") as file:
            return cls(path.name, path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())

    def beside(self, manifest_address: str) -> transport.StoredFile:
        before, _, after = manifest_address.rpartition(MANIFEST)
        return transport.StoredFile(before + self.name + after, self.size, self.sha256)


@dataclass(frozen=True)
class Manifest:
    version: int
    format: str
    source_fingerprint: str
    max_side: int | None
    quality: int | None  # of resized images
    counts: dict[Split, int]
    skipped: list[dict[str, str | int]]  # split, id in the source, name and problem
    class_names: list[str]
    index: Entry
    files: list[Entry]
    table_checksum: str | None = None  # of the table of sizes and addresses inside a .beton
    test_split: str | None = None  # the source's name for it
    value_range: list[float] | None = None  # that its images were scaled from
    source_max_side: int | None = None  # if the source was itself resized
    source_content: str | None = None  # a pack that has it also has its original images' hashes in its index
    transparent: bool = False  # whether any image is

    @property
    def content(self) -> str | None:
        return self.source_content and self._as_packed(self.source_content)

    @property
    def fingerprint(self) -> str:
        return self._as_packed(self.source_fingerprint)

    def _as_packed(self, of_source: str) -> str:
        """The source's own digest, if the pack holds the same images."""
        if self.max_side is None and not self.skipped:
            return of_source
        skipped = [(sample["split"], sample["id"]) for sample in self.skipped]
        return digest(of_source, self.max_side, self.quality, skipped)

    def source_ids(self, split: Split) -> Ids:
        """Each sample's id in the source."""
        skipped = [int(sample["id"]) for sample in self.skipped if sample["split"] == split]
        return np.delete(np.arange(self.counts[split] + len(skipped)), skipped)

    def write(self, folder: Path) -> None:
        with atomically(folder / MANIFEST) as partial:
            partial.write_text(json.dumps(asdict(self), indent=1) + "\n")


def write_index(folder: Path, records: dict[Split, Records], hashes: dict[Split, Hashes]) -> Entry:
    with atomically(folder / INDEX) as partial, partial.open("wb") as file:
        np.savez(
            file, train=records["train"], test=records["test"], train_hashes=hashes["train"], test_hashes=hashes["test"]
        )
    return Entry.of(folder / INDEX)


def read_index(file: transport.StoredFile) -> tuple[dict[Split, Records], dict[Split, Hashes]]:
    """Where the samples are, and what `Dataset.hashes` gives."""
    with np.load(io.BytesIO(transport.read_whole(file))) as index:
        records = {split: index[split] for split in SPLITS}
        stored = {split: rows["size"].astype(np.uint64) << 32 | rows["crc"] for split, rows in records.items()}
        return records, {split: index.get(f"{split}_hashes", stored[split]) for split in SPLITS}


def read_manifest(address: str) -> Manifest:
    text = transport.retrying(address, lambda: b"".join(transport.chunks(address)))
    try:
        fields = json.loads(text)
        require_format(address, fields["version"], VERSION)
        if fields["format"] not in FORMATS:
            raise ValueError(f"{fields['format']} is no kind of pack that this release reads")
        entries = {"index": Entry(**fields["index"]), "files": [Entry(**entry) for entry in fields["files"]]}
        return Manifest(**fields | entries)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{address} is not a manifest of `cil pack` ({error}). Copy it or pack again.") from error
