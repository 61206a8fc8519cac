"""A dataset's folders, and the image files in them. In class folders, ids follow the sorted classes and file names."""

import os
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharding.errors import InputError, some
from sharding.files import images
from sharding.files.notes import digest, file_mark, files_stamp
from sharding.files.places import Place, whole_file
from sharding.plan import Ids
from sharding.sources import splits
from sharding.sources.file_names import IMAGES, canonical, is_clutter, is_sidecar
from sharding.sources.rows import Images, Labels, Rows

WRAPPERS = ("images", "image", "imgs", "img", "data")  # names of folders that hold class folders, and are no class
ANNOTATIONS = frozenset({"annotation", "annotations", "labels", "masks", "meta", "metadata", "segmentations"})
File = tuple[str, int, int]  # path from the split's folder, bytes, `file_mark`


class Contents(NamedTuple):
    folders: dict[str, "Folder"]
    files: list[Path]  # other than images
    image: str | None  # the name of one image, if there are any


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name

    @cached_property
    def contents(self) -> Contents:
        folders, files, image = [], [], None
        with os.scandir(self.path) as entries:
            for entry in entries:
                name = entry.name
                if entry.is_dir():
                    folders.append(name)
                elif not name.lower().endswith(IMAGES):
                    files.append(name)
                elif image is None and not is_clutter(name):
                    image = name
        return Contents(
            {name: Folder(self.path / name) for name in sorted(folders) if not is_clutter(name)},
            [self.path / name for name in sorted(files) if not is_clutter(name)],
            image,
        )

    @property
    def folders(self) -> dict[str, "Folder"]:
        return self.contents.folders

    @property
    def is_readable(self) -> bool:
        with suppress(PermissionError):
            return bool(self.contents)
        return False

    def unwrapped(self) -> "Folder":
        """Where a split's class folders are: here, or one level down, as in `val/images` or `seg_test/seg_test`."""
        if not self.is_readable or len(self.folders) != 1 or self.contents.image:
            return self
        [inner] = self.folders.values()
        is_wrapper = inner.name.lower() in WRAPPERS or splits.word_of(inner.name)
        return inner if is_wrapper and len(inner.folders) > 1 else self

    def files(self, endings: tuple[str, ...]) -> list[Path]:
        return [path for path in self.contents.files if path.name.lower().endswith(endings)] if self.is_readable else []

    def described(self) -> str:
        names = [*(f"{name}/" for name in self.folders), *(path.name for path in self.contents.files)]
        return some([*names, f"images such as {self.contents.image}"] if self.contents.image else names, 8) or "nothing"

    def wrapped(self) -> "Folder | None":
        """The one folder in which the dataset may go on, as when an archive is unpacked."""
        inner = [folder for name, folder in self.folders.items() if len(self.folders) == 1 or name.lower() in WRAPPERS]
        return inner[0] if len(inner) == 1 else None

    def is_named_in(self, table: Path) -> bool:
        """Whether a table has the names of images in the first folders here, under whatever heading."""
        stems = [Path(name).stem for child in list(self.folders.values())[:8] if (name := child.contents.image)]
        content = table.read_bytes().replace(b"\0", b"")
        return any(len(stem) > 4 and os.fsencode(stem) in content for stem in stems)

    def split_files(
        self, endings: tuple[str, ...], wanted: Callable[[Path], bool]
    ) -> Iterator[tuple[dict[str, list[Path]], bool]]:
        """Each set of such files that may be a dataset, by the split that their paths name, and if it is nested."""

        def grouped(*places: Folder) -> dict[str, list[Path]]:
            paths = [path for place in places for path in place.files(endings) if wanted(path)]
            groups = splits.by_split(sorted(str(path.relative_to(self.path)) for path in paths))
            return {split: [self.path / name for name in names] for split, names in groups.items()}

        of_splits = [child for name, child in self.folders.items() if splits.word_of(name)]
        plain = [child for child in of_splits if child.name.lower() in splits.PLAIN]
        own = grouped(self, *plain)
        if own := own if splits.has_both(own) or plain == of_splits else grouped(self, *of_splits):
            yield own, False
        # A Hugging Face repository keeps its files one level down, in `data/` or under the name of a configuration.
        for child in [] if plain else self.folders.values():
            if child.name != "ILSVRC" and (own := grouped(child)) and splits.UNSPLIT not in own:
                yield own, True


class Files(Images):
    """Paths in flat arrays: a million Python strings would cost every rank 100 MB."""

    def __init__(self, folder: Path, names: bytearray, starts: Ids, ends: Ids) -> None:
        self.folder, self._names, self._starts, self._ends = str(folder), names, starts, ends

    def written(self, row: int) -> str:
        return os.fsdecode(bytes(self._names[self._starts[row] : self._ends[row]]))

    def name(self, row: int) -> str:
        return os.path.join(self.folder, self.written(row))  # noqa: PTH118 - once for each image read

    def stored(self, row: int) -> bytes:
        return images.read_file(self.name(row))

    def places(self, rows: Ids) -> list[Place]:
        return [whole_file(self.name(row)) for row in rows.tolist()]

    def stamp(self, rows: Ids) -> str | None:
        return files_stamp([self.name(row) for row in rows.tolist()])


class ClassFiles(Files):
    """The files of one split, class after class. The fingerprint knows every file's size."""

    def __init__(self, folder: Path, classes: Iterable[list[File]]) -> None:
        joined, lengths, sizes, marks, self.counts = bytearray(), array("q", [0]), array("q"), array("q"), []
        for files in classes:
            files.sort(key=lambda file: canonical(file[0]))
            names = [os.fsencode(file[0]) for file in files]
            joined += b"".join(names)
            lengths.extend(map(len, names))
            sizes.extend(file[1] for file in files)
            marks.extend(file[2] for file in files)
            self.counts.append(len(files))
        starts, self._sizes, self._marks = np.cumsum(lengths), np.asarray(sizes), np.asarray(marks)
        super().__init__(folder, joined, starts[:-1], starts[1:])

    def places(self, rows: Ids) -> list[Place]:
        """The paths of `name`, at a fraction of its cost."""
        spans = zip(self._starts[rows].tolist(), self._ends[rows].tolist(), strict=True)
        names = os.fsdecode(b"\0".join([self._names[start:end] for start, end in spans])).split("\0")
        return [whole_file(f"{self.folder}/{name}") for name in names if name]

    def stamp(self, rows: Ids) -> str | None:
        names = bytes(self._names[self._starts[rows[0]] : self._ends[rows[-1]]])
        return digest(self.folder, names, self._marks[rows]) if self._marks[rows].all() else None

    def summary(self, labels: NDArray[np.int32]) -> str:
        return digest(labels, self._sizes, self.contents(len(labels)))


def sorted_rows(folder: Path, class_names: list[str], classes: Iterable[list[File]]) -> Rows:
    files = ClassFiles(folder, classes)
    return Rows(files, Labels(np.arange(len(class_names), dtype=np.int32).repeat(files.counts), class_names))


def class_folder_rows(folder: Folder) -> Rows:
    """What lies beside the class folders, such as an archive or a script, is ignored unless it is an image."""
    if folder.contents.image:
        raise InputError(
            f"{folder.path / folder.contents.image} is in no class folder, and no label file names it: {folder.path} "
            f"holds {folder.described()}. Expected is a folder for each class, or a file of `path label` lines such "
            f"as {folder.name}.txt, which data.path=TRAIN::TEST can also name from elsewhere. ImageNet's flat val/ "
            "needs LOC_val_solution.csv or the devkit beside it."
        )
    if any(path.name.removesuffix("_stats.json") in folder.folders for path in folder.files(("_stats.json",))):
        raise InputError(
            f"{folder.path} has img2dataset's numbered folders ({some(folder.folders)}), which are not classes. "
            "Expected is its output with --output_format webdataset or parquet."
        )
    found = {canonical(name): name for name in folder.folders}
    class_names = sorted(found)
    return sorted_rows(folder.path, class_names, (list(walk(folder.path, f"{found[n]}/")) for n in class_names))


def holds_classes(folder: Folder, has_begun: bool = False) -> bool:
    """Whether a folder with no splits is one of class folders. A class may well be called `train` or `test tube`."""
    of_splits = [name for name in folder.folders if splits.word_of(name)]
    if len(folder.folders) < 2 or 2 * len(of_splits) >= len(folder.folders):
        return False
    if set(map(str.lower, folder.folders)) - ANNOTATIONS == {"images"} and not has_begun:  # a run keeps its classes
        return False
    first = list(folder.folders.values())[:8]
    if any(name.lower() in splits.PLAIN for child in first for name in child.folders):
        return False  # several datasets side by side
    return sum(any(inner.contents.image for inner in (child, *child.folders.values())) for child in first) > 1


def walk(root: Path, prefix: str = "") -> Iterator[File]:
    """Every file under `root / prefix` that is neither clutter nor a sidecar counts as an image."""
    with os.scandir(root / prefix) as entries:
        for entry in entries:
            if is_clutter(entry.name):
                continue
            if entry.is_dir():
                yield from walk(root, f"{prefix}{entry.name}/")
            elif not is_sidecar(entry.name):
                if not entry.is_file():  # opening a named pipe would hang
                    raise InputError(f"{entry.path} is a broken link, or not a file. Expected is an image.")
                status = entry.stat()
                yield prefix + entry.name, status.st_size, file_mark(status)
