"""`cil report`."""

from pathlib import Path
from typing import Annotated

import typer

from launchers.commands.outputs import Overwrite, offering_overwrite

Keys = list[str] | None
PRINT_HELP = "Print these tables as Markdown, such as summary. Files are then written only for --out or --export."


def _listed(values: Keys) -> list[str]:
    return [word.strip() for value in values or [] for word in value.split(",") if word.strip()]


@offering_overwrite()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Runs or sweeps.", show_default=False)],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="By default report.html, in DIR if there is only one.")
    ] = None,
    rows: Annotated[Keys, typer.Option(metavar="KEY,...", help="Config keys that name the tables' rows.")] = None,
    columns: Annotated[Keys, typer.Option(metavar="KEY,...", help="Config keys to spread over columns.")] = None,
    metrics: Annotated[Keys, typer.Option(metavar="NAME,...", help="The figures to show, such as avg,last.")] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write tables (CSV, Markdown, LaTeX), figures (PDF, PNG).")
    ] = None,
    comparison_only: Annotated[
        bool, typer.Option("--comparison-only", help="Leave each run's own tables and figures out of page and export.")
    ] = False,
    reference: Annotated[
        str | None, typer.Option(metavar="ROW", help="Give each row's paired difference from this one.")
    ] = None,
    study: Annotated[str | None, typer.Option(metavar="NAME", help="Only this study's runs, in its order.")] = None,
    sort: Annotated[str | None, typer.Option(metavar="METRIC", help="Put the best row by this metric first.")] = None,
    to_print: Annotated[Keys, typer.Option("--print", metavar="TABLE,...", help=PRINT_HELP)] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write one self-contained HTML page for a run, a comparison or a sweep, or print its tables."""
    from harness.report.contents import Choices
    from harness.report.page import printed_tables, read_report, write_files

    choices = Choices(_listed(rows), _listed(columns), _listed(metrics), reference, study, sort, comparison_only)
    found, asked = read_report(folders, choices), _listed(to_print)
    if asked or reference is not None:
        print(printed_tables(found, asked or ["differences"]), end="\n\n")
    if asked and not out and not export:
        return
    out = out or (folders[0] if len(folders) == 1 else Path()) / "report.html"
    print(f"Wrote {write_files(found, out, export, overwrite)}")
    if export:
        print(f"Its tables and figures are in {export}")
