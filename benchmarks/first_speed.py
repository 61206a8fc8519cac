"""A first real training speed: whole runs of two short tasks on the demo's images, at CIFAR's size and full width.

    python -m benchmarks.first_speed OUT.json [key=value ...]

Nothing is compiled, since that can take minutes. The file is written again after each run.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

import harness
from harness.config import parse_overrides
from harness.storage.folder import read_metrics
from sharding.files.atomic import write_json

SHORT = {"data.path": "demo", "protocol.dataset": "any", "protocol.order": "natural", "protocol.increment": 5}
SHORT |= {"train.epochs": 4, "train.min_steps": 0, "train.log_every": 8, "engine.compile": False}


def measure(method, overrides):
    with tempfile.TemporaryDirectory() as folder:
        results = harness.run("cifar100-b0-10", folder, SHORT | {"method": method} | overrides)
        lines = [line for line in read_metrics(Path(folder)) if line["stage"] == "train"]
    speeds = [median(line["images_per_second"] for line in lines if line["task"] == task) for task in (0, 1)]
    kept = ("step_accuracy", "hardware", "precision", "versions", "dropped_fast_paths", "seconds")
    return {"images_per_second_by_task": speeds} | {key: results[key] for key in kept}


if __name__ == "__main__":
    out, overrides, figures = Path(sys.argv[1]), parse_overrides(sys.argv[2:]), {}
    for method in ("der-contrastive", "der-fast"):
        figures[method] = measure(method, overrides)
        write_json(out, figures)
        print(f"{method}: {figures[method]['images_per_second_by_task'][1]:,.0f} images/s in task 2")
