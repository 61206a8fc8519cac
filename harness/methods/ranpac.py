"""RanPAC (McDonnell et al., 2023): ridge regression on a random projection of fixed features."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from harness.methods import Task
from harness.methods.simplecil import SimpleCIL, SimpleCILSettings
from harness.models.ridge import ROWS, RidgeClassifier, RidgeSums, best_penalty

SEARCHED_IMAGES = 5000  # of a task, for choosing the penalty. The time grows with their cube


class RanPACSettings(SimpleCILSettings):
    features: Annotated[int, Field(ge=0, le=20_000)] = 10_000


class RanPAC(SimpleCIL):
    Settings = RanPACSettings
    recipe = "ranpac"
    late_keys = {}
    penalty: Tensor

    def classifier(self) -> nn.Module:
        self.sums = RidgeSums(self.settings.features or self.model.dim)
        self.register_buffer("penalty", torch.zeros((), dtype=torch.double))
        return RidgeClassifier(self.model.dim, self.settings.features)

    def grow(self, task: Task) -> None:
        ridge: Any = self.model.classifier
        ridge.weight, self.sums.targets = (
            F.pad(old, (0, task.new_classes)) for old in (ridge.weight, self.sums.targets)
        )

    def fit(self, features: Tensor, labels: Tensor) -> None:
        ridge: Any = self.model.classifier
        self.penalty.fill_(best_penalty(ridge.project(features[:SEARCHED_IMAGES]), labels[:SEARCHED_IMAGES]))
        for rows, own in zip(features.split(ROWS), labels.split(ROWS), strict=True):
            self.sums.add(ridge.project(rows), own)
        ridge.weight.copy_(self.sums.solve(float(self.penalty)))

    def measurements(self) -> dict[str, Any]:
        return {"penalty": float(self.penalty)}
