"""A table, and its text as CSV, Markdown and LaTeX. In each, a name that a user chose stays plain text."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from harness.report.groups import Difference, Mean

LONGEST_NAME, LONGEST_UNWRAPPED = 50, 40  # characters of a LaTeX cell


class Figure(str):
    """A number as someone printed it: aligned like a number, and never escaped in a CSV file."""


@dataclass(frozen=True)
class Labelled:
    """An experiment that a study has named. Readers see the label, and a CSV file has both."""

    settings: str
    label: str

    def __str__(self) -> str:
        return self.label


Cell = str | int | Mean | Difference | Labelled | None


def split_note(split: str, measure: str = "") -> str:
    """The sentence that names what was measured, and on which split. That is a name, or a description of the images."""
    images = f"the {split} images" if split in ("test", "validation", "training") else split
    return f"{measure or 'Scored'} on {images}." if split else ""


@dataclass
class Table:
    name: str  # of its files
    title: str
    header: list[str]
    rows: list[list[Cell]]
    caption: str = ""
    split: str = ""  # what its figures were scored on, if it has any
    measure: str = ""  # what they are, if the header does not say, as in "Top-1 accuracy (%)"
    csv_only: Collection[str] = ()  # the headers of columns that readers are spared

    @property
    def note(self) -> str:
        return split_note(self.split, self.measure)

    @property
    def numeric(self) -> list[bool]:
        columns = range(len(self.header))
        return [all(type(row[index]) not in (str, Labelled) for row in self.rows) for index in columns]

    def texts(self) -> list[list[str]]:
        return [["–" if cell is None else str(cell) for cell in row] for row in self.rows]

    def for_readers(self) -> "Table":
        """The table without its empty and `csv_only` columns. A CSV file keeps them, for programs."""
        if not self.rows:
            return self
        kept = [index for index in range(len(self.header)) if any(row[index] not in (None, "") for row in self.rows)]
        kept = [index for index in kept if self.header[index] not in self.csv_only]
        rows = [[row[index] for index in kept] for row in self.rows]
        return replace(self, header=[self.header[index] for index in kept], rows=rows)


def _spreadsheet_text(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _csv_fields(cell: Cell) -> dict[str, object]:
    """Its unrounded value and what goes with it, by what their columns add to the header."""
    if isinstance(cell, Mean):
        return {"": cell.value, " deviation": cell.deviation}
    if isinstance(cell, Difference):
        low, high = cell.interval or (None, None)
        return {"": cell.value, " low": low, " high": high}
    if isinstance(cell, Figure):
        value, _, deviation = cell.partition(" ± ")
        return {"": value, " deviation": deviation or None}
    if isinstance(cell, Labelled):
        return {"": _spreadsheet_text(cell.settings), " label": _spreadsheet_text(cell.label)}
    return {"": _spreadsheet_text(cell) if isinstance(cell, str) else cell}


def as_csv(table: Table) -> str:
    if table.split:
        table = replace(table, header=[*table.header, "Split"], rows=[[*row, table.split] for row in table.rows])
    rows = [[_csv_fields(cell) for cell in row] for row in table.rows]
    columns: list[tuple[int, str]] = []
    for index in range(len(table.header)):
        filled = [ending for row in rows for ending, field in row[index].items() if field is not None]
        columns += [(index, ending) for ending in dict.fromkeys(["", *filled])]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_spreadsheet_text(table.header[index]) + ending for index, ending in columns)
    writer.writerows([row[index].get(ending) for index, ending in columns] for row in rows)
    return text.getvalue()


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text)


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", _one_line(text))


def _markdown_cell(cell: Cell) -> str:
    if isinstance(cell, Difference):  # its brackets make no link
        return str(cell)
    return "–" if cell is None else markdown_text(str(cell))


def markdown_grid(table: Table) -> str:
    def line(cells: Sequence[Cell]) -> str:
        return "| " + " | ".join(map(_markdown_cell, cells)) + " |\n"

    table = table.for_readers()
    rule = "|" + "|".join("---:" if numeric else "---" for numeric in table.numeric) + "|\n"
    return line(table.header) + rule + "".join(map(line, table.rows))


def as_markdown(table: Table) -> str:
    return markdown_grid(table) + (f"\n{markdown_text(table.note)}\n" if table.note else "")


def _greek(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    return rf"$\{name.capitalize() if letter.isupper() else name}$"


LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "–": "--", "×": r"$\times$"}
    | {letter: _greek(letter) for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"}  # pdfLaTeX refuses them as text
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # or the `\\` before them would take them as its arguments
)


def _latex_cell(cell: Cell) -> str:
    text = "--" if cell is None else _one_line(str(cell)).translate(LATEX)
    if isinstance(cell, Mean | Difference | Figure):
        text = text.replace("-", "$-$")
    return rf"\textbf{{{text}}}" if isinstance(cell, Mean) and cell.best else text


def _latex_column(table: Table, index: int) -> str:
    """A column's type. Long texts are wrapped, or they would run off the page."""
    if table.numeric[index]:
        return "r"
    longest = max(len(str(row[index])) for row in table.rows)
    if index == 0:  # the rows' names, which get more room
        return "p{8cm}" if longest > LONGEST_NAME else "l"
    return "p{4cm}" if longest > LONGEST_UNWRAPPED else "l"


def as_latex(table: Table) -> str:
    """A `tabular` for the booktabs package, with the best figures in bold."""

    def line(cells: Sequence[Cell]) -> str:
        return " & ".join(map(_latex_cell, cells)) + r" \\"

    table = table.for_readers()
    columns = "".join(_latex_column(table, index) for index in range(len(table.header)))
    body = [r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"]
    if table.note:
        body.append(rf"\multicolumn{{{len(table.header)}}}{{l}}{{\footnotesize {_latex_cell(table.note)}}} \\")
    return "\n".join([rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}", ""])


FORMATS: dict[str, tuple[str, Callable[[Table], str]]] = {
    "csv": ("CSV", as_csv),
    "md": ("Markdown", as_markdown),
    "tex": ("LaTeX", as_latex),
}
