"""Tables for a terminal."""

from collections.abc import Callable, Sequence

from harness.terminal import printable


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[object]], align: Callable[[str, int], str] = str.rjust
) -> None:
    """Print aligned columns. One with nothing under its header is left out."""
    columns = [[printable(str(cell)) for cell in column] for column in zip(header, *rows, strict=True)]
    columns = [column for column in columns if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        print("  ".join(map(align, row, widths)).rstrip())


def duration(seconds: float) -> str:
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
