"""BiC (Wu et al., 2019): a scale and a shift for each task's logits, fitted on held-out images."""

import numpy as np
import torch
from torch import Tensor, nn

from harness.benchmark.memory import first_of_each_class
from harness.methods import Batch, Losses, Phases, Stage, Task, TaskData
from harness.methods.distillation import Distilled
from harness.models.linear import grown_linear

HELD_OUT_SHARE = 0.1


class CorrectedLinear(nn.Module):
    linear: nn.Linear

    def __init__(self) -> None:
        super().__init__()
        self.corrections = nn.ParameterList()  # each task's (alpha, beta)
        self.sizes: list[int] = []

    def correct(self, logits: Tensor) -> Tensor:
        blocks = zip(logits.float().split(self.sizes, dim=1), self.corrections, strict=True)
        return torch.cat([pair[0] * block + pair[1] for block, pair in blocks], dim=1)

    def forward(self, features: Tensor) -> Tensor:
        return self.correct(self.linear(features))


class BiC(Distilled):
    recipe = "bic"
    late_keys = {}

    @property
    def head(self) -> CorrectedLinear:
        assert isinstance(self.model.classifier, CorrectedLinear)
        return self.model.classifier

    def grow_classifier(self, task: Task) -> None:
        if not task.index:
            self.model.classifier = CorrectedLinear()
        self.head.linear = grown_linear(self.head.linear if task.index else None, self.model.dim, task.seen_classes)
        self.head.corrections.append(nn.Parameter(torch.tensor([1.0, 0.0])))
        self.head.sizes = task.sizes

    def stages(self, task: Task, data: TaskData) -> Phases:
        count = max(1, int(HELD_OUT_SHARE * data.class_counts(data.memory).max())) if task.index else 0
        held_out = first_of_each_class(data.shuffled(data.samples, "held out"), data.labels, count)
        uncorrected = [self.model.newest, self.head.linear]
        yield self.main_stage(data.samples[~np.isin(data.samples, held_out)], uncorrected, by_class_share=True)
        if task.index:
            pair, schedule = self.head.corrections[-1], self.config.schedule("correct")
            yield Stage(
                "correct", held_out, [pair], self.correction_losses, schedule, teacher=nn.Sequential(*uncorrected)
            )

    def correction_losses(self, batch: Batch) -> Losses:
        return {"ce": batch.cross_entropy(self.head.correct(batch.teacher(batch.images)), batch.labels)}
