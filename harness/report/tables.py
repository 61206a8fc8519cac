"""The report's tables."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from harness.report.formats import Cell, Figure, Labelled, Table
from harness.report.groups import (
    FEWEST_PAIRS,
    REPEATS,
    Difference,
    Group,
    Mean,
    counted_noun,
    difference,
    grouped,
    natural,
    paired,
    same_data,
    setting,
    shown,
)
from harness.report.runs import BASE_RECIPE, Run
from harness.studies.published import Published, published_figures
from sharding.errors import InputError

TITLES = {
    "avg": "Avg",
    "last": "Last",
    "avg_top5": "Avg top-5",
    "last_top5": "Last top-5",
    "forgetting": "Forgetting",
    "bwt": "BWT",
    "fwt": "FWT",
    "params_millions": "Mean parameters (M)",
    "final_params_millions": "Final parameters (M)",
    "exemplars": "Exemplars",
    "memory_mb": "Memory (MB)",
    "memory_mb_backbones": "Backbones and exemplars (MB)",
    "tflop": "Arithmetic (TFLOP)",
    "minutes": "Minutes",
    "bwt_representation": "BWT, representation",
    "fwt_representation": "FWT, representation",
}
LEADERBOARD = ("avg", "last", "forgetting", "params_millions", "minutes")
COSTS = ("params_millions", "final_params_millions", "exemplars", "memory_mb", "memory_mb_backbones", "tflop")
LOWER_IS_BETTER = ("forgetting", "minutes", *COSTS)
TOP_1 = "Top-1 accuracy (%)"
SPREAD = "Mean ± sample standard deviation over the finished runs, which differ only in class order and seed."
DIFFERENCES = ("avg", "last")
MOST_NAMED = 40


def title(metric: str) -> str:
    return TITLES.get(metric, metric)


def measure_of(metrics: Sequence[str]) -> str:
    """What headers such as Avg and Last stand for. Those of other figures say it themselves."""
    if any(metric.startswith(("avg_", "last_")) for metric in metrics):
        return "Accuracy (%)"
    return TOP_1 if {"avg", "last", "forgetting", "bwt", "fwt"} & set(metrics) else ""


def experiment(group: Group) -> Cell:
    return group.label if group.label == group.settings else Labelled(group.settings, group.label)


def _cell(group: Group, metric: str) -> Mean | None:
    """The group's mean, if every counted run has the figure, so that the row's number of runs holds for it."""
    mean = group.mean(metric)
    if mean is None or mean.runs < len(group.counted):
        return None
    is_fixed = metric in COSTS and round(mean.deviation or 0, mean.digits) == 0
    return replace(mean, deviation=None) if is_fixed else mean


def _mark_best(rows: list[list[Cell]], column: int, metric: str) -> None:
    """Mark a column's best figures, as they are printed. A method's own measurements have no better direction."""
    if metric not in TITLES and not metric.startswith(("avg_", "last_")):
        return
    means = {number: cell for number, row in enumerate(rows) if isinstance(cell := row[column], Mean)}
    printed = {number: round(mean.value, mean.digits) for number, mean in means.items()}
    if len(set(printed.values())) < 2:
        return
    best = min(printed.values()) if metric in LOWER_IS_BETTER else max(printed.values())
    for number, mean in means.items():
        rows[number][column] = replace(mean, best=printed[number] == best)


def _lacking(groups: Sequence[Group], metrics: Sequence[str]) -> str:
    """A sentence on the columns that are left out."""
    names = [title(metric) for metric in metrics if not any(_cell(group, metric) for group in groups)]
    return f" No row has {' or '.join(names)}." if names else ""


def _caption(groups: Sequence[Group]) -> str:
    coverage = {frozenset(map(shown, group.orders)) for group in groups if group.counted}
    return f"{SPREAD} The experiments do not all cover the same class orders." if len(coverage) > 1 else SPREAD


def summary(groups: Sequence[Group], metrics: Sequence[str]) -> Table:
    rows: list[list[Cell]] = [
        [experiment(group), *(_cell(group, metric) for metric in metrics), len(group.counted)] for group in groups
    ]
    for column, metric in enumerate(metrics, start=1):
        _mark_best(rows, column, metric)
    caption = _caption(groups) + _lacking(groups, metrics)
    return Table(
        "summary", "Summary", ["Experiment", *map(title, metrics), "Runs"], rows, caption, measure=measure_of(metrics)
    )


def more_metrics(groups: Sequence[Group], already: Sequence[str]) -> list[Table]:
    """The figures that are not shown `already`, in tables narrow enough for a page."""
    runs = [run for group in groups for run in group.counted]
    scores = {name for run in runs for name in run.results.get("scores", {})}

    def table_of(metric: str) -> tuple[str, str]:
        if metric in scores:
            kind = metric.partition("_")[0]
            return f"{kind}-scores", f"Further scores, {title(kind)}"
        return ("prices", "Prices") if metric in COSTS[1:] else ("more-metrics", "Other metrics")

    names = dict.fromkeys(name for run in runs for name in run.metrics if name not in already)
    found, caption = [], "A figure is shown if all the runs have it."
    for metrics in grouped(names, table_of):
        name, heading = table_of(metrics[0])
        found.append(replace(summary(groups, metrics), name=name, title=heading, caption=caption))
    return found


def pivot(groups: Sequence[Group], rows: Sequence[str], columns: Sequence[str], metrics: Sequence[str]) -> Table:
    """The table of `--columns`. Experiments that differ in a key that was not chosen get a row each."""
    headings = [", ".join(setting(group.first, key) for key in columns) for group in groups]
    order = sorted(set(headings), key=natural)
    lines: list[tuple[Group, dict[str, Group]]] = []
    for heading, group in zip(headings, groups, strict=True):
        cells = next((cells for first, cells in lines if first.label == group.label and heading not in cells), None)
        if cells is None:
            cells = {}
            lines.append((group, cells))
        cells[heading] = group
    body: list[list[Cell]] = []
    for first, cells in lines:
        body.append([experiment(first)])
        for group in (cells.get(heading, Group([])) for heading in order):
            body[-1] += [*(_cell(group, metric) for metric in metrics), len(group.counted)]
        counts = [str(len(cells[heading].counted)) for heading in order if heading in cells]
        body[-1].append(Figure(", ".join(counts) if len(set(counts)) > 1 else counts[0]))
    for column, metric in enumerate([*metrics, "Runs"] * len(order), start=1):
        _mark_best(body, column, metric)
    caption = (SPREAD if "protocol.order" in (*rows, *columns) else _caption(groups)) + _lacking(groups, metrics)
    header = [f"{heading}: {name}" for heading in order for name in (*map(title, metrics), "Runs")]
    table = Table("table", f"By {', '.join([*rows, *columns])}", ["Experiment", *header, "Runs"], body, caption)
    return replace(table, measure=measure_of(metrics), csv_only=[f"{heading}: Runs" for heading in order])


def beside_published(groups: Sequence[Group]) -> Table | None:
    pairs: list[tuple[Group, list[Published]]] = []
    for group in groups:
        if not group.counted:
            continue
        run = group.counted[0]
        if found := published_figures(run.config, run.results, group.orders):
            pairs.append((group, found))
    if not pairs:
        return None
    printed = dict.fromkeys(name for _, found in pairs for entry in found for name in entry.figures)
    metrics = [name for name in TITLES | printed if name in printed]
    rows: list[list[Cell]] = []
    for ours, found in pairs:
        source = f"Measured, {counted_noun(len(ours.counted), 'run')}"
        rows.append([experiment(ours), source, *(_cell(ours, metric) for metric in metrics), ""])
        for entry in found:
            figures = [Figure(entry.figures[name]) if name in entry.figures else None for name in metrics]
            rows.append([entry.label, entry.source, *figures, " ".join(entry.departures)])
    header = ["Experiment", "Source", *map(title, metrics), "Departures"]
    return Table("published", "Beside the published figures", header, rows, measure=measure_of(metrics))


def winners(groups: Sequence[Group]) -> Table | None:
    """What a study's tuning chose for each row."""
    found = [
        (group, winner)
        for group in groups
        for winner in dict.fromkeys(run.winners[row] for run in group.runs for row in run.labels if row in run.winners)
    ]
    if not found:
        return None
    rows: list[list[Cell]] = [
        [
            experiment(group),
            won.values,
            title(won.metric),
            Mean(won.score),
            won.trials,
            won.trials - won.finished or None,
        ]
        for group, won in found
    ]
    header = ["Experiment", "Chosen values", "Chosen by", "Score", "Settings tried", "Failed"]
    caption = "Each row's best setting in its tuning. The other tables show the final runs with these values."
    return Table("winners", "Tuning", header, rows, caption, "validation", "Accuracy (%)")


def run_list(groups: Sequence[Group]) -> Table:
    rows: list[list[Cell]] = []
    for group in groups:
        counted = group.counted
        for run in group.runs:
            status = f"unfinished, {len(run.results['step_accuracy'])} of {run.results['tasks']} tasks"
            if run.complete:
                status = "finished" if run in counted else "a repeat, counted once"
            figures = [Mean(run.metrics[name]) if run.complete else None for name in ("avg", "last")]
            repeat = [shown(run.values[key]) for key in REPEATS]
            rows.append([run.name, experiment(group), *repeat, status, *figures])
    return Table(
        "runs", "Runs", ["Run", "Experiment", "Class order", "Seed", "Status", "Avg", "Last"], rows, measure=TOP_1
    )


def by_task(run: Run) -> Table:
    results = run.results
    columns = {"Top-1": results["step_accuracy"], "Top-5": results["step_accuracy_top5"]}
    columns |= results.get("step_scores", {}) | results["other_step_accuracy"]
    columns["Parameters (M)"] = [count / 1e6 for count in results["step_parameters"]]
    bounds = [0, *accumulate(results["classes_per_task"])]
    rows: list[list[Cell]] = []
    for task in range(len(results["step_accuracy"])):
        names = results["class_names"][bounds[task] : bounds[task + 1]]
        listed = ", ".join(names[:10]) + (f", and {len(names) - 10} more" if len(names) > 10 else "")
        cells = [None if values[task] is None else Mean(values[task]) for values in columns.values()]
        rows.append([task + 1, bounds[task + 1], *cells, listed])
    return Table(
        "tasks", "After each task", ["Task", "Classes seen", *columns, "New classes"], rows, measure="Accuracy (%)"
    )


def record(run: Run) -> Table:
    results, hardware = run.results, run.results["hardware"]
    threads = counted_noun(hardware["threads"], "thread")
    ranks = f"{results['world_size']} × {hardware['name']} ({hardware['device']}, {threads})"
    recipe = f"the recipe of {BASE_RECIPE}" if run.has_own_method else "the recipe"
    facts = {
        "Method and preset": f"{run.config.method.name} on {run.config.preset}",
        f"Changed from {recipe}": ", ".join(f"{key}={shown(run.values.get(key))}" for key in run.changed) or "nothing",
        "Class order and seed": f"{shown(run.config.protocol.order)}, {run.config.seed}",
        "Data": f"{results['dataset'].get('format')}, fingerprint {run.values['data']}",
        "Latest start": f"{ranks}, {results['precision']}, ZeRO stage {results['zero_stage']}",
        "Restarts": str(results["restarts"]),
        "Versions": ", ".join(f"{name} {version}" for name, version in results["versions"].items()),
    }
    if code := run.parts["code"]:
        facts["Own code"] = f"checksum {code}"
    if results.get("reused_steps"):
        facts["Reused"] = f"{results['reused_steps']:,} steps, from {results.get('reused_from')}"
    if results.get("kept_tasks"):
        facts["Kept from that run"] = f"the classes and images of {counted_noun(results['kept_tasks'], 'task')}"
    facts |= {f"Not analysed: {name}": reason for name, reason in run.analysis.get("skipped", {}).items()}
    return Table("record", "Record", ["Item", "Value"], [[key, value] for key, value in facts.items()])


def ranked(groups: Sequence[Group], metric: str | None) -> list[Group]:
    """Best first by `metric`, or else in the order of their settings. Groups without the figure come last."""
    ordered = sorted(groups, key=lambda group: natural(group.settings))
    if metric is None:
        return ordered
    sign = 1 if metric in LOWER_IS_BETTER else -1
    scores = {group: sign * mean.value for group in ordered if (mean := group.mean(metric))}
    return sorted(ordered, key=lambda group: scores.get(group, math.inf))


def find_references(protocols: Sequence[Sequence[Group]], name: str) -> list[Group | None]:
    """Each protocol's row of that name. Of the ways to name a row, the first that fits anywhere holds for all."""
    ways: list[Callable[[Group], bool]] = [
        lambda group: name == group.label,
        lambda group: name in group.study_labels,
        lambda group: name == group.settings,
        lambda group: name in (group.first.config.method.name, group.first.values["method.name"]),
        lambda group: any(name == run.name or Path(name).resolve() == run.folder.resolve() for run in group.runs),
    ]
    for fits in ways:
        found = [list(filter(fits, groups)) for groups in protocols]
        for groups in found:
            if len(groups) > 1:
                raise InputError(f"--reference {name!r} fits {len(groups)} rows. {_choices(groups)}")
        if any(found):
            return [groups[0] if groups else None for groups in found]
    every = [group for groups in protocols for group in groups]
    raise InputError(f"The report has no row {name!r} for --reference. {_choices(every)}")


def _choices(groups: Sequence[Group]) -> str:
    names = list(dict.fromkeys(repr(group.label) for group in groups))
    more = ", ..." if len(names) > MOST_NAMED else ""
    return f"Give the folder of one of its runs, or one of these: {', '.join(names[:MOST_NAMED])}{more}."


def _verdict(found: dict[str, Difference | None]) -> str:
    verdicts = {title(metric): gap.verdict for metric, gap in found.items() if gap}
    alike = grouped(verdicts, verdicts.__getitem__)
    if len(alike) == 1:
        return verdicts[alike[0][0]]
    return "; ".join(f"{', '.join(names)}: {verdicts[names[0]]}" for names in alike) or "no such figure"


def differences(groups: Sequence[Group], reference: Group | None, name: str, metrics: Sequence[str]) -> Table:
    metrics = list(dict.fromkeys(metrics or DIFFERENCES))
    rows: list[list[Cell]] = []
    for group in groups:
        if group is not reference:
            pairs = paired(group, reference) if reference else []
            found = {metric: difference(pairs, metric) for metric in metrics}
            unpaired = "other data" if reference and not same_data(group, reference) else "no pairs"
            rows.append([experiment(group), *found.values(), len(pairs), _verdict(found) if pairs else unpaired])
    if reference is None:
        caption = f"The reference {name} has no runs on this protocol."
    elif not rows:
        caption = f"This protocol has no row but the reference, {reference.label}."
    else:
        caption = (
            f"Each row minus the reference ({reference.label}), over pairs of finished runs with the same class order "
            "and seed: the mean and its 95 % interval (Student's t). The pairs are too few to tell which is higher "
            f"if the interval includes 0, or if there are fewer than {FEWEST_PAIRS}."
        )
    header = ["Experiment", *(f"Δ {title(metric)}" for metric in metrics), "Pairs", "Verdict"]
    return Table("differences", "Differences from the reference", header, rows, caption, measure=measure_of(metrics))


def by_class(found: Mapping[str, Any]) -> Table:
    """What `cil eval` found for each class."""
    names, mistaken = found["class_names"], {}
    for label, predicted, count in sorted(found["confusion"], key=lambda cell: cell[2]):
        if label != predicted:
            mistaken[label] = f"{names[predicted]} ({count})"
    rows: list[list[Cell]] = [
        [names[label], images, Figure(f"{accuracy:.2f}"), mistaken.get(label, "")]
        for label, (images, accuracy) in enumerate(zip(found["class_images"], found["class_accuracy"], strict=True))
        if images
    ]
    header = ["Class", "Images", "Accuracy", "Most often taken for"]
    return Table(
        "classes", "Accuracy of each class", header, rows, "In the order in which they were learned.", measure=TOP_1
    )
