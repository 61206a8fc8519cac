"""A run's saved models."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.config import Config, load_config
from harness.config.own_code import copies_of, fall_back_on
from harness.config.pretrained import stored_in
from harness.config.stored import as_started, runnable
from harness.config.trust import check_code, check_commands
from harness.methods import Method, Task
from harness.methods.lifecycle import new_method
from harness.storage.checkpoints import Checkpoint, Checkpoints
from harness.storage.entries import finals
from harness.storage.folder import check_own_files, read_config, recorded_results
from sharding.dataset import ValueRange
from sharding.errors import InputError, some


@contextmanager
def opened(folder: Path, trust_code: bool = False) -> Iterator[Config]:
    """The run's settings, ready to build its method. Within it, the run's own code and backbone are used.

    Code that the user has neither run nor still has is refused, unless `trust_code`.
    """
    stored = read_config(folder)
    with copies_of(folder), stored_in(folder):  # other code could make another model of the same weights
        if not trust_code:
            check_code(folder, stored)
        fall_back_on(folder)  # for what the method imports later
        yield runnable(stored)


def config_with(folder: Path, overrides: Mapping[str, Any], trust_code: bool = False) -> Config:
    """The run's settings with `overrides`, for a command that reads data. A `pipe:` of the run's counts as its code."""
    with opened(folder, trust_code) as stored:
        config = as_started(load_config(folder / "config.yaml", overrides), stored) if overrides else stored
    if not trust_code:
        check_commands(stored)
    return config


def load_method(folder: Path, task: int | None = None, trust_code: bool = False) -> tuple[Method, Checkpoint]:
    """The method, on the CPU, as it was when `task` (from 0) or else the latest task was done."""
    with opened(folder, trust_code) as config:
        return _load(folder, config, task)


def _load(folder: Path, config: Config, task: int | None) -> tuple[Method, Checkpoint]:
    results = recorded_results(folder)
    check_own_files(folder, config)
    stored = finals(folder / "checkpoints")
    # A kill may come between a task's checkpoint and its results.
    done = max(len(results["step_accuracy"]), max(stored, default=-1) + 1) if results else 0
    if not results or not done:
        raise InputError(f"{folder} has no model yet: none of its tasks is done. Let the run go on first.")
    task = done - 1 if task is None else task
    if task not in range(done):
        raise InputError(f"{folder} has no model for task {task}. Counted from 0, it has tasks 0 to {done - 1}.")
    if task not in stored:
        others = f" Or choose another task with --task: it has {some(sorted(stored), 20)}." if stored else ""
        raise InputError(f"{folder} lacks the checkpoint of task {task}, counted from 0. Copy it back.{others}")
    checkpoint = Checkpoints(folder / "checkpoints").load(stored[task])
    bounds = (0, *np.cumsum(results["classes_per_task"]).tolist())
    with torch.random.fork_rng(devices=[]):
        method = new_method(config, [Task(index, bounds) for index in range(task + 1)])
    method.load_state_dict(checkpoint.weights)
    method.model.class_names = results["class_names"][: method.task.seen_classes]
    return method, checkpoint


def trained_range(folder: Path) -> ValueRange | None:
    """The values that were black and white in the run's images of more than 8 bits, if it was given any."""
    values = (recorded_results(folder) or {}).get("dataset", {}).get("value_range")
    return (values[0], values[1]) if values else None
