"""PASS (Zhu et al., 2021): no exemplars. Noisy class means stand in for the old classes, and rotations add classes."""

import math

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from harness.config import Config
from harness.methods import Batch, Losses, Method, MethodSettings, Phases, Stage, Survey, Task, TaskData
from harness.models.backbones import build_extractor
from harness.models.expandable import ExpandableNetwork
from harness.models.linear import grown_linear
from harness.models.network import frozen_copy

TURNS = 4


class UprightNetwork(ExpandableNetwork):
    """Its classifier has an output for each quarter turn of each class. The upright ones are the scores."""

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier(features)[:, ::TURNS]


class PASSSettings(MethodSettings):
    temperature: PositiveFloat = 0.1
    drift_weight: NonNegativeFloat = 10
    means_weight: NonNegativeFloat = 10


class PASS(Method):
    Settings = PASSSettings
    recipe = "pass"
    discards = ("teacher",)
    late_keys = {}
    uses_memory = False
    model: UprightNetwork
    moments: Tensor  # [classes, d + 1]: the mean feature, then the variance, averaged over the dimensions

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model = UprightNetwork(build_extractor(config))
        self.register_buffer("moments", torch.zeros(0, self.model.dim + 1))

    def expand(self, task: Task) -> None:
        self.teacher = frozen_copy(self.model.newest) if task.index else None
        old = self.model.classifier if task.index else None
        self.model.classifier = grown_linear(old, self.model.dim, TURNS * task.seen_classes)
        self.moments = F.pad(self.moments, (0, 0, 0, task.new_classes))

    def stages(self, task: Task, data: TaskData) -> Phases:
        yield Stage("train", data.new, [self.model], self.losses, self.schedule(), teacher=self.teacher, passes=TURNS)
        yield Survey("means", data.new, self.model.features, self.summarise, self.remember)

    def losses(self, batch: Batch) -> Losses:
        images = torch.cat([batch.images.rot90(turn, (2, 3)) for turn in range(TURNS)])
        targets = torch.cat([TURNS * batch.labels + turn for turn in range(TURNS)])
        features = self.model.features(images)
        losses = {"ce": batch.mean(batch.cross_entropy(self.logits(features), targets)) / TURNS}
        batch.chance["ce"] = math.log(TURNS * self.task.new_classes)
        if self.teacher is None:
            return losses
        # One norm over the whole batch. Its root has no gradient at zero, where a network without BatchNorm starts.
        squares = batch.global_sum((features.float() - batch.teacher(images)).square().sum(1))
        return losses | {"drift": squares.clamp(min=1e-12).sqrt(), "means": self.loss_of_noisy_means(batch)}

    def logits(self, features: Tensor) -> Tensor:
        return self.model.classifier(features).float() / self.settings.temperature

    def loss_of_noisy_means(self, batch: Batch) -> Tensor:
        """An old class gets about as many draws as a new one has images in a batch. All ranks draw the same."""
        old, random = self.moments[: batch.old_classes], batch.generator("means")
        count = self.schedule().batch_size * max(1, len(old) // self.task.new_classes)
        labels = batch.tensor(random.randint(len(old), size=count))
        noise = batch.tensor(random.standard_normal((count, self.model.dim))).type_as(old)
        return F.cross_entropy(self.logits(old[labels, :-1] + noise * old[:, -1].mean().sqrt()), TURNS * labels)

    def summarise(self, features: Tensor) -> Tensor:
        variance = features.var(0, correction=min(1, len(features) - 1)).mean()
        return torch.cat([features.mean(0), variance[None]])

    def remember(self, moments: Tensor) -> None:
        self.moments[self.task.old_classes :] = moments
