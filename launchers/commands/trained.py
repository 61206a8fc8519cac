"""The commands that use a run's saved models: `cil analyze`, `cil export` and `cil eval`."""

from pathlib import Path
from typing import Annotated

import typer

from harness import signals
from harness.config import parse_overrides
from harness.errors import Interrupted
from harness.storage.outputs import check_outputs
from launchers.commands.arguments import Overrides, Processes, hand_to_ranks
from launchers.commands.outputs import Overwrite, offering_overwrite
from launchers.processes.exits import is_first_rank
from sharding.errors import InputError

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.", show_default=False)]
AfterTask = Annotated[
    int | None, typer.Option(help="Use the model after this task, counted from 0, and not the latest.")
]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Execute the run's own code even if you have never run it yourself.")
]


def analyze(
    folder: Folder,
    overrides: Overrides = None,
    reference: Annotated[
        bool, typer.Option("--reference", help="Also train a network from scratch for each task, for FWT.")
    ] = False,
    epochs: Annotated[int, typer.Option(min=1, max=10_000, help="Of each linear classifier.")] = 10,
    nproc: Processes = 1,
    trust_code: TrustCode = False,
) -> None:
    """Run the paper's analyses on a run's saved models, and add them to its page. Also works under torchrun."""
    hand_to_ranks(nproc)
    signals.catch_until_exit()  # before the slow imports
    from harness.analysis import command
    from harness.api import write_page
    from launchers.summaries import print_analysis

    try:
        analysis = command.analyze(folder.expanduser(), parse_overrides(overrides or []), reference, epochs, trust_code)
    except Interrupted:
        raise Interrupted("Stopped. The classifiers trained so far are kept; run it again to continue.") from None
    if is_first_rank():
        write_page(folder.expanduser())
        print_analysis(analysis, folder)


@offering_overwrite()
def export(
    folder: Folder,
    out: Annotated[Path | None, typer.Option(metavar="FILE.pt2", help="By default model.pt2 in DIR.")] = None,
    task: AfterTask = None,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
) -> None:
    """Write a model that loads with plain PyTorch, with its class names and preprocessing."""
    from harness.trained.export import export_model

    path = export_model(folder, out, task, overwrite, trust_code)
    print(f"Wrote {path}. Its class names and preprocessing are inside it, and in {path}.json")
    print(f"Load it with: torch.export.load({str(path)!r}).module()")


@offering_overwrite()
def evaluate(
    folder: Folder,
    overrides: Overrides = None,
    task: AfterTask = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="For the predictions. By default in DIR/evaluations.")
    ] = None,
    overwrite: Overwrite = False,
    nproc: Processes = 1,
    trust_code: TrustCode = False,
) -> None:
    """Score a saved model on its run's held-out images, or with data.path=OTHER on other data."""
    if out:
        out = out.expanduser()
        if out.suffix.lower() != ".csv" or out.is_dir():
            raise InputError(f"--out is the file for the predictions, so it should end in .csv, and is {out}.")
        check_outputs([out], overwrite)
    hand_to_ranks(nproc)
    signals.catch_until_exit()  # before the slow imports
    from harness.api import write_page
    from harness.trained import evaluation
    from launchers.summaries import print_evaluation

    given = parse_overrides(overrides or [])
    try:
        found = evaluation.evaluate(folder.expanduser(), given, task, out, overwrite, trust_code)
    except Interrupted:
        raise Interrupted("Stopped. An evaluation starts over when you run it again.") from None
    if is_first_rank():
        write_page(folder.expanduser())
        print_evaluation(found, folder)
