"""`--overwrite`, for the commands that write a file where the user points."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from harness.storage.outputs import NotOurs

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the file even if cil did not write it, or you have edited it.")
]


@contextmanager
def offering_overwrite() -> Iterator[None]:
    try:
        yield
    except NotOurs as refusal:
        refusal.args = (f"{refusal} To replace it, add --overwrite.",)
        raise
