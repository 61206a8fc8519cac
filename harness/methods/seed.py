"""SEED (Rypeść et al., 2024): no exemplars. Each task trains only the expert that best separates its classes."""

from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from harness.config import Config
from harness.config.schema import ADDED
from harness.methods import Batch, Losses, Method, MethodSettings, Phases, Stage, Survey, Task, TaskData
from harness.models.backbones import build_extractor
from harness.models.gaussians import GaussianNetwork, fit_gaussians, mean_pairwise_kl
from harness.models.network import trainable_copy
from harness.models.resnet import Block, ResNet


class SEEDSettings(MethodSettings):
    experts: PositiveInt = 5
    features: PositiveInt = 64  # a wider extractor gets a linear bottleneck, or its covariances would be too large
    shrinkage: Annotated[float, Field(gt=0, le=1)] = 1e-4
    retention: Annotated[float, Field(ge=0, le=1)] = 0.99
    last_relus: Annotated[bool, ADDED] = True  # after the blocks of a ResNet's last stage. Gaussians fit better without


class SEED(Method):
    Settings = SEEDSettings
    recipe = "seed"
    discards = ("teacher", "head")
    late_keys = {}
    uses_memory = False
    model: GaussianNetwork
    chosen: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        extractor = build_extractor(config)
        if isinstance(extractor, ResNet) and not self.settings.last_relus:
            for block in (part for part in extractor.stages[-1].children() if isinstance(part, Block)):
                block.activation = nn.Identity()
        dim = min(extractor.dim, self.settings.features)
        bottleneck = [nn.Linear(extractor.dim, dim)] if dim < extractor.dim else []
        self.model = GaussianNetwork(nn.Sequential(extractor, *bottleneck), dim)

    def expand(self, task: Task) -> None:
        experts = self.model.experts
        self.retunes = task.index >= self.settings.experts
        if task.index and not self.retunes:
            experts.append(trainable_copy(experts[0]))
        self.teacher = trainable_copy(experts[0]) if self.retunes else None  # `choose` fills it
        self.head = nn.Linear(self.model.dim, task.new_classes)
        self.register_buffer("chosen", torch.tensor(len(experts) - 1))
        self.model.add_task(task.new_classes)

    def stages(self, task: Task, data: TaskData) -> Phases:
        if self.retunes:
            yield Survey("choose", data.new, self.model.features, self.fit, self.choose)
        expert, retention = self.model.experts[int(self.chosen)], self.settings.retention

        def losses(batch: Batch) -> Losses:
            features = expert(batch.images)
            ce = batch.cross_entropy(self.head(features), batch.labels - batch.old_classes)
            if not self.retunes:
                return {"ce": ce}
            return {"ce": ce, "mse": (features - batch.teacher(batch.images)).square().mean(1)}

        yield Stage(
            "retune" if self.retunes else "train",
            data.new,
            [expert, self.head],
            losses,
            self.config.schedule("retune") if self.retunes else self.schedule(),
            weights={"ce": 1 - retention, "mse": retention} if self.retunes else {},
            teacher=self.teacher,
            fixed_statistics=self.retunes,
        )
        yield Survey("gaussians", data.new, self.model.features, self.fit, self.model.gaussians(task.index).copy_)

    def fit(self, features: Tensor) -> Tensor:
        return fit_gaussians(features.unflatten(1, (-1, self.model.dim)), self.settings.shrinkage)

    def choose(self, gaussians: Tensor) -> None:
        assert self.teacher is not None
        best = max(range(gaussians.shape[1]), key=lambda expert: mean_pairwise_kl(gaussians[:, expert]))
        self.chosen.fill_(best)
        self.teacher.load_state_dict(self.model.experts[best].state_dict())

    def measurements(self) -> dict[str, Any]:
        return {"expert": int(self.chosen)}
