"""PODNet (Douillard et al., 2020): distillation of pooled feature maps, and several proxies for each class."""

import math
from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from harness.benchmark.memory import herd
from harness.config import Config
from harness.methods import Batch, Herd, Losses, MethodSettings, Phases, Stage, Survey, Task, TaskData
from harness.methods.ucir import CosineMethod, direction_loss
from harness.models.network import frozen_copy
from harness.models.resnet import ResNet
from sharding.errors import InputError

PROXIES, LLOYD_STEPS = 10, 20


class PODNetSettings(MethodSettings):
    lambda_spatial: NonNegativeFloat = 3
    lambda_flat: NonNegativeFloat = 1


def pooled(feature_map: Tensor) -> Tensor:
    """[n, c, h, w] -> the unit vector of its squares summed along the width, and along the height."""
    squares = feature_map.float().square()
    return F.normalize(torch.cat([squares.sum(3).flatten(1), squares.sum(2).flatten(1)], dim=1), dim=1)


def spatial_loss(student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor:
    return torch.stack([(own - old).norm(dim=1) for own, old in zip(student, teacher, strict=True)]).mean(0)


def nca_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """As released: -q_y + log(1 + the sum of exp q_c over the other classes), q being the logits less their maximum."""
    q = logits - logits.amax(1, keepdim=True)
    return q.scatter(1, labels[:, None], 0.0).logsumexp(1) - q.gather(1, labels[:, None])[:, 0]


def cluster_centres(features: Tensor) -> Tensor:
    """k-means on one class's unit features, started from its herded exemplars: [PROXIES, d]."""
    unit, order = F.normalize(features, dim=1), herd([features], PROXIES)[0]
    centres = unit[(order * PROXIES)[:PROXIES]]
    for _ in range(LLOYD_STEPS):
        members = F.one_hot(torch.cdist(unit, centres).argmin(1), PROXIES).T.float()
        sizes = members.sum(1, keepdim=True)
        centres = torch.where(sizes > 0, members @ unit / sizes.clamp(min=1), centres)
    return centres


def outputs(extractor: ResNet, images: Tensor) -> list[Tensor]:
    """The features, then each stage's pooled map."""
    maps = extractor.maps(images)
    return [maps[-1].mean((2, 3)).float(), *map(pooled, maps)]


class Outputs(nn.ModuleList):
    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(outputs(self[0], images), dim=1)  # type: ignore[arg-type]


class PODNet(CosineMethod):
    Settings = PODNetSettings
    recipe = "podnet"
    discards = ("teacher",)
    cross_entropies = ("nca",)
    late_keys = {}

    def __init__(self, config: Config) -> None:
        super().__init__(config, PROXIES)
        if not isinstance(self.model.newest, ResNet):
            raise InputError("PODNet needs each stage's feature map. Use model.backbone=resnet or resnet32.")
        for block in self.blocks:
            block.activation = nn.Identity()

    def expand(self, task: Task) -> None:
        self.teacher = frozen_copy(Outputs([self.model.newest])) if task.index else None
        self.head.add_task(task.new_classes)

    def stages(self, task: Task, data: TaskData) -> Phases:
        if task.index:
            yield Survey("imprint", data.new, self.model.features, cluster_centres, self.head.imprint)
        factor = math.sqrt(task.seen_classes / task.new_classes)
        weights = {"spatial": factor * self.settings.lambda_spatial, "flat": factor * self.settings.lambda_flat}
        yield Stage(
            "train", data.samples, self.trained(), self.losses, self.schedule(), 1, weights, teacher=self.teacher
        )
        yield Herd()
        if task.index:
            assert data.next_memory is not None
            schedule, extractor = self.config.schedule("finetune"), self.model.newest
            yield Stage("finetune", data.next_memory, [self.head], self.finetune_losses, schedule, teacher=extractor)

    def losses(self, batch: Batch) -> Losses:
        own = outputs(self.model.newest, batch.images)  # type: ignore[arg-type]
        losses = {"nca": nca_loss(self.head(own[0]), batch.labels)}
        if self.task.index:
            old = batch.teacher(batch.images).split([part.shape[1] for part in own], dim=1)
            losses |= {"spatial": spatial_loss(own[1:], old[1:]), "flat": direction_loss(own[0], old[0])}
        return losses

    def finetune_losses(self, batch: Batch) -> Losses:
        return {"nca": nca_loss(self.head(batch.teacher(batch.images)), batch.labels)}
