"""All that `cil bench` measures, as plain data."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from harness.benchmark.protocol import Benchmark
from harness.config import Config, load_config
from harness.config.advice import large_batch_cautions
from harness.config.files import shipped_names
from harness.speed import workload
from harness.speed.measured import describe_devices, remember_speed
from harness.speed.meters import matrix_product_ceiling, ratio_spread
from harness.speed.projection import BANK_VIEWS, project
from harness.speed.steps import Effort, StepTimer
from harness.training.distributed import start_runtime
from sharding.errors import InputError, suggestion

FORMAT = 1
TASKS = (10, 1, 5)  # the most telling first, in case time runs out
# preset, the memory's share of a batch in it, and a batch that a CPU gets through in seconds
SHAPES = {"cifar": ("cifar100-b0-10", 2000 / 7000, 64), "imagenet": ("imagenet100-b0-10", 2000 / 15000, 4)}
EFFORT = {"cpu": Effort(1, 1, 5, 1, 2), "cuda": Effort(8, 4, 5, 8, 4, lead_in=6)}
FIXED = ("method", "protocol.", "data.path", "stages.", "preset")


def run_suite(
    shapes: Sequence[str], overrides: Mapping[str, Any], max_side: int | None, say: Callable[[str], None]
) -> Iterator[dict[str, Any]]:
    """Yields all the figures so far, whenever there are new ones. Every rank calls it.

    `max_side` resizes our pack of the ImageNet-shaped images; the baseline reads the files.
    """
    if unknown := [shape for shape in shapes if shape not in SHAPES]:
        raise InputError(f"There is no shape {unknown[0]!r}. {suggestion(unknown[0], SHAPES)}")
    if fixed := [key for key in overrides if key.startswith(FIXED)]:
        raise InputError(f"The benchmark sets {fixed[0]} itself. It takes model., train., engine. and data.workers.")
    runtime = start_runtime(load_config("cifar100-b0-10", overrides))
    figures: dict[str, Any] = {
        "format": FORMAT,
        "hardware": runtime.hardware(),
        "world_size": runtime.world_size,
        "precision": runtime.precision,
        "torch": torch.__version__,
        "bank_views": BANK_VIEWS,
        "ceiling_flops_per_second": matrix_product_ceiling(runtime) * runtime.world_size,
        "shapes": {},
        "projections": {},
    }
    yield figures
    for shape in shapes:
        torch.compiler.reset()  # or the graphs for both shapes would pass the compiler's limit for one function
        preset, _, small_batch = SHAPES[shape]
        sized = {"train.batch_size": small_batch} if runtime.device.type == "cpu" else {}
        config = load_config(preset, {"protocol.dataset": "any", **sized, **overrides})
        for measured in _measure_shape(shape, config, max_side, say):
            figures["shapes"][shape] = measured
            yield figures
        if runtime.rank == 0:
            remember_speed(describe_devices(figures), measured)
        for name in shipped_names("protocols"):
            if (
                name.startswith(f"{shape}100")
                and not name.endswith(("mini", "small", "pretrained"))
                and not large_batch_cautions(name)
            ):
                figures["projections"][name] = project(name, measured, overrides)
        yield figures


def _measure_shape(
    shape: str, config: Config, max_side: int | None, say: Callable[[str], None]
) -> Iterator[dict[str, Any]]:
    runtime = start_runtime(config)
    effort, batch_size = EFFORT[runtime.device.type], config.train.batch_size
    per_class = -(-effort.batches * batch_size // 10)
    described = {
        "image_size": config.data.image_size,
        "width": config.model.width,
        "batch_size": batch_size,
        "max_side": max_side if shape == "imagenet" else None,
        "dropped_fast_paths": runtime.fast_paths.dropped,
    }
    with tempfile.TemporaryDirectory(prefix="cil-bench-") as scratch:
        if shape == "imagenet":
            dataset, images = workload.photos(Path(scratch), per_class, max_side)
        else:
            dataset, images = workload.thumbnails(per_class)
        timer, tasks = StepTimer(config, runtime, Benchmark(config, dataset), images, SHAPES[shape][1], effort), {}
        for task in TASKS:
            say(f"{shape} shapes, task {task}")
            tasks[task] = timer.measure(task)
            spreads = _ratios(tasks[10], config)
            ratios = {"ratios": {name: ratio["median"] for name, ratio in spreads.items()}, "ratio_spreads": spreads}
            yield described | {"tasks": [tasks[done] for done in sorted(tasks)]} | ratios


def _ratios(tenth: dict[str, Any], config: Config) -> dict[str, dict[str, float]]:
    baseline, bank = tenth["baseline"]["rounds"], tenth["bank"]["rounds"]
    # A step's share of the fill: it has a batch of the images, and an epoch pays for one in `epochs` of their views.
    views = config.train.batch_size * BANK_VIEWS / config.train.epochs
    with_fill = [step + views * fill for step, fill in zip(bank, tenth["bank"]["fill_rounds"], strict=True)]
    return {
        "exact": ratio_spread(baseline, tenth["exact"]["rounds"]),
        "bank": ratio_spread(baseline, with_fill),
        "filled_bank_over_task_1": ratio_spread(bank, tenth["task_1"]["rounds"]),
    }
