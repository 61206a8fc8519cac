"""Files that a command writes where the user points: predictions, pages, tables, figures and exported models.

Such a file replaces only one that cil wrote and that nobody has edited since. A page ends with its own checksum. For
any other file, the user's cache lists the checksums that cil has written at that path. Where it lists none, as for a
run that was copied or that an earlier release made, a few kinds of file are known by their contents.
"""

import hashlib
import json
import logging
import os
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

from sharding.errors import InputError
from sharding.files.atomic import make_folder, write_atomically
from sharding.files.notes import digest, user_cache

log = logging.getLogger(__name__)
PAGE_SUFFIXES = (".html", ".htm")
PAGE_FOOTER, PAGE_CHECKSUM = b"<footer>Written by cil-harness ", b"<!-- cil-harness sha256 "
MODEL_DESCRIPTION = "cil.json"  # among an exported model's extra files
MODEL_NAME = re.compile(r"model(-task\d+)?\.pt2(\.json)?")
EVALUATION_NAME = re.compile(r"task\d+(-[0-9a-f]{8})?")


class NotOurs(InputError):
    """A file of the user's is in the way. The message leaves out `--overwrite`, which to `cil run` means the run."""


def check_outputs(paths: Iterable[Path], overwrite: bool = False) -> None:
    """Refuse, before the work starts, any path that `write_output` would refuse. Writes nothing."""
    for path in paths:
        if os.path.lexists(path) and not _is_plain_file(path):
            raise InputError(f"{path} is a folder, a link or a device, so cil does not replace it. Name a plain file.")
        if os.path.lexists(path) and not overwrite and not is_ours(path):
            raise NotOurs(
                f"{path} is kept: cil has no record of writing it, or it has been edited since. "
                "Move it away, or choose another name."
            )
        folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        if not folder.is_dir():
            raise InputError(f"Cannot write {path}: {folder} is not a folder. Choose another place.")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise InputError(f"Cannot write {path}: {folder} is read-only. Choose another place.")


def write_output(path: Path, content: bytes, overwrite: bool = False) -> None:
    """Write the file atomically, with its folder. Other processes may be writing the same one."""
    check_outputs([path], overwrite)
    make_folder(path.parent, "Choose another place.")
    if path.suffix.lower() in PAGE_SUFFIXES and PAGE_FOOTER in content:
        content = _with_checksum(content)
    else:
        _record(path, content)  # first, so that no kill leaves a file of ours unlisted
    write_atomically(path, content, shared=True)


def is_ours(path: Path) -> bool:
    """Whether cil wrote this file as it is now."""
    try:
        if not _is_plain_file(path):
            return False
        if path.suffix.lower() in PAGE_SUFFIXES and _is_our_page(path.read_bytes()):
            return True
        if os.access(ledger := _ledger(path), os.X_OK):
            with path.open("rb") as file:
                return (ledger / hashlib.file_digest(file, "sha256").hexdigest()).exists()
        return _looks_like_ours(path)
    except (OSError, ValueError, zipfile.BadZipFile):
        return False


def derived_files(folder: Path) -> list[Path]:
    """What `cil eval`, `cil export` and the report wrote in a run's folder, under their default names."""
    models = [path for path in folder.glob("model*.pt2*") if MODEL_NAME.fullmatch(path.name)]
    evaluations = [path for path in folder.glob("evaluations/*") if EVALUATION_NAME.fullmatch(path.stem)]
    return sorted(filter(is_ours, [folder / "report.html", *models, *evaluations]))


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _ledger(path: Path) -> Path:
    """A folder with an empty file for each checksum written at `path`, so that writers need no lock."""
    return user_cache() / "outputs-v1" / digest(str(path.resolve()))


def _record(path: Path, content: bytes) -> None:
    try:
        _ledger(path).mkdir(parents=True, exist_ok=True)
        (_ledger(path) / hashlib.sha256(content).hexdigest()).touch()
    except OSError:
        log.warning(
            f"Cannot note in {user_cache()} that cil wrote {path}, so a later command may refuse to replace it. "
            "Set XDG_CACHE_HOME to another folder."
        )


def _with_checksum(page: bytes) -> bytes:
    return page + PAGE_CHECKSUM + f"{hashlib.sha256(page).hexdigest()} -->\n".encode()


def _is_our_page(content: bytes) -> bool:
    page, has_checksum, _ = content.rpartition(PAGE_CHECKSUM)
    return content == _with_checksum(page) if has_checksum else PAGE_FOOTER in content


def _looks_like_ours(path: Path) -> bool:
    if path.suffix == ".pt2":
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(f"/extra/{MODEL_DESCRIPTION}") for name in archive.namelist())
    if path.name.endswith(".pt2.json"):
        return _has_fields(path, "format", "class_names", "preprocessing", "torch")
    if path.parent.name == "evaluations" and EVALUATION_NAME.fullmatch(path.stem):
        if path.suffix == ".json":
            return _has_fields(path, "format", "checkpoint", "confusion")
        return path.read_bytes().startswith(b"image,class,predicted,score")
    if path.match("wandb/figures/*.png"):
        return b"Matplotlib" in path.read_bytes()
    return False


def _has_fields(path: Path, *names: str) -> bool:
    fields = json.loads(path.read_bytes())
    return isinstance(fields, dict) and fields.keys() >= set(names)
