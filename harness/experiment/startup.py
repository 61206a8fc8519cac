"""The start of a run: check everything, and only then write."""

import logging
import os
import platform
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TypeVar, cast

import numpy as np

from harness.benchmark.data import configured_dataset, remote_checksums
from harness.benchmark.notices import scored_on
from harness.benchmark.protocol import Benchmark
from harness.config import Config
from harness.config.plugins import source_hashes
from harness.config.stored import as_started, with_defaults_of
from harness.experiment.costs import Costs
from harness.experiment.forecast import Forecast, forecast
from harness.experiment.reusing import plan_reuse
from harness.reuse.choice import Choice
from harness.reuse.copying import copy_reused
from harness.reuse.earlier import check_source
from harness.storage.backbone import backbone_summary
from harness.storage.checkpoints import Checkpoints
from harness.storage.entries import digest
from harness.storage.folder import (
    Results,
    check_may_overwrite,
    finished_results,
    has_begun,
    recorded_results,
    run_in,
    warn_of_lost_model,
)
from harness.storage.identity import check_same_experiment
from harness.storage.images import IMAGES, benchmark_of, encoded, images_of
from harness.storage.results import StartRecord
from harness.storage.writer import RunWriter, clear
from harness.tracking.history import wandb_files
from harness.training.bank import bank_folder, check_room
from harness.training.distributed import Control, Runtime, start_runtime
from harness.training.executor import Executor
from harness.training.int8 import device_takes_int8
from harness.version import __version__, code_hash
from sharding.collectives import gather_objects
from sharding.dataset import RemoteChecksums
from sharding.errors import InputError
from sharding.files.atomic import write_atomically

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class Start:
    """A run that has passed every check, and is ready to take up its folder."""

    config: Config
    benchmark: Benchmark
    out: Path
    control: Control
    executor: Executor
    forecast: Forecast
    record: StartRecord
    has_reused: bool = False  # the work in `out` has just been copied there, so this start is its first


@dataclass(frozen=True)
class Found:
    """What rank 0 finds in `out` and in the folder of `--from`."""

    stored: Config | None = None  # of the run in `out`, if it goes on
    results: Results | None = None  # and how far it has come
    is_finished: bool = False
    must_clear: bool = False  # `out` holds a run that `--overwrite` replaces
    source: Path | None = None  # None once `out` has work of its own
    source_settings: Config | None = None  # if the source is one run
    remote: RemoteChecksums = ()  # so that remote shards are fetched once


def start_up(config: Config, out: Path, source: Path | None, overwrite: bool, stack: ExitStack) -> Start | Results:
    """Every rank calls this. It returns the stored results if nothing is left to do. `stack` closes what it opens."""
    control = Control(start_runtime(config), config.checkpoint.every_seconds)
    found = _on_first_rank(control, lambda: _look(config, out, source, overwrite), "reading the folder")
    if found.is_finished and found.results:
        return found.results
    with control.together():
        if found.stored:
            config = as_started(config, found.stored)
        if found.source_settings:
            config = with_defaults_of(config, found.source_settings)
    benchmark = control.wait_for(
        lambda: benchmark_of(out, config, found.results, found.remote), "reading and checking the data"
    )
    content = control.wait_for(lambda: benchmark.dataset.content, "reading and checking the data")
    if len(set(gather_objects(content, control.runtime.host_group))) > 1:
        raise InputError(f"The ranks read different images from {config.data.path}. Give each node the same data.")
    reuse = _choose_reuse(found.source, config, benchmark, out, control) if found.source else None
    start = checked_start(config, benchmark, out, control, stack)
    if found.must_clear or found.source:
        start.has_reused = _on_first_rank(control, lambda: _make_way(start, found.must_clear, reuse), "copying")
    return start


def _on_first_rank(control: Control, work: Callable[[], T], doing: str) -> T:
    found = control.wait_for(lambda: work() if control.runtime.rank == 0 else None, doing)
    return cast(T, gather_objects(found, control.runtime.host_group)[0])


def _look(config: Config, out: Path, source: Path | None, overwrite: bool) -> Found:
    """Refuse another experiment in `out`, unless it may be deleted. Writes nothing there."""
    must_clear = overwrite and check_may_overwrite(out) and not _is_this_commands_work(config, out)
    stored = results = None
    if not must_clear:
        check_same_experiment(out, config)
        stored, results = run_in(out), recorded_results(out)
    if stored and results and finished_results(out) and (out / "config.yaml").exists():
        _check_finished(as_started(config, stored), stored, results, out)
        return Found(stored, results, is_finished=True)
    if not must_clear and has_begun(out):
        source = None
    source_settings = check_source(source, out) if source else None
    backbone_summary(config)  # the other ranks then find the weights in the cache
    remote = remote_checksums(as_started(config, stored) if stored else config, results)
    return Found(stored, results, False, must_clear, source, source_settings, remote)


def _is_this_commands_work(config: Config, out: Path) -> bool:
    """Whether `out` holds what a command with `--overwrite` would make again, if it was stopped or requeued."""
    try:
        stored, results = run_in(out), recorded_results(out)
        if not (stored and results and has_begun(out)):
            return False
        if results["status"] == "complete" and not int(os.environ.get("SLURM_RESTART_COUNT", "0")):
            return False
        if results.get("code_hash") != code_hash() and "kept_rules" in results.get("settings", {}):
            return False  # our own source was edited. A release's run, though, goes on after an upgrade
        check_same_experiment(out, config, configured_dataset(as_started(config, stored), results))
        Checkpoints(out / "checkpoints").newest_intact(len(results["step_accuracy"]))
    except InputError:
        return False
    print(f"{out} holds work of this very experiment, so --overwrite keeps it.", file=sys.stderr, flush=True)
    return True


def _check_finished(config: Config, stored: Config, results: Results, out: Path) -> None:
    """Results outlive their data, but they are no answer for other data."""
    warn_of_lost_model(out, results["tasks"] - 1)
    try:
        dataset = configured_dataset(config, results)
    except InputError as error:
        if config.data.path not in (None, stored.data.path):
            raise
        log.warning(f"These are the stored results, and the data could not be compared with theirs. {error}")
    else:
        check_same_experiment(out, config, dataset)


def _choose_reuse(source: Path, config: Config, benchmark: Benchmark, out: Path, control: Control) -> Choice | None:
    """On rank 0, what `source` has of this experiment. If it keeps that run's images, so does each rank's benchmark."""
    runtime = control.runtime

    def choose() -> Choice | None:
        choice, sentence = plan_reuse(source, config, benchmark, out, runtime.precision)
        if sentence:
            print(sentence, file=sys.stderr, flush=True)
        return choice if choice and choice.entry else None

    choice = control.wait_for(lambda: choose() if runtime.rank == 0 else None, "reading the earlier run")
    tasks = vars(choice.grown.benchmark) | {"dataset": None} if choice and choice.grown else None
    if tasks := gather_objects(tasks, runtime.host_group)[0]:
        vars(benchmark).update(tasks, dataset=benchmark.dataset)
        control.wait_for(lambda: benchmark.dataset.check("train", np.concatenate(benchmark.train)))
    return choice


def checked_start(config: Config, benchmark: Benchmark, out: Path, control: Control, stack: ExitStack) -> Start:
    """Walk through the run and open its loader, so that whatever can be refused is refused now."""
    runtime = control.runtime
    with control.together():
        device_takes_int8(config, runtime.device)
        costs = Costs(config) if runtime.device.type == "cuda" and runtime.rank == 0 else None
        expected = forecast(config, benchmark, costs)
        if costs:
            costs.warn_if_too_large(runtime.device, runtime.world_size)
        if expected.bank_bytes:
            check_room(bank_folder(config.engine.bank_dir), expected.bank_bytes)
        executor = stack.enter_context(closing(Executor(config, benchmark, control)))
        record = _record(config, benchmark, runtime, expected)
    return Start(config, benchmark, out, control, executor, expected, record)


def _make_way(start: Start, must_clear: bool, reuse: Choice | None) -> bool:
    """Delete the run that is overwritten, and put in what is reused, as if the run had come that far.

    Returns whether it put in anything.
    """
    config, out = start.config, start.out
    with closing(RunWriter(out)) as writer:
        if must_clear and check_may_overwrite(out):
            clear(out, wandb_files(out))
            writer.record_settings(config)
        check_same_experiment(out, config, start.benchmark.dataset)  # again, now that no other start can come between
        if reuse is None or has_begun(out):
            return False
        images = encoded(images_of(start.benchmark))
        start.record["images"], start.record["reused_from"] = digest(images), str(reuse.old.folder.absolute())
        start.record["kept_tasks"] = reuse.grown.kept_tasks if reuse.grown else 0
        start.record["dropped_fast_paths"] = reuse.old.results.get("dropped_fast_paths", {})
        (out / "results.json").unlink(missing_ok=True)  # of a start that saved nothing
        writer.record_settings(config)
        write_atomically(out / IMAGES, images)
        copy_reused(reuse, out, start.record)
    return True


def _record(config: Config, benchmark: Benchmark, runtime: Runtime, expected: Forecast) -> StartRecord:
    versions = {"cil-harness": __version__, "python": platform.python_version()}
    in_int8 = any(stage.takes_int8 for stage in expected.stages) and device_takes_int8(config, runtime.device)
    dataset = benchmark.dataset
    return StartRecord(
        preset=config.preset,
        method=config.method.name,
        settings=config.as_dict(),
        evaluated_on="validation" if config.data.validation_per_class else "test",
        tasks=len(benchmark.tasks),
        classes_per_task=benchmark.tasks[-1].sizes,
        test_images_per_task=[len(ids) for ids in benchmark.held_out],
        train_images_per_task=[len(ids) for ids in benchmark.train],
        scored_on=scored_on(config, benchmark),
        class_order=benchmark.class_order,
        class_names=benchmark.class_names,
        view_bank=getattr(config.method, "view_bank", 0) or 0,
        classifier_views=max((stage.classifier_views for stage in expected.stages), default=0),
        batch_norm=config.model.batch_norm,
        dataset={"fingerprint": dataset.fingerprint, "content": dataset.content, **dataset.details},
        copies=benchmark.copies(),
        world_size=runtime.world_size,
        zero_stage=config.engine.zero_stage,
        precision=runtime.precision,
        frozen_precision="int8" if in_int8 else "same",
        hardware=runtime.hardware(),
        versions=versions | {name: metadata.version(name) for name in ("torch", "deepspeed", "numpy")},
        code_hash=code_hash(),
        plugin_hashes={name: next(iter(source_hashes(name)), None) for name in config.own_code},
        backbone=backbone_summary(config),
        steps=expected.steps,
        restarts=0,
        dropped_fast_paths={},
    )
