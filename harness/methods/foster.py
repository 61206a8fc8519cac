"""FOSTER (Wang et al., 2022): boost the model with a second extractor, then compress the two into one."""

import functools
from typing import Annotated

import torch
from numpy.typing import NDArray
from pydantic import Field

from harness.methods import Batch, Losses, MethodSettings, Phases, Stage, Task, TaskData
from harness.methods.compression import Compressing, class_weights
from harness.methods.distillation import distillation
from harness.methods.replay import Replay
from harness.models.linear import grown_linear
from harness.models.network import freeze

Beta = Annotated[float, Field(ge=0, lt=1)]


class FOSTERSettings(MethodSettings):
    beta1: Beta = 0.96
    beta1_step: Beta = 0  # its fall with each further task
    beta2: Beta = 0.97


class FOSTER(Compressing, Replay):
    Settings = FOSTERSettings
    recipe = "foster"
    late_keys = {}

    def expand(self, task: Task) -> None:
        if not task.index:
            return super().expand(task)
        self.start_from_student(task)
        model = self.model
        self.old_classifier = model.classifier
        model.add_extractor()
        model.classifier = grown_linear(self.old_classifier, model.total_dim, task.seen_classes)
        self.new_classifier = grown_linear(None, model.dim, task.seen_classes)

    def stages(self, task: Task, data: TaskData) -> Phases:
        if not task.index:
            yield from super().stages(task, data)
            return
        model, beta = self.model, max(0, self.settings.beta1 - self.settings.beta1_step * (task.index - 1))
        losses = functools.partial(self.boosting_losses, weights=class_weights(data.class_counts(data.samples), beta))
        trains = [model.newest, model.classifier, self.new_classifier]
        yield Stage("train", data.samples, trains, losses, self.schedule(), frozen=model.frozen_extractors())
        freeze(model.newest)
        yield self.compression(data)

    def boosting_losses(self, batch: Batch, weights: NDArray) -> Losses:
        assert batch.frozen is not None
        new = self.model.newest(batch.images)
        logits = self.model.classifier(torch.cat([batch.frozen, new], dim=1))
        return {
            "ce": batch.cross_entropy(logits / batch.tensor(weights), batch.labels),
            "new_ce": batch.cross_entropy(self.new_classifier(new), batch.labels),
            "kd": distillation(logits, self.old_classifier(batch.frozen)),
        }
