"""The settings that runs have stored: reading them as data, and migrating those of earlier releases.

A default that is newer than a stored run does not apply to it, so that its first command still continues it. The run's
`kept_rules` say which defaults those are:

first-release     no floor under short stages, classes named by numbers in the order of text, and `_unscaled`
float-frozen      no int8 for frozen extractors, and no fixed views for a classifier
released-recipes  the recipes and names that `released.py` lists
scored-copies     test images are scored even if they are copies of training images
dropped-alpha     an image's transparency is ignored
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from harness.config.files import dotted, flatten, read_yaml, validated
from harness.config.rates import RATES
from harness.config.recipes import recipe
from harness.config.resolve import load_config, resolved_config, with_released_recipe
from harness.config.schema import Config, RecordedSettings
from sharding.errors import InputError


def stored_config(path: Path) -> Config:
    """A run's `config.yaml` as it stands, whatever the presets say today. It imports none of the user's code."""
    settings = read_yaml(path)
    if "format" not in settings:
        raise InputError(f"{path} was not written by cil. Choose another folder, or move that file away.")
    if _has_own_method(settings):  # no class will give its keys their types
        try:
            settings["method"] = yaml.safe_load(path.read_bytes()).get("method")
        except (yaml.YAMLError, ValueError) as error:
            raise InputError(f"{path} is not valid YAML: {error}") from None
    return recorded_config(settings)


def recorded_config(settings: Mapping[str, Any]) -> Config:
    """The inverse of `Config.as_dict`. It imports none of the user's code."""
    method = validated(RecordedSettings, settings.get("method")) if _has_own_method(settings) else None
    return resolved_config(settings, method)


def _has_own_method(settings: Mapping[str, Any]) -> bool:
    return ":" in str(dotted(settings).get("method.name"))


def runnable(config: Config) -> Config:
    """A stored config with its method's own settings class. This imports the method, which may be a user's code."""
    return resolved_config(config.as_dict()) if isinstance(config.method, RecordedSettings) else config


def as_started(config: Config, started: Config) -> Config:
    """`config` for going on with what `started` began."""
    floor_is_default = "min_steps" not in config.train.model_fields_set
    if "released-recipes" in started.kept_rules:
        config = with_released_recipe(config)
    if "scored-copies" in started.kept_rules:  # as every run of a release does
        config = _with_unconverted_rates(config)
    if floor_is_default and started.is_from_first_release:
        config = _unscaled(config).changed("train", min_steps=0)
    return with_defaults_of(config, started).model_copy(update={"kept_rules": started.kept_rules})


def with_defaults_of(config: Config, started: Config) -> Config:
    """`config` for building on `started`, or for comparing with it.

    If `started` is older than int8 and fixed views, "auto" chooses neither. Its own method keeps its recipe.
    """
    rules = []
    if "released-recipes" in started.kept_rules:
        earlier = with_released_recipe(config)
        if earlier.method.name == started.method.name:
            config, rules = earlier, ["released-recipes"]
    if "float-frozen" in started.kept_rules:
        keys = [key for key in ("frozen_precision", "classifier_views") if getattr(config.train, key) == "auto"]
        config = config.changed("train", **{key: getattr(started.train, key) for key in keys})
        rules.append("float-frozen")
    return config.model_copy(update={"kept_rules": list(dict.fromkeys([*config.kept_rules, *rules]))})


def _with_unconverted_rates(config: Config) -> Config:
    """In the releases, a rate stayed as it was when another optimiser took over."""
    if not (rates := config._in_releases.rates):
        return config
    settings = {key: value for key, value in flatten(config.as_dict()).items() if key.startswith(("train.", "stages."))}
    then = resolved_config({key: value for key, value in (settings | rates).items() if value is not None})
    own = {key: getattr(then.train, key) for key in (*RATES, "short_lr")}
    return config.changed("train", **own).model_copy(update={"stages": then.stages})


def _unscaled(config: Config) -> Config:
    """In the first release, `train.epochs` in a class's `defaults` moved no milestone and no other stage."""
    if "train.epochs" not in recipe(config.preset, config.method.name).defaults:
        return config
    choice = {"method": config.method.name, "train.epochs": config.train.epochs}
    now, then = (flatten(load_config(config.preset, choice, scale_defaults=flag).as_dict()) for flag in (True, False))
    own = flatten(config.as_dict())
    moved = [key for key in now | then if own.get(key) == now.get(key) != then.get(key)]
    kept = {key: value for key, value in own.items() if key not in moved}
    return resolved_config(kept | {key: then[key] for key in moved if key in then})
