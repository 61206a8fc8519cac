"""The files of a run's `checkpoints/`. Each is written atomically, and named with the start of its own SHA-256.

000007-task2-final-<digest>.safetensors    the state when a task was done; never removed
000009-task3-partial-<digest>.safetensors  the state in the middle of a task; kept while among the two newest files
frozen-<digest>.safetensors                a module that never changes again, which the others refer to; never removed
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sharding.errors import InputError
from sharding.files.atomic import reading
from sharding.files.records import require_format

FORMAT = 1
NAME = re.compile(r"(\d+)-task(\d+)-(final|partial)-[0-9a-f]{16}\.safetensors")
FROZEN_NAME = re.compile(r"frozen-[0-9a-f]{16}\.safetensors")


class Damaged(InputError):
    """A checkpoint's file is missing, or is not what was written."""


@dataclass(frozen=True, order=True)
class Entry:
    number: int
    task: int
    final: bool
    path: Path


def entries(folder: Path) -> list[Entry]:
    """The checkpoints in a folder, oldest first."""
    matches = [(NAME.fullmatch(path.name), path) for path in folder.glob("*.safetensors")]
    return sorted(Entry(int(m[1]), int(m[2]), m[3] == "final", path) for m, path in matches if m)


def finals(folder: Path) -> dict[int, Entry]:
    """The final checkpoints, by task. A task has a second one only if its first was damaged."""
    return {entry.task: entry for entry in entries(folder) if entry.final}


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def verified(path: Path) -> bytes:
    with reading(path):
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            raise Damaged(f"{path} is missing.") from None
    if not path.name.endswith(f"-{digest(content)}.safetensors"):
        raise Damaged(f"{path} is damaged: it does not match its checksum.")
    return content


def header(path: Path) -> dict[str, Any]:
    """The header of an entry's file. It does not read the tensors, so the checksum is not compared."""
    with reading(path):
        try:
            with path.open("rb") as file:
                length = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
                found = json.loads(json.loads(file.read(length))["__metadata__"]["cil"])
            version = found["format"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise Damaged(f"{path} is damaged: its header cannot be read.") from None
    require_format(path, version, FORMAT)
    if not {"progress", "frozen"} <= found.keys():
        raise Damaged(f"{path} is damaged: its header is not a checkpoint's.")
    return found


def frozen_files(entry: Entry) -> dict[str, Path]:
    """The frozen files that an entry needs, by the name of the module."""
    return {module: entry.path.with_name(name) for module, name in header(entry.path)["frozen"].items()}
