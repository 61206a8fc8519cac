"""The losses that teach a new module to differ from the old ones. DER, DyTox and MCG all take them from here."""

import math

import torch
from pydantic import NonNegativeFloat, PositiveFloat, conint
from torch import Tensor, nn

from harness.losses import Contrast
from harness.methods import Batch, Losses, Method, MethodSettings, Task

PROJECTION_DIM = 128


class ExpansionSettings(MethodSettings):
    aux: bool = False
    lambda1: NonNegativeFloat = 0
    lambda2: NonNegativeFloat = 0
    temperature: PositiveFloat = 0.1
    ce_views: conint(ge=1, le=2) = 1  # type: ignore[valid-type]

    @property
    def contrastive(self) -> bool:
        return self.lambda1 > 0 or self.lambda2 > 0

    @property
    def views(self) -> int:
        return 2 if self.contrastive else self.ce_views

    @property
    def cec_weight(self) -> float:
        return self.lambda1

    @property
    def cfc_weight(self) -> float:
        return self.lambda2


def auxiliary_targets(labels: Tensor, old_classes: int) -> Tensor:
    """0 for every old class, and 1, 2, ... for the new ones."""
    return (labels - old_classes + 1).clamp(min=0)


class Expansion(Method):
    """A method that adds one feature vector per task."""

    Settings = ExpansionSettings
    discards = ("heads", "teacher")
    heads: nn.ModuleDict  # trained in the main stage, and not used at test time

    def new_heads(self, task: Task, dim: int) -> None:
        self.heads = nn.ModuleDict()
        if self.settings.aux and task.index:
            self.heads["aux"] = self.auxiliary_head(dim, task.new_classes + 1)
        if self.settings.lambda1 or (self.settings.lambda2 and task.index):
            self.heads["projector"] = nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, PROJECTION_DIM))

    def auxiliary_head(self, dim: int, outputs: int) -> nn.Module:
        raise NotImplementedError

    def auxiliary_loss(self, batch: Batch, logits: Tensor) -> Tensor:
        targets = auxiliary_targets(batch.labels[: len(logits)], batch.old_classes)
        return batch.cross_entropy(logits, targets)

    def feature_losses(self, batch: Batch, new: Tensor, old: Tensor | None) -> Losses:
        """Losses on the new module's features [rows, d] and the old ones' [rows, k * d]. Override this to add one."""
        settings, losses = self.settings, {}
        if "aux" in self.heads:
            logits = self.heads["aux"](new[batch.first_views(settings.ce_views)])
            losses["aux"] = batch.mean(self.auxiliary_loss(batch, logits), settings.ce_views)
        if "projector" not in self.heads:
            return losses

        projector, rows = self.heads["projector"], sum(batch.counts)
        contrast = Contrast(projector(new), batch.all_labels, batch.counts, settings.temperature)
        if settings.lambda1:
            losses["cec"] = contrast.cec()
            batch.chance["cec"] = math.log(rows - 1)
        if settings.lambda2 and old is not None:
            losses["cfc"] = self._cross_feature_loss(batch, contrast, old.detach().unflatten(1, (-1, new.shape[1])))
        return losses

    def _cross_feature_loss(self, batch: Batch, contrast: Contrast, old: Tensor) -> Tensor:
        """CFC against the old features [rows, k, d] of the memory's rows."""
        projector, rows, modules = self.heads["projector"], sum(batch.counts), old.shape[1]
        if batch.recording:  # every row is projected, and the new ones are masked, so that no shape changes
            remembered = batch.all_labels < batch.old_classes
            counts, counted = batch.counts, remembered[:, None].expand(-1, modules).flatten()
            memory = remembered.sum()
        else:
            old, counts, counted = old[batch.memory_rows], batch.memory_counts, None
            memory = torch.tensor(sum(counts))
        batch.chance["cfc"] = (1 - memory / rows) * (rows - 1 + modules * memory).log()
        terms = contrast.cfc(batch.is_new, projector(old.flatten(0, 1)), [modules * count for count in counts], counted)
        anchors = (rows - memory).clamp(min=1)
        batch.logged["cfc_old_share"] = (contrast.old_share * batch.is_new).sum() * len(counts) / anchors
        return terms
