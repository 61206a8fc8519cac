"""What a start records of itself, in `results.json` and in each checkpoint."""

import functools
import hashlib
import platform
from importlib import metadata
from typing import Any

from harness.benchmark.notices import scored_on
from harness.benchmark.protocol import Benchmark
from harness.config import Config
from harness.config.files import CONFIGS
from harness.config.plugins import source_hash
from harness.experiment.forecast import Forecast
from harness.storage.backbone import backbone_summary
from harness.training.int8 import device_takes_int8
from harness.training.runtime import Runtime
from harness.version import __version__

PACKAGES = ("sharding", "harness", "launchers", "configs")


@functools.cache
def code_hash() -> str:
    """Of the source and presets that this process imports."""
    root, digest = CONFIGS.parent, hashlib.sha256()
    files = [path for package in PACKAGES for path in (root / package).rglob("*") if path.suffix in (".py", ".yaml")]
    for path in sorted(files):
        digest.update(f"{path.relative_to(root).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def plugin_hashes(config: Config) -> dict[str, str | None]:
    return {name: source_hash(name) for name in config.own_code}


def describe_start(config: Config, benchmark: Benchmark, runtime: Runtime, expected: Forecast) -> dict[str, Any]:
    """What the experiment is, and what its latest start ran on."""
    versions = {"cil-harness": __version__, "python": platform.python_version()}
    in_int8 = any(stage.takes_int8 for stage in expected.stages) and device_takes_int8(config, runtime.device)
    return {
        "preset": config.preset,
        "method": config.method.name,
        "settings": config.as_dict(),
        "evaluated_on": "validation" if config.data.validation_per_class else "test",
        "tasks": len(benchmark.tasks),
        "classes_per_task": benchmark.tasks[-1].sizes,
        "test_images_per_task": [len(ids) for ids in benchmark.held_out],
        "train_images_per_task": [len(ids) for ids in benchmark.train],
        "scored_on": scored_on(config, benchmark),
        "class_order": benchmark.class_order,
        "class_names": benchmark.class_names,
        "view_bank": getattr(config.method, "view_bank", 0) or 0,
        "classifier_views": max((stage.classifier_views for stage in expected.stages), default=0),
        "batch_norm": config.model.batch_norm,
        "dataset": {
            "fingerprint": benchmark.dataset.fingerprint,
            "content": benchmark.dataset.content,
            **benchmark.dataset.details,
        },
        "copies": benchmark.copies(),
        "world_size": runtime.world_size,
        "zero_stage": config.engine.zero_stage,
        "precision": runtime.precision,
        "frozen_precision": "int8" if in_int8 else "same",
        "hardware": runtime.hardware(),
        "versions": versions | {name: metadata.version(name) for name in ("torch", "deepspeed", "numpy")},
        "code_hash": code_hash(),
        "plugin_hashes": plugin_hashes(config),
        "backbone": backbone_summary(config),
        "steps": expected.steps,
        "restarts": 0,
        "dropped_fast_paths": {},
    }
