"""The pictures in a folder, for commands that take unlabelled images."""

import os
from collections.abc import Iterator
from pathlib import Path

from sharding.errors import InputError
from sharding.files.images import has_image_header
from sharding.sources.file_names import is_clutter, is_image


def pictures_under(folder: Path) -> tuple[list[Path], list[Path]]:
    """The pictures at any depth, and all that is left out, both sorted. As in training, the content decides.

    A damaged file with a picture's ending counts as a picture, so that reading it says what is wrong.
    """
    pictures: list[Path] = []
    others: list[Path] = []
    for path in sorted(_entries(folder, set())):
        is_picture = not is_clutter(path.name) and path.is_file() and (is_image(path.name) or has_image_header(path))
        (pictures if is_picture else others).append(path)
    return pictures, others


def _entries(folder: Path, seen: set[str]) -> Iterator[Path]:
    """All but the folders that are entered. Each is entered once, however many links lead to it."""
    seen.add(os.path.realpath(folder))
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot read {folder} ({error.strerror}). Check its permissions.") from error
    for path in paths:
        if is_clutter(path.name) or not path.is_dir():
            yield path
        elif os.path.realpath(path) not in seen:
            yield from _entries(path, seen)
