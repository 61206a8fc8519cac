"""DyTox (Douillard et al., 2022), with its divergence head or with CEC and CFC in its place."""

import math
from typing import Any, Self

import torch
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from harness.config import Config
from harness.methods import SECOND_TASK, Batch, Herd, Losses, Phases, Stage, Task, TaskData
from harness.methods.expansion import Expansion, ExpansionSettings
from harness.models.convit import TokenNetwork, task_head
from harness.models.network import frozen_copy
from sharding.errors import InputError

MIXUP_ALPHA, MIXUP_SMOOTHING = 0.8, 0.1


class DyToxSettings(ExpansionSettings):
    patch: PositiveInt = 4
    heads: PositiveInt = 12
    repeats: PositiveInt = 3
    mixup: bool = False
    aux_weight: NonNegativeFloat = 0.1

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mixup and self.views > 1:
            raise ValueError("A mixed image has no one class for CEC or CFC. Use method.mixup with one-view dytox only")
        return self


def binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Averaged over classes: [rows]."""
    return F.binary_cross_entropy_with_logits(logits.float(), targets, reduction="none").mean(1)


def class_mean_kl(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """KL(teacher ‖ student) over the teacher's classes, divided by their number: [rows]."""
    student = logits[:, : teacher_logits.shape[1]].float().log_softmax(1)
    return F.kl_div(student, teacher_logits.log_softmax(1), reduction="none", log_target=True).mean(1)


class DyTox(Expansion):
    Settings = DyToxSettings
    recipe = "dytox"
    late_keys = dict.fromkeys(["method.lambda2", "method.aux"], SECOND_TASK)
    binary_cross_entropies = ("bce",)
    model: TokenNetwork

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        size, dim = config.data.image_size, 6 * config.model.width
        patch, heads = self.settings.patch, self.settings.heads
        if config.model.backbone != "convit":
            raise InputError(f"DyTox has its own network. Leave out model.backbone={config.model.backbone}.")
        if size % patch:
            raise InputError(f"data.image_size={size} is not a multiple of method.patch={patch}. Change one of them.")
        if dim % heads:
            raise InputError(f"DyTox's {dim} channels, six times model.width, do not divide by method.heads={heads}.")
        self.model = TokenNetwork(size, patch, dim, heads, config.model.blocks or 5)
        self.teacher: nn.Module | None = None

    def auxiliary_head(self, dim: int, outputs: int) -> nn.Module:
        return task_head(dim, outputs)

    def expand(self, task: Task) -> None:
        self.teacher = frozen_copy(self.model) if task.index else None
        self.model.add_task(task.new_classes)
        self.new_heads(task, self.model.dim)

    def stages(self, task: Task, data: TaskData) -> Phases:
        model, settings, old_share = self.model, self.settings, task.old_classes / task.seen_classes
        yield Stage(
            "train",
            data.samples,
            [model.encoder, model.task_attention, model.tokens[-1], model.classifiers[-1], self.heads],
            self.train_losses,
            self.schedule(),
            views=settings.views,
            weights={"bce": 1 - old_share, "kl": old_share},
            teacher=self.teacher,
            repeats=settings.repeats,
        )
        yield Herd(augmented=True)
        if task.index:
            assert data.next_memory is not None
            trains = [model.task_attention, model.tokens, model.classifiers]
            schedule = self.config.schedule("finetune")
            yield Stage("finetune", data.next_memory, trains, self.finetune_losses, schedule)

    def mixing(self, batch: Batch) -> float:
        return float(batch.generator("mixup").beta(MIXUP_ALPHA, MIXUP_ALPHA))

    def images(self, batch: Batch) -> Tensor:
        """With MixUp, each image blended with its partner in the reversed global batch."""
        if not self.settings.mixup:
            return batch.images
        return torch.lerp(batch.own(batch.gather(batch.images).flip(0)), batch.images, self.mixing(batch))

    def targets(self, batch: Batch) -> Tensor:
        classes = self.task.seen_classes
        targets = (batch.all_labels[:, None] == torch.arange(classes, device=batch.images.device)).float()
        if self.settings.mixup:
            targets = torch.lerp(targets.flip(0), targets, self.mixing(batch))
            targets = targets * (1 - MIXUP_SMOOTHING) + MIXUP_SMOOTHING / classes
        return batch.own(targets)

    def auxiliary_loss(self, batch: Batch, logits: Tensor) -> Tensor:
        old, new = self.targets(batch)[: len(logits)].tensor_split([batch.old_classes], dim=1)
        return binary_cross_entropy(logits, torch.cat([old.sum(1, keepdim=True), new], dim=1))

    def train_losses(self, batch: Batch) -> Losses:
        model, views = self.model, self.settings.ce_views
        images, draws, rows = self.images(batch), batch.uniform("depth", model.draws_needed), batch.first_views(views)
        features = model.embed(model.encoder(images, draws), draws)
        logits = model.classify(features[rows])
        losses = {"bce": batch.mean(binary_cross_entropy(logits, batch.smoothed(self.targets(batch))[rows]), views)}
        if self.task.index:
            batch.chance["bce"] = math.log(2)  # the fixed old heads cannot learn that their classes are rare
            losses["kl"] = batch.mean(class_mean_kl(logits, batch.teacher(images[rows])), views)
        old, new = features[:, : -model.dim], features[:, -model.dim :]
        return losses | self.feature_losses(batch, new, old if self.task.index else None)

    def finetune_losses(self, batch: Batch) -> Losses:
        model = self.model
        features = model.embed(model.encoder(self.images(batch)), batch.uniform("depth", 2))
        return {"bce": binary_cross_entropy(model.classify(features), batch.smoothed(self.targets(batch)))}

    def measurements(self) -> dict[str, Any]:
        distances = torch.pdist(torch.stack(list(self.model.tokens)).detach().float()).tolist()
        return {"token_min_distance": min(distances), "token_max_distance": max(distances)} if distances else {}
