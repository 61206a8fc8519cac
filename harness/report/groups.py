"""Which runs may share a mean: finished runs of one experiment, which differ only in class order and seed."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, TypeVar

from harness.config.files import full_key
from harness.report.runs import Run
from sharding.errors import InputError, suggestion

T = TypeVar("T")
REPEATS = ("protocol.order", "seed")
# These can differ between two runs that both follow their recipe: by the data, the device, or the release.
NOT_OF_THE_RECIPE = ("data", "tasks", "train.frozen_precision", "train.classifier_views")


@dataclass(frozen=True)
class Mean:
    value: float
    deviation: float | None = None  # the sample standard deviation; one run has none
    runs: int = 1
    digits: int = 2
    best: bool = False  # of its column

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {self.deviation:.{self.digits}f}"
        return f"{self.value:z.{self.digits}f}{spread}"


@dataclass(eq=False)
class Group:
    runs: list[Run]
    label: str = ""
    settings: str = ""  # those that tell it from the other rows; they are its label unless a study gave it one

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def study_labels(self) -> list[str]:
        places = sorted((place, label.text) for run in self.runs for label, place in run.labels.items())
        return list(dict.fromkeys(text for _, text in places))

    @property
    def counted(self) -> list[Run]:
        """The finished runs. Copies of one order and seed are one observation."""
        finished = (run for run in self.runs if run.complete)
        return [copies[0] for copies in grouped(finished, lambda run: values_of(run, REPEATS))]

    @property
    def orders(self) -> list[Any]:
        return [run.config.protocol.order for run in self.counted]

    def mean(self, metric: str) -> Mean | None:
        values = [run.metrics[metric] for run in self.counted if metric in run.metrics]
        deviation = stdev(values) if len(values) > 1 else None
        return Mean(fmean(values), deviation, len(values), digits_of(metric)) if values else None


def digits_of(metric: str) -> int:
    return {"minutes": 1, "token_min_distance": 4, "token_max_distance": 4}.get(metric, 2)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """In the order of first appearance."""
    found: dict[Hashable, list[T]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return list(found.values())


def counted_noun(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def shown(value: Any) -> str:
    """A setting as one would type it."""
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def values_of(run: Run, keys: Iterable[str]) -> tuple[str, ...]:
    return tuple(repr(run.values.get(key)) for key in keys)


def experiment_apart_from(run: Run, keys: Sequence[str]) -> str:
    return repr(sorted((key, value) for key, value in run.experiment.items() if key not in keys))


def config_keys(runs: Sequence[Run], asked: Sequence[str]) -> list[str]:
    known = {key for run in runs for key in run.values} | {"method"}
    for key in asked:
        if key not in known:
            raise InputError(f"No run has the config key {key!r}. {suggestion(key, known)[:300]}")
    return [full_key(key) for key in asked]


def group_runs(runs: Sequence[Run], keys: Sequence[str]) -> list[Group]:
    """One group for each experiment, and for each value of `keys` within it."""
    found = grouped(runs, lambda run: (experiment_apart_from(run, REPEATS), values_of(run, keys)))
    return [Group(members) for members in found]


def natural(text: str) -> list[Any]:
    """A sort key under which 8 comes before 16."""
    return [float(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+(?:\.\d+)?)", text))]


def labels(groups: Sequence[Group], chosen: Sequence[str] = (), elsewhere: Sequence[str] = ()) -> list[str]:
    """The `chosen` keys' values, then every other departure from the recipes that not all the groups share.

    Keys in `elsewhere` are left out, since a column or an axis shows them.
    """
    firsts = [group.first for group in groups]

    def varies(key: str, among: Sequence[Run] = firsts) -> bool:
        return len({values_of(run, [key]) for run in among}) > 1

    leading = [*chosen, *(key for key in ("method.name", "preset") if varies(key))] or ["method.name"]
    keys: dict[str, list[str]] = {}
    for siblings in grouped(firsts, lambda run: run.config.method.name):
        changed = [key for key in dict.fromkeys(key for run in siblings for key in run.changed) if key not in REPEATS]
        by_preset = grouped(siblings, lambda run: run.config.preset)
        data = [key for key in NOT_OF_THE_RECIPE if any(varies(key, runs) for runs in by_preset)]
        others = [key for key in siblings[0].values if key in changed and varies(key)] + data
        others += [key for key in changed if key not in others and varies(key)]
        keys[siblings[0].config.method.name] = [key for key in dict.fromkeys(leading + others) if key not in elsewhere]
    return [", ".join(setting(run, key) for key in keys[run.config.method.name]) or "all runs" for run in firsts]


def setting(run: Run, key: str) -> str:
    value = shown(run.values.get(key))
    if key == "method.name":
        return value.rpartition("/")[2]  # a user's own method is stored with its whole path
    return value if key == "preset" else f"{key.removeprefix('method.')}={value}"
