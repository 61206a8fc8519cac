"""What rank 0 does to a folder before the run takes it up: `--overwrite`, `--from`, or finding it finished."""

import logging
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from harness.benchmark.data import configured_dataset
from harness.benchmark.protocol import Benchmark
from harness.config import Config
from harness.experiment.forecast import forecast
from harness.experiment.results import describe_start
from harness.experiment.reusing import plan_reuse
from harness.reuse.copying import copy_reused
from harness.storage.backbone import check_same_backbone
from harness.storage.entries import digest, entries
from harness.storage.folder import (
    Results,
    check_same_data,
    check_same_experiment,
    finished_results,
    read_results,
    warn_of_edited_code,
    warn_of_lost_model,
)
from harness.storage.images import IMAGES, encoded, images_of
from harness.storage.writer import RunWriter, claim, clear
from harness.training.runtime import Runtime
from sharding.errors import InputError
from sharding.files.atomic import write_atomically

log = logging.getLogger(__name__)


def finished(config: Config, out: Path) -> Results | None:
    """The results, if this experiment has nothing left to do in `out`. Another one there is refused."""
    check_same_experiment(out, config)
    check_same_backbone(out, config)
    warn_of_edited_code(out)
    results = finished_results(out)
    if not results or not (out / "config.yaml").exists():
        return None
    warn_of_lost_model(out, results["tasks"] - 1)
    try:
        fingerprint = configured_dataset(config, results).fingerprint
    except InputError as error:  # results outlive their data
        log.warning(f"These are the stored results, and the data could not be compared with theirs. {error}")
    else:
        check_same_data(out, fingerprint)
    return results


def overwrite(config: Config, benchmark: Benchmark, out: Path) -> None:
    forecast(config, benchmark)  # a run that will be refused must not cost the old one
    if out.exists():
        with claim(out):
            clear(out)


def has_begun(out: Path) -> bool:
    """Whether there is any work in the folder, which then continues and reuses nothing."""
    results = read_results(out)
    return bool(entries(out / "checkpoints") or (results and results["step_accuracy"]))


def start_from(source: Path, config: Config, benchmark: Benchmark, runtime: Runtime, out: Path) -> bool:
    """Put into `out` what `source` has of this experiment, as if the run had come that far. Returns whether it did."""
    choice, sentence = plan_reuse(source, config, benchmark, out, runtime.precision)
    if sentence:
        print(sentence, file=sys.stderr, flush=True)
    if choice is None or choice.entry is None:
        return False
    benchmark = choice.grown.benchmark if choice.grown else benchmark
    images = encoded(images_of(benchmark))
    start: dict[str, Any] = describe_start(config, benchmark, runtime, forecast(config, benchmark))
    start |= {"images": digest(images), "reused_from": str(choice.old.folder.absolute())}
    start["kept_tasks"] = choice.grown.kept_tasks if choice.grown else 0
    start["dropped_fast_paths"] = choice.old.results.get("dropped_fast_paths", {})
    with closing(RunWriter(out)) as writer:
        check_same_experiment(out, config)  # again, now that no other start can come between
        if has_begun(out):
            return False
        (out / "results.json").unlink(missing_ok=True)  # of a start that saved nothing
        writer.begin(config, 0)
        write_atomically(out / IMAGES, images)
        copy_reused(choice, out, start)
    return True
