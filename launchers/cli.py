"""The `cil` command. Each subcommand imports what is slow to load only when it runs."""

import os
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import harness
from harness.config.files import shipped, shipped_names
from harness.terminal import check_printed, escaping_controls, outliving_readers
from launchers.commands.bench import bench
from launchers.commands.doctor import doctor
from launchers.commands.folders import status, sync
from launchers.commands.pack import pack
from launchers.commands.predict import predict
from launchers.commands.report import report
from launchers.commands.run import demo, run, submit, train_as_rank
from launchers.commands.sweep import sweep
from launchers.commands.trained import analyze, evaluate, export
from launchers.processes.exits import exit_status
from launchers.processes.lifeline import end_with_parent
from launchers.processes.ranks import PARENT_VARIABLE


class _BareFlags:
    """Shows a flag in the help with no value. Typer would give it <bool>."""

    def get_params(self, context: Any) -> list[Any]:
        parameters = super().get_params(context)  # type: ignore[misc]
        for flag in (parameter for parameter in parameters if getattr(parameter, "is_flag", False)):
            flag.metavar = ""
        return parameters


class _Command(_BareFlags, TyperCommand):
    pass


class _Group(_BareFlags, TyperGroup):
    pass


app = typer.Typer(cls=_Group, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

for command in (demo, run, pack, submit, status, doctor, sweep, sync, report, analyze, export, predict, bench):
    # `wandb agent` passes a trial's parameters to `sweep` as --key=value.
    app.command(cls=_Command, context_settings={"ignore_unknown_options": command is sweep})(command)
app.command("eval", cls=_Command)(evaluate)
app.command("slurm-rank", hidden=True)(train_as_rank)


@app.command("list", cls=_Command)
def list_presets() -> None:
    """List the presets, methods, studies, sweeps and clusters."""
    titles = {"protocols": "Presets", "methods": "Methods, for method=NAME"}
    for kind in ("protocols", "methods", "studies", "sweeps", "clusters"):
        print(titles.get(kind, kind.capitalize()))
        for name in shipped_names(kind):
            file = shipped(kind, name)
            print(f"  {name:<21} {file.get('about') or file.get('description') or ''}")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cil-harness {harness.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Class-incremental learning: the same experiment on any number of GPUs and after any kill."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:  # the imports are done, and a command may have to clean up
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _run_command() -> None:
    try:
        app(prog_name="cil")
    except SystemExit as ending:
        if not ending.code:
            check_printed()
        raise


def main() -> None:
    if parent := os.environ.pop(PARENT_VARIABLE, None):  # or an orphan would train on, holding the folder's lock
        end_with_parent(int(parent), signal.SIGKILL)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with outliving_readers(), escaping_controls():
        code = exit_status(_run_command)
    if "torch" not in sys.modules:
        sys.exit(code)
    # Only a failure or a stop gets here, as Typer ends all else with SystemExit. An orderly shutdown could then wait
    # for a collective that a dead rank will never join, and leaves a second in which one more signal would change the
    # exit status. All that must be on disk already is.
    os._exit(code)
