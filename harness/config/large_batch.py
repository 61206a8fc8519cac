"""A recipe's main stage at a larger global batch, for presets that are meant for many nodes."""

import math
from collections.abc import Iterable

from harness.config.files import Settings, shipped, shipped_names
from harness.config.schema import Schedule

LEAST_WARMUP = 5  # epochs


def at_batch_size(layers: Iterable[Settings], batch_size: int) -> Settings:
    """The layer that follows the recipe's `layers`. Its other stages stay as they are.

    The rate grows with the batch for SGD, and with its square root for Adam and Muon. The warm-up is twice as long.
    """
    settings = {key: value for layer in layers for key, value in layer.items()}

    def section(prefix: str) -> Settings:
        return {key: settings[f"{prefix}.{key}"] for key in Schedule.model_fields if f"{prefix}.{key}" in settings}

    stages = {f"stages.{key.split('.')[1]}" for key in settings if key.startswith("stages.")}
    layer: Settings = {}
    for prefix in ("train", *sorted(stages)):
        own = Schedule(**section("train") | section(prefix))
        values = {"batch_size": own.batch_size, "lr": own.lr, "warmup": own.warmup}
        if prefix in ("train", "stages.first"):
            growth = batch_size / own.batch_size
            lr = own.lr * (growth if own.optimizer == "sgd" else math.sqrt(growth))
            values = {"batch_size": batch_size, "lr": round(lr, 8), "warmup": max(LEAST_WARMUP, 2 * own.warmup)}
        layer |= {f"{prefix}.{key}": str(value) for key, value in values.items()}
    return layer


def large_batch_cautions(preset: str) -> list[str]:
    """What must be said beside any result of such a preset."""
    batch_size = shipped("protocols", preset).get("global_batch") if preset in shipped_names("protocols") else None
    if batch_size is None:
        return []
    return [
        f"{preset} scales the recipe to a global batch of {int(batch_size):,}, so it is another experiment than the "
        "published one. Its rate and warm-up follow a rule of thumb, and have never been trained at full size."
    ]
