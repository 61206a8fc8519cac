"""`train.min_steps`: a floor under the length of stages that may have very few images, such as DER's balanced one."""

import math

from harness.config.files import Settings
from harness.config.schema import Config, Schedule

KEYS = ("train.min_steps", "train.short_stages", "train.short_lr")
SMALLEST_BATCH = 32


def has_floor(config: Config) -> bool:
    return bool(config.train.min_steps and config.train.short_stages)


def _steps_per_epoch(schedule: Schedule, images: int) -> int:
    return max(1, images // schedule.batch_size) if schedule.drop_last else math.ceil(images / schedule.batch_size)


def lengthened(config: Config, stage: str, schedule: Schedule, images: int) -> Schedule:
    """With at least the floor's steps. Smaller batches give more steps for the same work, so those come first."""
    least = config.train.min_steps if stage in config.train.short_stages else 0
    steps = schedule.epochs * _steps_per_epoch(schedule, images)
    if not least or schedule.steps or not images or steps >= least:
        return schedule
    batch_size = min(schedule.batch_size, max(SMALLEST_BATCH, images * schedule.epochs // least))
    # Equal batches, or a last one of a few images would take a whole step at the full rate.
    batch_size = math.ceil(images / math.ceil(images / batch_size))
    smaller = schedule.model_copy(update={"batch_size": batch_size})
    epochs = max(schedule.epochs, math.ceil(least / _steps_per_epoch(smaller, images)))
    factor = epochs / schedule.epochs
    milestones = [epoch * factor for epoch in schedule.milestones]
    lr = max(schedule.lr, min(config.train.short_lr, schedule.lr * least / steps))
    return smaller.model_copy(
        update={"epochs": epochs, "warmup": schedule.warmup * factor, "milestones": milestones, "lr": lr}
    )


def yielding_to(layer: Settings, settings: Settings) -> Settings:
    """A length or a rate that the user's `layer` sets for a short stage wins over what the floor would make of it."""
    short = settings.get("train.short_stages") or []
    lengths = {name: "train.epochs" if name == "train" else f"stages.{name}.epochs" for name in short}
    yielded: Settings = {"train.short_stages": [name for name in short if lengths[name] not in layer]}
    if any(f"stages.{name}.lr" in layer for name in short):
        yielded["train.short_lr"] = 0
    return yielded
