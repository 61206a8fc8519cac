"""`cil predict`."""

import json
import sys
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from harness.storage.outputs import check_outputs, write_output
from harness.terminal import print_data, printable
from launchers.commands.outputs import Overwrite, offering_overwrite
from launchers.commands.trained import AfterTask, Folder, TrustCode
from sharding.errors import InputError

Rows = Iterable[tuple[Path, list[tuple[str, float]]]]


class Format(StrEnum):
    text = "text"
    csv = "csv"
    json = "json"


@offering_overwrite()
def predict(
    folder: Folder,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE|FOLDER...", show_default=False)],
    top: Annotated[int, typer.Option(min=1, help="Classes to give for each image.")] = 1,
    task: AfterTask = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE.csv|FILE.json", help="Write this file.")] = None,
    kind: Annotated[Format | None, typer.Option("--format", help="By default text, or that of --out.")] = None,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
) -> None:
    """Classify images. Prints a line for each: its path, then class and score, separated by tabs."""
    if out and not kind and out.suffix.lower() not in (".csv", ".json"):
        raise InputError(f"--out should end in .csv or .json, and is {out}. Or choose with --format.")
    kind = kind or Format(out.suffix.lower()[1:] if out else "text")
    if out:
        check_outputs([out.expanduser()], overwrite)
    from harness.storage.folder import recorded_results
    from harness.trained import prediction
    from harness.trained.loading import load_method, trained_range

    folder, files = folder.expanduser(), prediction.image_files(images)
    method, _ = load_method(folder, task, trust_code)
    results = recorded_results(folder) or {}
    rows = zip(files, prediction.predict(method, files, top, trained_range(folder)), strict=True)
    if (index := method.task.index) + 1 < results["tasks"]:
        print(f"This is the model after task {index + 1} of {results['tasks']} (--task {index}).", file=sys.stderr)
    if not method.model.gives_logits:
        print("This model's scores say how like each class an image is. They are no probabilities.", file=sys.stderr)
    pieces = {Format.text: _text, Format.csv: _csv, Format.json: lambda rows: _json(rows, index)}[kind](rows)
    if out:
        write_output(out.expanduser(), "".join(pieces).encode(errors="backslashreplace"), overwrite)
        print(f"Wrote {len(files):,} predictions to {out}")
    else:
        for piece in pieces:
            print_data(piece)


def _text(rows: Rows) -> Iterable[str]:
    for image, best in rows:
        yield "\t".join([printable(str(image)), *(f"{printable(name)}\t{score:.3f}" for name, score in best)]) + "\n"


def _csv(rows: Rows) -> Iterable[str]:
    from harness.report.formats import Cell, Table, as_csv

    cells: list[list[Cell]] = [
        [str(image), *(cell for name, score in best for cell in (name, f"{score:.6f}"))] for image, best in rows
    ]
    others = (f"{column}_{place}" for place in range(2, len(cells[0]) // 2 + 1) for column in ("predicted", "score"))
    yield as_csv(Table("predictions", "", ["image", "predicted", "score", *others], cells))


def _json(rows: Rows, task: int) -> Iterable[str]:
    predictions = [
        {"image": str(image), "classes": [name for name, _ in best], "scores": [score for _, score in best]}
        for image, best in rows
    ]
    yield json.dumps({"task_from_0": task, "predictions": predictions}, indent=1) + "\n"
