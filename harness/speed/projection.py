"""A preset's wall time, projected from the measured cost of its parts."""

from collections.abc import Mapping
from statistics import median
from typing import Any

from harness.benchmark.data import planned_benchmark
from harness.config import load_config
from harness.experiment.forecast import forecast
from harness.models.backbones import build_extractor
from harness.speed.meters import forward_flops

BANK_VIEWS = 32  # the recommended number


def project(preset: str, shape: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, float]:
    """Seconds for the paper's method at the preset's full recipe. `shape` has the figures for tasks 1 and 10."""
    config = load_config(preset, {key: value for key, value in overrides.items() if key.startswith("model.")})
    benchmark = planned_benchmark(config)
    stages = forecast(config, benchmark).stages
    first, tenth = shape["tasks"][0], shape["tasks"][-1]
    # Seconds per view, scaled to the preset's extractor.
    scale = forward_flops(build_extractor(config), config.data.image_size) / first["forward_flops"]
    per_view = scale / (2 * shape["batch_size"])

    def training(kind: str) -> float:
        trained = first[kind]["seconds"] * per_view
        frozen = (tenth[kind]["seconds"] - first[kind]["seconds"]) / 9 * per_view
        return sum(stage.views * (stage.trained * trained + stage.frozen * frozen) for stage in stages)

    exact, fill = training("exact"), tenth["bank"]["fill_seconds_per_view"] / 9 * scale
    frozen = (tenth["exact"]["seconds"] - first["exact"]["seconds"]) / 9 * per_view
    lookup = max(0, tenth["bank"]["seconds"] - first["exact"]["seconds"]) / 9 * per_view
    saved = sum(
        stage.frozen * (stage.views * (frozen - lookup) - stage.images * BANK_VIEWS * fill)
        for stage in stages
        if stage.trained
    )

    # Herding passes a task's images through every extractor; each extractor sees each test image once.
    passes = sum(len(ids) * count for count, ids in enumerate(benchmark.train, start=1))
    passes += len(benchmark.tasks) * sum(map(len, benchmark.held_out))
    saves = exact / config.checkpoint.every_seconds + len(benchmark.tasks)
    outside = passes * tenth["outside"]["inference_seconds_per_pass"] * scale
    outside += saves * tenth["outside"]["checkpoint_seconds"]
    # The first stage pays for imports and compilation, and each later one for a new engine.
    starts = [task["exact"]["start_seconds"] for task in shape["tasks"]]
    outside += max(starts) + median(starts) * len(stages)
    return {
        "exact_seconds": exact + outside,
        "bank_seconds": exact - saved + outside,
        "baseline_seconds": training("baseline"),
        "outside_share": outside / (exact + outside),
    }
