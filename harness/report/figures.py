"""The report's figures of accuracy, losses and time, and those of `cil analyze`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from harness.report.charts import COLOURS, Bars, Chart, Dots, Heat, Lines, Panels, Series
from harness.report.groups import REPEATS, Group, Mean, counted_noun, experiment_apart_from, grouped, labels, shown
from harness.report.runs import Run
from harness.report.tables import TOP_1, measure_of, title
from harness.storage.folder import read_metrics
from harness.studies.published import der_curve

MOST_CURVES = 48
MOST_CELLS = 100  # on a side of a confusion matrix. Beyond that, neighbouring classes share a cell.
SHARES = "Percent of each row"
LOSS_POINTS = 400
NOT_LOSSES = ("task", "stage", "step", "lr", "images_per_second", "seconds_left", "data_wait")
TIME_UNITS = (("Hours", 3600, 7200), ("Minutes", 60, 300), ("Seconds", 1, 0))  # name, seconds, used above this total
LAMBDAS = ("method.lambda1", "method.lambda2")
Values = Callable[[Run], Sequence[float | None] | None]  # one for each task so far
# key in analysis.json: title, caption, whether a value belongs to a step (or else to a task), what it measures
ANALYSIS_CURVES = {
    "plasticity": (
        "Plasticity of each module",
        "A new linear classifier on one module's features, among its own task's classes (the paper's Fig. 3).",
        False,
        TOP_1,
    ),
    "task_identity": (
        "Task-identity accuracy",
        "How often the predicted class belongs to the right task (the paper's Fig. 9).",
        True,
        "Right task (%)",
    ),
    "old_as_new": (
        "Old images taken for new classes",
        "The share of the old tasks' images that get a class of the newest task (the paper's Fig. 10).",
        True,
        "Old images (%)",
    ),
}


def curves(groups: Sequence[Group], values: Values, places: Sequence[int]) -> list[Series]:
    """Each group's mean over its finished runs. An unfinished run is dashed, and on its own."""
    found = []
    for index, group in enumerate(groups):
        if rows := [row for row in map(values, group.counted) if row]:
            table = np.array(rows, dtype=float)
            spread = table.std(0, ddof=1).tolist() if len(rows) > 1 else None
            x, y = places[: table.shape[1]], table.mean(0).tolist()
            found.append(Series(group.label, x, y, spread, colour=index, runs=len(rows)))
        for run in group.runs:
            if not run.complete and (row := values(run)):
                y = np.array(row, dtype=float).tolist()
                found.append(Series(f"{run.name} (unfinished)", places[: len(y)], y, dashed=True, colour=index))
    return found


def _how_many_runs(counts: Sequence[int]) -> str:
    return ("" if min(counts) == max(counts) else f"{min(counts)} to ") + counted_noun(max(counts), "run")


def compared(name: str, heading: str, caption: str, x_label: str, y_label: str, series: list[Series]) -> Lines:
    """One plot if each curve can have a colour of its own, and otherwise several panels."""
    if any(line.spread for line in series):
        counts = [line.runs for line in series if not line.dashed]
        caption += f" A curve is the mean of {_how_many_runs(counts)}, and its band one standard deviation."
    coloured = [line for line in series if line.colour != -1]
    if len(coloured) <= len(COLOURS):
        return Lines(name, heading, caption, x_label, y_label, series)
    caption += " The curves are spread over panels in the table's order, each with the others in grey."
    if len(coloured) > MOST_CURVES:
        caption += f" Only the first {MOST_CURVES} of {len(coloured)} are drawn."
    black = [line for line in series if line.colour == -1]
    return Panels(name, heading, caption, x_label, y_label, [*coloured[:MOST_CURVES], *black])


def classes_seen(run: Run) -> list[int]:
    return list(accumulate(run.results["classes_per_task"]))


def accuracy(groups: Sequence[Group]) -> Iterator[Chart]:
    seen = classes_seen(groups[0].first)
    found = [der_curve(g.first.config, g.first.results, [run.config.protocol.order for run in g.runs]) for g in groups]
    published = found[0] if all(found) else None
    departures = dict.fromkeys(departure for curve in filter(None, found) for departure in curve.departures)
    for top, key in (1, "step_accuracy"), (5, "step_accuracy_top5"):
        series = curves(groups, lambda run, key=key: run.results[key], seen)  # type: ignore[misc]
        caption = "Over all classes seen so far."
        theirs = published if published and published.top == top else None
        if series and (top == 1 or theirs):
            if theirs:
                series.append(Series("DER, published", seen, theirs.accuracy, dashed=True, colour=-1))
                caption = " ".join([caption, *departures])
            name = "accuracy" if top == 1 else "accuracy-top5"
            yield compared(name, "Accuracy after each task", caption, "Classes seen", f"Top-{top} accuracy (%)", series)


def final_task_accuracy(groups: Sequence[Group]) -> Iterator[Chart]:
    tasks = range(1, groups[0].first.results["tasks"] + 1)
    if series := curves(groups, lambda run: run.results["accuracy_matrix"][-1] if run.complete else None, tasks):
        caption = "The final model, choosing among all classes (the paper's Fig. 1)."
        yield compared("task-accuracy", "Final accuracy on each task", caption, "Task", TOP_1, series)


def numbered(count: int) -> list[str]:
    return [str(number + 1) for number in range(count)]


def accuracy_matrix(run: Run) -> Iterator[Chart]:
    if matrix := run.results["accuracy_matrix"]:
        values, tasks = [[*row, *[math.nan] * (len(matrix) - len(row))] for row in matrix], numbered(len(matrix))
        caption = "Top-1 accuracy in percent, choosing among all classes seen. Read down a column to see forgetting."
        wording = "matrix", "Accuracy matrix", caption, "Images of task", "After task"
        yield Heat(*wording, values, tasks, tasks, (0, 100), measure=TOP_1)


def losses(run: Run) -> Iterator[Chart]:
    if not (lines := read_metrics(run.folder)):
        return
    window = -(-len(lines) // LOSS_POINTS)
    points: dict[str, list[tuple[float, float]]] = {}
    for _, members in groupby(lines, lambda line: (line["task"], line["stage"])):
        stage = list(members)
        for name in (name for name in stage[0] if name not in NOT_LOSSES and not name.startswith("logged/")):
            pairs = np.array([(line["step"], line[name]) for line in stage if name in line], dtype=float)
            means = [tuple(pairs[start : start + window].mean(0)) for start in range(0, len(pairs), window)]
            points.setdefault(name, []).extend([*means, (means[-1][0], math.nan)])  # no line joins two stages
    named = [("weighted total", points.pop("loss")), *points.items()]
    series = [
        Series(name, [x for x, _ in own], [y for _, y in own], colour=colour)
        for colour, (name, own) in enumerate(named, start=-1)  # the total is black
    ]
    ends = [list(members)[-1]["step"] for _, members in groupby(lines, lambda line: line["task"])]
    caption = "Of the global batch, each before its weight. Grey lines divide the tasks."
    if window > 1:
        caption += f" A point is the mean of up to {window} logged steps."
    yield Lines(
        "losses", "Losses", caption, "Step", "Loss", series, "plain", ends[:-1], split="training", measure="Loss"
    )


def time_per_phase(run: Run) -> Iterator[Chart]:
    seconds = run.results["seconds"]
    if total := sum(seconds.values()):
        unit, size = next((unit, size) for unit, size, least in TIME_UNITS if total > least)
        longest = sorted(seconds.items(), key=lambda item: -item[1])
        bars = [(f"{name}: {value / size:.1f} ({value / total:.0%})", value / size) for name, value in longest]
        caption = f"{total / size:.1f} {unit.lower()} in all."
        yield Bars("time", "Time per phase", caption, unit, "", bars, measure="Time of a run that is scored")


def lambda_maps(groups: Sequence[Group], metric: str) -> Iterator[Chart]:
    """A map of `metric` for each set of experiments that differ in nothing but their lambdas."""
    means = {g: mean for g in groups if LAMBDAS[0] in g.first.values and (mean := g.mean(metric))}
    families = grouped(means, lambda group: experiment_apart_from(group.first, (*REPEATS, *LAMBDAS)))
    names = labels([family[0] for family in families], elsewhere=LAMBDAS)
    number = 0
    for family, label in zip(families, names, strict=True):
        cells = {(g.first.values[LAMBDAS[0]], g.first.values[LAMBDAS[1]]): means[g] for g in family}
        if len(cells) == len(family) > 1:
            number += 1
            counts = [mean.runs for mean in cells.values()]
            caption = f"{title(metric)} for {label}, over {_how_many_runs(counts)} of each pair."
            chart = _lambda_map("lambdas" if number == 1 else f"lambdas-{number}", caption, cells)
            yield replace(chart, measure=", ".join(filter(None, [title(metric), measure_of([metric]).lower()])))


def _lambda_map(name: str, caption: str, cells: dict[tuple[float, float], Mean]) -> Chart:
    wording = name, "The weights of CEC and CFC", caption, "lambda2 (CFC)", "lambda1 (CEC)"
    rows, columns = sorted({one for one, _ in cells}, reverse=True), sorted({two for _, two in cells})
    if len(rows) * len(columns) > 2 * len(cells) or any(len(shown(value)) > 5 for value in (*rows, *columns)):
        return Dots(*wording, [(two, one, mean.value) for (one, two), mean in cells.items()])
    grid = [[cells.get((one, two)) for two in columns] for one in rows]
    values = [[mean.value if mean else math.nan for mean in row] for row in grid]
    texts = [[str(mean) if mean else "" for mean in row] for row in grid]
    sides = list(map(shown, rows)), list(map(shown, columns))
    roomy = max(len(rows), len(columns)) <= 5
    return Heat(*wording, values, *sides, texts=texts if roomy else None)


def compared_analyses(groups: Sequence[Group]) -> Iterator[Chart]:
    seen = classes_seen(groups[0].first)
    for key, (heading, caption, by_step, measure) in ANALYSIS_CURVES.items():
        places = seen if by_step else range(1, len(seen) + 1)
        if series := curves(groups, lambda run, key=key: run.analysis.get(key), places):  # type: ignore[misc]
            x_label = "Classes seen" if by_step else "Task"
            yield compared(key.replace("_", "-"), heading, caption, x_label, measure, series)


def analyses_of_run(run: Run) -> Iterator[Chart]:
    analysis = run.analysis
    tasks, norms = numbered(analysis.get("tasks", 0)), analysis.get("feature_norms", {})
    for when, matrix in norms.items():
        heading = f"Feature norms {when} adjustment" if len(norms) > 1 else "Feature norms"
        caption = "The mean length of each module's features on each task's images (the paper's Figs. 2 and 5)."
        yield Heat(
            f"norms-{when}", heading, caption, "Images of task", "Module", matrix, tasks, tasks, measure="Mean norm"
        )
    if matrix := analysis.get("task_confusion"):
        heading, caption = "Confusion between tasks", "Where the latest model puts each task's images, in percent."
        wording = "confusion", heading, caption, "Predicted task", "Images of task"
        yield Heat(*wording, matrix, tasks, tasks, (0, 100), measure=SHARES)
    if classes := analysis.get("tsne"):
        names = run.results["class_names"]
        series = [Series(f"{names[own['class']]} ({own['task'] + 1})", own["x"], own["y"]) for own in classes]
        caption = "The latest model's features of held-out images, by class and its task (the paper's Fig. 7)."
        yield Lines("tsne", "t-SNE", caption, "", "", series, "scattered")


def confusion(found: Mapping[str, Any]) -> Heat:
    """The confusion matrix that `cil eval` found."""
    names = found["class_names"]
    width = math.ceil(len(names) / MOST_CELLS)
    labels = [name[:20] for name in names[::width]]
    counts = np.zeros((len(labels), len(labels)))
    for label, predicted, count in found["confusion"]:
        counts[label // width, predicted // width] += count
    with np.errstate(invalid="ignore"):  # a class with no images has an empty row
        shares = 100 * counts / counts.sum(1, keepdims=True)
    caption = "Percent of each class's images. Classes are in the order in which they were learned."
    caption += f" A cell covers {width} of them." if width > 1 else ""
    texts = [[f"{share:.0f}" for share in row] for row in shares]
    wording = "confusion", "Confusion matrix", caption, "Predicted", "True"
    return Heat(*wording, shares.tolist(), labels, labels, (0, 100), texts, measure=SHARES)
