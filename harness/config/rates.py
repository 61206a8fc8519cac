"""A rate belongs to its optimiser, so a recipe's rates change when another optimiser takes over."""

from collections.abc import Collection

from harness.config.files import Settings
from harness.config.schema import Config, Schedule

RATES = ("lr", "warmup_from", "final_lr")
SHARE = 0.1  # of SGD's rate, for Adam


def is_rate(key: str) -> bool:
    return key.startswith(("train.", "stages.")) and key.rpartition(".")[2] in RATES


def _scaled(rate: float, factor: float) -> float:
    return float(f"{rate * factor:.6g}")


def fine_tuning(recipe: Config) -> Settings:
    """A recipe for random weights, for pretrained ones. It gets AdamW: the rate that SGD needs differs a hundredfold
    between backbones, and a higher one ruins them.
    """
    if recipe.train.elementwise_optimizer in ("adam", "adamw"):
        return {}
    schedules = {"train": recipe.train} | {f"stages.{name}": stage for name, stage in recipe.stages.items()}
    return {"train.optimizer": "adamw"} | {
        f"{prefix}.{key}": _scaled(rate, SHARE)
        for prefix, schedule in schedules.items()
        for key in RATES
        if (rate := getattr(schedule, key)) and (prefix == "train" or key in schedule.model_fields_set)
    }


def _factor(before: Schedule, after: Schedule, is_pretrained: bool) -> float:
    """Nothing is known of a user's own optimiser. On pretrained weights no rate rises, as that may ruin them."""
    change = tuple(schedule.elementwise_optimizer.replace("adamw", "adam") for schedule in (before, after))
    if change == ("sgd", "adam"):
        return SHARE
    return 1 / SHARE if change == ("adam", "sgd") and not is_pretrained else 1


def converted_rates(before: Config, after: Config, chosen: Collection[str], is_pretrained: bool) -> Settings:
    """The rates of `before` for the optimisers of `after`. The keys in `chosen` are the user's, and stay."""
    converted: Settings = {}
    factor = _factor(before.train, after.train, is_pretrained)
    for key in (*RATES, "short_lr"):
        if (rate := getattr(before.train, key)) and factor != 1 and f"train.{key}" not in chosen:
            converted[f"train.{key}"] = _scaled(rate, factor)
    for name, stage in after.stages.items():
        own_factor = _factor(before.schedule(name), after.schedule(name), is_pretrained)
        for key in RATES:
            inherits = key not in stage.model_fields_set
            if f"stages.{name}.{key}" in chosen or (inherits and f"train.{key}" in chosen):
                continue
            if (rate := getattr(before.schedule(name), key)) and own_factor != (factor if inherits else 1):
                converted[f"stages.{name}.{key}"] = _scaled(rate, own_factor)
    return converted
