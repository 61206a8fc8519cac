"""What a saved model does with the held-out images. Nothing here trains."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from harness.benchmark.memory import first_of_each_class
from harness.methods import Method
from harness.training.executor import Executor
from sharding.collectives import gather_objects

TSNE_CLASSES, TSNE_IMAGES = 20, 50
Counts = NDArray[np.int64]


def _summed(executor: Executor, own: torch.Tensor) -> NDArray[Any]:
    return np.sum(gather_objects(own.numpy(), executor.runtime.host_group), axis=0)


@torch.no_grad()
def task_confusion(executor: Executor, method: Method) -> Counts:
    """[true task, task of the predicted class]."""
    sizes = torch.tensor(method.task.sizes)
    task_of_class, counts = torch.repeat_interleave(sizes), torch.zeros(len(sizes), len(sizes), dtype=torch.long)
    for task, _, images, frozen in executor.inference.held_out(method):
        predicted = method.scores(images, frozen)["accuracy"].argmax(1).cpu()
        counts[task] += task_of_class[predicted].bincount(minlength=len(sizes))
    return _summed(executor, counts)


def confusion_figures(steps: Sequence[Counts]) -> dict[str, Any]:
    """In percent, from each step's `task_confusion`."""
    return {
        "task_identity": [100 * counts.trace() / counts.sum() for counts in steps],
        "old_as_new": [None, *(100 * counts[:-1, -1].sum() / counts[:-1].sum() for counts in steps[1:])],
        "task_confusion": (100 * steps[-1] / steps[-1].sum(1, keepdims=True)).tolist(),
    }


@torch.no_grad()
def survey_features(
    executor: Executor, method: Method, widths: list[int]
) -> tuple[dict[str, list[list[float]]], dict[int, NDArray[np.float32]]]:
    """The mean norms [module, task] before and after adjustment, and the features of some images by sample id."""
    model, benchmark, tasks = method.model, executor.benchmark, method.task.index + 1
    labels, ids = benchmark.labels[benchmark.held_out_split], np.concatenate(benchmark.held_out[:tasks])
    classes = np.linspace(0, method.task.seen_classes - 1, TSNE_CLASSES).round()
    wanted = first_of_each_class(ids[np.isin(labels[ids], classes)], labels, TSNE_IMAGES)
    names = ["before", "after"] if getattr(model, "alpha", None) is not None else ["before"]
    sums = torch.zeros(len(names), len(widths), tasks, dtype=torch.float64)
    sample: dict[int, NDArray[np.float32]] = {}
    for task, chunk, images, frozen in executor.inference.held_out(method):
        with executor.runtime.autocast():
            versions = [model.features(images, frozen).float()]
        if "after" in names:
            versions.append(model.adjust(versions[0]))  # type: ignore[operator]
        blocks = torch.stack(versions).split(widths, dim=2)
        sums[:, :, task] += torch.stack([block.norm(dim=2) for block in blocks], dim=2).sum(1).cpu()
        kept = np.isin(chunk, wanted)
        sample |= dict(zip(chunk[kept].tolist(), versions[-1].cpu().numpy()[kept], strict=True))
    means = _summed(executor, sums) / [len(images) for images in benchmark.held_out[:tasks]]
    shares = gather_objects(sample, executor.runtime.host_group)
    return dict(zip(names, means.tolist(), strict=True)), {k: v for share in shares for k, v in share.items()}


def tsne(sample: dict[int, NDArray[np.float32]], labels: NDArray[np.int32], sizes: list[int]) -> list[dict[str, Any]]:
    """Each class's points."""
    from sklearn.manifold import TSNE

    ids = sorted(sample)
    embedding = TSNE(perplexity=min(30, (len(ids) - 1) / 3), random_state=0)
    points = embedding.fit_transform(np.stack([sample[index] for index in ids])).astype(float).round(3)
    task_of_class, own = np.repeat(np.arange(len(sizes)), sizes), labels[ids]
    return [
        {"class": label, "task": int(task_of_class[label])}
        | {axis: points[own == label, column].tolist() for column, axis in enumerate("xy")}
        for label in np.unique(own).tolist()
    ]
