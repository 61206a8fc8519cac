"""TagFex (Zheng et al., 2025): PyCIL's DER, guided by a self-supervised network that is used only in training."""

import math

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from harness.config import Config
from harness.config.schema import Share
from harness.methods import SECOND_TASK, Batch, Losses, Method, MethodSettings, Phases, Stage, Task, TaskData
from harness.methods.distillation import TEMPERATURE
from harness.methods.expansion import auxiliary_targets
from harness.models.backbones import build_resnet
from harness.models.expandable import ExpandableNetwork
from harness.models.linear import align_weights, grown_linear
from harness.models.merging import MergeAttention
from harness.models.network import freeze, frozen_copy
from sharding.errors import InputError

NEEDS_MAPS = "TagFex attends over a ResNet's last feature map."


class TagFexSettings(MethodSettings):
    aux_weight: NonNegativeFloat = 2
    contrast_weight: NonNegativeFloat = 1  # times the new classes' share
    prediction_weight: NonNegativeFloat = 2  # times the old classes' share
    merge_weight: NonNegativeFloat = 1
    transfer_weight: NonNegativeFloat = 1
    temperature: PositiveFloat = 0.2
    interpolation: Share = 0.95  # the last extractor's share in a new one's weights
    heads: PositiveInt = 8
    projector_hidden: PositiveInt = 2048
    projector_dim: PositiveInt = 1024


def info_nce(batch: Batch, queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """Each row's query should pick the key of its image's other view, among all ranks' keys but its own: [rows]."""
    columns = torch.arange(sum(batch.counts), device=queries.device)
    itself = batch.own(columns)[:, None] == columns
    with torch.autocast(queries.device.type, enabled=False):
        queries, keys = F.normalize(queries.float(), dim=1) / temperature, F.normalize(keys.float(), dim=1)
        similarity = queries @ batch.gather(keys).T
    positive = (queries * keys.roll(len(keys) // 2, 0)).sum(1)  # both views of an image are on one rank
    return similarity.masked_fill(itself, -1e30).logsumexp(1) - positive


class TagFex(Method):
    Settings = TagFexSettings
    recipe = "tagfex"
    discards = ("teacher", "heads.aux", "heads.attention", "heads.merge")
    late_keys = dict.fromkeys(["method.aux_weight", "method.interpolation", "train.frozen_precision"], SECOND_TASK)
    capturable = True
    model: ExpandableNetwork
    teacher: nn.Sequential | None  # the agnostic network and its projector, as the last task left them

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model = ExpandableNetwork(build_resnet(config, NEEDS_MAPS))
        self.agnostic = build_resnet(config, NEEDS_MAPS)
        dim, hidden = self.model.dim, self.settings.projector_hidden
        if dim % self.settings.heads:
            raise InputError(f"method.heads={self.settings.heads} should divide the extractor's {dim} features.")
        self.projector = nn.Sequential(
            grown_linear(None, dim, hidden), nn.ReLU(), grown_linear(None, hidden, self.settings.projector_dim)
        )
        self.heads, self.teacher = nn.ModuleDict(), None

    def expand(self, task: Task) -> None:
        model, dim = self.model, self.model.dim
        if not task.index:
            model.classifier = grown_linear(None, dim, task.seen_classes)
            return
        self.teacher = frozen_copy(nn.Sequential(self.agnostic, self.projector))
        self._add_extractor()
        model.classifier = grown_linear(model.classifier, model.total_dim, task.seen_classes)
        nn.init.zeros_(model.classifier.get_parameter("weight")[: task.old_classes, -dim:])
        if task.index == 1:
            self.heads["predictor"] = grown_linear(None, dim, dim)
        self.heads["aux"] = grown_linear(None, dim, task.new_classes + 1)
        self.heads["attention"] = MergeAttention(dim, self.settings.heads)
        self.heads["merge"] = grown_linear(None, dim, task.new_classes)

    @torch.no_grad()
    def _add_extractor(self) -> None:
        """Its weights lie between the last one's and the agnostic network's, and its statistics start afresh."""
        self.model.add_extractor()
        for own, agnostic in zip(self.model.newest.parameters(), self.agnostic.parameters(), strict=True):
            own.lerp_(agnostic, 1 - self.settings.interpolation)
        for layer in self.model.newest.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.reset_running_stats()

    def stages(self, task: Task, data: TaskData) -> Phases:
        model, settings, old_share = self.model, self.settings, task.old_classes / task.seen_classes
        yield Stage(
            "train",
            data.samples,
            [model.newest, model.classifier, self.agnostic, self.projector, self.heads],
            self.losses,
            self.schedule(),
            views=2,
            weights={
                "contrast": settings.contrast_weight * (1 - old_share),
                "prediction": settings.prediction_weight * old_share,
            },
            frozen=model.frozen_extractors(),
            teacher=self.teacher,
            capturable=self.capturable,
        )
        freeze(model.newest)
        if task.index:
            align_weights(model.classifier.get_parameter("weight"), task.old_classes)

    def losses(self, batch: Batch) -> Losses:
        new_map = self.model.newest.maps(batch.images)[-1]  # type: ignore[operator]
        agnostic_map = self.agnostic.maps(batch.images)[-1]
        new, agnostic, temperature = new_map.mean((2, 3)), agnostic_map.mean((2, 3)), self.settings.temperature
        logits = self.model.classifier(new if batch.frozen is None else torch.cat([batch.frozen, new], dim=1))
        ce, projected = batch.cross_entropy(logits, batch.labels), self.projector(agnostic)
        losses = {"ce": ce, "contrast": info_nce(batch, projected, projected, temperature)}
        batch.chance["contrast"] = math.log(sum(batch.counts) - 1)
        if self.teacher is None:
            return losses

        targets = auxiliary_targets(batch.labels, batch.old_classes)
        losses["aux"] = batch.cross_entropy(self.heads["aux"](new), targets)
        predicted = self.teacher[1](self.heads["predictor"](agnostic))
        losses["prediction"] = info_nce(batch, predicted, batch.teacher(batch.images), temperature)
        merged = self.heads["merge"](self.heads["attention"](new_map, agnostic_map.detach()))
        return losses | self.merge_losses(batch, merged, logits[:, batch.old_classes :], ce)

    def merge_losses(self, batch: Batch, merged: Tensor, new_logits: Tensor, ce: Tensor) -> Losses:
        """The merge head's cross-entropy, and what it teaches the classifier in the steps when its own is the lower.

        Both are means over all ranks' rows of new classes, and 0 if there are none.
        """
        new_rows = (batch.all_labels >= batch.old_classes).sum().clamp(min=1)
        row_weights = batch.is_new.float() * len(batch.all_labels) / new_rows
        targets = (batch.labels - batch.old_classes).clamp(min=0)
        merge = batch.cross_entropy(merged, targets) * row_weights
        is_better = batch.global_sum((merge - ce).detach()) < 0
        student, teacher = ((logits.float() / TEMPERATURE).log_softmax(1) for logits in (new_logits, merged.detach()))
        transfer = F.kl_div(student, teacher, reduction="none", log_target=True).sum(1)
        return {"merge": merge, "transfer": transfer * row_weights * is_better}
