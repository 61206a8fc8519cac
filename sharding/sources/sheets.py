"""A label file as text: `path label` lines, or CSV as a spreadsheet saves it."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

from sharding.errors import InputError
from sharding.sources import columns, splits
from sharding.sources.file_names import IMAGES, is_image

ENDINGS = (".txt", ".csv", ".tsv", ".lst")
DELIMITERS = (",", ";", "\t", "|", " ")
SPREADSHEETS = (".xlsx", ".xls", ".ods")
HEAD_CHARACTERS = 2**15
ROWS_AT_ONCE = 256  # few enough never to wake the garbage collector, which would double the time
Row = list[str]
_NO_TEXT = re.compile("[\0\udc80-\udcff]")
_NOT_UTF_8 = 'is not text in the encoding UTF-8, or has NUL bytes. Save it as UTF-8: in Excel, as "CSV UTF-8".'
_PATH_FIRST = re.compile(rf"""\s*"?(.*?(?:{"|".join(map(re.escape, IMAGES))}))"?(?:\s+(.*?))?\s*""", re.IGNORECASE)


class Sheet:
    """Columns without a heading are called 1, 2, 3 and so on. `sample` has the first rows under the headings."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Bytes that are no text are let through here, so that a label file is known as one, and refused by name.
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            head = file.read(HEAD_CHARACTERS)
            lines = _NO_TEXT.sub("", head).splitlines(keepends=True)[: -1 if file.read(1) else None]
        self._is_text = not _NO_TEXT.search(head)
        lines = [] if path.name.lower().endswith(SPREADSHEETS) else lines
        self._delimiter = max(DELIMITERS, key=lambda delimiter: _fit(_cells(lines, delimiter)))
        rows = [[cell.strip() for cell in row] for row in _cells(lines, self._delimiter)]
        self._above, self._headings = _top(rows)
        body = list(filter(self._is_data, rows[self._above :]))
        width = len(self._headings) or max(map(len, body), default=0)
        names = [*self._headings, *[""] * width][:width]
        self.columns = [name if name and names.count(name) == 1 else str(at) for at, name in enumerate(names, 1)]
        self.unnamed = {c for c, name in zip(self.columns, names, strict=True) if self._headings and not name}
        self.sample = {c: [row[at] for row in body if row[at:] and row[at]] for at, c in enumerate(self.columns)}

    def require_text(self) -> None:
        if not self._is_text:
            raise InputError(f"{self.path} {_NOT_UTF_8}")

    def _is_data(self, row: Row) -> bool:
        """Not empty, a comment, or the headings again."""
        cells = [cell.strip() for cell in row]
        is_comment = bool(cells) and cells[0].startswith("#") and not is_image(cells[0])
        return any(cells) and not is_comment and cells != self._headings

    def batches(self, wanted: list[str]) -> Iterator[list[list[str]]]:
        """The cells of some columns, for many rows at a time. The first column is that of the images."""
        places, width = [self.columns.index(column) for column in wanted], len(self.columns)
        heading = self._headings[places[0]] if self._headings else ""
        with _reading(self.path) as file:
            rows = islice(_cells(file, self._delimiter), self._above, None)
            while batch := list(islice(rows, ROWS_AT_ONCE)):
                if set(map(len, batch)) == {width}:
                    cells = [[row[at].strip() for row in batch] for at in places]
                    if all(map(all, cells)) and heading not in cells[0] and "#" not in "".join(row[0] for row in batch):
                        yield cells
                        continue
                batch = [self._fitted(row) for row in batch if self._is_data(row)]
                yield [[row[at].strip() for row in batch] for at in places]

    def _fitted(self, row: Row) -> Row:
        width = len(self.columns)
        if any(cell.strip() for cell in row[width:]):
            raise InputError(f"{self.path} has {width} columns, but {len(row)} cells in the row {str(row)[:200]}.")
        return row + [""] * (width - len(row))


@contextmanager
def _reading(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} {_NOT_UTF_8}") from error
    except csv.Error as error:
        raise InputError(
            f"{path} is not readable CSV ({error}). Look for a quotation mark that is not closed."
        ) from error


def is_label_file(path: Path) -> bool:
    """Whether it looks like one, readable or not. Kaggle's tables for ImageNet and for submissions do not count."""
    if path.name.startswith("LOC_") or "submission" in path.name.lower():
        return False
    try:
        sample = {column: cells for column, cells in Sheet(path).sample.items() if cells}
    except OSError:
        return True
    cells = [cell for own in sample.values() for cell in own]
    if len(sample) < 2:  # the folder of each path may be its class
        return bool(cells) and all("/" in cell.replace("\\", "/") for cell in cells)
    has_heading = any(columns.plain(column) in columns.IMAGES for column in sample)
    return has_heading or any(map(is_image, cells)) or path.stem.lower() in splits.KINDS


def names_labels(path: Path) -> bool:
    """Whether a label file is a plain list, or has a heading that promises labels or splits."""
    sheet = Sheet(path)
    has_split = any(columns.is_split_column(column, cells) for column, cells in sheet.sample.items())
    is_plain = bool(sheet.columns) and all(map(str.isdecimal, sheet.columns))
    return has_split or is_plain or any(map(columns.is_label, sheet.columns))


def _cells(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    return map(_words, lines) if delimiter == " " else csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _words(line: str) -> Row:
    """A path may have spaces before its extension, and a class name may have them too."""
    words = line.split()
    if (len(words) == 2 and '"' not in line) or not (match := _PATH_FIRST.fullmatch(line)):
        return words
    if not match[2]:
        return [words[0], line.split(maxsplit=1)[1]] if words[0].isdecimal() else [match[1]]
    rest = match[2].split()
    is_one_name = not rest[-1].replace(".", "").isdecimal() and rest[-1].lower() not in ("train", "val", "test")
    return [match[1], match[2].strip('"')] if is_one_name else [match[1], *rest]


def _fit(rows: Iterable[Row]) -> tuple[int, int]:
    """How well a delimiter suits a file: the rows in which it sets a path apart, and those of the usual width."""
    cells = [[cell.strip() for cell in row] for row in rows if len(row) > 1]
    paths = sum(any(map(is_image, row)) for row in cells)
    return paths, max(Counter(map(len, cells)).values(), default=0)


def _top(rows: list[Row]) -> tuple[int, Row]:
    """How many rows lie above the data, and the headings among them, if there are any."""
    first_path = next((at for at, row in enumerate(rows) if any(map(is_image, row))), None)
    above = list(enumerate(rows[:first_path]))
    width = len(rows[first_path]) if first_path is not None else 2
    wide = [(at, row) for at, row in above if sum(map(bool, row)) >= min(2, width)]
    if first_path is not None:  # a title, or a comment, may have as many words as it likes
        wide = [(at, row) for at, row in wide if len(row) >= width and not any(row[width + 1 :])]
    usual = [(at, row) for at, row in wide if any(map(columns.is_usual, row))]
    if first_path is None:
        has_digit = [any(map(str.isdecimal, "".join(row))) for _, row in wide]  # as ids have, and headings do not
        stands_out = len(wide) > 1 and not has_digit[0] and all(has_digit[1:])
        at, headings = (usual or (wide if stands_out else [(-1, [])]))[0]
    else:
        titles = [(at, row) for at, row in wide if len(row) == width and not row[0].startswith("#")]
        at, headings = (usual or titles or [(first_path - 1, [])])[-1]
    return at + 1, headings
