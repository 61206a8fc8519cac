"""The contents of `results.json`: what a start says of itself, and the metrics that follow from the evaluations."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any, Literal, NotRequired, TypedDict

from pydantic import BaseModel

from harness.benchmark import metrics
from sharding.files.records import Record

RESULTS = Record(
    "results.json", 1, "If it is a run's, delete it and run the same command, which rebuilds it from the checkpoints."
)


class _Data(BaseModel):
    fingerprint: str


class _Hardware(BaseModel):
    device: str
    name: str
    threads: int


class Fields(BaseModel):
    """What readers may count on. They must do without any other field."""

    status: Literal["running", "complete"]
    avg: float | None
    last: float | None
    avg_top5: float | None
    last_top5: float | None
    bwt: float | None
    fwt: float | None
    forgetting: float | None
    params_millions: float | None
    step_accuracy: list[float]
    step_accuracy_top5: list[float]
    step_parameters: list[int]
    accuracy_matrix: list[list[float]]
    other_step_accuracy: dict[str, list[float]]
    measurements: list[dict[str, Any]]
    evaluated_on: str
    tasks: int
    classes_per_task: list[int]
    test_images_per_task: list[int]
    class_names: list[str]
    dataset: _Data
    world_size: int
    zero_stage: int
    precision: str
    hardware: _Hardware
    versions: dict[str, str]
    restarts: int
    seconds: dict[str, float]


class StartRecord(TypedDict):
    """What the experiment is, and what its latest start ran on. It stands in the results and in each checkpoint."""

    preset: str
    method: str
    settings: dict[str, Any]
    evaluated_on: str
    tasks: int
    classes_per_task: list[int]
    test_images_per_task: list[int]
    train_images_per_task: list[int]
    scored_on: str
    class_order: list[int]
    class_names: list[str]
    view_bank: int
    classifier_views: int
    batch_norm: str
    dataset: dict[str, Any]
    copies: dict[str, int]
    world_size: int
    zero_stage: int
    precision: str
    frozen_precision: str
    hardware: dict[str, Any]
    versions: dict[str, str]
    code_hash: str
    plugin_hashes: dict[str, str | None]
    backbone: dict[str, Any] | None
    steps: int
    restarts: int
    dropped_fast_paths: dict[str, str]
    images: NotRequired[str]  # the digest of images.safetensors
    reused_from: NotRequired[str]
    kept_tasks: NotRequired[int]  # whose images are those of the run that was reused
    earlier_code: NotRequired[list[dict[str, Any]]]  # the `plugin_hashes` before each accepted edit, with its step


def summarise(start: Mapping[str, Any], progress: Mapping[str, Any]) -> dict[str, Any]:
    """The results so far, from the two parts of a checkpoint's header."""
    images, evaluations = start["test_images_per_task"], progress["evaluations"]

    def matrix(name: str, column: int = 0) -> list[list[float]]:
        rows = [evaluation["right"][name] for evaluation in evaluations]
        return [[100 * counts[column] / total for counts, total in zip(row, images, strict=False)] for row in rows]

    top1 = matrix("accuracy")
    steps, top5 = metrics.step_accuracy(top1, images), metrics.step_accuracy(matrix("accuracy", 1), images)
    others = [name for name in evaluations[0]["right"] if name != "accuracy"] if evaluations else []
    parameters = [evaluation["parameters"] for evaluation in evaluations]
    return {
        "format": RESULTS.format,
        "status": "complete" if len(evaluations) == start["tasks"] else "running",
        "avg": fmean(steps) if steps else None,
        "last": steps[-1] if steps else None,
        "avg_top5": fmean(top5) if steps else None,
        "last_top5": top5[-1] if steps else None,
        "bwt": metrics.backward_transfer(top1),
        "fwt": None,
        "forgetting": metrics.forgetting(top1),
        "params_millions": fmean(parameters) / 1e6 if steps else None,
        **{
            key: evaluations[-1].get(key) if steps else None
            for key in ("exemplars", "memory_mb", "memory_mb_backbones")
        },
        "tflop": None if progress.get("flops") is None else progress["flops"] / 1e12,
        "step_accuracy": steps,
        "step_accuracy_top5": top5,
        "step_parameters": parameters,
        "accuracy_matrix": top1,
        "other_step_accuracy": {name: metrics.step_accuracy(matrix(name), images) for name in others},
        **_scores(start, evaluations, top1),
        "measurements": [evaluation["measurements"] for evaluation in evaluations],
        **start,
        **{name: progress[name] for name in ("seconds", "cpu_seconds", "warnings", "reused_steps")},
    }


def _scores(start: Mapping[str, Any], evaluations: list[dict[str, Any]], top1: metrics.Matrix) -> dict[str, Any]:
    """Each further score by task, with its mean and its last value. It is None where it has no images.

    Tasks that a release evaluated have only those that follow from `top1`, and the others then have no mean.
    """
    tasks = [dict(evaluation.get("scores", {})) for evaluation in evaluations]
    partial = {name for own in tasks for name in own} if any("scores" not in own for own in evaluations) else set()
    images, has_shots = start["test_images_per_task"], start.get("settings", {}).get("protocol", {}).get("shots")
    for index, (own, row) in enumerate(zip(tasks, top1, strict=True)):
        if index:
            own |= zip(("old", "new", "harmonic"), metrics.two_parts(row, images, index), strict=True)
        if index and has_shots:
            own |= zip(("base", "novel", "base_novel_harmonic"), metrics.two_parts(row, images, 1), strict=True)
    names = dict.fromkeys(name for own in reversed(tasks) for name in own)
    found = {f"avg_{name}": fmean(own[name] for own in tasks if name in own) for name in names if name not in partial}
    found |= {f"last_{name}": value for own in tasks[-1:] for name, value in own.items()}
    return {"step_scores": {name: [own.get(name) for own in tasks] for name in names}, "scores": found}
