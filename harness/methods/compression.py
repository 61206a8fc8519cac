"""FOSTER's compression, which BEEF-Compress shares: a two-extractor model teaches a student with one."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from harness.methods import Batch, Losses, Method, Stage, Task, TaskData
from harness.methods.distillation import distillation
from harness.models.expandable import ExpandableNetwork
from harness.models.linear import grown_linear
from harness.models.network import trainable_copy


def class_weights(counts: NDArray, beta: float) -> NDArray[np.float32]:
    """The inverse of each class's effective number of images, scaled to a mean of 1."""
    weights = (1 - beta) / (1 - beta ** counts.astype(np.float64))
    return (weights / weights.mean()).astype(np.float32)


class Compressing(Method):
    """Each task starts from the last one's student. The larger model is the one that is scored, herded and saved."""

    model: ExpandableNetwork
    student: ExpandableNetwork

    def start_from_student(self, task: Task) -> None:
        """From the second task on: make the student the model, and a copy of it with more classes the next student."""
        if task.index > 1:
            self.model = self.student
        self.student = trainable_copy(self.model)
        self.student.classifier = grown_linear(self.model.classifier, self.model.dim, task.seen_classes)

    def compression(self, data: TaskData) -> Stage:
        weights = class_weights(data.class_counts(data.samples), self.settings.beta2)

        def losses(batch: Batch) -> Losses:
            student, teacher = self.student(batch.images), self.model(batch.images, batch.frozen)
            return {"kd": distillation(student, teacher, batch.tensor(weights))}

        schedule, frozen = self.config.schedule("compress"), self.model.frozen_extractors()
        return Stage("compress", data.samples, [self.student], losses, schedule, frozen=frozen)

    def kept_state(self) -> dict[str, Tensor]:
        return self.student.state_dict(keep_vars=True) if self.task.index else super().kept_state()

    def scores(self, images: Tensor, frozen: Tensor | None) -> dict[str, Tensor]:
        logits = self.model(images, frozen)
        return {"accuracy": logits, "student": self.student(images) if self.task.index else logits}
