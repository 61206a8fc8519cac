"""From a preset or file, and overrides, to one checked `Config`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from harness.config import hub, plugins, pycil, short_stages
from harness.config.files import Settings, dotted, flatten, read_yaml, shipped_names, validated
from harness.config.own_code import fall_back_on
from harness.config.pretrained import INPUT_KEYS, own_inputs, with_full_names
from harness.config.rates import converted_rates, fine_tuning, is_rate
from harness.config.recipes import Recipe, method_class, recipe
from harness.config.released import RENAMED
from harness.config.schema import FORMAT, Config, InReleases, MethodSettings, Model, RecordedSettings, Schedule, Section
from sharding.errors import InputError, suggestion
from sharding.files.records import require_format

# Two ways to say one thing. Setting a key clears its rivals, so the later way wins.
RIVALS = {
    "protocol.memory": ("protocol.memory_per_class", "protocol.budget_mb"),
    "protocol.memory_per_class": ("protocol.memory", "protocol.budget_mb"),
    "protocol.budget_mb": ("protocol.memory", "protocol.memory_per_class"),
    "protocol.tasks": ("protocol.base", "protocol.increment"),
    "protocol.base": ("protocol.tasks",),
    "protocol.increment": ("protocol.tasks",),
    "data.test_fraction": ("data.test_split",),
    "data.test_split": ("data.test_fraction",),
}
# These say where and how an experiment runs, not what it computes, so they may change between its starts.
FREE_KEYS = (
    *("data.path", "data.download", "data.workers", "data.cache_dir", "data.cache_gb", "data.feature_cache_gb"),
    *("train.log_every", "engine.", "checkpoint.", "wandb.", "format", "kept_rules", "preset"),
)
OF_THE_RECIPE = ("train.short_", "train.muon_rest")  # so they do not carry over to another
CODE_KEYS = ("method.name", "model.backbone", ".optimizer")  # how the keys end that may name a user's code
# The keys that a stored run lacks if it keeps the rule.
NEWER_KEYS = {
    "first-release": ("train.min_steps",),
    "float-frozen": ("train.frozen_precision", "train.classifier_views"),
}
FAULTS = ("scored-copies", "dropped-alpha")  # rules that a stored run keeps, and a new run of its config does not


def load_config(
    source: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, *, scale_defaults: bool = True
) -> Config:
    """Layer the preset, the method's recipe, the file if `source` is one, and `overrides`; later ones win.

    Without `scale_defaults`, `train.epochs` in a class's `defaults` changes that key alone, as some stored runs need.
    """
    source, given = str(source), _layer(overrides or {})
    written, sgd_rates = _source_layer(source, given.get("method.name"))
    written, given = with_full_names(written, given)
    choice = {"preset": "custom", "method.name": "der-contrastive"} | written
    chosen = choice | given
    backbones = [layer["model.backbone"] for layer in (written, chosen) if layer.get("model.backbone")]
    has_other_inputs = len(set(backbones)) > 1 and any(map(hub.is_pretrained, backbones))
    if "format" in written and (
        has_other_inputs or any(chosen[key] != choice[key] for key in ("preset", "method.name"))
    ):
        written = _own_settings(_validate(written))  # or the old recipe would hide the new one

    preset, method = str(chosen["preset"]), str(chosen["method.name"])
    found, earlier = recipe(preset, method), recipe(preset, method, released=True)
    names = {"preset": preset, "method.name": method}
    settings, rates = _layered(found, written, given, sgd_rates, scale_defaults)
    then = settings
    if earlier != found:
        then, rates = _layered(earlier, written, given, sgd_rates, scale_defaults)
    config = _validate(_located(settings | names))
    corrected = {key: then.get(key) for key in settings | then if then.get(key) != settings.get(key)}
    config._in_releases = InReleases(rates, corrected)
    return config


def _layered(
    found: Recipe, written: Settings, given: Settings, sgd_rates: Settings, scale_defaults: bool
) -> tuple[Settings, Settings]:
    """The user's two layers over a recipe, and what each rate was before another optimiser converted it."""
    settings: Settings = {}
    epochs = found.defaults.get("train.epochs") if scale_defaults else None
    model = _model([*found.layers, written, given])
    rates = _Rates(hub.is_pretrained(model.backbone))
    for layer in found.layers:
        if layer is found.defaults:
            rates.apply(settings, {key: value for key, value in layer.items() if key != "train.epochs" or not epochs})
        else:
            _apply(settings, layer)
    settings |= sgd_rates
    rates.unconverted |= sgd_rates
    if hub.is_pretrained(model.backbone):
        settings |= _for_backbone(model, settings, found, found.defaults | written | given)
    stages = {key.split(".")[1] for key in settings if key.startswith("stages.")} | {"first"}
    full_length = _schedules(settings).train.epochs
    if epochs is not None:
        scaled = _scaled_schedules(settings, epochs)
        settings |= {key: value for key, value in scaled.items() if key not in found.defaults}
        settings["train.epochs"] = epochs
    for layer in (written, given):
        _check_keys(layer, found.method_settings, stages)
        if "train.epochs" in layer:
            settings |= _scaled_schedules(settings, layer["train.epochs"])
        if "format" not in layer:  # a run's config.yaml sets everything, and says itself which stages are short
            settings |= short_stages.yielding_to(layer, settings)
        rates.apply(settings, layer)
    schedules = _schedules(settings)
    if unknown := [name for name in schedules.train.short_stages if name not in stages - {"first"} | {"train"}]:
        raise InputError(f"train.short_stages names {unknown[0]!r}, which is not among this recipe's `stages`.")
    is_cut = any(settings.get(key) for key in ("data.train_per_class", "protocol.shots", "protocol.imbalance"))
    at_full_size = schedules.train.epochs >= full_length and not is_cut
    if found.fixed_lengths and at_full_size:
        settings.setdefault("train.min_steps", 0)
    if "format" not in written:
        settings.setdefault("train.frozen_precision", "auto")
        if not (found.is_published and at_full_size):
            settings.setdefault("train.classifier_views", "auto")
    return settings, {key: rate for key, rate in rates.unconverted.items() if settings[key] != rate}


def with_released_recipe(config: Config) -> Config:
    """`config` as the releases made it from the same arguments, where a recipe has been corrected since."""
    then = config._in_releases
    if not then.recipe and config.method.name not in RENAMED:
        return config
    settings = _layer(config.as_dict()) | {"method.name": RENAMED.get(config.method.name, config.method.name)}
    settings |= then.recipe
    earlier = _validate({key: value for key, value in settings.items() if value is not None or key not in then.recipe})
    earlier._in_releases = InReleases(then.rates)
    return earlier


@dataclass
class _Rates:
    """Applies the user's layers. Where one changes an optimiser, the rates that were meant for the old one follow."""

    is_pretrained: bool
    chosen: set[str] = field(default_factory=set)  # given without an optimiser, and so meant for any
    unconverted: Settings = field(default_factory=dict)  # what each converted key was; None if it was not set

    def apply(self, settings: Settings, layer: Settings) -> None:
        before, own = dict(settings), {key for key in layer if is_rate(key) or key == "train.short_lr"}
        _apply(settings, layer)
        self.unconverted = {key: rate for key, rate in self.unconverted.items() if key not in own}
        if not any(key.endswith((".optimizer", ".muon_rest")) for key in layer):
            self.chosen |= own
        elif "format" not in layer:  # a run's config.yaml has all its rates
            converted = converted_rates(_schedules(before), _schedules(settings), self.chosen | own, self.is_pretrained)
            self.unconverted = {key: settings.get(key) for key in converted} | self.unconverted
            settings |= converted


def _model(layers: list[Settings]) -> Model:
    """Just the backbone and its weights."""
    keys = {
        key: layer[f"model.{key}"] for layer in layers for key in ("backbone", "weights") if f"model.{key}" in layer
    }
    return validated(Model, keys, name="model.{}".format)


def _for_backbone(model: Model, settings: Settings, found: Recipe, own: Settings) -> Settings:
    """What a pretrained backbone changes in the preset's and the recipe's `settings`. `own` is the user's keys."""
    changed = {} if own.keys() >= set(INPUT_KEYS) else own_inputs(model, own)
    if not found.is_for_pretrained:
        changed = changed | fine_tuning(_schedules(settings))
    return {key: value for key, value in changed.items() if key not in found.defaults}


def experiment_settings(config: Config) -> Settings:
    """The keys that decide the result."""
    free = FREE_KEYS if short_stages.has_floor(config) else FREE_KEYS + short_stages.KEYS
    unused = {
        f"{name}.{key}"
        for name, section in config
        if isinstance(section, Section)
        for key in section.unused_additions()
    }
    settings = flatten(config.as_dict())
    return {key: value for key, value in settings.items() if not key.startswith(free) and key not in unused}


def placeless(name: Any) -> Any:
    """A reference to a user's file or folder without its place. What it holds is compared by content."""
    if isinstance(name, str) and name.startswith("/"):
        return name.rpartition("/")[2]
    return name


def compared_settings(config: Config) -> Settings:
    """`experiment_settings`, the same wherever the user's files lie."""
    settings = experiment_settings(config)
    files = (*CODE_KEYS, "model.weights")
    return settings | {key: placeless(value) for key, value in settings.items() if key.endswith(files)}


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """Each key that makes `new` another experiment than `old`, with its two values."""
    a, b = compared_settings(old), compared_settings(new)
    before, after = flatten(old.as_dict()), flatten(new.as_dict())
    if isinstance(old.method, RecordedSettings) and a["method.name"] == b["method.name"]:
        # A key that the class has gained or lost since is a matter of its code, unless the user has set it.
        usual = {name: field.default for name, field in type(new.method).model_fields.items()}
        is_set = [f"method.{name}" for name, value in new.method if value != usual.get(name, value)]
        for key in {key for key in a.keys() ^ b.keys() if key.startswith("method.")} - set(is_set):
            a[key] = b[key] = None
    return {key: (before.get(key), after.get(key)) for key in a | b if a.get(key) != b.get(key)}


def _text(value: Any) -> Any:
    """Python values take the same road as YAML's, so True is no more a number here than `true` is there."""
    if isinstance(value, list | tuple | range | np.ndarray):
        return [_text(entry) for entry in value]
    return None if value is None else str(value)


def _layer(settings: Mapping[str, Any]) -> Settings:
    given = dotted(settings)
    given |= {
        key: plugins.reference_to(value) for key, value in given.items() if key.endswith(CODE_KEYS) and callable(value)
    }
    flat = {key: _text(value) for key, value in given.items()}
    # A section whose lines are all commented out reads as null.
    return {key: value for key, value in flat.items() if value is not None or key not in Config.model_fields}


def _source_layer(source: str, method: str | None) -> tuple[Settings, Settings]:
    """Its settings, and apart from them the rates of a PyCIL file, which are SGD's as a recipe's are."""
    path = Path(source).expanduser()
    if source in shipped_names("protocols") or not (path.suffix or path.is_file()):
        return {"preset": source}, {}
    fall_back_on(path.parent)  # it may be a run's config.yaml
    translation = pycil.translate(path, method)
    layer = _layer(translation.settings if translation else read_yaml(path))
    if translation and translation.toolbox == "PyCIL":
        rates = {key: layer.pop(key) for key in list(layer) if is_rate(key)}
        return layer, rates
    if "format" not in layer:
        return layer, {}
    is_a_runs, layer = path.name == "config.yaml" or "kept_rules" not in layer, with_rules(layer)
    if is_a_runs and isinstance(layer["kept_rules"], list):
        layer["kept_rules"] = [rule for rule in layer["kept_rules"] if rule not in FAULTS]
    return layer, {}


def _schedules(settings: Settings) -> Config:
    return _validate({key: value for key, value in settings.items() if key.startswith(("train.", "stages."))})


def _muon_rest(settings: Settings, layer: Settings) -> Settings:
    """Where `layer` brings in Muon, the optimiser that it replaces keeps the other parameters, at its own rates."""
    kept = {}
    for key in (key for key, value in layer.items() if key.endswith(".optimizer") and value == "muon"):
        if (replaced := settings.get(key, settings.get("train.optimizer"))) in ("adam", "adamw"):
            kept[key.removesuffix("optimizer") + "muon_rest"] = replaced
    return kept


def _apply(settings: Settings, layer: Settings) -> None:
    settings |= _muon_rest(settings, layer)
    for key, value in layer.items():
        if value is not None:
            settings |= dict.fromkeys(RIVALS.get(key, ()))
        settings[key] = value


def _own_settings(config: Config) -> Settings:
    """What a resolved config changes in its preset and recipe."""
    epochs = {"train.epochs": config.train.epochs}
    method = {"method": config.method.name}
    backbone = {"model.backbone": config.model.backbone} if hub.is_pretrained(config.model.backbone) else {}
    backbone |= {"model.weights": config.model.weights} if config.model.weights else {}
    scaled, plain = load_config(config.preset, method | epochs | backbone), load_config(config.preset, method)
    if "released-recipes" in config.kept_rules:
        scaled, plain = with_released_recipe(scaled), with_released_recipe(plain)
    usual = flatten(scaled.as_dict()) | {"model.weights": None, "model.backbone": plain.model.backbone}
    own = {key: value for key, value in flatten(config.as_dict()).items() if usual.get(key) != value}
    own = {key: value for key, value in own.items() if not key.startswith(OF_THE_RECIPE)}
    lacked = ["kept_rules", *(key for rule in config.kept_rules for key in NEWER_KEYS.get(rule, ()))]
    own = {key: value for key, value in own.items() if key not in lacked}
    return _layer(own if plain.train.epochs == config.train.epochs else own | epochs)


def _scaled_schedules(settings: Settings, epochs: Any) -> Settings:
    """Every stage's length, warm-up and milestones, in proportion to a new `train.epochs`."""
    before = _schedules(settings)
    factor = _validate({"train.epochs": epochs}).train.epochs / before.train.epochs
    scaled: Settings = {}
    for name, schedule in {"train": before.train, **before.stages}.items():
        prefix, old = "train" if name == "train" else f"stages.{name}", before.schedule(name)
        length = max(1, round(old.epochs * factor))
        values = {
            "epochs": length,
            "warmup": round(old.warmup * length / old.epochs, 6),
            "milestones": [round(epoch * length / old.epochs, 6) for epoch in old.milestones],
        }
        # A stage that is as long as `train` goes on inheriting what it does not set.
        inherits = length == round(before.train.epochs * factor) and old.epochs == before.train.epochs
        for key, value in values.items():
            if value != getattr(old, key) and (key in schedule.model_fields_set or not inherits or name == "train"):
                scaled[f"{prefix}.{key}"] = value
    return scaled


def _located(settings: Settings) -> Settings:
    """Paths made absolute, so that the resolved config runs from any directory."""
    located = dict(settings)
    for key, value in settings.items():
        if key.endswith(CODE_KEYS) and isinstance(value, str):
            located[key] = plugins.absolute(value)
    path = settings.get("data.path")
    if isinstance(path, str) and path != "demo":
        addresses = re.split(r"::(?![^\[]*])", path)  # but not within [an IPv6 host]
        located["data.path"] = "::".join(map(_absolute, addresses))
    return located


def _absolute(address: str) -> str:
    return address if "://" in address or address.startswith("pipe:") else str(Path(address).expanduser().absolute())


def _check_keys(layer: Settings, method: type[MethodSettings], stages: set[str]) -> None:
    known = ["format", "kept_rules", "preset", "seed", *(f"method.{key}" for key in method.model_fields)]
    known += [f"stages.{stage}.{key}" for stage in sorted(stages) for key in Schedule.model_fields]
    for name, section in Config.model_fields.items():
        if isinstance(section.default, Section) and name != "method":
            known += [f"{name}.{key}" for key in type(section.default).model_fields]
    for key in layer:
        if key not in known:
            raise InputError(f"Unknown key {key!r}. {_key_suggestion(key, known)}")


def _key_suggestion(key: str, known: list[str]) -> str:
    section, _, leaf = key.rpartition(".")
    if inside := [name for name in known if name.startswith(f"{key}.")]:
        return f"It is a section: set one of its keys, such as {inside[0]}."
    if misplaced := [name for name in known if name.endswith(f".{leaf}") and not name.startswith("stages.")]:
        return f"Did you mean {misplaced[0]}?"
    if (close := suggestion(key, [*known, "method"])).startswith("Did"):
        return close
    siblings = [name for name in known if name.rpartition(".")[0] == section]
    return suggestion(key, siblings if section and siblings else Config.model_fields)


def resolved_config(settings: Mapping[str, Any], method: MethodSettings | None = None) -> Config:
    """Settings that hold every key, with no preset beneath them. `method` stands for the keys under `method.`."""
    return _validate(with_rules(_layer(settings)), method)


def with_rules(stored: Settings) -> Settings:
    """A run's settings with `kept_rules`. The releases did not write that key, so their other keys tell."""
    if "kept_rules" in stored:
        return stored
    rules = [rule for rule, keys in NEWER_KEYS.items() if stored.get(keys[0]) is None]
    renamed = {"method.name": name} if (name := RENAMED.get(str(stored.get("method.name")))) else {}
    return {"train.min_steps": None} | stored | renamed | {"kept_rules": [*rules, "released-recipes", *FAULTS]}


def _validate(settings: Settings, method: MethodSettings | None = None) -> Config:
    require_format("This config", settings.get("format", FORMAT), FORMAT)
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, leaf = key.split(".")
        target = nested
        for section in sections:
            target = target.setdefault(section, {})
        target[leaf] = value
    if keys := nested.get("method"):
        if not isinstance(keys.get("name"), str):
            raise InputError("method.name should name a method, such as der. `cil list` shows them.")
        nested["method"] = method or validated(method_class(keys["name"]).Settings, keys, name="method.{}".format)
    return validated(Config, nested)
