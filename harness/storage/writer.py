"""Owning a run folder for the length of a start."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.config import Config
from harness.config.own_code import OWN_CODE, as_copied, code_of
from harness.config.plugins import plugin_files
from harness.config.trust import note_as_run
from harness.storage.entries import FROZEN_NAME, entries
from harness.storage.folder import OUR_FILES
from harness.storage.outputs import derived_files
from harness.storage.results import RESULTS
from sharding.errors import InputError
from sharding.files.atomic import PARTIAL, remove, write_atomically, writing
from sharding.files.lock import FolderLock


def claim(folder: Path) -> FolderLock:
    """Make the folder, and keep every other process out of it."""
    try:
        return FolderLock(folder)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Mend that, or choose another --out.") from None


def clear(folder: Path, tracked: list[Path]) -> None:
    """Delete the run in a folder that the caller has claimed, with all that cil derived from it, and nothing else.

    `tracked` are its files under `wandb/`. `config.yaml` stays for the next run to replace, as it shows the folder to
    be ours. The order leaves a sound run, or a refused one, if this is cut short.
    """
    checkpoints = folder / "checkpoints"
    files = derived_files(folder) + tracked
    files += [folder / name for name in ("analysis.json", "results.json", "backbone.json")]
    files += [entry.path for entry in entries(checkpoints)]
    files += [path for path in checkpoints.glob("*") if FROZEN_NAME.fullmatch(path.name) or path.suffix == PARTIAL]
    files += [folder / name for name in ("metrics.jsonl", "images.safetensors", OWN_CODE)]
    with writing(folder):
        for path in files:
            remove(path)
        for inner in sorted({inner for path in files for inner in path.parents if folder in inner.parents})[::-1]:
            with suppress(OSError):  # it holds files of the user's
                inner.rmdir()


class RunWriter:
    """Rank 0's hold on the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lock = claim(folder)
        self.metrics: int | None = None

    def record_settings(self, config: Config) -> None:
        """Write the config and a copy of the user's code, and remove what a killed writer has left."""
        with writing(self.folder):
            for ours in (*OUR_FILES, "config.yaml"):
                remove(self.folder / f".{ours}{PARTIAL}")
        write_atomically(self.folder / "config.yaml", config.as_yaml().encode())
        for file in plugin_files(config):
            for name, source in as_copied(file, code_of(file)).items():
                with writing(copy := self.folder / OWN_CODE / name):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(copy, source)
        note_as_run(config)

    def open_log(self, metrics_bytes: int) -> None:
        """Drop the logged steps that came after the checkpoint."""
        with writing(self.folder / "metrics.jsonl"):
            self.metrics = os.open(self.folder / "metrics.jsonl", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            kept = min(metrics_bytes, os.fstat(self.metrics).st_size)
            os.ftruncate(self.metrics, kept)
            if kept and os.pread(self.metrics, 1, kept - 1) != b"\n":  # a cut line must not swallow the next
                os.write(self.metrics, b"\n")

    def log(self, line: dict[str, Any]) -> None:
        assert self.metrics is not None
        self.lock.check()
        with writing(self.folder / "metrics.jsonl"):
            content = (json.dumps(line) + "\n").encode()
            while content:
                content = content[os.write(self.metrics, content) :]

    def logged_bytes(self) -> int:
        """The length of the log, now safely on disk."""
        assert self.metrics is not None
        self.lock.check()
        with writing(self.folder / "metrics.jsonl"):
            os.fsync(self.metrics)
        return os.fstat(self.metrics).st_size

    def write_results(self, results: dict[str, Any]) -> None:
        self.lock.check()
        RESULTS.write(self.folder, results)

    def close(self) -> None:
        if self.metrics is not None:
            os.close(self.metrics)
        self.lock.release()
