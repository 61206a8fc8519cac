"""What a report holds, in order."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from harness.report import figures, price, tables
from harness.report.charts import Chart
from harness.report.formats import Table
from harness.report.groups import (
    Group,
    config_keys,
    counted_noun,
    group_runs,
    grouped,
    name_rows,
    values_of,
)
from harness.report.runs import HEADLINE, Run, of_study
from harness.report.tables import differences, find_references
from harness.storage.evaluations import read_evaluations
from sharding.errors import InputError, suggestion

MOST_DETAILED_RUNS = 8
EVALUATION_TILES = {"Top-1": "accuracy", "Top-5": "accuracy_top5", "Nearest exemplar mean": "nearest_mean_accuracy"}
TILES = ("avg", "last", "forgetting", "bwt", "fwt", "params_millions", "memory_mb", "tflop", "minutes")


@dataclass(frozen=True)
class Choices:
    """What a user asked of a report."""

    rows: Sequence[str] = ()  # config keys
    columns: Sequence[str] = ()  # config keys
    metrics: Sequence[str] = ()
    reference: str | None = None  # the row that the others are compared with
    study: str | None = None  # the only one whose runs are shown
    sort: str | None = None  # the metric that ranks the rows
    comparison_only: bool = False  # without a section on each run

    @property
    def compares(self) -> bool:
        """Whether a comparison is wanted even of a single run."""
        named = self.reference is not None or self.study is not None
        return bool(named or self.rows or self.columns or self.comparison_only)


@dataclass
class Section:
    title: str
    prefix: str = ""  # of its files' names
    text: str = ""
    subject: str = ""  # what its tables were measured on, for those that are printed apart from the page
    folded: bool = False
    tiles: list[tuple[str, str]] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    split: str = ""  # each of its tables and figures names it, unless that has one of its own

    def __post_init__(self) -> None:
        self.tables = [replace(table, split=table.split or self.split) for table in self.tables]
        self.charts = [replace(chart, split=chart.split or self.split) for chart in self.charts]


@dataclass
class Contents:
    title: str
    text: str
    sections: list[Section]


def _described(run: Run) -> str:
    results, sizes = run.results, run.results["classes_per_task"]
    tasks = counted_noun(len(sizes), "task")
    return f"{sum(sizes)} classes in {tasks}. Accuracy in percent on the {results['evaluated_on']} images."


def _details(run: Run) -> list[Chart]:
    return [*figures.accuracy_matrix(run), *figures.losses(run), *figures.time_per_phase(run)]


def _warnings(runs: Sequence[Run]) -> list[Section]:
    rows = [[run.name, warning] for run in runs for warning in run.results.get("warnings", [])]
    return [Section("Warnings", tables=[Table("warnings", "", ["Run", "Warning"], rows)])] if rows else []


def _evaluations(run: Run) -> Iterator[Section]:
    for name, found in read_evaluations(run.folder).items():
        yield Section(
            f"Evaluation after task {found['task'] + 1} of {found['tasks']}, counted from 1",
            f"{name}-",
            f"Scored on {found['scored_on']}.",
            tiles=[(tile, f"{found[key]:.2f}") for tile, key in EVALUATION_TILES.items() if found[key] is not None],
            tables=[tables.by_class(found)],
            charts=[figures.confusion(found)],
            split=found["scored_on"],
        )


def _one_run(group: Group, asked: Sequence[str]) -> Contents:
    run, done = group.first, len(group.first.results["step_accuracy"])
    text = f"{group.label} on {run.config.preset}: {_described(run)}"
    if not run.complete:
        text += f" Unfinished: these figures cover {done} of its {run.results['tasks']} tasks."
    tiles = [(tables.title(name), f"{run.metrics[name]:z.2f}") for name in asked or TILES if name in run.metrics]
    beside = list(filter(None, [tables.winners([group]), tables.beside_published([group])]))
    sections = [
        Section("", tiles=tiles, tables=beside),
        *_warnings([run]),
        Section("", charts=[*figures.accuracy([group]), *_details(run)]),
    ]
    if run.analysis:
        charts = [*figures.final_task_accuracy([group]), *figures.compared_analyses([group])]
        sections.append(Section("Analyses", charts=[*charts, *figures.analyses_of_run(run)]))
    apart = {*run.results.get("scores", {}), *tables.COSTS[1:]}
    metrics = asked or [name for name in run.metrics if name not in apart]
    more = [replace(tables.summary([group], metrics), caption="")] if run.complete else []
    more += [] if asked else [replace(table, caption="") for table in tables.more_metrics([group], metrics)]
    sections.append(Section("", tables=[tables.by_task(run), *more, tables.record(run)]))
    return Contents(run.name, text, [*(replace(part, split=run.split) for part in sections), *_evaluations(run)])


def _ordered(groups: Sequence[Group], choices: Choices, otherwise: str | None) -> list[Group]:
    """As the user asked. If they did not, by the metric `otherwise`, or without one by their settings."""
    if choices.sort:
        return tables.ranked(groups, choices.sort)
    if choices.study and not choices.rows:
        return sorted(groups, key=lambda group: min(min(run.labels.values()) for run in group.runs))
    return tables.ranked(groups, otherwise)


def _protocol(groups: list[Group], prefix: str, reference: Group | None, choices: Choices) -> Iterator[Section]:
    metrics, first = choices.metrics or (*tables.LEADERBOARD, *price.differing(groups)), groups[0].first
    groups = _ordered(groups, choices, None if choices.rows or choices.columns else metrics[0])
    found: list[Table | None] = [tables.summary(groups, metrics)]
    if choices.reference is not None:
        found.append(differences(groups, reference, choices.reference, choices.metrics))
    found += [*price.areas(groups), tables.winners(groups), tables.beside_published(groups)]
    charts = [*figures.accuracy(groups), *figures.final_task_accuracy(groups), *figures.lambda_maps(groups, metrics[0])]
    charts += [*price.charts(groups, metrics[0]), *figures.compared_analyses(groups)]
    subject, main = f"{first.config.preset}, {first.split} accuracy", list(filter(None, found))
    yield Section(subject, prefix, _described(first), subject, tables=main, charts=charts, split=first.split)
    appendix = [*tables.more_metrics(groups, metrics), tables.run_list(groups)]
    yield Section("", prefix, subject=subject, tables=appendix, split=first.split)


def _pivots(groups: list[Group], choices: Choices) -> Iterator[Section]:
    splits = grouped(groups, lambda group: group.first.split)
    for members in splits:
        split, rows, columns = members[0].first.split, choices.rows, choices.columns
        winners = (winner for group in members for run in group.runs for winner in run.winners.values())
        tuned = [key for winner in winners for key in re.findall(r"([\w.]+)=", winner.values)]
        name_rows(members, rows, [*columns, *tuned], pivot=True)  # so a row's winners share a line
        by_column = grouped(members, lambda group: values_of(group.first, choices.columns))
        prices = [name for name in price.AXES if any(name in price.differing(column) for column in by_column)]
        metrics = choices.metrics or ("avg", "last", *prices)
        table = tables.pivot(_ordered(members, choices, None), rows, columns, metrics)
        subject = f"{split.capitalize()} accuracy"
        yield Section(subject, f"{split}-" if len(splits) > 1 else "", subject=subject, tables=[table], split=split)


def _protocols(groups: list[Group], choices: Choices) -> Iterator[Section]:
    protocols = grouped(groups, lambda group: values_of(group.first, ("split", "preset", "tasks")))
    for members in protocols:
        name_rows(members, choices.rows, choices.columns)
    references = [None] * len(protocols) if choices.reference is None else find_references(protocols, choices.reference)
    for number, (members, reference) in enumerate(zip(protocols, references, strict=True), start=1):
        prefix = f"{number}-{members[0].first.config.preset}-" if len(protocols) > 1 else ""
        yield from _protocol(members, prefix, reference, choices)


def contents(runs: Sequence[Run], title: str, choices: Choices) -> Contents:
    if choices.study is not None:
        runs, title = of_study(runs, choices.study), choices.study
    choices = replace(choices, rows=config_keys(runs, choices.rows), columns=config_keys(runs, choices.columns))
    known = {*HEADLINE, *tables.TITLES, *(name for run in runs for name in run.metrics)}
    for metric in filter(None, [*choices.metrics, choices.sort]):
        if metric not in known:
            raise InputError(f"No run has the metric {metric!r}. {suggestion(metric, known)}")
    groups = group_runs(runs, [*choices.rows, *choices.columns])
    if len(runs) == 1 and not choices.compares:
        name_rows(groups)
        return _one_run(groups[0], choices.metrics)

    sections = list(_pivots(groups, choices)) if choices.columns else []
    sections += [*_protocols(groups, choices), *_warnings(runs)]
    text = f"{counted_noun(len(runs), 'run')} of {counted_noun(len(groups), 'experiment')}."
    if unfinished := sum(not run.complete for run in runs):
        text += f" Unfinished, and so in no mean: {counted_noun(unfinished, 'run')}."
    if doubtful := sum(bool(run.results.get("warnings")) for run in runs):
        text += f" With warnings, listed in the table Warnings: {counted_noun(doubtful, 'run')}."
    if choices.comparison_only or len(runs) > MOST_DETAILED_RUNS:
        elsewhere = Section("", text="For a run's matrix, losses and times, see the page in its folder.")
        return Contents(title, text, [elsewhere, *sections])
    for number, run in enumerate(runs, start=1):
        charts = [*_details(run), *figures.analyses_of_run(run)]
        own = [tables.by_task(run), tables.record(run)]
        sections.append(Section(run.name, f"run{number}-", folded=True, tables=own, charts=charts, split=run.split))
    return Contents(title, text, sections)
