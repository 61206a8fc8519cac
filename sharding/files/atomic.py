"""Writing files that appear whole or not at all."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sharding.errors import InputError, RunError

PARTIAL = ".partial"


@contextmanager
def atomically(path: Path, shared: bool = False) -> Iterator[Path]:
    """A file or folder to make, which becomes `path` if the block succeeds.

    The caller keeps other writers away, and what a killed one left is removed. If `shared`, there may be others: each
    writes under a name of its own, and the last to finish wins.
    """
    own = f".{secrets.token_hex(4)}" if shared else ""
    partial = path.with_name(f".{path.name}{own}{PARTIAL}")
    remove(partial)
    try:
        yield partial
        _sync(partial)  # a quota on a network disk may show only here
        partial.replace(path)
    finally:
        remove(partial)
    with suppress(OSError):  # some file systems cannot sync a folder
        _sync(path.parent)


def remove(path: Path) -> None:
    """A file or a folder, if it is there."""
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failure of the disk to the user."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. What was saved earlier is intact; "
            "make room or mend that, and run the same command to continue."
        ) from None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Refuse a file that cannot be read, by name."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def make_folder(folder: Path, remedy: str) -> None:
    """For a place that the user chose, so a failure refuses that choice."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. {remedy}") from None


def write_atomically(path: Path, content: bytes, shared: bool = False) -> None:
    with writing(path), atomically(path, shared) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=1) + "\n").encode())
