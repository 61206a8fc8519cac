"""Parquet, and the Arrow files of Hugging Face's `save_to_disk`: a column of images or paths, and one of labels."""

import json
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sharding.dataset import Reading, Split
from sharding.errors import InputError
from sharding.files import images
from sharding.files.notes import digest, files_stamp
from sharding.plan import Ids
from sharding.sources import columns, lists, source, splits
from sharding.sources.file_names import is_image, require_whole_series
from sharding.sources.folders import Folder
from sharding.sources.rows import Images, Labels, Layout, Rows, RowSource, SplitLabels, Splits, rows_by_split


class _File:
    """Rows come a group at a time. An Arrow file is mapped into memory, and is one group."""

    def __init__(self, path: Path) -> None:
        self.path, self._mapped = path, None
        with _reading(path):
            if path.suffix.lower() == ".arrow":
                mapped = pa.memory_map(str(path))
                reader = pa.ipc.open_file if mapped.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
                mapped.seek(0)
                self._mapped = reader(mapped).read_all()
                self.schema, self.groups = self._mapped.schema, [(len(self._mapped), 0)]
            else:
                with pq.ParquetFile(path) as file:
                    groups = map(file.metadata.row_group, range(file.num_row_groups))
                    self.schema, self.groups = file.schema_arrow, [(g.num_rows, g.total_byte_size) for g in groups]

    def column(self, name: str, group: int | None = None) -> pa.ChunkedArray:
        with _reading(self.path):
            if self._mapped is not None:
                return self._mapped[name]
            with pq.ParquetFile(self.path) as file:
                groups = range(file.num_row_groups) if group is None else [group]
                return file.read_row_groups(groups, [name], use_threads=False)[name]

    def first(self, name: str) -> list[Any]:
        return self.column(name, 0).slice(0, 100).to_pylist() if self.groups else []

    def image_columns(self) -> list[str]:
        """Those with image files in them, or else those with the paths of some."""
        fields = [(field.name, field.type) for field in self.schema]
        files = [name for name, kind in fields if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0]
        plain = [name for name, kind in fields if pa.types.is_binary(kind) or pa.types.is_large_binary(kind)]
        texts = [name for name, kind in fields if _is_text(kind) and name not in ("url", "caption")]
        return files or plain or [name for name in texts if any(is_image(cell or "") for cell in self.first(name))]

    def class_lists(self) -> dict[str, list[str]]:
        info: dict[str, Any] = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        if not info and self._mapped is not None:
            with suppress(OSError, ValueError):
                info = json.loads(self.path.with_name("dataset_info.json").read_bytes())
        return {column: feature["names"] for column, feature in info.get("features", {}).items() if "names" in feature}


class TableImages(Images):
    """`rows` picks those of one split, where the files hold several."""

    def __init__(self, files: list[_File], column: str, rows: Ids | None) -> None:
        self.files, self._column, self._rows = files, column, rows
        self._groups = [(file, index) for file in files for index in range(len(file.groups))]
        self._starts = np.cumsum([0, *(count for file in files for count, _ in file.groups)])
        self.group_bytes = [size for file in files for _, size in file.groups]
        self.seekable, self._lock = not any(self.group_bytes), threading.Lock()
        self._group = lru_cache(None if sum(self.group_bytes) <= source.MAX_HELD_BYTES else 4)(self._read_group)

    def _read_group(self, group: int) -> pa.ChunkedArray:
        file, index = self._groups[group]
        return file.column(self._column, index)

    def _locate(self, row: int) -> tuple[int, int]:
        row = row if self._rows is None else int(self._rows[row])
        group = int(self._starts.searchsorted(row, "right")) - 1
        return group, row - int(self._starts[group])

    def cell(self, row: int) -> tuple[bytes | None, str | None]:
        """The image file, and its path."""
        group, place = self._locate(row)
        with self._lock:
            value = self._group(group)[place].as_py()
        return (value["bytes"], value.get("path")) if isinstance(value, dict) else (value, None)

    def stored(self, row: int) -> bytes:
        data, path = self.cell(row)
        if data is None and path:
            return images.read_file(self._groups[self._locate(row)[0]][0].path.parent / path)
        if data is None:
            raise images.BadImageError(self.name(row), "has no image embedded in it")
        return data

    def name(self, row: int) -> str:
        group, place = self._locate(row)
        file, index = self._groups[group]
        return f"Row {sum(count for count, _ in file.groups[:index]) + place} of {file.path}"

    def stamp(self, rows: Ids) -> str | None:
        own = rows if self._rows is None else self._rows[rows]
        return files_stamp([file.path for file in self.files], self._column, own)

    def hash(self, row: int, to_remember: bool = False) -> int:
        return 0 if to_remember and self.cell(row)[0] is None else super().hash(row)  # a file beside the table

    def summary(self, labels: NDArray[np.int32]) -> str:
        return digest(labels, self.contents(len(labels)) if self.seekable else self.cell(0)[0])


class TableSource(RowSource):
    def __init__(self, kind: str, class_names: list[str], labels: SplitLabels, parts: dict[Split, Images]) -> None:
        self._tables = [part for part in parts.values() if isinstance(part, TableImages) and not part.seekable]
        if self._tables:
            self.held_bytes = sum(sum(table.group_bytes) for table in self._tables)
            self.held_files = f"The Parquet files in {self._tables[0].files[0].path.parent}"
        super().__init__(kind, class_names, labels, parts)

    def _fingerprint(self) -> str:
        if len(self._tables) < len(self.parts):
            return super()._fingerprint()
        sizes = [size for table in self._tables for size in table.group_bytes]
        return digest(self.class_names, *self.labels.values(), sizes, *(table.cell(0)[0] for table in self._tables))


def has_images(path: Path) -> bool:
    """False for a table that only describes images, as img2dataset's beside its shards do."""
    with suppress(InputError):  # said when it is read
        return bool(_File(path).image_columns())
    return True


def layout(files: Mapping[str, Sequence[Path]], root: Folder, reading: Reading) -> Layout:
    paths = next(iter(files.values()))
    found: Splits = {split: partial(_rows, own, root, split, None, reading) for split, own in files.items()}
    if set(files) == {splits.UNSPLIT} or (len(files) == 1 and has_images(paths[0])):
        first = _File(paths[0])
        simple = [field.name for field in first.schema if _is_label(field.type) and field.name != reading.label_column]
        if column := next((name for name in simple if columns.is_split_column(name, first.first(name))), None):
            by_split = rows_by_split(column, Labels.of(_values(list(map(_File, paths)), column), paths[0]), paths[0])
            found = {name: partial(_rows, paths, root, name, rows, reading) for name, rows in by_split.items()}
    return Layout(paths[0].suffix.lower()[1:], found, TableSource)


def _rows(paths: Sequence[Path], root: Folder, split: str, rows: Ids | None, reading: Reading) -> Rows:
    series = re.search(r"-\d+-of-(\d+)", paths[0].name)
    if series and int(series[1]) != len(paths):
        found = f"{paths[0]} is one of {int(series[1])} files, but its split has {len(paths)}"
        raise InputError(f"{found}. Finish the download, or name the folder of one dataset.")
    if not reading.accepted:
        require_whole_series(paths)
    files = list(map(_File, paths))
    first, names = files[0], files[0].schema.names
    image = columns.image_column(names, first.image_columns(), reading.image_column, first.path)
    declared = first.class_lists()
    possible = [field.name for field in first.schema if _is_label(field.type) and field.name != image]
    possible = [name for name in possible if rows is None or not columns.is_split_column(name, first.first(name))]
    label = columns.label_column(names, possible, reading.label_column, first.path, declared)
    if not _is_label(first.schema.field(label).type):
        raise InputError(f"{label} in {first.path} holds {first.schema.field(label).type}, not one class a row.")
    values = _values(files, label)
    is_declared = label in declared and values.dtype.kind != "O"
    labels = Labels.among(declared[label], values, first.path) if is_declared else Labels.of(values, first.path)
    labels = labels if rows is None else labels.take(rows)
    if listed := _paths(files, image):
        return lists.listed_rows(listed, rows, labels, first.path, root, split)
    return Rows(TableImages(files, image, rows), labels)


def _paths(files: list[_File], column: str) -> lists.Paths | None:
    """None if the images themselves are in the table."""
    kind = files[0].schema.field(column).type
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return None
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        cells = files[0].first(column)
        if not cells or not all(cell and cell["bytes"] is None and cell.get("path") for cell in cells):
            return None
    elif not _is_text(kind):
        raise InputError(f"{column} in {files[0].path} holds {kind}, where image files or their paths are expected.")
    groups = (file.column(column, group).to_pylist() for file in files for group in range(len(file.groups)))
    return lists.Paths([(cell["path"] if isinstance(cell, dict) else cell) or "" for cell in own] for own in groups)


def _values(files: list[_File], name: str) -> np.ndarray:
    parts = [file.column(name) for file in files]
    for file, part in zip(files, parts, strict=True):
        if part.null_count:
            raise InputError(f"{file.path} has {part.null_count:,} rows with no {name}. Each is expected to have one.")
    return np.concatenate([part.to_numpy() for part in parts])


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _is_label(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_dictionary, _is_text)
    return any(test(kind) for test in tests)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, KeyError) as error:
        kind = path.suffix[1:].capitalize()
        raise InputError(f"{path} is not readable {kind} ({error}). Download it again (with Git, use LFS).") from error
