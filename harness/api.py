"""The Python entry points."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from harness.config import Config, load_config
from harness.config.own_code import forget_originals
from harness.config.pretrained import stored_in
from harness.config.stored import runnable
from harness.errors import explained_lack_of_memory
from harness.experiment.runner import run_experiment
from harness.experiment.smoke import run_smoke
from harness.models.network import Network
from harness.process import borrowed_gpus, borrowed_process
from harness.terminal import command
from harness.trained.loading import load_method
from harness.training.distributed import failure_leaves_at_once
from sharding.errors import InputError

log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]


def run(
    config: PathLike | Config,
    out: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    start_from: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Run or continue the experiment of a preset or YAML file in the folder `out`, and return its results.

    `start_from` names an earlier run, or a folder of runs, whose work is reused as far as it is the same computation.
    `overwrite` replaces the run that `out` holds, unless that is this very experiment and is unfinished.

    Under `torchrun`, call it on every rank. It raises `InputError` for refused input, `Interrupted` when a signal has
    stopped it with a checkpoint saved, and `RunError` when training cannot go on. It puts back the process-wide
    settings that it changes, but leaves its process group open for later runs.
    """
    with borrowed_process(), stored_in(None if overwrite else Path(out).expanduser()):
        resolved = _resolved(config, overrides)
        source = None if start_from is None else Path(start_from).expanduser()
        with borrowed_gpus(resolved.engine.device), failure_leaves_at_once(), explained_lack_of_memory():
            results = run_experiment(resolved, Path(out).expanduser(), source, overwrite)
        if torch.distributed.get_rank() == 0:  # after the last collective, so no rank waits for it
            _refresh_page(Path(out).expanduser())
        return results


def smoke(config: PathLike | Config, overrides: Mapping[str, Any] | None = None) -> None:
    """Take one step of every stage of every task, on a few images, and keep nothing. It raises what `run` would."""
    with borrowed_process():
        resolved = _resolved(config, overrides)
        with borrowed_gpus(resolved.engine.device), failure_leaves_at_once(), explained_lack_of_memory():
            run_smoke(resolved)


def _resolved(config: PathLike | Config, overrides: Mapping[str, Any] | None) -> Config:
    if not isinstance(config, Config):
        forget_originals()
        return load_config(config, overrides)
    if overrides:
        raise InputError("A resolved Config takes no overrides. Pass them to harness.config.load_config.")
    return runnable(config)


def load_model(folder: PathLike, task: int | None = None, *, trust_code: bool = False) -> Network:
    """The model after `task` (from 0), or after the latest one: a plain module on the CPU, in eval mode.

    It takes normalised images [n, 3, S, S]. Output k scores the class `model.class_names[k]`. Loading a run of a
    user's own method or backbone executes that code, so code that this user has neither run nor still has is refused,
    unless `trust_code`.
    """
    return load_method(Path(folder).expanduser(), task, trust_code)[0].model.requires_grad_(True).eval()


def _refresh_page(out: Path) -> None:
    page = out / "report.html"
    if not page.exists() or page.stat().st_mtime_ns <= (out / "results.json").stat().st_mtime_ns:
        write_page(out)


def write_page(out: Path) -> None:
    """A page is derived from the folder, so failing to write one fails no command."""
    try:
        from harness.report import write_report

        write_report([out], out / "report.html")
    except Exception as error:
        log.warning(
            f"The results are saved, but {out / 'report.html'} was not written ({error}). "
            f"Try: {command('cil', 'report', out)}"
        )
