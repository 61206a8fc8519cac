"""MEMO (Zhou et al., 2023): PyCIL's DER, except that a task adds only the network's last stage."""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import nn

from harness.config import Config
from harness.config.schema import ADDED
from harness.methods import SECOND_TASK, Batch, Losses, Phases, Stage, Task, TaskData
from harness.methods.expansion import Expansion, ExpansionSettings
from harness.models.branched import BranchedNetwork, build_branched
from harness.models.linear import align_weights, grown_linear
from harness.models.network import freeze


class MEMOSettings(ExpansionSettings):
    aux_weight: NonNegativeFloat = 1
    train_trunk: bool = True  # after the first task
    align: Annotated[bool, ADDED] = True


class MEMO(Expansion):
    Settings = MEMOSettings
    recipe = "memo"
    late_keys = dict.fromkeys(["method.lambda2", "method.aux_weight", "method.train_trunk"], SECOND_TASK)
    capturable = True
    model: BranchedNetwork

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model = BranchedNetwork(build_branched(config))

    def auxiliary_head(self, dim: int, outputs: int) -> nn.Module:
        return grown_linear(None, dim, outputs)

    def expand(self, task: Task) -> None:
        model = self.model
        if task.index:
            model.extractor.add_branch()
            if not self.settings.train_trunk:
                freeze(model.extractor.trunk)
        old = model.classifier if task.index else None
        model.classifier = grown_linear(old, model.dim * (task.index + 1), task.seen_classes)
        self.new_heads(task, model.dim)

    def stages(self, task: Task, data: TaskData) -> Phases:
        trains, views = [self.model, self.heads], self.settings.views
        yield Stage("train", data.samples, trains, self.losses, self.schedule(), views, capturable=self.capturable)
        if task.index and self.settings.align:
            align_weights(self.model.classifier.get_parameter("weight"), task.old_classes)

    def losses(self, batch: Batch) -> Losses:
        features, dim, views = self.model.features(batch.images), self.model.dim, self.settings.ce_views
        rows = batch.first_views(views)
        ce = batch.cross_entropy(self.model.classifier(features[rows]), batch.labels[rows])
        old = features[:, :-dim] if self.task.index else None
        return {"ce": batch.mean(ce, views), **self.feature_losses(batch, features[:, -dim:], old)}
