"""What `cil run --dry-run` prints: the stages of a run, and what they will cost."""

import os
from pathlib import Path
from statistics import fmean

from harness.benchmark.data import checked_benchmark, planned_benchmark
from harness.benchmark.notices import scored_on
from harness.config.stored import with_defaults_of
from harness.experiment.costs import Costs
from harness.experiment.forecast import forecast
from harness.experiment.price import budget_notices
from harness.experiment.reusing import plan_reuse
from harness.reuse.earlier import check_source
from harness.speed.measured import known_speeds
from launchers.columns import duration, print_table
from launchers.commands.arguments import given_config
from launchers.preflight import print_notices

SIMILAR_SIZE = 4  # beyond this factor, a network's speed says little about another's


def print_forecast(source: str, words: list[str], ranks: int, start_from: Path | None = None) -> None:
    config = given_config(source, words)
    if start_from and (earlier := check_source(start_from, Path(os.devnull, "out"))):
        config = with_defaults_of(config, earlier)
    benchmark, costs = planned_benchmark(config), Costs(config)
    expected = forecast(config, benchmark, costs)
    size = "" if config.data.path else ", at the dataset's published size"
    print(f"{config.method.name} on {config.preset}{size}")
    if config.data.path:
        print(f"{sum(map(len, benchmark.train)):,} training images. Scored on {scored_on(config, benchmark)}.")
    print_notices(config, benchmark)
    for notice in [*budget_notices(config, benchmark), *expected.starved()]:
        print(notice)
    rows = []
    for stage in expected.stages:
        counts = stage.images, stage.epochs, stage.steps, expected.parameters[stage.task]
        rows.append([stage.task + 1, benchmark.tasks[stage.task].seen_classes, stage.name, *map("{:,}".format, counts)])
    print_table(["task", "classes", "stage", "images", "epochs", "steps", "parameters"], rows)
    millions = fmean(expected.parameters) / 1e6
    print(f"{len(benchmark.tasks)} tasks, {expected.steps:,} steps, {millions:.2f} M parameters on average")
    if start_from:
        checked = checked_benchmark(config)
        print(plan_reuse(start_from, config, checked, None)[1].replace("Reused", "It would reuse", 1))
    if expected.bank_bytes >= 5e6:  # or it would print as zero
        print(f"The view bank needs up to {expected.bank_bytes / 1e9:.2f} GB on each node.")
    print(f"Checkpoints need up to {costs.checkpoint_bytes / 1e9:.2f} GB.")
    if not expected.stages:
        print("No stage trains, so there is no estimate of GPU memory or time.")
    elif costs.untraceable or not costs.view_flops:
        print("GPU memory and time are unknown, because this network cannot be run on shapes alone.")
    else:
        _print_memory(costs, ranks)
        _print_time(costs, expected.tflop or costs.flops / 1e12)


def _print_memory(costs: Costs, ranks: int) -> None:
    stage = costs.largest_stage(ranks)
    where = "on one GPU" if ranks == 1 else f"on each of {ranks} GPUs"
    gigabytes = stage.peak(ranks) / 1e9
    print(f"Memory peaks at about {gigabytes:.2f} GB {where}, in stage {stage.name} of task {stage.task + 1}.")


def _print_time(costs: Costs, tflop: float) -> None:
    frozen_share = costs.frozen_flops / costs.flops
    print(f"The work is {tflop:,.1f} TFLOP, {frozen_share:.0%} of it in frozen networks.")
    speeds = known_speeds(costs.view_flops)
    for speed in speeds:
        ratio = costs.view_flops / speed.view_flops
        alike = 1 / SIMILAR_SIZE <= ratio <= SIMILAR_SIZE
        doubt = "" if alike else f" That is only a guess: this network is {ratio:.2g} times the one that was timed."
        print(f"It takes about {duration(speed.seconds(costs))} on {speed.devices}.{doubt}")
    if not speeds:
        print("Run `cil bench` once on each kind of device, and this will give the time too.")
