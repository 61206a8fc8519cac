"""One pass over a tar, to learn each image's label and where it lies. Afterwards any sample is a single read."""

import gzip
import hashlib
import io
import json
import tarfile
import threading
import zlib
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from sharding.dataset import Hashes, Reading
from sharding.errors import InputError
from sharding.files import images, transport
from sharding.files.notes import digest, files_stamp, remembered
from sharding.plan import Ids
from sharding.sources import columns
from sharding.sources.file_names import is_clutter, is_image
from sharding.sources.webdataset_adapter import key_and_ending

MAX_LABEL_BYTES = 2**20
# Where a sample's file is. `label` is -1 until known; `plain` is set only if `images.header` has said so.
RECORD = np.dtype(
    [("label", "<i4"), ("shard", "<i4"), ("offset", "<i8"), ("size", "<u4"), ("crc", "<u4"), ("plain", "?")]
)
Records = NDArray[np.void]

GZIPPED = (".tar.gz", ".tgz")
END_MARKER_BYTES = 2 * tarfile.BLOCKSIZE
# np.load parses headers with `ast`, which Python 3.11 cannot run in two threads at once.
_LOADING = threading.Lock()
_ARRAYS = ("records", "names", "suspects", "labels", "hashes")  # of a `Scan`


def _says_label(ending: str) -> bool:
    return columns.is_label(ending.removesuffix(".txt"))


class Members:
    """Members with one key are a sample. Its columns are their endings, and the fields of its .json file."""

    def __init__(self, address: str, reading: Reading) -> None:
        self.address, self.reading = address, reading
        self.images: list[str] = []
        self._numbers: dict[str, int] = {}  # of the .cls files
        self._texts: dict[str, bytes] = {}

    def note(self, name: str, file: IO[bytes]) -> None:
        """Take in a member that is not an image."""
        extension, given = name.rpartition(".")[2].lower(), self.reading.label_column
        is_named = name.endswith(f".{given}") if given else _says_label(name.rpartition("/")[2].partition(".")[2])
        if extension == "cls":
            text = file.read(64).strip()
            if not text.isdigit() or int(text) >= 2**31:
                raise InputError(f"{name} in {self.address} holds {text!r}. A .cls file holds a class number, from 0.")
            self._numbers[name] = int(text)
        elif (extension == "json" or is_named) and (given or not self._numbers):
            self._texts[name] = file.read(MAX_LABEL_BYTES)

    def samples(self) -> tuple[Ids, np.ndarray]:
        """Which of the images are samples, and the label of each, which is -1 where there is none."""
        own = [f"{name.rpartition('.')[0]}.cls" for name in self.images]
        chosen = self.reading.image_column or self.reading.label_column
        if not self.images or (not chosen and self._numbers.keys() == set(own)):
            # Each image has a .cls file of its very name, so `a.1.jpg` and `a.2.jpg` are two samples.
            return np.arange(len(own)), np.array([self._numbers[name] for name in own], np.int64)
        if not self._numbers and not self._texts:
            return np.arange(len(own)), np.full(len(own), -1)
        cells = self._cells()
        pictures: dict[str, dict[str, int]] = {}
        for row, name in enumerate(self.images):
            key, ending = key_and_ending(name)
            if pictures.setdefault(key, {}).setdefault(ending, row) != row:
                raise InputError(f"{self.address} has {name} twice. Each sample is expected to have a key of its own.")
        if lonely := [name for name in self._numbers if key_and_ending(name)[0] not in pictures]:
            raise InputError(f"{min(lonely)} in {self.address} has no image beside it, where one is expected.")
        rows = [self._image(key, endings) for key, endings in pictures.items()]
        column = self._label_column([cells.get(key, {}) for key in pictures])
        labels = [cells.get(key, {}).get(column, -1) for key in pictures]
        if all(not isinstance(label, str) and float(label).is_integer() for label in labels):
            return np.array(rows), np.array(labels, np.int64)
        return np.array(rows), np.array(labels)

    def _image(self, key: str, endings: dict[str, int]) -> int:
        if len(endings) == 1 and not self.reading.image_column:
            return next(iter(endings.values()))
        where = f"The sample {key} in {self.address}"
        return endings[columns.image_column(list(endings), list(endings), self.reading.image_column, where)]

    def _cells(self) -> dict[str, dict[str, Any]]:
        cells: dict[str, dict[str, Any]] = {}
        contents: dict[str, int | bytes] = {**self._numbers, **self._texts}
        for name, content in contents.items():
            key, ending = key_and_ending(name)
            try:
                if isinstance(content, int):
                    value: Any = content
                elif ending.endswith("json"):
                    value = json.loads(content)
                else:
                    text = content.decode().strip()
                    value = int(text) if text.isdecimal() else text
            except ValueError as error:
                raise InputError(f"{name} in {self.address} cannot be read as a label ({error}).") from error
            fields = value if isinstance(value, dict) else {ending: value}
            cells.setdefault(key, {}).update({k: v for k, v in fields.items() if isinstance(v, int | float | str)})
        return cells

    def _label_column(self, samples: list[dict[str, Any]]) -> str:
        found = list(dict.fromkeys(column for sample in samples for column in sample))
        numbers = [column for column in found if column.rpartition(".")[2] == "cls"]
        # Of many fields, as img2dataset writes them, the one that is left over is no more likely than the others.
        usual = [column for column in found if _says_label(column)]
        possible = numbers or (found if len(found) == 1 else usual)
        return columns.label_column(found, possible, self.reading.label_column, f"Each sample in {self.address}")


@dataclass(frozen=True)
class Scan:
    file: transport.StoredFile
    records: Records
    names: NDArray[np.bytes_]  # of the members; `outer/inner` for those of a nested tar
    suspects: NDArray[np.int64]  # rows of a remote shard whose images are bad or transparent
    labels: np.ndarray  # numbers or names; -1 where a sample has none
    hashes: Hashes
    fetched: str | None = None  # the SHA-256 of a remote shard as it was sent, which may be compressed


class _Tally(io.RawIOBase):
    """A stream of chunks as a file, which notes what passes."""

    def __init__(self, stream: transport.Chunks) -> None:
        self._stream, self._left = stream, memoryview(b"")
        self.checksum, self.size, self.zeros_from = hashlib.sha256(), 0, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._left:
            chunk = next(self._stream, b"")
            self.checksum.update(chunk)
            if content := len(chunk.rstrip(b"\0")):
                self.zeros_from = self.size + content
            self.size += len(chunk)
            self._left = memoryview(chunk)
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count


def is_gzipped(address: str) -> bool:
    """A `pipe:` command is expected to print a plain tar, whatever it reads."""
    return not address.startswith("pipe:") and address.partition("?")[0].lower().endswith(GZIPPED)


def tar_chunks(address: str, copy: str | None = None) -> transport.Chunks:
    with closing(transport.chunks(copy or address)) as stream:
        if not is_gzipped(address):
            yield from stream
            return
        try:
            with gzip.GzipFile(fileobj=io.BufferedReader(_Tally(stream))) as file:
                yield from iter(lambda: file.read(transport.CHUNK_BYTES), b"")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{address} is truncated, damaged or not gzip ({error}). Copy it again.") from error


def scan(address: str, reading: Reading | None = None, copy: str | None = None) -> Scan:
    """A remote shard is read from its local `copy`, and its images are decoded too, to spare a second transfer."""
    return transport.retrying(copy or address, lambda: _Scanner(address, reading or Reading(), copy).run())


def remembered_scan(address: str, reading: Reading) -> Scan:
    """`scan`, once for all ranks and runs while the shard stays the same."""
    how = reading.image_column, reading.label_column, is_gzipped(address)
    if not transport.is_remote(address):
        key = files_stamp([Path(address).resolve()], how)
        return load(remembered("indexes", key, lambda: dump(scan(address, reading))), address)
    with closing(transport.Download(address, dict(reading.remote_checksums).get(address))) as own:
        index = remembered("indexes", digest(own.sha256, how), lambda: dump(scan(address, reading, own.path())))
        return replace(load(index, address), fetched=own.sha256)


def dump(found: Scan) -> bytes:
    arrays = {name: getattr(found, name) for name in _ARRAYS}
    np.savez(file := io.BytesIO(), size=found.file.size, sha256=found.file.sha256, **arrays)
    return file.getvalue()


def load(content: bytes, address: str) -> Scan:
    with _LOADING, np.load(io.BytesIO(content)) as stored:
        file = transport.StoredFile(address, int(stored["size"]), str(stored["sha256"]))
        return Scan(file, **{name: stored[name] for name in _ARRAYS})


class _Scanner:
    def __init__(self, address: str, reading: Reading, copy: str | None) -> None:
        self.address, self.copy = address, copy
        self.hashes: list[int] = []
        self.rows: list[tuple[int, int, int, int, int, bool]] = []
        self.members = Members(address, reading)
        self.suspects: list[int] = []

    def run(self) -> Scan:
        with closing(tar_chunks(self.address, self.copy)) as stream:
            tally = self._read_tar(stream, "", 0)
        kept, labels = self.members.samples()
        names = np.array([name.encode(errors="replace") for name in self.members.images], np.bytes_)
        file = transport.StoredFile(self.address, tally.size, tally.checksum.hexdigest())
        records = np.array(self.rows, RECORD)[kept]
        if labels.dtype.kind == "i":
            records["label"] = labels
        suspects = np.flatnonzero(np.isin(kept, self.suspects))
        return Scan(file, records, names[kept], suspects, labels, np.array(self.hashes, np.uint64)[kept])

    def _read_tar(self, stream: transport.Chunks, prefix: str, base: int) -> _Tally:
        tally = _Tally(stream)
        try:
            with tarfile.open(fileobj=tally, mode="r|", bufsize=2**16) as tar:
                for member in tar:
                    clutter = any(is_clutter(part) for part in member.name.split("/") if part not in (".", ".."))
                    if member.islnk() or member.issym():
                        raise tarfile.ReadError(f"{member.name} is a link")
                    if not clutter and (file := tar.extractfile(member)):
                        self._read_member(file, prefix + member.name, base + member.offset_data, member.size)
                end = tar.offset
            while tally.read(transport.CHUNK_BYTES):
                pass
            # tarfile stops in silence where a header is missing or damaged. A whole tar has only zeros from there on.
            if tally.zeros_from > end or tally.size < end + END_MARKER_BYTES:
                raise tarfile.ReadError(f"it breaks off at byte {end:,}")
        except tarfile.TarError as error:
            where = f"{prefix.rstrip('/')} in {self.address}" if prefix else self.address
            raise InputError(f"{where} is truncated, damaged or not a plain tar ({error}). Copy it again.") from error
        return tally

    def _read_member(self, file: IO[bytes], name: str, offset: int, size: int) -> None:
        if name.endswith(".tar") and ".tar/" not in name:
            self._read_tar((chunk for chunk in iter(lambda: file.read(2**16), b"")), f"{name}/", offset)
        elif not is_image(name):
            self.members.note(name, file)
        else:
            data = file.read() if size <= images.MAX_FILE_BYTES else b""  # refused by its size when it is read
            if self.copy:
                try:
                    images.decode(data, name)
                    self.suspects += [len(self.rows)] * images.is_transparent(data)
                except images.BadImageError:
                    self.suspects.append(len(self.rows))
            self.hashes.append(own := images.image_hash(data))
            self.rows.append((-1, 0, offset, min(size, images.MAX_FILE_BYTES + 1), own & 0xFFFFFFFF, False))
            self.members.images.append(name)
