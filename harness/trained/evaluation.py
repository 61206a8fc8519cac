"""`cil eval`: a saved model's accuracy on each class, its confusions, and its prediction for every image."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from harness.benchmark.notices import scored_on
from harness.benchmark.protocol import Benchmark
from harness.config import Config, differences
from harness.config.files import dotted
from harness.errors import RunError
from harness.methods import Method, Survey
from harness.methods.distillation import unit_mean
from harness.report.formats import Cell, Table, as_csv
from harness.storage import evaluations
from harness.storage.entries import Damaged, finals
from harness.storage.folder import Results, recorded_results
from harness.storage.identity import check_same_data
from harness.storage.images import benchmark_of
from harness.storage.outputs import check_outputs, write_output
from harness.terminal import command
from harness.trained.loading import config_with, load_method, trained_range
from harness.trained.scored_images import (
    CHOOSING_KEYS,
    HOLDING_KEYS,
    READING_KEYS,
    OtherImages,
    for_other_data,
    image_name,
)
from harness.training.distributed import Control, start_runtime
from harness.training.executor import Executor
from sharding.collectives import gather_objects
from sharding.errors import InputError
from sharding.files.notes import digest
from sharding.plan import Ids

log = logging.getLogger(__name__)
NO_IDS = np.empty(0, np.int64)


@dataclass(frozen=True, order=True)
class Prediction:
    sample: int
    label: int
    predicted: int
    score: float  # of the predicted class; see `Network.shown_scores`
    in_top5: bool
    nearest_mean: int | None


def evaluate(
    folder: Path,
    overrides: Mapping[str, Any],
    task: int | None = None,
    csv: Path | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Write the evaluation and its predictions, and return the former. Under `torchrun`, call it on every rank."""
    stored, config = config_with(folder, {}, trust_code), config_with(folder, overrides, trust_code)
    _check_changes(stored, config)
    control = Control(start_runtime(config))
    with control.together():
        method, checkpoint = load_method(folder, task, trust_code)
        results = recorded_results(folder)
    assert results is not None
    method.to(control.runtime.device).eval()
    own, is_own_data = control.wait_for(lambda: _own_benchmark(folder, stored, config, results))
    if not is_own_data:
        config = for_other_data(config, overrides)
        config = config.changed("data", value_range=config.data.value_range or trained_range(folder))
    if own is None or not is_own_data or any(key.startswith("data.") for key in differences(stored, config)):
        scored: Benchmark = control.wait_for(lambda: OtherImages(config, folder, results, method.task))
        if not is_own_data and "data.path" not in dotted(overrides):
            raise InputError(
                f"{config.data.path} has changed since the run, so it no longer gives the run's held-out images. Put "
                f"it back, or score it as other data with {command(f'data.path={config.data.path}')}."
            )
        split = scored.dataset.test_split
        where = f"{sum(map(len, scored.held_out)):,} images of {f'the split {split} of ' if split else ''}"
        where += str(config.data.path)
        content = scored.dataset.content or scored.dataset.fingerprint
        name = f"task{method.task.index}-{digest(content, split, *scored.held_out)[:8]}"
    else:
        scored, name = own, f"task{method.task.index}"
        scored.held_out = scored.held_out[: method.task.index + 1]
        where = scored_on(config, scored)

    csv = csv or folder / evaluations.FOLDER / f"{name}.csv"
    with control.together():
        if control.runtime.rank == 0:
            check_outputs([csv], overwrite)

    means, memory = None, checkpoint.extras["memory"].numpy()
    if len(memory) and own:
        means = _exemplar_means(method, memory, config, own, control)
    elif len(memory) and control.runtime.rank == 0:
        log.warning(
            f"There is no nearest-mean accuracy: it needs the run's own data, as it was, in {stored.data.path}."
        )
    predictions = _predict(method, means, config, scored, control)

    found = {"task": method.task.index, "tasks": results["tasks"], "scored_on": where}
    found |= _summary(predictions, method.model.class_names)
    found["checkpoint"] = finals(folder / "checkpoints")[method.task.index].path.name
    with control.together():
        if control.runtime.rank == 0:
            write_output(csv, as_csv(_table(predictions, scored, method)).encode(errors="backslashreplace"), overwrite)
            try:
                evaluations.write_evaluation(folder, name, found)
            except (InputError, RunError) as error:
                log.warning(f"The report of {folder} will not show this evaluation. {error}")
    return found | {"predictions": str(csv)}


def _check_changes(stored: Config, config: Config) -> None:
    changed, allowed = differences(stored, config), (*CHOOSING_KEYS, *HOLDING_KEYS, *READING_KEYS)
    if refused := [key for key in changed if key not in allowed]:
        raise InputError(
            f"An evaluation cannot change {', '.join(refused)}: the model is trained. It takes data.path, "
            f"{', '.join(allowed)}, and the keys that say where and how it runs, such as engine.device."
        )
    if any(key in changed and changed[key][1] for key in HOLDING_KEYS):
        raise InputError("Other held-out images would be ones that the model has learned. Give data.path=OTHER.")


def _own_benchmark(folder: Path, stored: Config, config: Config, results: Results) -> tuple[Benchmark | None, bool]:
    """The run's tasks, if its data is at hand, and whether that is at the place that `config` names."""
    for path in dict.fromkeys([config.data.path, stored.data.path]):
        try:
            benchmark = benchmark_of(folder, stored.changed("data", path=path), results)
            check_same_data(folder, benchmark.dataset)
            return benchmark, path == config.data.path
        except Damaged:
            raise
        except InputError:
            continue
    return None, False


def _executor(stack: ExitStack, config: Config, benchmark: Benchmark, control: Control) -> Executor:
    benchmark.train = [NO_IDS for _ in benchmark.tasks]  # so that no shard is fetched for them
    with control.together():
        return stack.enter_context(closing(Executor(config, benchmark, control)))


def _exemplar_means(method: Method, memory: Ids, config: Config, own: Benchmark, control: Control) -> Tensor | None:
    """PyCIL's NME: for each class, the renormalised mean of its exemplars' unit features."""
    means: list[Tensor] = []
    with ExitStack() as stack:
        executor = _executor(stack, config, own, control)
        executor.prefetch(method.task, memory)
        try:
            executor.inference.survey(Survey("means", memory, method.model.features, unit_mean, means.append))
        except NotImplementedError:  # a network that defines no features
            return None
    return means[0] if len(means[0]) == method.task.seen_classes else None


@torch.no_grad()
def _predict(
    method: Method, means: Tensor | None, config: Config, scored: Benchmark, control: Control
) -> list[Prediction]:
    labels, found = scored.labels[scored.held_out_split], []
    with ExitStack() as stack:
        executor = _executor(stack, config, scored, control)
        executor.prefetch(method.task, NO_IDS)
        for _, ids, images, frozen in executor.inference.held_out(method):
            scores = method.scores(images, frozen)["accuracy"].float()
            best = scores.topk(min(5, scores.shape[1])).indices
            shares = method.model.shown_scores(scores).gather(1, best[:, :1]).flatten().tolist()
            nearest: list[int | None] = [None] * len(ids)
            if means is not None:
                nearest = (F.normalize(method.model.features(images, frozen).float()) @ means.T).argmax(1).tolist()
            rows = zip(ids.tolist(), labels[ids].tolist(), best.tolist(), shares, nearest, strict=True)
            found += [Prediction(i, label, top[0], share, label in top, near) for i, label, top, share, near in rows]
    return sorted(row for share in gather_objects(found, control.runtime.host_group) for row in share)


def _summary(predictions: list[Prediction], class_names: list[str]) -> dict[str, Any]:
    images = Counter(row.label for row in predictions)
    confusion = Counter((row.label, row.predicted) for row in predictions)
    by_class = [100 * confusion[k, k] / images[k] if images[k] else None for k in range(len(class_names))]

    def percent(right: list[bool]) -> float:
        return 100 * sum(right) / len(right)

    has_means = predictions[0].nearest_mean is not None
    return {
        "images": len(predictions),
        "accuracy": percent([row.predicted == row.label for row in predictions]),
        "accuracy_top5": percent([row.in_top5 for row in predictions]),
        "nearest_mean_accuracy": percent([row.nearest_mean == row.label for row in predictions]) if has_means else None,
        "class_names": class_names,
        "class_images": [images[label] for label in range(len(class_names))],
        "class_accuracy": by_class,
        "confusion": [[label, predicted, count] for (label, predicted), count in sorted(confusion.items())],
    }


def _table(predictions: list[Prediction], scored: Benchmark, method: Method) -> Table:
    names, rows = method.model.class_names, []
    for row in predictions:
        image = image_name(scored.dataset, scored.held_out_split, row.sample)
        cells: list[Cell] = [image, names[row.label], names[row.predicted], f"{row.score:.6f}"]
        rows.append(cells if row.nearest_mean is None else [*cells, names[row.nearest_mean]])
    return Table("predictions", "", ["image", "class", "predicted", "score", "nearest_mean"][: len(rows[0])], rows)
