"""The user's cache of what was worked out once: hashes of images, indexes of tars, and checks that have passed."""

import functools
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from sharding.files.atomic import atomically
from sharding.files.lock import Busy, FolderLock

T = TypeVar("T")
log = logging.getLogger(__name__)
NOTES_VERSION = 3
SETTLED_NS = 2 * 10**9  # the coarsest clock that a file system stamps its files with


def digest(*parts: object) -> str:
    """A short hash of arrays, bytes, and values with a stable `repr`."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = np.ascontiguousarray(part).data
        total.update(hashlib.sha256(part if isinstance(part, bytes | memoryview) else ascii(part).encode()).digest())
    return total.hexdigest()[:32]


def file_mark(status: os.stat_result) -> int:
    """A number that changes whenever the file does. 0 for one so new that another edit might leave the same times."""
    if abs(time.time_ns() - status.st_ctime_ns) < SETTLED_NS:
        return 0
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def files_stamp(paths: Sequence[str | Path], *more: object) -> str | None:
    """A key for what follows from these files and from `more`. None if one of the files is too new to have a mark.

    Paths stand in for the device, whose number differs between the nodes that mount one network disk.
    """
    marks = []
    for path in paths:
        try:
            marks.append(file_mark(os.stat(path)))  # noqa: PTH116 - once for each image of a dataset
        except (OSError, ValueError):  # refused when it is read
            marks.append(-1)
    return digest(os.fsencode("\0".join(map(str, paths))), np.array(marks), *more) if all(marks) else None


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cil-harness")  # noqa: PTH111


def remembered(topic: str, key: str | None, work: Callable[[], bytes], wait: bool = True) -> bytes:
    """What `work` gives, worked out once for all ranks and runs, or every time if the cache cannot be written.

    While another process is at the same work, this waits for its result, or else raises `Busy`. Without a
    key, nothing is remembered.
    """
    if key is None:
        return work()
    cache = user_cache()
    note = cache / f"{topic}-v{NOTES_VERSION}" / key
    with suppress(OSError):
        return note.read_bytes()
    with ExitStack() as stack:
        with suppress(OSError):  # no note yet, or a cache that we cannot write, which is reported below
            stack.enter_context(FolderLock(note.parent / "locks", key, wait))
            return note.read_bytes()
        content = work()
        try:
            with atomically(note) as partial:
                partial.write_bytes(content)
        except OSError:
            _warn_once(cache)
        return content


def remembered_together(
    topic: str, parts: Iterable[T], key: Callable[[T], str | None], work: Callable[[T], bytes], pool: Executor
) -> list[bytes]:
    """`remembered` for each part. Ranks that ask at the same time share the work, and only then wait for the rest."""

    def unless_busy(part: T) -> tuple[T, str | None, bytes | None]:
        own = key(part)
        with suppress(Busy):
            return part, own, remembered(topic, own, functools.partial(work, part), wait=False)
        return part, own, None

    return [
        remembered(topic, own, functools.partial(work, part)) if found is None else found
        for part, own, found in list(pool.map(unless_busy, parts))
    ]


@functools.cache
def _warn_once(cache: Path) -> None:
    log.warning(f"Cannot write in {cache}, so each start checks the data anew. Set XDG_CACHE_HOME to another folder.")
