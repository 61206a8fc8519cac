"""A default that is newer than a stored run does not apply to it, so that its first command still continues it."""

from harness.config.files import flatten
from harness.config.recipes import recipe
from harness.config.resolve import load_config, recorded_config
from harness.config.schema import Config


def as_started(config: Config, started: Config) -> Config:
    """`config` for going on with what `started` began."""
    if "min_steps" not in config.train.model_fields_set and started.is_from_first_release:
        config = _unscaled(config).changed("train", min_steps=None)
    return with_frozen_path_of(config, started)


def with_frozen_path_of(config: Config, started: Config) -> Config:
    """A run that was stored without these keys had neither int8 nor fixed views, so that is what "auto" chooses."""
    if started.train.frozen_precision is not None:
        return config
    alike = {"frozen_precision": ("auto", "same"), "classifier_views": ("auto", 0)}
    keys = [key for key in alike if getattr(config.train, key) in alike[key] and getattr(started.train, key) is None]
    return config.changed("train", **dict.fromkeys(keys))


def _unscaled(config: Config) -> Config:
    """In the first release, `train.epochs` in a class's `defaults` moved no milestone and no other stage."""
    if "train.epochs" not in recipe(config.preset, config.method.name).defaults:
        return config
    choice = {"method": config.method.name, "train.epochs": config.train.epochs}
    now, then = (flatten(load_config(config.preset, choice, scale_defaults=flag).as_dict()) for flag in (True, False))
    own = flatten(config.as_dict())
    moved = [key for key in now | then if own.get(key) == now.get(key) != then.get(key)]
    kept = {key: value for key, value in own.items() if key not in moved}
    return recorded_config(kept | {key: then[key] for key in moved if key in then})
