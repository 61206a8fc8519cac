"""DER (Yan et al., 2021) without pruning. The paper's method is DER with CEC, CFC and feature adjustment."""

from typing import Annotated, Any, Self

import torch
from pydantic import Field, PositiveFloat, ValidationInfo, field_validator, model_validator
from torch import Tensor, nn

from harness.config import Config
from harness.config.schema import ADDED
from harness.methods import SECOND_TASK, Batch, Losses, Phases, Stage, Task, TaskData
from harness.methods.expansion import Expansion, ExpansionSettings
from harness.models.backbones import build_extractor
from harness.models.expandable import ExpandableNetwork
from harness.models.linear import align_weights, fresh_linear, grown_linear
from harness.models.network import freeze, reset_linear
from sharding.errors import InputError


class DERSettings(ExpansionSettings):
    balance: bool = True
    feature_adjustment: bool = False
    delta: PositiveFloat = 1
    alpha_decay: bool = False
    reset_after_warmup: bool = True
    view_bank: Annotated[int, Field(ge=0, le=1024)] | None = 0

    @field_validator("delta", mode="before")
    @classmethod
    def _fitted(cls, delta: Any, info: ValidationInfo) -> Any:
        """The word "fitted" is the divisor that did best for the small networks, on held-out training images.

        The published 5 leaves their classifier underfitted. Feature adjustment undoes a divisor, and then overfits
        sooner. So one value for both would count the classifier's fit as a gain or a loss of feature adjustment.
        """
        if delta != "fitted":
            return delta
        return 8 if info.data.get("feature_adjustment") else 2

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.view_bank and self.view_bank < self.views:
            raise ValueError("method.view_bank=1 cannot give two distinct views. Use 2 or more, or 0 for none")
        if self.feature_adjustment and not self.balance:
            raise ValueError("Feature adjustment is learned in the balanced stage. Set method.balance=true")
        return self


class DER(Expansion):
    Settings = DERSettings
    recipe = "der-contrastive"
    late_keys = dict.fromkeys(["method.lambda2", "method.aux", "method.balance", "train.frozen_precision"], SECOND_TASK)
    late_keys |= dict.fromkeys(["method.delta", "method.alpha_decay", "train.classifier_views"], "balance")
    capturable = True
    model: ExpandableNetwork

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model = self.network()

    def network(self) -> ExpandableNetwork:
        return ExpandableNetwork(build_extractor(self.config))

    def classifier(self, task: Task) -> nn.Module:
        return fresh_linear(self.model.total_dim, task.seen_classes)

    def auxiliary_head(self, dim: int, outputs: int) -> nn.Module:
        return fresh_linear(dim, outputs)

    def add_extractor(self, task: Task) -> None:
        """From the second task on. Override this to add another network than a copy of the last."""
        self.model.add_extractor()

    def expand(self, task: Task) -> None:
        if task.index:
            self.add_extractor(task)
        if self.settings.lambda2 and len(set(self.model.widths)) > 1:
            raise InputError(
                f"CFC has one projector for all extractors, and these differ in width: {self.model.widths}. "
                "Set method.lambda2=0, or give them one width."
            )
        self.model.classifier = self.classifier(task)
        if self.settings.feature_adjustment:
            self.model.alpha = nn.Parameter(torch.ones(task.index + 1))
        self.new_heads(task, self.model.dim)

    def stages(self, task: Task, data: TaskData) -> Phases:
        model, settings, schedule = self.model, self.settings, self.schedule()
        classifiers = [model.classifier, *([self.heads["aux"]] if "aux" in self.heads else [])]
        stage = Stage(
            "train",
            data.samples,
            [model.newest, model.classifier, self.heads],
            self.train_losses,
            schedule,
            views=settings.views,
            frozen=model.frozen_extractors(),
            view_bank=settings.view_bank or 0,
            capturable=self.capturable,
        )
        steps = stage.plan(0).steps
        trains_after_warmup = round(schedule.warmup * (steps / schedule.epochs)) < steps
        if schedule.warmup and settings.reset_after_warmup and trains_after_warmup:
            stage.events = {schedule.warmup: lambda: reset_linear(classifiers)}
        yield stage
        freeze(model.newest)
        if task.index and settings.balance:
            reset_linear([model.classifier])
            alpha = [] if model.alpha is None else [model.alpha]
            yield Stage(
                "balance",
                data.balanced(),
                [model.classifier, *alpha],
                self.balance_losses,
                self.config.schedule("balance"),
                frozen=model.frozen_extractors(),
                no_decay=[] if settings.alpha_decay else alpha,
                capturable=self.capturable,
                classifier_only=True,
                needs_images=type(self).balance_losses is not DER.balance_losses,
            )

    def train_losses(self, batch: Batch) -> Losses:
        """Eq. 4."""
        new = self.model.newest(batch.images)
        features: Tensor = new if batch.frozen is None else torch.cat([batch.frozen, new], dim=1)
        rows = batch.first_views(self.settings.ce_views)
        ce = batch.cross_entropy(self.model.classifier(features[rows]), batch.labels[rows])
        return {"ce": batch.mean(ce, self.settings.ce_views), **self.feature_losses(batch, new, batch.frozen)}

    def balance_losses(self, batch: Batch) -> Losses:
        assert batch.frozen is not None
        logits = self.model.classify(batch.frozen) / self.settings.delta
        return {"ce": batch.cross_entropy(logits, batch.labels)}

    def measurements(self) -> dict[str, Any]:
        return {} if self.model.alpha is None else {"alpha": self.model.alpha.tolist()}


class PyCILDERSettings(DERSettings):
    align: Annotated[bool, ADDED] = True


class PyCILDER(DER):
    """DER as PyCIL has it: a classifier with a bias that keeps its old block, and weight aligning for stage 2."""

    Settings = PyCILDERSettings
    recipe = "der-pycil"
    late_keys = dict.fromkeys(["method.lambda2", "method.aux", "train.frozen_precision"], SECOND_TASK)
    capturable = True

    def classifier(self, task: Task) -> nn.Module:
        return grown_linear(self.model.classifier if task.index else None, self.model.total_dim, task.seen_classes)

    def auxiliary_head(self, dim: int, outputs: int) -> nn.Module:
        return grown_linear(None, dim, outputs)

    def stages(self, task: Task, data: TaskData) -> Phases:
        yield from super().stages(task, data)
        if task.index and self.settings.align:
            align_weights(self.model.classifier.get_parameter("weight"), task.old_classes)
