"""EASE (Zhou et al., 2024): an adapter for each task, and prototypes in the features of all of them."""

import math
from typing import Self

from pydantic import NonNegativeFloat, model_validator
from torch import Tensor

from harness.config import Config
from harness.losses import Contrast
from harness.methods import SECOND_TASK, Batch, Features, Losses, Phases, Stage, Task, TaskData
from harness.methods.adapters import AdapterSettings, add_adapter, new_class_loss, newest_features
from harness.methods.expansion import Expansion, ExpansionSettings
from harness.models.backbones import fixed_backbone
from harness.models.fixed import FixedNetwork, SubspacePrototypes
from harness.models.network import freeze


class EASESettings(ExpansionSettings, AdapterSettings):
    alpha: NonNegativeFloat = 0.1

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.aux:
            raise ValueError("The auxiliary loss needs a memory, which EASE does not keep. Leave out method.aux")
        return self


class EASE(Expansion):
    Settings = EASESettings
    recipe = "ease"
    late_keys = {"method.lambda2": SECOND_TASK}
    uses_memory = False
    model: FixedNetwork

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model = FixedNetwork(fixed_backbone(config), plain=False)
        self.model.classifier = SubspacePrototypes(self.model.dim, self.settings.alpha)

    @property
    def prototypes(self) -> SubspacePrototypes:
        assert isinstance(self.model.classifier, SubspacePrototypes)
        return self.model.classifier

    def expand(self, task: Task) -> None:
        if task.index:
            freeze(self.model.adapted[-1])
        self.new_heads(task, self.model.dim)
        self.heads["cosine"] = add_adapter(self.model, self.config, self.settings, task.new_classes)
        self.prototypes.add_task(task.new_classes)

    def stages(self, task: Task, data: TaskData) -> Phases:
        newest = self.model.adapted[-1]
        yield Stage("train", data.new, [newest, self.heads], self.losses, self.schedule(), views=self.settings.views)
        freeze(newest)
        yield Features("prototypes", data.new, self.model.extractors, self.prototypes.remember)

    def losses(self, batch: Batch) -> Losses:
        new, views = newest_features(self.model, batch), self.settings.ce_views
        ce = new_class_loss(batch, self.heads["cosine"](new[batch.first_views(views)]))
        old = self.prototypes.means[: batch.old_classes, : -self.model.dim] if batch.old_classes else None
        return {"ce": batch.mean(ce, views), **self.feature_losses(batch, new, old)}

    def _cross_feature_loss(self, batch: Batch, contrast: Contrast, old: Tensor) -> Tensor:
        """There is no memory, so the old classes' prototypes [classes, old adapters, d] stand in for its features."""
        negatives, counts = batch.share(old.flatten(0, 1))
        batch.chance["cfc"] = math.log(sum(batch.counts) - 1 + sum(counts))
        return contrast.cfc(batch.is_new, self.heads["projector"](negatives), counts)
