"""`cil bench`."""

import json
import sys
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from harness.storage.outputs import check_outputs, write_output
from launchers.columns import duration, print_table
from launchers.commands.arguments import Overrides, Processes, hand_to_ranks
from launchers.commands.outputs import Overwrite, offering_overwrite
from launchers.processes.exits import is_first_rank
from sharding.errors import InputError

PARTS = ("loading", "frozen", "training", "losses", "communication", "engine")


@offering_overwrite()
def bench(
    overrides: Overrides = None,
    shapes: Annotated[
        str, typer.Option(help="Steps to time, separated by commas; `none` for no steps.")
    ] = "cifar,imagenet",
    loaders: Annotated[str | None, typer.Option(metavar="DATA", help="Also time the loaders on this dataset.")] = None,
    max_side: Annotated[int | None, typer.Option(help="Feed our ImageNet steps from a pack resized to this.")] = None,
    nproc: Processes = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    out: Annotated[Path | None, typer.Option(help="Also write them to this JSON file, each as it comes.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Time training steps at tasks 1, 5 and 10 beside a plain baseline, and project each preset's wall time."""
    if out and is_first_rank():
        out = out.expanduser()
        check_outputs([out], overwrite)
    if loaders and nproc > 1:
        raise InputError("The loaders are timed on one core, so --loaders does not go with --nproc.")
    hand_to_ranks(nproc)

    from harness.config import parse_overrides
    from harness.speed.loading import measure_loading
    from harness.speed.suite import run_suite

    def say(text: str) -> None:
        if is_first_rank():
            print(f"timing {text}", file=sys.stderr)

    loading = {"loaders": measure_loading(loaders)} if loaders else {}
    chosen = [] if shapes == "none" else shapes.split(",")
    for measured in run_suite(chosen, parse_overrides(overrides or []), max_side, say):
        figures = measured | loading
        if out and is_first_rank():
            write_output(out, (json.dumps(figures, indent=1) + "\n").encode(), overwrite)
    if is_first_rank() and as_json:
        print(json.dumps(figures, indent=1))
    elif is_first_rank():
        print_figures(figures)


def _with_range(middle: float, least: float, most: float, digits: int = 1) -> str:
    return f"{middle:,.{digits}f} ({least:,.{digits}f} to {most:,.{digits}f})"


def _of_rounds(values: list[float]) -> str:
    return _with_range(median(values), min(values), max(values))


def print_figures(figures: dict[str, Any]) -> None:
    from harness.speed.loading import loading_tables
    from harness.speed.measured import describe_devices

    ceiling, bank = figures["ceiling_flops_per_second"], f"bank of {figures['bank_views']}"
    print(describe_devices(figures))
    print(f"matrix products reach {ceiling / 1e9:,.0f} GFLOP/s")
    if figures["shapes"]:
        print("Figures with a range in brackets are medians of rounds in which the sides took turns.")
    for name, shape in figures["shapes"].items():
        print(
            f"\n{name}: {shape['image_size']} pixels, width {shape['width']}, two views of {shape['batch_size']} images"
        )
        rows = [
            [
                task["task"],
                kind,
                _of_rounds([shape["batch_size"] / seconds for seconds in task[kind]["rounds"]]),
                f"{task[kind]['peak_bytes'] / 1e6:,.0f}",
            ]
            for task in shape["tasks"]
            for kind in ("baseline", "exact", "bank")
            if kind in task
        ]
        print_table(["task", "path", "images/s", "peak MB"], rows)
        rows = [
            [
                task["task"],
                *(f"{1000 * task['exact']['split'][part]:,.1f}" for part in PARTS),
                f"{task['exact']['flops_per_second'] / ceiling:.0%}",
            ]
            for task in shape["tasks"]
        ]
        print_table(["task", *(f"{part} ms" for part in PARTS), "of ceiling"], rows)
        tenth = shape["tasks"][-1]
        rows = [[way, _of_rounds([1000 * s for s in rounds])] for way, rounds in tenth["frozen_rounds"].items()]
        rows += [[way, f"failed: {reason}"] for way, reason in tenth["frozen_left_out"].items()]
        print_table(["engine.frozen", f"ms for nine extractors on {tenth['frozen_views']} views"], rows)
        titles = {
            "exact": "speed of the exact path against the baseline",
            "bank": f"speed with a {bank}, its fill included, against the baseline",
            "filled_bank_over_task_1": "time with a filled bank against task 1",
        }
        rows = [
            [titles[kind], _with_range(ratio["median"], ratio["least"], ratio["most"], 2)]
            for kind, ratio in shape["ratio_spreads"].items()
        ]
        print_table(["at task 10", "ratio"], rows)
    if figures["projections"]:
        print("\nProjected for der-contrastive at the published recipes")
        kinds = ("baseline_seconds", "exact_seconds", "bank_seconds")
        rows = [
            [preset, *(duration(times[kind]) for kind in kinds), f"{times['outside_share']:.2%}"]
            for preset, times in figures["projections"].items()
        ]
        print_table(["preset", "baseline", "exact", bank, "outside steps"], rows)
    if loading := figures.get("loaders"):
        print(f"\nLoaders: two views at {loading['size']} pixels")
        for headings, table in loading_tables(loading):
            print_table(headings, table)
        for reason in set(loading["left_out"].values()):
            print(f"Left out: {reason}")
