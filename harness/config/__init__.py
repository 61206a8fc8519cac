"""An experiment's settings: what they are (`schema`), where they come from (`files`) and how they combine."""

from harness.config.files import flatten, parse_overrides, read_yaml
from harness.config.resolve import differences, experiment_settings, load_config
from harness.config.schema import Config, MethodSettings, Schedule
from harness.config.stored import stored_config

__all__ = [
    "Config",
    "MethodSettings",
    "Schedule",
    "differences",
    "experiment_settings",
    "flatten",
    "load_config",
    "parse_overrides",
    "read_yaml",
    "stored_config",
]
