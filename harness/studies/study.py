"""Studies: named lists of runs over presets, class orders and seeds, with the figures that were published for them."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice, product
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PositiveInt

from harness.config import Config, load_config, read_yaml
from harness.config.files import Settings, dotted, shipped_names, shipped_or_file, validated
from sharding.errors import InputError
from sharding.files.records import require_format

FORMAT = 1
MAX_RUNS = 2000
REPEATS = ("preset", "protocol.order", "seed")  # what a row is repeated over
Metric = Literal[
    "avg", "last", "avg_top5", "last_top5", "bwt", "forgetting", "params_millions",
    "bwt_representation", "fwt_representation", "token_min_distance", "token_max_distance",
]  # fmt: skip


def _listed(value: Any) -> list[Any]:
    """One value, a list of them, or nothing at all when every line is commented out."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _printed(figure: str) -> str:
    if not re.fullmatch(r"-?\d+(\.\d+)?( ± \d+(\.\d+)?)?", figure):
        raise ValueError("it should be a figure such as 77.17 or 77.17 ± 1.11")
    return figure


def _labelled(rows: Any) -> dict[str, Any]:
    if not rows or not isinstance(rows, dict) or not all(isinstance(row or {}, dict) for row in rows.values()):
        raise ValueError("give each row a label and its settings, as in `DER: {method: der}`")
    return {label: row or {} for label, row in rows.items()}


Values = Annotated[list[Any], BeforeValidator(_listed)]
Printed = Annotated[str, AfterValidator(_printed)]  # text, to keep the printed digits


class Axes(BaseModel):
    """What a row is repeated over. A row's own list replaces the study's."""

    presets: Values = []
    orders: Values = []
    seeds: Values = []
    over: dict[str, Values] = {}  # other config keys, such as a budget. Each value is an experiment of its own


class Row(Axes):
    """Its other keys are config keys."""

    model_config = ConfigDict(extra="allow")
    search: Settings = {}  # what is tuned for this row alone, in the format of a sweep's `parameters`
    run: bool = True  # false for a method of which there are only published figures
    published: dict[str, dict[Metric, Printed]] = {}  # by preset
    note: str | None = None  # how the published figures were obtained, where that is not this row's recipe


class Tune(BaseModel):
    """How each row's settings are chosen before its runs."""

    model_config = ConfigDict(extra="forbid")
    trials: PositiveInt  # settings that each row tries
    search: Settings = {}  # for every row
    metric: Literal["avg", "last", "avg_top5", "last_top5"] = "avg"
    orders: Values = []  # that each setting is repeated over. Without them, it runs with its row's first
    seeds: Values = []
    classes: PositiveInt | None = None  # so many of the dataset's classes serve for tuning, and for nothing else


class StudyRun(NamedTuple):
    label: str  # of its row
    config: Config
    settings: Settings  # that the config was loaded from
    over: tuple[str, ...] = ()  # the keys of its row's `over`


class Study(Axes):
    model_config = ConfigDict(extra="forbid")
    name: str
    format: int = FORMAT
    about: str | None = None
    source: str | None = None
    tune: Tune | None = None
    settings: Annotated[Settings, BeforeValidator(lambda settings: settings or {})] = {}
    rows: Annotated[dict[str, Row], BeforeValidator(_labelled)]

    def runs(self, overrides: Mapping[str, Any] | None = None) -> list[StudyRun]:
        """Its runs, before any tuning. Runs of one row that `overrides` make equal are listed once."""
        points = list(islice(self._points(overrides or {}), MAX_RUNS + 1))
        if len(points) > MAX_RUNS:
            raise InputError(f"The study {self.name} has more than {MAX_RUNS:,} runs. Split it into several.")
        found: dict[tuple[str, str], StudyRun] = {}
        for label, settings in points:
            config, over = self.config(label, settings), tuple(dotted(self.rows[label].over or self.over))
            found.setdefault((label, config.model_dump_json()), StudyRun(label, config, settings, over))
        return list(found.values())

    def config(self, label: str, settings: Settings) -> Config:
        """The config of a run of that row. Its `preset` may name a config file."""
        try:
            return load_config(
                str(settings.get("preset", "custom")), {k: v for k, v in settings.items() if k != "preset"}
            )
        except InputError as error:
            raise InputError(f"Row {label!r} of the study {self.name}: {error}") from None

    def _points(self, overrides: Mapping[str, Any]) -> Iterator[tuple[str, Settings]]:
        for label, row in self.rows.items():
            if not row.run:
                continue
            axes = row.presets or self.presets, row.orders or self.orders, row.seeds or self.seeds
            given = {key: values for key, values in zip(REPEATS, axes, strict=True) if values}
            given |= {key: values for key, values in dotted(row.over or self.over).items() if values}
            for values in product(*given.values()):
                point = dict(zip(given, values, strict=True))
                yield label, dotted(self.settings, point, row.model_extra or {}, overrides)


def is_study(source: str | os.PathLike[str]) -> bool:
    """Whether this names a shipped study, or a YAML file with `rows`."""
    path = Path(source).expanduser()
    return str(source) in shipped_names("studies") or (path.is_file() and "rows" in read_yaml(path))


def load_study(source: str | os.PathLike[str]) -> Study:
    """Check the file's shape. Its methods and config keys are checked by `Study.runs`."""
    name, content = shipped_or_file(str(source), "study", "studies")
    require_format(source, content.get("format", FORMAT), FORMAT)
    if misplaced := [key for key in content if key != "format" and key.partition(".")[0] in Config.model_fields]:
        raise InputError(f"{source} has {misplaced[0]!r} at its top. In a study, config keys go under `settings`.")
    study = validated(Study, {"name": name} | content, f"{source} is not a valid study: ")
    searched = [label for label, row in study.rows.items() if row.search]
    if searched and not study.tune:
        raise InputError(
            f"The row {searched[0]!r} of {source} has a `search`. Add `tune: {{trials: 10}}` to the study."
        )
    if study.tune and not (searched or study.tune.search):
        raise InputError(f"{source} has nothing to tune. Add `search` to `tune`, or to the rows.")
    return study
