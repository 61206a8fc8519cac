"""Distillation from the previous model, and the two baselines that are little more: iCaRL and WA."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.methods import Batch, Herd, Losses, Phases, Stage, Survey, Task, TaskData
from harness.methods.replay import Replay
from harness.models.backbones import build_extractor
from harness.models.expandable import ExpandableNetwork
from harness.models.linear import align_weights, grown_linear
from harness.models.network import frozen_copy
from sharding.plan import Ids

TEMPERATURE = 2


def distillation(logits: Tensor, teacher_logits: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Cross-entropy with the teacher over its classes, both softened, with no T² factor: [rows]."""
    targets = (teacher_logits.float() / TEMPERATURE).softmax(1)
    if class_weights is not None:
        targets = F.normalize(targets * class_weights, p=1, dim=1)
    return -(targets * (logits[:, : targets.shape[1]].float() / TEMPERATURE).log_softmax(1)).sum(1)


class Distilled(Replay):
    """Replay, with the previous task's model as a teacher."""

    teacher: nn.Module | None
    discards = ("teacher",)

    def expand(self, task: Task) -> None:
        self.teacher = frozen_copy(nn.Sequential(self.model.newest, self.model.classifier)) if task.index else None
        self.grow_classifier(task)

    def grow_classifier(self, task: Task) -> None:
        super().expand(task)

    def main_stage(self, samples: Ids, trains: list[nn.Module], by_class_share: bool) -> Stage:
        old_share = self.task.old_classes / self.task.seen_classes
        weights = {"ce": 1 - old_share, "kd": old_share} if by_class_share else {}
        return Stage("train", samples, trains, self.losses, self.schedule(), weights=weights, teacher=self.teacher)

    def losses(self, batch: Batch) -> Losses:
        logits = self.model.classifier(self.model.newest(batch.images))
        losses = {"ce": batch.cross_entropy(logits, batch.labels)}
        return losses | ({"kd": distillation(logits, batch.teacher(batch.images))} if self.task.index else {})


class WA(Distilled):
    """Weight aligning (Zhao et al., 2020). A row's norm tells the size of its logits only if no weight is negative."""

    recipe = "wa"
    late_keys = {}
    clamps: ClassVar[bool] = True

    def grow_classifier(self, task: Task) -> None:
        old = self.model.classifier if task.index else None
        self.model.classifier = grown_linear(old, self.model.dim, task.seen_classes, bias=not self.clamps)

    def stages(self, task: Task, data: TaskData) -> Phases:
        stage = self.main_stage(data.samples, [self.model], by_class_share=True)
        weight = self.model.classifier.get_parameter("weight")
        stage.non_negative = [weight] if self.clamps else []
        yield stage
        if task.index:
            align_weights(weight, task.old_classes)


class PyCILWA(WA):
    """As PyCIL has it, with a bias and no clamping. Aligning then changes little."""

    recipe = "wa-pycil"
    late_keys = {}
    clamps = False


def unit_mean(features: Tensor) -> Tensor:
    """The renormalised mean of unit features: [n, d] -> [d]."""
    return F.normalize(F.normalize(features, dim=1).mean(0), dim=0)


class NearestMeanNetwork(ExpandableNetwork):
    means: Tensor
    gives_logits = False

    def classify(self, features: Tensor) -> Tensor:
        """Among unit vectors, the nearest has the largest dot product. They lie too close together for bf16."""
        with torch.autocast(features.device.type, enabled=False):
            return F.normalize(features.float(), dim=1) @ self.means.T


class ICaRL(Distilled):
    """iCaRL (Rebuffi et al., 2017): it predicts the class whose exemplars' mean is nearest."""

    recipe = "icarl"
    late_keys = {}
    model: NearestMeanNetwork

    def network(self) -> NearestMeanNetwork:
        return NearestMeanNetwork(build_extractor(self.config))

    def expand(self, task: Task) -> None:
        super().expand(task)
        self.model.register_buffer("means", torch.zeros(task.seen_classes, self.model.dim))

    def stages(self, task: Task, data: TaskData) -> Phases:
        yield self.main_stage(data.samples, [self.model], by_class_share=False)
        yield Herd()
        assert data.next_memory is not None
        yield Survey("class_means", data.next_memory, self.model.features, unit_mean, self.model.means.copy_)

    def scores(self, images: Tensor, frozen: Tensor | None) -> dict[str, Tensor]:
        features = self.model.features(images)
        return {"accuracy": self.model.classify(features), "classifier": self.model.classifier(features)}
