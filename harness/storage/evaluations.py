"""`evaluations/`: what `cil eval` found, for each model and set of images."""

import json
from pathlib import Path
from typing import Any

from harness.storage.entries import finals
from harness.storage.outputs import EVALUATION_NAME, write_output
from sharding.files.records import Record

FOLDER = "evaluations"


def record(name: str) -> Record:
    return Record(f"{FOLDER}/{name}.json", 1, "Move it away, and run `cil eval` again.")


def write_evaluation(folder: Path, name: str, fields: dict[str, Any]) -> None:
    file = record(name)
    write_output(folder / file.name, (json.dumps({"format": file.format, **fields}, indent=1) + "\n").encode())


def read_evaluations(folder: Path) -> dict[str, dict[str, Any]]:
    """The run's evaluations by name, without those of a model that the folder no longer holds."""
    models = {entry.path.name for entry in finals(folder / "checkpoints").values()}
    names = [path.stem for path in sorted(folder.glob(f"{FOLDER}/*.json")) if EVALUATION_NAME.fullmatch(path.stem)]
    found = {name: record(name).read(folder) or {} for name in names}
    return {name: fields for name, fields in found.items() if fields.get("checkpoint") in models}
