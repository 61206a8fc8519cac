"""`cil pack`: convert a dataset into WebDataset shards or an FFCV file."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from harness import signals
from launchers.processes.exits import STOPPED
from sharding.errors import InputError

SECONDS_BETWEEN_LINES = 30.0
SECONDS_TO_STOP = 5.0
STOP_MESSAGE = "Stopped. Run the same command again to go on."


def pack(
    source: Annotated[str, typer.Argument(help="The dataset: anything that data.path takes.", show_default=False)],
    format_: Annotated[str | None, typer.Option("--format", help="webdataset or ffcv.")] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder for the pack.")] = None,
    max_side: Annotated[
        int | None, typer.Option(help="Shrink images to this longer side. Faster to load, but changes the data.")
    ] = None,
    quality: Annotated[int, typer.Option(help="The JPEG quality of shrunk images.")] = 90,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Leave out, and list, undecodable images.")] = False,
    workers: Annotated[int | None, typer.Option(help="Threads.", show_default="all cores")] = None,
    layout: Annotated[str | None, typer.Option(help="As data.layout.")] = None,
    test_split: Annotated[str | None, typer.Option(help="As data.test_split.")] = None,
    image_column: Annotated[str | None, typer.Option(help="As data.image_column.")] = None,
    label_column: Annotated[str | None, typer.Option(help="As data.label_column.")] = None,
    value_range: Annotated[
        tuple[float, float] | None, typer.Option(metavar="LOW HIGH", help="As data.value_range.")
    ] = None,
) -> None:
    """Pack a dataset for fast loading. After a stop, the same command goes on; later, it verifies and repairs.

    `cil pack PACK` alone verifies a pack whose source is not at hand.
    """
    out = out or Path(source)
    is_verifying = out == Path(source) and (out.expanduser() / "manifest.json").is_file()
    if not is_verifying and (format_ is None or out == Path(source)):
        raise InputError(f"{source} is no pack to verify. To pack it, add --format webdataset (or ffcv) and --out DIR.")
    with signals.catching(), _ending_if_stuck():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        from sharding.dataset import Reading
        from sharding.packs import packing, repair

        reading = Reading(test_split, "wanted", image_column, label_column, value_range, layout=layout)
        options = packing.Packing(format_ or "webdataset", max_side, quality, skip_bad, workers, reading)
        console = Console(stderr=True)
        bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True)
        phases, done, last_line = {}, {}, 0.0

        def report(phase: str, total: int, more: int) -> None:
            nonlocal last_line
            if signals.stop_requested():
                print(STOP_MESSAGE, file=sys.stderr)
                raise typer.Exit(STOPPED)
            if phase not in phases:
                phases[phase], done[phase] = bar.add_task(phase, total=total), 0
            done[phase] += more
            if console.is_terminal:
                bar.start()
                bar.advance(phases[phase], more)
            elif done[phase] == total or time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                unit = "files" if phase == repair.VERIFYING else "images"
                print(f"{phase}: {done[phase]:,} of {total:,} {unit}", file=sys.stderr, flush=True)
                last_line = time.monotonic()

        try:
            manifest = packing.pack(source, out, options, report)
        finally:
            if console.is_terminal:
                bar.stop()
    counts, size = manifest.counts, sum(file.size for file in manifest.files)
    print(f"{out}: {counts['train']:,} training and {counts['test']:,} test images", end=" ")
    print(f"of {len(manifest.class_names):,} classes, {size / 1e6:,.1f} MB as {manifest.format}.")
    if repair.VERIFYING in phases:
        print("Every file now matches its checksum.")
    if not counts["test"]:
        print("It has no test split. Train on it with data.test_fraction or data.validation_per_class.")
    if manifest.max_side:
        print(f"Images were shrunk to at most {manifest.max_side} pixels a side; results will say so.")
    if manifest.skipped:
        print(f"Bad images left out: {len(manifest.skipped):,}. {out / 'manifest.json'} lists them.")


@contextmanager
def _ending_if_stuck() -> Iterator[None]:
    """End the process if nothing acts on a signal soon, as while a huge tar is indexed. Every write is atomic."""
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(0.1):
            if signals.stop_requested() and not finished.wait(SECONDS_TO_STOP):
                print(STOP_MESSAGE, file=sys.stderr, flush=True)
                os._exit(STOPPED)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
