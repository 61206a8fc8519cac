"""Reading a run folder, and making sure that all its files belong to one experiment."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.config import Config, differences, stored_config
from harness.config.files import validated
from harness.config.own_code import OWN_CODE
from harness.config.stored import as_started, recorded_config
from harness.storage.entries import Damaged, entries, finals, frozen_files, header, verified
from harness.storage.results import RESULTS, Fields, summarise
from harness.terminal import command
from sharding.errors import InputError, some
from sharding.files.atomic import reading
from sharding.files.lock import live_holder
from sharding.files.records import Record

log = logging.getLogger(__name__)
ANALYSIS = Record("analysis.json", 1, "Delete it and run `cil analyze` again.")
OUR_FILES = (
    *("results.json", "metrics.jsonl", "checkpoints", "report.html", OWN_CODE),
    *("analysis.json", "backbone.json", "images.safetensors"),
)
Results = dict[str, Any]


def read_results(folder: Path) -> Results | None:
    """The contents of `results.json`, or None until the run has started."""
    results = RESULTS.read(folder)
    if results is None:
        return None
    try:
        validated(Fields, results)
    except InputError as error:
        raise InputError(f"{folder / RESULTS.name} is damaged: {str(error).splitlines()[0]} {RESULTS.remedy}") from None
    return {"format": RESULTS.format, **results}


def finished_results(folder: Path) -> Results | None:
    results = read_results(folder)
    return results if results and results["status"] == "complete" else None


def recorded_results(folder: Path) -> Results | None:
    """`results.json`, or if that is lost, the same from the newest intact checkpoint."""
    if results := read_results(folder):
        return results
    for entry in reversed(entries(folder / "checkpoints")):
        with suppress(Damaged):
            verified(entry.path)
            found = header(entry.path)
            return summarise(found["start"], found["progress"]) if found.get("start") else None
    return None


def read_config(folder: Path) -> Config:
    """The settings that made the folder's results, as data. It imports none of the user's code."""
    path, recorded = folder / "config.yaml", (recorded_results(folder) or {}).get("settings")
    if not path.is_file():
        if recorded:
            return recorded_config(recorded)
        raise InputError(f"{folder} is not a run folder: it has no config.yaml. Give the --out of a `cil run`.")
    config = stored_config(path)
    if changed := _changes(recorded, config):
        raise InputError(
            f"{path} no longer holds the settings that made this run:{changed}\n"
            f"To try new settings, move that file elsewhere, and run it with another --out and "
            f"{command('--from', folder)}. "
            "Without the file, the run still opens and continues under its own settings."
        )
    return config


def logged_step(text: bytes) -> dict[str, Any] | None:
    """A line of the log, parsed. None if it is cut, blank or not ours."""
    with suppress(ValueError):
        line = json.loads(text)
        if isinstance(line, dict) and {"task", "stage", "step", "loss"} <= line.keys():
            return line
    return None


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The logged steps, less a last line that is still being written."""
    path = folder / "metrics.jsonl"
    with reading(path):
        *whole, rest = path.read_bytes().split(b"\n") if path.exists() else [b""]
    lines = {number: logged_step(text) for number, text in enumerate(whole, start=1) if text.strip()}
    if rest.strip() and not live_holder(folder):
        lines[len(whole) + 1] = logged_step(rest)
    if damaged := [number for number, line in lines.items() if line is None]:
        log.warning(f"{path} is cut or damaged at line {some(damaged)}. Those steps are left out.")
    return [line for line in lines.values() if line]


def run_in(folder: Path) -> Config | None:
    """The settings of the run that the folder holds, or None if a new one may start there."""
    if (folder / "config.yaml").exists() or any("settings" in start for _, start in _starts(folder)):
        return read_config(folder)
    _require_unused(folder)
    return None


def for_folder(folder: Path, config: Config) -> Config:
    """`config` without any default that is newer than the run in `folder`, whose first command must continue it."""
    return as_started(config, stored) if (stored := run_in(folder)) else config


def has_begun(folder: Path) -> bool:
    """Whether there is any work in the folder, which then continues and reuses nothing."""
    results = read_results(folder)
    return bool(entries(folder / "checkpoints") or (results and results["step_accuracy"]))


def _changes(recorded: dict[str, Any] | None, config: Config) -> str:
    """A line for each difference. The first release recorded no settings beside `config.yaml`."""
    if not recorded or recorded == config.as_dict():
        return ""
    changed = differences(recorded_config(recorded), config)
    return "".join(f"\n  {key}: {old} -> {new}" for key, (old, new) in changed.items())


def _starts(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """What the results and each checkpoint say of the experiment and the data that they came from."""
    if results := read_results(folder):
        yield folder / RESULTS.name, results
    for entry in reversed(entries(folder / "checkpoints")):
        with suppress(Damaged):
            start = header(entry.path).get("start")
            if start and any(start.get(key) != (results or {}).get(key) for key in ("settings", "dataset")):
                verified(entry.path)  # a flipped bit is no evidence of another experiment
                results = start
                yield entry.path, start


def check_may_overwrite(folder: Path) -> bool:
    """Whether there is a run to delete, however damaged. Files that merely have our names are refused."""
    if entries(folder / "checkpoints") or ((folder / "config.yaml").exists() and stored_config(folder / "config.yaml")):
        return True
    _require_unused(folder)
    return False


def _require_unused(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. --out should name a folder.")
    if found := [name for name in OUR_FILES if os.path.lexists(folder / name)]:
        raise InputError(f"{folder} already holds {found[0]}, and no config.yaml for it. Choose another --out.")


def check_own_files(folder: Path, config: Config) -> None:
    """Refuse results or checkpoints that were copied in from another run."""
    first_with: dict[str, tuple[Path, str]] = {}
    for path, start in _starts(folder):
        if changed := _changes(start.get("settings"), config):
            raise InputError(f"{path} is from another experiment than its folder's:{changed}\nMove it away.")
        for key in filter(start["dataset"].get, ("fingerprint", "content")):
            other, value = first_with.setdefault(key, (path, start["dataset"][key]))
            if value != start["dataset"][key]:
                raise InputError(f"{other} and {path} come from different data. Move away the one that was copied in.")


def warn_of_lost_model(folder: Path, task: int) -> None:
    """Warn if the task's model cannot be loaded. The results stand, but a copy may not exist for long."""
    entry = finals(folder / "checkpoints").get(task)
    try:
        missing = [path for path in frozen_files(entry).values() if not path.exists()] if entry else []
    except Damaged as error:
        log.warning(f"{error} The results stand, but the model cannot be loaded.")
        return
    if missing or not entry:
        name = missing[0] if missing else f"The last task's checkpoint in {folder}"
        log.warning(f"{name} is missing. The results stand, but the model cannot be loaded.")
