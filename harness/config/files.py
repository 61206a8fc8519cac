"""Settings as users write them: YAML files, `key=value` words and the shipped presets."""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from sharding.errors import InputError

# By position, not by import: a user's project is likely to have a `configs` package of its own.
CONFIGS = Path(__file__).parents[2] / "configs"
MAX_BYTES = 1 << 20
MAX_VALUES = 200_000
NULLS = ("", "~", "null", "Null", "NULL", "None")


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to convert, so `1e-3` is a number and `off` or `010` are not misread."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in NULLS else super().construct_scalar(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise yaml.MarkedYAMLError(problem=f"{twice} is given twice; keep one", problem_mark=node.start_mark)
        mapping = super().construct_mapping(node, deep)
        merged = mapping.pop("<<", {})
        return merged | mapping if isinstance(merged, dict) else mapping | {"<<": merged}


def _parse(source: str | bytes, origin: str) -> Any:
    try:
        parsed = yaml.load(source, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{origin} is not valid YAML: {error}") from None
    pending = [parsed]
    for _ in range(MAX_VALUES):  # aliases can make a small file expand without bound
        if not pending:
            return parsed
        value = pending.pop()
        pending.extend(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())
    raise InputError(f"{origin} expands to more than {MAX_VALUES:,} values. Is it a config file?")


def read_yaml(path: Path) -> dict[str, Any]:
    """A file's mapping, with every scalar as text or None."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than 1 MiB. Is it a config file?")
    parsed = _parse(content, str(path))
    if not isinstance(parsed, dict):
        raise InputError(f"{path} should hold `key: value` lines, such as `preset: cifar100-mini`.")
    return parsed


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """`key=value` words, in the order in which they take effect. Only a value in brackets is read as YAML."""
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not key:
            raise InputError(f"Expected key=value, such as train.epochs=10, but got {word!r}.")
        overrides.pop(key, None)
        is_list = value.startswith("[") and value.endswith("]")
        overrides[key] = _parse(value, word) if is_list else None if value in NULLS else value
    return overrides


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def shipped_names(kind: str) -> list[str]:
    """The presets of one kind: protocols, methods, studies or clusters."""
    return sorted(path.stem for path in (CONFIGS / kind).glob("*.yaml"))


@functools.cache
def shipped(kind: str, name: str) -> dict[str, Any]:
    return read_yaml(CONFIGS / kind / f"{name}.yaml")
