"""Write a report: its page, each table and figure as files, or its tables as Markdown for a terminal."""

import base64
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

from harness.report.charts import Chart, render
from harness.report.contents import Choices, Contents, contents
from harness.report.formats import FORMATS, Table, as_markdown, markdown_text
from harness.report.runs import find_runs
from harness.version import __version__
from sharding.errors import InputError, suggestion
from sharding.files.atomic import make_folder, write_atomically

PathLike = str | os.PathLike[str]


def _table_file(table: Table, suffix: str) -> bytes:
    return FORMATS[suffix][1](table).encode(errors="replace")


def _downloads(table: Table) -> list[tuple[str, str, str]]:
    return [
        (name, suffix, "data:text/plain;base64," + base64.b64encode(_table_file(table, suffix)).decode())
        for suffix, (name, _) in FORMATS.items()
    ]


def _inline(chart: Chart) -> Markup:
    svg = render(chart, "svg").decode()  # matplotlib has escaped its text
    return Markup(svg[svg.index("<svg") :])


_loader = jinja2.FileSystemLoader(Path(__file__).parent)
_templates = jinja2.Environment(loader=_loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
_templates.filters |= {"downloads": _downloads, "inline": _inline}


def _export(report: Contents, folder: Path) -> None:
    for section in report.sections:
        for table in section.tables:
            for suffix in FORMATS:
                write_atomically(folder / f"{section.prefix}{table.name}.{suffix}", _table_file(table, suffix))
        for chart in section.charts:
            for suffix in "pdf", "png":
                write_atomically(folder / f"{section.prefix}{chart.name}.{suffix}", render(chart, suffix))


def read_report(folders: Iterable[PathLike], choices: Choices) -> Contents:
    paths = [Path(folder).expanduser() for folder in folders]
    return contents(find_runs(paths), paths[0].resolve().name if len(paths) == 1 else "Comparison", choices)


def write_files(report: Contents, out_file: PathLike, export: PathLike | None) -> Path:
    out = Path(out_file).expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"The report is one HTML file, so --out should end in .html, which {out} does not.")
    files = None if export is None else Path(export).expanduser()
    for folder in filter(None, (files, out.parent)):
        make_folder(folder, "Choose another place.")
    page = _templates.get_template("page.html").render(report=report, version=__version__)
    write_atomically(out, page.encode(errors="replace"))
    if files:
        _export(report, files)
    return out


def write_report(
    folders: Iterable[PathLike],
    out_file: PathLike,
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    metrics: Sequence[str] = (),
    export: PathLike | None = None,
    *,
    reference: str | None = None,
    study: str | None = None,
    sort: str | None = None,
    comparison_only: bool = False,
) -> Path:
    """The page for these run or sweep folders. `rows` and `columns` are config keys.

    With `export`, that folder gets every table as CSV, Markdown and LaTeX, and every figure as PDF and PNG. The
    other arguments are the options of `cil report` that have the same names.
    """
    choices = Choices(rows, columns, metrics, reference, study, sort, comparison_only)
    return write_files(read_report(folders, choices), out_file, export)


def figure_images(folder: PathLike) -> dict[str, bytes]:
    """The figures of a folder's page as PNG files' contents, by name."""
    sections = read_report([folder], Choices()).sections
    return {f"{section.prefix}{chart.name}": render(chart, "png") for section in sections for chart in section.charts}


def _paragraph(text: str) -> str:
    """It may start with a user's label, which must not make it a heading or a list."""
    return re.sub(r"^(\d*)([#+.)-])", r"\1\\\2", markdown_text(text).strip())


def printed_tables(report: Contents, names: Sequence[str]) -> str:
    """Each table with its caption. `summary` names that of every protocol, and `2-demo-summary` only one."""
    known = [(section, table) for section in report.sections if not section.folded for table in section.tables]
    blocks = []
    for name in names:
        found = [(section, table) for section, table in known if name in (table.name, section.prefix + table.name)]
        if not found:
            advice = suggestion(name, {table.name for _, table in known})
            raise InputError(f"This report has no table {name!r} to print. {advice}")
        for section, table in found:
            subject = f"{section.subject}." if section.subject else ""
            blocks += [as_markdown(table).rstrip(), _paragraph(f"{subject} {table.caption}")]
    return "\n\n".join(filter(None, [*blocks, _paragraph(report.text)]))
