"""Analyse a run folder: set the ranks up, hold the folder, and record what is found."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from harness.analysis.suite import Analysis
from harness.config import Config, differences
from harness.process import borrowed_gpus, borrowed_process
from harness.storage.folder import recorded_results
from harness.storage.identity import check_same_data
from harness.storage.images import benchmark_of
from harness.storage.writer import RunWriter
from harness.trained.loading import config_with, opened
from harness.training.bank import bank_folder, check_room
from harness.training.distributed import Control, start_runtime
from harness.training.executor import Executor
from sharding.errors import InputError


def _config(folder: Path, overrides: Mapping[str, Any], trust_code: bool) -> Config:
    stored, config = config_with(folder, {}, trust_code), config_with(folder, overrides, trust_code)
    if changed := differences(stored, config):
        raise InputError(
            f"An analysis cannot change {', '.join(changed)}: that would be another experiment. "
            "Only keys that say where and how it runs may be given, such as data.path or engine.device."
        )
    return config.changed("train", frozen_precision="same")  # a probe measures the features that the model uses


def analyze(
    folder: Path, overrides: Mapping[str, Any], reference: bool, epochs: int, trust_code: bool = False
) -> dict[str, Any]:
    """Write the folder's `analysis.json`, and return it. Under `torchrun`, call it on every rank."""
    with borrowed_process(), opened(folder, trust_code), ExitStack() as stack:
        config = _config(folder, overrides, trust_code)
        stack.enter_context(borrowed_gpus(config.engine.device))
        control = Control(start_runtime(config))
        with control.together():
            writer = stack.enter_context(closing(RunWriter(folder))) if control.runtime.rank == 0 else None
        with control.together():
            results = recorded_results(folder)
            if not results or not results["accuracy_matrix"]:
                raise InputError(f"{folder} has no model yet: none of its tasks is done. Let the run go on first.")
        benchmark = control.wait_for(lambda: benchmark_of(folder, config, results))
        with control.together():
            check_same_data(folder, benchmark.dataset)
            check_room(bank_folder(config.engine.bank_dir), 0)
            executor = stack.enter_context(closing(Executor(config, benchmark, control)))
        analysis = Analysis(executor, folder, results, epochs, reference, trust_code).run()
        if writer and analysis["fwt"] is not None and results["status"] == "complete":
            writer.write_results(results | {"fwt": analysis["fwt"]})
    return analysis
