"""UCIR (Hou et al., 2019): a cosine classifier, a constraint on the features' direction, and a margin."""

import math

from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from harness.config import Config
from harness.methods import Batch, Losses, Method, MethodSettings, Phases, Stage, Survey, Task, TaskData
from harness.methods.distillation import unit_mean
from harness.models.backbones import build_extractor
from harness.models.cosine import CosineClassifier
from harness.models.expandable import ExpandableNetwork
from harness.models.network import frozen_copy
from harness.models.resnet import Block

MARGIN, RIVALS = 0.5, 2


def direction_loss(features: Tensor, teacher_features: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(features.float(), teacher_features)


def margin_terms(cosines: Tensor, labels: Tensor, old_classes: int) -> Tensor:
    """The hinge between each row's own class and its best-scoring new classes, averaged over those: [rows]."""
    rivals = cosines[:, old_classes:].topk(min(RIVALS, cosines.shape[1] - old_classes)).values
    return (MARGIN - cosines.gather(1, labels[:, None]) + rivals).relu().mean(1)


class CosineMethod(Method):
    """One extractor, whose features may be negative, under a cosine classifier whose old weights stay as they are."""

    model: ExpandableNetwork

    def __init__(self, config: Config, proxies: int = 1) -> None:
        super().__init__(config)
        self.model = ExpandableNetwork(build_extractor(config))
        self.model.classifier = CosineClassifier(self.model.dim, proxies)
        self.blocks = [part for part in self.model.modules() if isinstance(part, Block)]
        self.teacher: nn.Module | None = None

    @property
    def head(self) -> CosineClassifier:
        assert isinstance(self.model.classifier, CosineClassifier)
        return self.model.classifier

    def trained(self) -> list[nn.Module | nn.Parameter]:
        return [self.model.newest, self.head.weights[-1], self.head.scale]


class UCIRSettings(MethodSettings):
    lambda0: NonNegativeFloat = 5


class UCIR(CosineMethod):
    Settings = UCIRSettings
    recipe = "ucir"
    discards = ("teacher",)
    late_keys = {}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for block in self.blocks[-1:]:
            block.activation = nn.Identity()

    def expand(self, task: Task) -> None:
        self.teacher = frozen_copy(self.model.newest) if task.index else None
        self.head.add_task(task.new_classes)

    def stages(self, task: Task, data: TaskData) -> Phases:
        if task.index:
            yield Survey("imprint", data.new, self.model.features, unit_mean, self.head.imprint)
        weights = {"direction": self.settings.lambda0 * math.sqrt(task.old_classes / task.new_classes)}
        yield Stage(
            "train", data.samples, self.trained(), self.losses, self.schedule(), 1, weights, teacher=self.teacher
        )

    def losses(self, batch: Batch) -> Losses:
        features = self.model.newest(batch.images)
        cosines = self.head.similarity(features)
        losses = {"ce": batch.cross_entropy(self.head.scale * cosines, batch.labels)}
        if self.task.index:
            batch.chance["ce"] = math.log(self.task.seen_classes)  # fixed old weights cannot learn that they are rare
            losses["direction"] = direction_loss(features, batch.teacher(batch.images))
            margins = margin_terms(cosines, batch.labels, batch.old_classes)
            losses["margin"] = batch.global_mean(margins[batch.memory_rows])
        return losses
