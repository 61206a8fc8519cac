"""A report's rows: which runs share a mean, what each row is called, and the paired difference between two rows."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, TypeVar

from harness.config.files import full_key
from harness.config.resolve import placeless
from harness.report.runs import Run
from sharding.errors import InputError, suggestion

T = TypeVar("T")
REPEATS = ("protocol.order", "seed")
# These can differ between two runs that both follow their recipe: by the data, the device, or the release.
NOT_OF_THE_RECIPE = ("tasks", "train.frozen_precision", "train.classifier_views")
FEWEST_PAIRS = 3  # for a verdict: two differences that happen to agree give a narrow interval
Pair = tuple[Run, Run]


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
    return {"exemplars": 0, "minutes": 1, "token_min_distance": 4, "token_max_distance": 4}.get(metric, 2)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items that share each key, in the order of first appearance."""
    found: dict[Hashable, list[T]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return list(found.values())


def counted_noun(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def shown(value: Any, digits: int = 6) -> str:
    """A setting as one would type it."""
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    if isinstance(value, float):
        return f"{value:.{digits}g}"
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


def _varies(key: str, among: Iterable[Run]) -> bool:
    return len({values_of(run, [key]) for run in among}) > 1


def _differing_parts(runs: Sequence[Run]) -> dict[Run, list[str]]:
    """For each run, the parts of its identity that differ among the runs which one would expect to share them."""
    expected: dict[str, Callable[[Run], Hashable]] = {
        "data": lambda run: run.config.preset,
        "copies": lambda run: run.config.preset,
        "weights": lambda run: run.values["model.backbone"],
        "code": lambda run: tuple(map(placeless, run.config.own_code)),
    }
    found: dict[Run, list[str]] = {run: [] for run in runs}
    for part, key in expected.items():
        for run in (run for alike in grouped(runs, key) if _varies(part, alike) for run in alike):
            found[run].append(part)
    return {run: [part for part in (*parts, "inherited") if run.parts[part]] for run, parts in found.items()}


def labels(groups: Sequence[Group], chosen: Sequence[str] = (), elsewhere: Sequence[str] = ()) -> list[str]:
    """A name for each group: the `chosen` keys' values, then all else that tells it from the others.

    Keys in `elsewhere` are left out, since a column or an axis shows them.
    """
    firsts = [group.first for group in groups]
    leading = [*chosen, *(key for key in ("method.name", "preset") if _varies(key, firsts))] or ["method.name"]
    parts, keys = _differing_parts(firsts), dict[Run, list[str]]()
    for siblings in grouped(firsts, lambda run: run.values["method.name"]):
        changed = dict.fromkeys(key for run in siblings for key in run.changed)
        listed = [
            key for key in dict.fromkeys([*siblings[0].values, *changed]) if key in changed and key not in REPEATS
        ]
        # Every key that only a user's method has counts as changed, so those tell only its own rows apart.
        own = ("method.", "stages.") if siblings[0].has_own_method else ()
        others = [key for key in listed if _varies(key, siblings if key.startswith(own) else firsts)]
        by_preset = grouped(siblings, lambda run: run.config.preset)
        others += [key for key in NOT_OF_THE_RECIPE if any(_varies(key, runs) for runs in by_preset)]
        keys |= {run: [*leading, *others, *parts[run]] for run in siblings}

    hidden: dict[Run, list[str]] = {run: [] for run in firsts}  # what else it takes to tell a run from its namesakes

    def name(run: Run) -> str:
        named = (key for key in dict.fromkeys(keys[run] + hidden[run]) if key not in elsewhere)
        return ", ".join(setting(run, key, 15 if key in hidden[run] else 6) for key in named) or "all runs"

    for namesakes in grouped(firsts, name):  # such as two runs of one recipe, which has changed between them
        for rivals in grouped(namesakes, lambda run: values_of(run, elsewhere)):
            more = [key for run in rivals for key in run.experiment if key not in REPEATS and _varies(key, rivals)]
            hidden |= {run: [*hidden[run], *more] for run in namesakes}
    return list(map(name, firsts))


def setting(run: Run, key: str, digits: int = 6) -> str:
    value = shown(run.values.get(key), digits)
    return value if key in ("method.name", "preset") else f"{key.removeprefix('method.')}={value}"


def name_rows(
    groups: Sequence[Group], rows: Sequence[str] = (), columns: Sequence[str] = (), pivot: bool = False
) -> None:
    """Give each group its label: its study's, or else its settings. Keys chosen as `rows` replace a study's labels.

    In a `pivot`, groups that differ only in `columns` share a line, and so a label.
    """
    chosen, elsewhere = ((), columns) if pivot else (columns, ())
    described = labels(groups, [*rows, *chosen], elsewhere)
    given = described if rows else _study_labels(groups, described, chosen, elsewhere)
    if pivot and len(set(given)) > len(set(described)):  # labels such as "Memory 500" would split a line
        given = described
    for group, settings, label in zip(groups, described, given, strict=True):
        group.settings, group.label = settings, label


def _study_labels(
    groups: Sequence[Group], described: Sequence[str], chosen: Sequence[str], elsewhere: Sequence[str]
) -> list[str]:
    """Each row's label from its study, with what that would hide: other data or code, or a namesake's settings."""
    names = {group: " / ".join(group.study_labels) or text for group, text in zip(groups, described, strict=True)}
    for namesakes in grouped(groups, names.__getitem__):
        details = labels(namesakes, chosen, elsewhere)
        if len(set(details)) > 1:
            for group, own in zip(namesakes, details, strict=True):
                names[group] += f" ({own.removeprefix(f'{names[group]}, ')})"  # the label may be the method's name
    parts = _differing_parts([group.first for group in groups])
    for group in groups:
        details = [setting(group.first, part) for part in parts[group.first] if part not in elsewhere]
        if unsaid := [detail for detail in details if detail not in names[group]]:
            names[group] += f" ({', '.join(unsaid)})"
    return list(names.values())


@dataclass(frozen=True)
class Difference:
    value: float
    interval: tuple[float, float] | None  # 95 %; one pair has none
    pairs: int
    digits: int

    def __str__(self) -> str:
        value, *ends = (f"{number:+z.{self.digits}f}" for number in (self.value, *(self.interval or ())))
        return f"{value} [{', '.join(ends)}]" if ends else value

    @property
    def verdict(self) -> str:
        if self.interval and self.pairs >= FEWEST_PAIRS:
            low, high = self.interval
            if low > 0:
                return "higher"
            if high < 0:
                return "lower"
            if low == high:
                return "equal"
        return "too few pairs to tell"


def same_data(group: Group, other: Group) -> bool:
    return values_of(group.first, ("data", "copies")) == values_of(other.first, ("data", "copies"))


def paired(group: Group, reference: Group) -> list[Pair]:
    """Their finished runs that have the same data, class order and seed."""
    if not same_data(group, reference):
        return []
    theirs = {values_of(run, REPEATS): run for run in reference.counted}
    return [(run, theirs[repeat]) for run in group.counted if (repeat := values_of(run, REPEATS)) in theirs]


def difference(pairs: Sequence[Pair], metric: str) -> Difference | None:
    """mean(d) ± t(0.975, n - 1) · stdev(d) / √n, if every run has the figure, so that the number of pairs holds."""
    from scipy.special import stdtrit  # here, so that a run's own page does not pay for the import

    if not pairs or any(metric not in run.metrics for pair in pairs for run in pair):
        return None
    gaps = [ours.metrics[metric] - theirs.metrics[metric] for ours, theirs in pairs]
    mean, count = fmean(gaps), len(gaps)
    if count == 1:
        return Difference(mean, None, count, digits_of(metric))
    margin = float(stdtrit(count - 1, 0.975)) * stdev(gaps) / math.sqrt(count)
    return Difference(mean, (mean - margin, mean + margin), count, digits_of(metric))
