"""Images that a table names by their paths: `path label` lists, CSV files, columns of Parquet, and CUB-200's lists."""

import os
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from sharding.dataset import Reading
from sharding.errors import InputError, some
from sharding.plan import Ids
from sharding.sources import columns, splits
from sharding.sources.file_names import canonical, is_image
from sharding.sources.folders import ANNOTATIONS, Files, Folder, walk
from sharding.sources.rows import Labels, Layout, Rows, Splits, rows_by_split
from sharding.sources.sheets import Sheet

EXTENSIONS = (".jpg", ".png", ".jpeg", ".JPEG", ".JPG", ".tif", ".tiff")  # for ids that have none
PROBES, MANY_PROBES = 8, 512
TICKS = {"0": False, "0.0": False, "0,0": False, "1": True, "1.0": True, "1,0": True}  # in a column for each class
# Files of well-known downloads that have no headings.
LABEL_COLUMNS = {"val_annotations.txt": "2"}  # Tiny-ImageNet's: the image, its class, and a box
CUB_FILES = ("images.txt", "image_class_labels.txt", "train_test_split.txt", "classes.txt")


class Paths:
    """A column of paths, gathered in batches."""

    def __init__(self, batches: Iterable[list[str]] = ()) -> None:
        self.joined, self.bounds, self.hashes = bytearray(), array("q", [0]), array("q")
        for batch in batches:
            self.extend(batch)

    def extend(self, paths: list[str]) -> None:
        names = [path.replace("\\", "/").encode() for path in paths]
        self.bounds.frombytes((len(self.joined) + np.fromiter(map(len, names), np.int64).cumsum()).tobytes())
        self.hashes.extend(map(hash, names))
        self.joined += b"".join(names)


class ListedFiles(Files):
    """The files that a table names. A path may lack its extension or its class folder, or start with a spare slash."""

    def __init__(self, paths: Paths, rows: Ids | None, labels: Labels) -> None:
        bounds, own = np.asarray(paths.bounds), slice(None) if rows is None else rows
        super().__init__(Path(), paths.joined, bounds[:-1][own], bounds[1:][own])
        self.hashes, self.labels = np.asarray(paths.hashes)[own], labels
        self.extension, self.in_class_folders, self.idle = "", False, ""
        self.homes: list[str] | None = None  # each row's folder, if the images are spread over several

    def relative(self, row: int) -> str:
        folder = str(self.labels.values[self.labels.codes[row]]) if self.in_class_folders else ""
        return os.path.join(folder, self.written(row).lstrip(self.idle)) + self.extension  # noqa: PTH118

    def name(self, row: int) -> str:
        return os.path.join(self.homes[row] if self.homes else self.folder, self.relative(row))  # noqa: PTH118


def listed_rows(paths: Paths, rows: Ids | None, labels: Labels, origin: Path, root: Folder, split: str) -> Rows:
    """Some or all `rows` of a table in `origin`, with the `labels` of these. Ids follow the rows."""
    files = ListedFiles(paths, rows, labels)
    if not len(labels.codes):
        raise InputError(f"{origin} names no images. Expected are rows such as `images/001.jpg cat`.")
    if "" in labels.values:
        row = int((labels.codes == labels.values.index("")).argmax())
        raise InputError(f"{origin} has no label for {some([files.written(row)])}. Each row is expected to have one.")
    _locate(files, origin, root, split)
    if not files.in_class_folders:
        _require_one_label_each(files, origin)
    return Rows(files, _titled(files) if labels.numeric and not labels.titles else labels)


def _require_one_label_each(files: ListedFiles, origin: Path) -> None:
    ordered = np.sort(files.hashes)
    if (ordered[1:] != ordered[:-1]).all():  # many times as quick as finding the rows
        return
    order, codes = files.hashes.argsort(), files.labels.codes
    again = np.flatnonzero((np.diff(ordered) == 0) & (np.diff(codes[order]) != 0))
    for first, second in zip(order[again], order[again + 1], strict=True):
        if files.written(first) == files.written(second):
            both = some(files.labels.values[codes[row]] for row in (first, second))
            raise InputError(f"{origin} gives {files.written(first)} the labels {both}, where one class is expected.")


def _titled(files: ListedFiles) -> Labels:
    """Numbers take the names of the class folders under train/ that their images lie in."""
    labels = files.labels
    rows = np.zeros(len(labels.values), np.int64)
    rows[labels.codes] = np.arange(len(labels.codes))
    folders = [Path(files.name(row)).parent for row in rows.tolist()]
    names = [canonical(folder.name) for folder in folders]
    if len(set(names)) == len(names) > 1 and all(splits.kind_of(folder.parent.name) == "train" for folder in folders):
        return replace(labels, titles=dict(zip(labels.values, names, strict=True)))
    return labels


def _locate(files: ListedFiles, origin: Path, root: Folder, split: str) -> None:
    """Find the folder or folders that the paths start from, by where the most of a few of them exist."""
    count = len(files.hashes)
    probes = range(0, count, count // PROBES + 1)
    extensions = ("",) if is_image(files.written(0)) else ("", *EXTENSIONS)
    is_absolute = any(os.path.isfile(files.written(row) + end) for row in probes for end in extensions)  # noqa: PTH113
    files.idle = "/" if files.written(0).startswith("/") and not is_absolute else ""  # as in Places365's lists
    best: list[tuple[str, str, bool]] = []
    most = 0
    for folders in _starts(origin, root, split):
        found: dict[tuple[str, str, bool], int] = {}
        for way in product(folders, extensions, (False, True)):
            files.folder, files.extension, files.in_class_folders = way
            found[way] = sum(os.path.isfile(files.name(row)) for row in probes)  # noqa: PTH113 - takes any text
        if max(found.values(), default=0) > most:
            most, group = max(found.values()), folders
            best = [way for way, count in found.items() if count == most]
        if most == len(probes):
            break
    if not best:
        raise InputError(
            f"{origin} names images such as {some([files.written(0)])}, which is neither there nor in a folder "
            f"nearby: {root.path} holds {root.described()}. Paths are expected to start from the file's folder, or "
            "to be absolute. data.image_column names another column, and data.layout=folder does without the file."
        )
    files.folder, files.extension, files.in_class_folders = best[0]
    beside = {os.path.dirname(folder) for folder, _, _ in best}  # noqa: PTH120
    parts = list({os.path.realpath(own): own for own in group if os.path.dirname(own) in beside}.values())  # noqa: PTH120
    is_tied, rows = len({os.path.realpath(way[0]) for way in best}) > 1, range(count, 0, -(count // MANY_PROBES + 1))
    if is_tied or (parts[1:] and not all(os.path.isfile(files.name(row - 1)) for row in rows)):  # noqa: PTH113
        files.homes = _homes(files, parts, origin)
        if is_tied and len(set(files.homes)) == 1:  # each folder has them in another way, as .jpg and .png
            raise _alike(origin, files.written(0), {folder for folder, _, _ in best})


def _homes(files: ListedFiles, parts: list[str], origin: Path) -> list[str]:
    """Which of the folders has each row's image. One that none has is refused when it is read."""
    holders: dict[str, list[str]] = {}
    for part in parts:
        for name, *_ in walk(Path(part)):
            holders.setdefault(name, []).append(part)
    found = [holders.get(os.path.normpath(files.relative(row)), [files.folder]) for row in range(len(files.hashes))]
    for row, own in enumerate(found):
        if own[1:]:
            raise _alike(origin, files.written(row), own)
    return [own[0] for own in found]


def _alike(origin: Path, image: str, folders: Iterable[str]) -> InputError:
    return InputError(
        f"{origin} names images such as {image}, which are in {some(sorted(folders))} alike. Give data.path a copy of "
        "the file that lies in the right one of those folders."
    )


def _starts(origin: Path, root: Folder, split: str) -> Iterator[list[str]]:
    """Folders that a table's paths may start from, in groups from the most likely to the least."""
    yield [str(origin.parent)]
    yield [str(root.path)]
    below = list(root.folders.values())
    below += [inner for child in below if child.is_readable for inner in child.folders.values()]
    kinds = {str(folder.path): splits.kind_of(str(folder.path.relative_to(root.path))) for folder in below}
    own = splits.kind_of(split) or "train"
    yield [folder for folder, kind in kinds.items() if kind == own]
    if origin.parent.name.lower() in ANNOTATIONS:  # which may have masks of the same names
        yield [str(origin.parent.parent / "images")]
    yield [folder for folder, kind in kinds.items() if kind is None]
    yield [str(origin.parent.parent), str(origin.parent.parent / "images")]
    yield [folder for folder, kind in kinds.items() if kind not in (own, None)]


def file_splits(path: Path, root: Folder, split: str, reading: Reading) -> Splits:
    """The split that a label file is for, or those that a column of it names."""
    sheet = Sheet(path)
    found = [column for column, cells in sheet.sample.items() if columns.is_split_column(column, cells)]
    found = [column for column in found if column != reading.label_column and sheet.sample[column]]
    if not found:
        return {split: lambda: _rows(*_read(sheet, None, reading)[:2], None, path, root, split, reading)}
    paths, labels, cells = _read(sheet, found[0], reading)
    by_split = rows_by_split(found[0], cells, path)
    return {name: partial(_rows, paths, labels, rows, path, root, name, reading) for name, rows in by_split.items()}


def _rows(paths: Paths, texts: Labels, rows: Ids | None, origin: Path, root: Folder, split: str, how: Reading) -> Rows:
    labels = _parsed(texts if rows is None else texts.take(rows), origin, how.accepted)
    return listed_rows(paths, rows, labels, origin, root, split)


def _choose(sheet: Sheet, split_column: str | None, reading: Reading) -> tuple[str, list[str]]:
    """The image column, and those with the label: one, one for each class, or none if the paths' folders have it."""
    filled = [column for column, cells in sheet.sample.items() if cells and column != split_column]
    if not filled:
        raise InputError(f"{sheet.path} has no rows. Expected are rows such as `images/001.jpg cat`.")
    pictures = [column for column in filled if any(map(is_image, sheet.sample[column]))]
    if not pictures:
        named = [column for column in filled if columns.plain(column) in columns.IMAGES]
        pictures = named or [column for column in filled if "/" in sheet.sample[column][0]] or filled[:1]
    image = columns.image_column(sheet.columns, pictures, reading.image_column, sheet.path)
    possible = [column for column in filled if column != image and column not in pictures]
    possible = [column for column in possible if column not in sheet.unnamed] or possible
    given = reading.label_column or LABEL_COLUMNS.get(sheet.path.name)
    has_heading = any(map(columns.is_label, sheet.columns))
    if not (possible or given or has_heading) and all(re.search(r"[/\\]", cell) for cell in sheet.sample[image]):
        return image, []
    ticked = [column for column in possible if set(sheet.sample[column]) <= TICKS.keys()]
    if len(ticked) > 1 and ticked == possible and not (given or has_heading):
        return image, ticked
    return image, [columns.label_column(sheet.columns, possible, given, sheet.path)]


def _read(sheet: Sheet, split_column: str | None, reading: Reading) -> tuple[Paths, Labels, Labels]:
    """The paths, the labels as written, and the cells of the split column."""
    sheet.require_text()
    image, label_columns = _choose(sheet, split_column, reading)
    has_extensions = any(map(is_image, sheet.sample[image]))
    paths, labels, cells = Paths(), _Coded(), _Coded()
    for names, *others in sheet.batches([image, *label_columns, *filter(None, [split_column])]):
        if odd := [row for row, name in enumerate(names) if "." not in name and (has_extensions or not name)]:
            found = some(repr(column[odd[0]]) for column in (names, *others))
            raise InputError(f"{sheet.path} has a row with {found}, which names no image file.")
        paths.extend(names)
        cells.extend(others.pop() if split_column else [])
        if len(others) == 1:
            labels.extend(others[0])
        elif others:
            labels.extend([_ticked(sheet, label_columns, *row) for row in zip(names, *others, strict=True)])
        else:
            labels.extend([name.replace("\\", "/").rpartition("/")[0].rpartition("/")[2] for name in names])
    found_labels = labels.labels()
    if not label_columns and len(found_labels.values) == 1:
        raise InputError(
            f"{sheet.path} has no column of labels, and its images all lie in {some(found_labels.values)}. Expected "
            "is a label beside each path, or a folder for each class."
        )
    return paths, found_labels, cells.labels()


def _ticked(sheet: Sheet, classes: list[str], image: str, *cells: str) -> str:
    """The one class whose column says yes."""
    found = [name for name, cell in zip(classes, cells, strict=True) if TICKS.get(cell, bool(cell))]
    if len(found) != 1:
        raise InputError(
            f"In {sheet.path}, {some([image])} has {len(found)} of the classes {some(classes)}, where one is "
            "expected. If a single column holds the labels, name it with data.label_column."
        )
    return found[0]


class _Coded:
    """A column of few distinct texts, gathered in batches."""

    def __init__(self) -> None:
        self._codes, self._known = array("i"), dict[str, int]()

    def extend(self, texts: list[str]) -> None:
        for text in dict.fromkeys(texts):
            self._known.setdefault(text, len(self._known))
        self._codes.extend(map(self._known.__getitem__, texts))

    def labels(self) -> Labels:
        return Labels(np.asarray(self._codes), list(self._known))


def _parsed(texts: Labels, origin: Path, accepted: bool) -> Labels:
    """Numbers if all are whole numbers, however a spreadsheet wrote them, and otherwise names."""
    numbers = [re.fullmatch(r"'?([+-]?\d+)(?:[.,]0+)?", text) for text in texts.values]
    values: list[int] | list[str] = [canonical(text) for text in texts.values]
    if all(numbers):
        values = [int(number[1]) for number in numbers if number]
        thousands = [text for text in texts.values if re.fullmatch(r"'?[+-]?[1-9]\d{0,2}[.,]000", text)]
        if thousands and not accepted and not all(re.search(r"[.,]000$", text) for text in texts.values):
            raise InputError(f"{origin} has the label {thousands[0]}, which may be thousands. Write it as digits only.")
    elif all(re.fullmatch(r"[+-]?\d*[.,]?\d+", text) for text in texts.values):
        raise InputError(f"{origin} has labels such as {some(texts.values)}. Expected are names or whole numbers.")
    spellings: dict[str, str] = {}
    for text in map(str, values):
        if "\n" in text:
            raise InputError(f"{origin} has the label {some([text])}. A class's name is expected to be one line.")
        if len(text) > 1 and (other := spellings.setdefault(columns.loosely(text), text)) != text:
            raise InputError(f"{origin} has the labels {some([other, text])}. Expected is one spelling of each class.")
    distinct, codes = np.unique(values, return_inverse=True)
    return Labels(codes.astype(np.int32)[texts.codes], distinct.tolist())


def cub_layout(root: Folder) -> Layout | None:
    """CUB-200-2011 as downloaded: four lists, joined by the numbers that start their lines."""
    if not all((root.path / name).is_file() for name in CUB_FILES):
        return None
    images, classes, is_train, names = (_by_number(root.path / name) for name in CUB_FILES)
    place = {number: label for label, number in enumerate(names)}
    try:
        labels = Labels.among(list(names.values()), [place[classes[image]] for image in images], root.path)
        answers = Labels.of(np.array([is_train[image] for image in images]), root.path)
    except KeyError as error:
        raise InputError(f"The lists in {root.path} do not all have the number {error}. Download it again.") from None
    paths, origin = Paths([[f"images/{path}" for path in images.values()]]), root.path / CUB_FILES[0]
    by_split = rows_by_split("is_train", answers, root.path / CUB_FILES[2])
    found: Splits = {
        s: partial(listed_rows, paths, rows, labels.take(rows), origin, root, s) for s, rows in by_split.items()
    }
    return Layout("list", found)


def _by_number(path: Path) -> dict[str, str]:
    lines = (line.strip().partition(" ") for line in path.read_text("utf-8-sig", errors="replace").splitlines())
    return {number: rest.strip() for number, _, rest in lines if number}
