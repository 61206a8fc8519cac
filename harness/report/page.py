"""Write a report: its page, each table and figure as files, or its tables as Markdown for a terminal."""

import base64
import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import jinja2
from markupsafe import Markup

from harness.report.charts import Chart, render
from harness.report.contents import Choices, Contents, contents
from harness.report.formats import FORMATS, Table, markdown_grid, markdown_text
from harness.report.runs import find_runs
from harness.storage.outputs import check_outputs, write_output
from harness.version import __version__
from sharding.errors import InputError, suggestion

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


def _exported(report: Contents, folder: Path) -> dict[Path, Callable[[], bytes]]:
    """Each table's and figure's files, with what makes their contents."""
    files: dict[Path, Callable[[], bytes]] = {}
    for section in report.sections:
        for table, suffix in product(section.tables, FORMATS):
            files[folder / f"{section.prefix}{table.name}.{suffix}"] = partial(_table_file, table, suffix)
        for chart, suffix in product(section.charts, ("pdf", "png")):
            files[folder / f"{section.prefix}{chart.name}.{suffix}"] = partial(render, chart, suffix)
    return files


def read_report(folders: Iterable[PathLike], choices: Choices) -> Contents:
    paths = [Path(folder).expanduser() for folder in folders]
    return contents(find_runs(paths), paths[0].resolve().name if len(paths) == 1 else "Comparison", choices)


def write_files(report: Contents, out_file: PathLike, export: PathLike | None, overwrite: bool = False) -> Path:
    out = Path(out_file).expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"The report is one HTML file, so --out should end in .html, which {out} does not.")
    files = {} if export is None else _exported(report, Path(export).expanduser())
    check_outputs([out, *files], overwrite)
    page = _templates.get_template("page.html").render(report=report, version=__version__)
    write_output(out, page.encode(errors="replace"), overwrite)
    for path, content in files.items():
        write_output(path, content(), overwrite)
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
    overwrite: bool = False,
) -> Path:
    """The page for these run or sweep folders. `rows` and `columns` are config keys.

    With `export`, that folder gets every table as CSV, Markdown and LaTeX, and every figure as PDF and PNG. The
    other arguments are the options of `cil report` that have the same names.
    """
    choices = Choices(rows, columns, metrics, reference, study, sort, comparison_only)
    return write_files(read_report(folders, choices), out_file, export, overwrite)


def figure_images(folder: PathLike) -> dict[str, bytes]:
    """The figures of a folder's page as PNG files' contents, by name."""
    sections = read_report([folder], Choices()).sections
    return {f"{section.prefix}{chart.name}": render(chart, "png") for section in sections for chart in section.charts}


def _paragraph(text: str) -> str:
    """Text as a Markdown paragraph. A user's label at its start must not make it a heading or a list."""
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
            subject = f"{section.subject}." if section.subject and table.split == section.split else table.note
            blocks += [markdown_grid(table).rstrip(), _paragraph(f"{subject} {table.caption}")]
    return "\n\n".join(filter(None, [*blocks, _paragraph(report.text)]))
