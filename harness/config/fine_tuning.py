"""A recipe for random weights, as it is changed for pretrained ones."""

from harness.config.files import Settings
from harness.config.schema import Config

RATES = ("lr", "warmup_from", "final_lr")
SHARE = 0.1


def fine_tuning(recipe: Config) -> Settings:
    """AdamW, since the rate that SGD needs differs a hundredfold between backbones, and a higher one ruins them."""
    if recipe.train.elementwise_optimizer in ("adam", "adamw"):
        return {}
    schedules = {"train": recipe.train} | {f"stages.{name}": stage for name, stage in recipe.stages.items()}
    return {"train.optimizer": "adamw"} | {
        f"{prefix}.{key}": float(f"{rate * SHARE:.6g}")
        for prefix, schedule in schedules.items()
        for key in RATES
        if (rate := getattr(schedule, key)) and (prefix == "train" or key in schedule.model_fields_set)
    }
