"""Metrics of an accuracy matrix: `matrix[i][j]` is the percentage right on task j's images after task i."""

from collections.abc import Mapping, Sequence
from statistics import fmean, harmonic_mean

import numpy as np
from numpy.typing import NDArray

Matrix = Sequence[Sequence[float]]
Counts = NDArray[np.int64]  # by class
LEAST_OF_MIDDLE, LEAST_OF_HEAD = 20, 101  # training images of a class


def step_accuracy(matrix: Matrix, images_per_task: Sequence[int]) -> list[float]:
    """Accuracy over all images seen so far. Tasks differ in size, so it is not the mean of a row."""
    return [fmean(row, images_per_task[: len(row)]) for row in matrix]


def backward_transfer(matrix: Matrix) -> float | None:
    """Eq. 7 as printed: the inner mean includes j = i."""
    steps = [fmean(accuracy - matrix[j][j] for j, accuracy in enumerate(row)) for row in matrix[1:]]
    return fmean(steps) if steps else None


def forward_transfer(matrix: Matrix, scratch: Sequence[float | None]) -> float | None:
    """Eq. 6. `scratch[i]` is task i's accuracy for a network trained from scratch on that step's data."""
    gains = [matrix[i][i] - reference for i, reference in enumerate(scratch) if i and reference is not None]
    return fmean(gains) if gains else None


def forgetting(matrix: Matrix) -> float | None:
    """The mean over old tasks of the best accuracy before the last step, less the final one."""
    drops = [max(row[j] for row in matrix[j:-1]) - matrix[-1][j] for j in range(len(matrix) - 1)]
    return fmean(drops) if drops else None


def two_parts(row: Sequence[float], images: Sequence[int], first: int) -> tuple[float, float, float]:
    """The accuracy on a row's `first` tasks, that on the others, and their harmonic mean."""
    early, late = fmean(row[:first], images[:first]), fmean(row[first:], images[first : len(row)])
    return early, late, float(harmonic_mean([early, late]))


def class_scores(right: Mapping[str, Counts], scored: Counts, trained: Counts | None) -> dict[str, float]:
    """Percentages from each class's numbers of images. With those `trained` on, also of head, middle and tail."""
    found = {name: 100 * int(counts.sum()) / int(scored.sum()) for name, counts in right.items() if name != "accuracy"}
    if trained is not None:
        groups = np.digitize(trained, (LEAST_OF_MIDDLE, LEAST_OF_HEAD))
        for group, name in enumerate(("tail", "middle", "head")):
            if total := int(scored[groups == group].sum()):
                found[name] = 100 * int(right["accuracy"][groups == group].sum()) / total
    return found
