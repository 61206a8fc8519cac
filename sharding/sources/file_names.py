"""What file names say: which are images or clutter, and whether a numbered series is whole."""

import json
import os
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sharding.errors import InputError, some

CLUTTER = frozenset({"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r", "lost+found"})
SIDECARS = (".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".yaml", ".yml")
IMAGES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip", ".7z", ".rar")
_NUMBERED = re.compile(r"(.*?)(\d+)(?:-of-(\d+))?((?:\.[a-z]+)+)")


def is_clutter(name: str) -> bool:
    """Left by an operating system or an editor."""
    return name.startswith(".") or name.lower() in CLUTTER


def is_sidecar(name: str) -> bool:
    return name.lower().endswith(SIDECARS)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGES)


def is_numbered(name: str) -> bool:
    return _NUMBERED.fullmatch(name) is not None


def canonical(name: str) -> str:
    """One spelling of accents, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", name)


def require_whole_series(paths: Sequence[Path]) -> None:
    """Refuse the files of one split if their numbers, or the `_info.json` beside timm's shards, show some missing."""
    series: dict[tuple[Path, str, str | None, str], list[str]] = {}
    for path in paths:
        if match := _NUMBERED.fullmatch(path.name):
            series.setdefault((path.parent, match[1], match[3], match[4]), []).append(match[2])
    for (folder, start, total, end), digits in series.items():
        numbers, width = {int(number) for number in digits}, min(map(len, digits))
        last = max(numbers)
        if len(numbers) == 1 and start[-1:].isalnum() and not total:
            continue  # the end of a word or a hash, as in train_v2.tar
        if total:
            expected, end = range(1, last + 1) if last == int(total) else range(int(total)), f"-of-{total}{end}"
        else:
            expected = range(_first_number(folder, min(numbers), width, end), last + 1)
        names = (f"{start}{number:0{width}d}{end}" for number in expected if number not in numbers)
        present = {path.name for path in paths}
        listed = _listed_with(folder, present)
        if missing := sorted(listed - present) if listed else [name for name, _ in zip(names, range(10**5))]:  # noqa: B905
            raise InputError(
                f"{folder} has {len(numbers):,} of a series of files, and lacks {some(missing)}. Finish the download. "
                "To use only some files, name them: data.path='train-{0,1,7}.tar::val-0.tar'."
            )


def _first_number(folder: Path, lowest: int, width: int, end: str) -> int:
    """A series starts at 0 or 1, or where another split's ends. Numbers such as years are no series."""
    is_padded = len(str(lowest)) < width or width == 1
    before = f"{lowest - 1:0{width}d}{end}"
    goes_on = lowest > 1 and any(name.endswith(before) for name in os.listdir(folder))  # noqa: PTH208
    return 0 if lowest > 1 and is_padded and not goes_on else lowest


def _listed_with(folder: Path, present: set[str]) -> set[str]:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # none, or another program's
        for split in json.loads((folder / "_info.json").read_bytes())["splits"].values():
            if present & set(split["filenames"]):
                return set(split["filenames"])
    return set()
