"""The kinds of chart, drawn by matplotlib. Margins are fixed, since a layout pass would double a page's cost."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from harness.report.formats import split_note

WIDTH, PLOT_HEIGHT, LEFT, RIGHT, TOP, BOTTOM, LEGEND_LINE = 5.6, 2.75, 0.68, 0.14, 0.28, 0.5, 0.19  # inches
LEGEND_CHARACTERS = 72
TICK_CHARACTER = 0.08  # inches, for a name that is mostly in lower case
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b", "#9a9a00", "#7f7f7f")
MARKERS = "o^sDvP"
LINE_STYLES: dict[str, dict[str, Any]] = {
    "marked": {},
    "plain": {"marker": "", "linewidth": 1.1},  # for many points
    "measured": {"markersize": 5},  # at places that are not counts
    "scattered": {"linestyle": ""},
}
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a class may be named $5
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "cil",
    "pdf.fonttype": 42,
    "font.family": ["DejaVu Sans", "sans-serif"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#777777",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}
CURVES_IN_PANEL = 6
PANEL_HEIGHT, GAP, UNDER_PANEL, PANEL_LEGEND_LINE = 1.6, 0.22, 0.48, 0.165  # inches
PANEL_WIDTH = (WIDTH - LEFT - GAP - RIGHT) / 2
PANEL_CHARACTERS = 30  # of a line in a panel's legend


@dataclass
class Series:
    label: str
    x: Sequence[float]
    y: Sequence[float]
    spread: Sequence[float] | None = None
    dashed: bool = False
    colour: int | None = None  # its place in the palette, if not its place in the chart; -1 is black
    runs: int = 1  # that it is the mean of


@dataclass
class Chart:
    name: str  # of its files
    title: str
    caption: str
    x_label: str
    y_label: str
    split: str = field(default="", kw_only=True)  # what its figures were scored on, if it has any
    measure: str = field(default="", kw_only=True)  # what they are, if no axis says

    def blank(self, height: float) -> Figure:
        """A figure that names its measure and its split at its top, since it may be shown without its caption."""
        note = textwrap.shorten(split_note(self.split, self.measure), LEGEND_CHARACTERS, placeholder=" ...")
        figure = Figure((WIDTH, height))
        figure.text(LEFT / WIDTH, 1 - 0.06 / height, note, va="top", size=8.5, color="#555555")
        return figure

    def entries(self) -> list[str]:
        """The legend's: one for each line that `draw` plots."""
        return []

    def plot_height(self) -> float:
        return PLOT_HEIGHT

    def room_for_names(self) -> tuple[float, float]:
        """Inches that the ticks' names need beyond the usual margins, on the left and below."""
        return 0, 0

    def draw(self, axes: Axes) -> None:
        raise NotImplementedError

    def figure(self) -> Figure:
        entries = [textwrap.fill(entry, LEGEND_CHARACTERS, max_lines=3) for entry in self.entries()]
        columns = max(1, min(len(entries), LEGEND_CHARACTERS // (max(map(len, entries), default=0) + 6)))
        lines = -(-len(entries) // columns) + sum(entry.count("\n") for entry in entries)
        beside, under = self.room_for_names()
        left = LEFT + beside
        below = BOTTOM + under + (LEGEND_LINE * lines + 0.1 if entries else 0)
        height = TOP + self.plot_height() + below
        figure = self.blank(height)
        axes = figure.add_axes((left / WIDTH, below / height, 1 - (left + RIGHT) / WIDTH, self.plot_height() / height))
        self.draw(axes)
        # A label's place is otherwise found by measuring every tick.
        axes.xaxis.set_label_coords(0.5, -(0.3 + under) / self.plot_height())
        axes.yaxis.set_label_coords(-(0.5 + beside) / (WIDTH - left - RIGHT), 0.5)
        axes.set(xlabel=self.x_label, ylabel=self.y_label)
        axes.set_title("", y=1)
        if entries:
            anchor = (0.5, (below - BOTTOM - under) / height)
            add_legend(figure, axes, entries, loc="upper center", bbox_to_anchor=anchor, ncols=columns)
        return figure


def add_legend(figure: Figure, axes: Axes, entries: Sequence[str], **layout: Any) -> None:
    legend = figure.legend(axes.lines, ["-"] * len(entries), borderaxespad=0, **layout)
    for text, entry in zip(legend.get_texts(), entries, strict=True):
        text.set_text(entry)  # given to `legend`, one that starts with an underscore would be dropped


def _look(index: int) -> dict[str, Any]:
    colour = "black" if index < 0 else COLOURS[index % len(COLOURS)]
    return {"color": colour, "marker": MARKERS[max(index, 0) // len(COLOURS) % len(MARKERS)]}


@dataclass
class Lines(Chart):
    series: list[Series]
    style: str = "marked"
    dividers: Sequence[float] = ()

    def entries(self) -> list[str]:
        return [series.label for series in self.series]

    def draw(self, axes: Axes) -> None:
        for index, series in enumerate(self.series):
            look = _look(index if series.colour is None else series.colour)
            look |= {"linestyle": "--" if series.dashed else "-", "linewidth": 1.5, "markersize": 4}
            look |= LINE_STYLES[self.style]
            axes.plot(series.x, series.y, markeredgewidth=0, **look)
            if series.spread is not None:
                y, spread = np.array(series.y), np.array(series.spread)
                axes.fill_between(series.x, y - spread, y + spread, color=look["color"], alpha=0.12, linewidth=0)
        if self.dividers:
            across = axes.get_xaxis_transform()
            axes.vlines(self.dividers, 0, 1, transform=across, colors="#cccccc", linewidth=0.7, zorder=0)
        if self.style == "scattered":
            axes.set(xticks=[], yticks=[])
            return
        places = sorted({x for series in self.series for x in series.x})
        if self.style == "measured":
            axes.set_xscale("log" if places[-1] > 30 * places[0] > 0 else "linear")
        elif self.style == "marked" and len(places) <= 12:
            axes.set_xticks(places)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.grid(axis="y")


@dataclass
class Heat(Chart):
    """`values[row][column]`, NaN where there is none. The first row is at the top."""

    values: Sequence[Sequence[float]]
    rows: Sequence[str]
    columns: Sequence[str]
    limits: tuple[float, float] | tuple[None, None] = (None, None)
    texts: Sequence[Sequence[str]] | None = None

    def room_for_names(self) -> tuple[float, float]:
        rows, columns = (max(map(len, names)) for names in (self.rows, self.columns))
        return TICK_CHARACTER * max(0, rows - 4), TICK_CHARACTER * (columns - 1) if columns > 6 else 0

    def draw(self, axes: Axes) -> None:
        values = np.ma.masked_invalid(np.array(self.values, dtype=float))
        low, high = self.limits
        look: dict[str, Any] = {"edgecolors": "white", "lw": 1} if max(values.shape) <= 30 else {"rasterized": True}
        mesh = axes.pcolormesh(values, cmap="Blues", vmin=low, vmax=high, **look)
        for axis, names in (axes.xaxis, self.columns), (axes.yaxis, self.rows):
            every = -(-len(names) // 12)
            axis.set_ticks(np.arange(len(names))[::every] + 0.5, names[::every])
        axes.tick_params(length=0)
        if self.room_for_names()[1]:
            axes.tick_params("x", labelrotation=90)
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
        if max(values.shape) > 12:
            axes.figure.colorbar(mesh, ax=axes, fraction=0.1, pad=0.03)
            return
        mesh.autoscale_None()
        for (row, column), value in np.ma.ndenumerate(values):
            text = self.texts[row][column] if self.texts else f"{value:.1f}"
            colour = "white" if np.asarray(mesh.norm(value)) > 0.6 else "black"
            size = 9 if values.shape[1] <= 6 else 7.5
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, size=size)


@dataclass
class Dots(Chart):
    """Values at scattered places, as a random search leaves them."""

    points: list[tuple[float, float, float]]

    def draw(self, axes: Axes) -> None:
        x, y, values = zip(*self.points, strict=True)
        dots = axes.scatter(x, y, c=values, s=70, cmap="Blues", edgecolors="#555555", linewidths=0.6)
        axes.figure.colorbar(dots, ax=axes, fraction=0.1, pad=0.03)


@dataclass
class Bars(Chart):
    bars: list[tuple[str, float]]  # each is labelled above its bar, where a long name has room

    def draw(self, axes: Axes) -> None:
        axes.barh(range(len(self.bars)), [value for _, value in self.bars], height=0.36, color=COLOURS[0])
        for index, (label, _) in enumerate(self.bars):
            axes.annotate(label, (0, index - 0.18), (3, 2), textcoords="offset points", va="bottom", size=8.5)
        axes.set(yticks=[], ylim=(len(self.bars) - 0.6, -0.9))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid(axis="x")

    def plot_height(self) -> float:
        return max(PLOT_HEIGHT, 0.32 * len(self.bars))


@dataclass
class Panels(Lines):
    """More curves than colours can tell apart: a few in each panel, in front of all the others in grey.

    There are two panels to a row, all on one scale. A black curve is a yardstick, which every panel has.
    """

    def _panels(self) -> list[list[Series]]:
        yardsticks = [series for series in self.series if series.colour == -1]
        others = [replace(series, colour=None) for series in self.series if series.colour != -1]
        starts = range(0, len(others), CURVES_IN_PANEL)
        return [[*others[start : start + CURVES_IN_PANEL], *yardsticks] for start in starts]

    def figure(self) -> Figure:
        panels = self._panels()
        legends = [[textwrap.fill(series.label, PANEL_CHARACTERS, max_lines=4) for series in own] for own in panels]
        lines = [sum(entry.count("\n") + 1 for entry in entries) for entries in legends]
        row_heights = [
            TOP + PANEL_HEIGHT + UNDER_PANEL + PANEL_LEGEND_LINE * max(lines[start : start + 2]) + 0.1
            for start in range(0, len(panels), 2)
        ]
        height = sum(row_heights)
        figure = self.blank(height)
        background = [list(zip(series.x, series.y, strict=True)) for series in self.series]
        for number, (own, entries) in enumerate(zip(panels, legends, strict=True)):
            row, column = divmod(number, 2)
            left = LEFT + column * (PANEL_WIDTH + GAP)
            bottom = height - sum(row_heights[:row]) - TOP - PANEL_HEIGHT
            place = left / WIDTH, bottom / height, PANEL_WIDTH / WIDTH, PANEL_HEIGHT / height
            first = figure.axes[0] if number else None
            axes = figure.add_axes(place, sharex=first, sharey=first)
            axes.add_collection(LineCollection(background, colors="#d9d9d9", linewidths=0.6, zorder=1))
            replace(self, series=own).draw(axes)
            if len(axes.get_xticks()) > 6 and self.style != "measured":  # too many for half the width
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
            axes.set(xlabel=self.x_label, ylabel="" if column else self.y_label)
            axes.tick_params(labelleft=not column)
            anchor = left / WIDTH, (bottom - UNDER_PANEL) / height
            spacing = {"labelspacing": 0.25, "handlelength": 1.5, "handletextpad": 0.5, "borderpad": 0.1}
            add_legend(figure, axes, entries, loc="upper left", bbox_to_anchor=anchor, fontsize=8.5, **spacing)
        return figure


def render(chart: Chart, kind: str) -> bytes:
    """The chart as a file's contents. `kind` is svg, pdf or png."""
    content = io.BytesIO()
    metadata = {"svg": dict.fromkeys(("Creator", "Date", "Format", "Type")), "pdf": {"CreationDate": None}}.get(kind)
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        if kind == "svg":  # the browser draws its text, with fonts of its own
            warnings.filterwarnings("ignore", "Glyph .* missing from")
        chart.figure().savefig(content, format=kind, dpi=180, metadata=metadata)
    return content.getvalue()
