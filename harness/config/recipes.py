"""The shipped protocols and methods, as layers of settings."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from harness.config.files import Settings, flatten, shipped, shipped_names
from harness.config.plugins import load_object
from harness.config.released import CORRECTED, RENAMED
from harness.config.schema import MethodSettings, Schedule
from sharding.errors import InputError, suggestion

# What settings need of a method's class. Methods import their settings from here, so `Method` is known by these alone.
METHOD_ATTRIBUTES = ("Settings", "recipe", "defaults")
LEAST_WARMUP = 5  # epochs, at a larger batch


@dataclass(frozen=True)
class Recipe:
    method_settings: type[MethodSettings]
    layers: list[dict[str, Any]]
    defaults: dict[str, Any]  # of a user's class; they are among the layers
    assumed: bool  # its schedule for this protocol was never published
    untrained: bool  # it is our own, and has never been run at this protocol's size
    is_for_pretrained: bool  # otherwise its rates are for random weights
    fixed_lengths: bool  # made for this preset's data, so at full length its short stages need no floor
    is_published: bool  # and not scaled down for a CPU


def _lineage(kind: str, name: str, released: bool = False) -> list[dict[str, Any]]:
    """A preset's file, after those that it extends."""
    name = RENAMED.get(name, name) if released else name
    if name not in shipped_names(kind):
        noun = "preset" if kind == "protocols" else "method"
        raise InputError(f"There is no {noun} {name!r}. {suggestion(name, shipped_names(kind))}")
    file = shipped(kind, name)
    if released:
        file = file | {tag: _as_released(file[tag], values) for tag, values in CORRECTED.get(name, {}).items()}
    return [*(_lineage(kind, file["extends"], released) if "extends" in file else []), file]


def _as_released(section: Settings, values: Settings) -> Settings:
    return {key: value for key, value in (flatten(section) | values).items() if value is not None}


def _inherited(files: list[dict[str, Any]], key: str, default: Any = None) -> Any:
    return next((file[key] for file in reversed(files) if key in file), default)


def method_class(name: str) -> Any:
    found = load_object(name if ":" in name else _inherited(_lineage("methods", name), "class"))
    if not (isinstance(found, type) and all(hasattr(found, attribute) for attribute in METHOD_ATTRIBUTES)):
        raise InputError(f"{name} is not a method. It should be a subclass of harness.methods.Method.")
    return found


def recipe(preset: str, method: str, released: bool = False) -> Recipe:
    """The protocol's settings, then the method's: those for all data, then those for the protocol's `recipes` tags.

    What a method's `fallback` sets holds only if the protocol does not set it. `released` asks for the
    recipe as the releases had it.
    """
    protocols, found = _lineage("protocols", preset), method_class(method)
    methods = _lineage("methods", found.recipe if ":" in method else method, released)
    tags = _inherited(protocols, "recipes")
    layers = [flatten(file.get("fallback", {})) for file in methods]
    layers += [flatten(file.get("settings", {})) for file in protocols]
    layers += [flatten(file.get(tag, {})) for file in methods for tag in ("all", *tags)]
    backbone = _inherited([flatten(file.get("settings", {})) for file in protocols], "model.backbone")
    layers.append({"model.backbone": backbone} if backbone else {})  # or a recipe's own would train from scratch
    if getattr(found, "chooses_exemplars", False):
        layers.append({"protocol.exemplars": "own"})
    defaults = flatten(found.defaults) if ":" in method else {}
    layers.append(defaults)
    if batch_size := _inherited(protocols, "global_batch"):
        layers.append(_at_batch_size(layers, int(batch_size)))
    assumed = any(tag in _inherited(methods, "assumed", []) for tag in tags)
    untrained = any(tag in _inherited(methods, "untrained", []) for tag in tags)
    is_for_pretrained = "fallback" in methods[0]
    fixed_lengths = _inherited(protocols, "fixed_lengths", False)
    is_published = fixed_lengths and "mini" not in tags
    return Recipe(found.Settings, layers, defaults, assumed, untrained, is_for_pretrained, fixed_lengths, is_published)


def _at_batch_size(layers: Iterable[Settings], batch_size: int) -> Settings:
    """The layer that takes a recipe's main stage to a larger global batch, for many nodes.

    Its other stages stay as they are. The rate grows with the batch for SGD, and with its square root for Adam and
    Muon. The warm-up is twice as long.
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
