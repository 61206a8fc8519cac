"""What the rows of a report cost: where that differs, and their accuracy against it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from harness.report.charts import Chart, Series
from harness.report.figures import compared
from harness.report.formats import Cell, Table
from harness.report.groups import REPEATS, Group, Mean, experiment_apart_from, grouped, labels, values_of
from harness.report.tables import TOP_1, title

PRICES = ("final_params_millions", "exemplars", "memory_mb", "tflop")
AXES = {"memory_mb": "memory", "tflop": "arithmetic"}
ACCURACIES = ("avg", "last")
BUDGET_KEYS = ("protocol.budget_mb", "protocol.budget_tflop", "protocol.memory", "protocol.memory_per_class")
LEAST_STEP = 0.02  # two costs that are closer than this share count as equal


@dataclass(frozen=True)
class Line:
    label: str
    costs: list[float]  # rising
    groups: list[Group]

    def means(self, metric: str) -> list[Mean]:
        return [mean for group in self.groups if (mean := group.mean(metric))]


def differing(groups: Sequence[Group]) -> list[str]:
    """The prices in which the rows differ as they would be printed, by more than `LEAST_STEP`."""
    printed = {name: {round(mean.value, mean.digits) for g in groups if (mean := g.mean(name))} for name in PRICES}
    return [name for name in PRICES if printed[name] and max(printed[name]) > min(printed[name]) * (1 + LEAST_STEP)]


def lines(groups: Sequence[Group], price: str) -> list[Line]:
    """A line for each method. One that has several rows at one cost gets a line for each of its other settings."""
    costs = {group: mean.value for group in groups if (mean := group.mean(price))}

    def is_curve(family: list[Group]) -> bool:
        own = sorted(costs[group] for group in family)
        return all(high > low * (1 + LEAST_STEP) for low, high in pairwise(own))

    families = []
    for method in grouped(costs, lambda group: values_of(group.first, ("method.name", "code", "data"))):
        alike = grouped(method, lambda group: experiment_apart_from(group.first, (*REPEATS, *BUDGET_KEYS)))
        for family in [method] if is_curve(method) else alike:
            families += [family] if is_curve(family) else [[group] for group in family]
    names = [_name(family) for family in families]
    if len(set(names)) < len(names):
        names = labels([family[0] for family in families], elsewhere=BUDGET_KEYS)
    ordered = [sorted(family, key=costs.__getitem__) for family in families]
    return [Line(name, [costs[group] for group in own], own) for name, own in zip(names, ordered, strict=True)]


def _name(family: list[Group]) -> str:
    """Its one row's label, or the label that a study gave all its rows, or else its method."""
    given = {" / ".join(group.study_labels) for group in family}
    if len(family) == 1:
        return family[0].label
    return (given.pop() if len(given) == 1 else "") or family[0].first.values["method.name"]


def charts(groups: Sequence[Group], metric: str) -> Iterator[Chart]:
    """`metric` against each price in which the rows differ, if it is an accuracy, and otherwise `avg`."""
    metric = metric if metric in ACCURACIES else "avg"
    for price in (price for price in differing(groups) if price in AXES):
        series = []
        for line in lines(groups, price):
            means = line.means(metric)
            spread = [mean.deviation or 0 for mean in means] if any(mean.deviation for mean in means) else None
            runs = min(mean.runs for mean in means)
            series.append(Series(line.label, line.costs, [mean.value for mean in means], spread, runs=runs))
        heading, caption = f"Accuracy against {AXES[price]}", "A point is a row of the summary."
        chart = compared(AXES[price], heading, caption, title(price), f"{title(metric)}: {TOP_1.lower()}", series)
        yield replace(chart, style="measured")


def areas(groups: Sequence[Group]) -> Iterator[Table]:
    """For each price, the area under each line, over the costs that all lines of several points cover."""
    for price, noun in AXES.items():
        curves = [line for line in lines(groups, price) if len(line.costs) > 1]
        low, high = max((own.costs[0] for own in curves), default=0), min((own.costs[-1] for own in curves), default=0)
        if high <= low:
            continue
        rows: list[list[Cell]] = []
        for line in curves:
            x = [low, *(cost for cost in line.costs if low < cost < high), high]
            heights = [np.interp(x, line.costs, [mean.value for mean in line.means(name)]) for name in ACCURACIES]
            sizes = [float(np.diff(x) @ (y[1:] + y[:-1]) / 2) for y in heights]
            rows.append([line.label, *(Mean(size / 100) for size in sizes), *(Mean(a / (high - low)) for a in sizes)])
        header = [f"{kind} {title(name)}" for kind in ("Area under", "Mean") for name in ACCURACIES]
        caption = (
            f"{title(price)} from {low:,.2f} to {high:,.2f}, which all these lines cover. An area takes accuracy as a "
            "fraction, with straight lines between the rows. A mean is that area over its width, in percent."
        )
        yield Table(
            f"{noun}-areas", f"Area under accuracy against {noun}", ["Method", *header], rows, caption, "", TOP_1
        )
