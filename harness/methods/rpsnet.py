"""RPSNet (Rajasegaran et al., 2019): every second task adds the best of some random paths through parallel modules.

The released code picks the path and the epoch by test accuracy. We pick the path on training images that the
candidates have not trained on, and keep the last epoch.
"""

import math
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from harness.benchmark.memory import by_class
from harness.config import Config
from harness.methods import Batch, Losses, Method, MethodSettings, Phases, Score, Stage, Task, TaskData
from harness.models.backbones import chosen_stem
from harness.models.network import frozen_copy, trainable_copy
from harness.models.paths import LAYERS, STEMS, PathNetwork, Paths
from sharding.errors import InputError
from sharding.plan import Ids

TEMPERATURE = 2


class RPSNetSettings(MethodSettings):
    candidates: Annotated[int, Field(ge=1, le=64)] = 8
    modules: PositiveInt = 8  # in each layer
    held_out: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    gamma: NonNegativeFloat = 2.5
    rotation: Annotated[float, Field(ge=0, le=180)] = 0


def clipped_divergence(logits: Tensor, old_logits: Tensor, labels: Tensor) -> Tensor:
    """[rows]. The target's logits are the teacher's for the old classes, and the one-hot label's for all the others."""
    one_hot = F.one_hot(labels, logits.shape[1])[:, old_logits.shape[1] :]
    log_p = (torch.cat([old_logits, one_hot], dim=1) / TEMPERATURE).log_softmax(1)
    return (log_p.exp() * (log_p - (logits / TEMPERATURE).log_softmax(1))).relu().sum(1)


def rotated(images: Tensor, degrees: Tensor, black: Tensor) -> Tensor:
    """Each image about its centre, to the nearest pixel, with `black` [3] in the corners."""
    if not len(images):
        return images
    cos, sin, black = degrees.deg2rad().cos(), degrees.deg2rad().sin(), black[:, None, None]
    turns = torch.stack([cos, -sin, 0 * cos, sin, cos, 0 * cos], dim=1).view(-1, 2, 3)
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(turns, list(images.shape), align_corners=False)
        return F.grid_sample(images - black, grid, mode="nearest", align_corners=False) + black


def _learning(network: PathNetwork) -> nn.Module:
    return nn.ModuleList([network.body.paths[-1], network.body.skips, network.head])


class RPSNet(Method):
    Settings = RPSNetSettings
    recipe = "rpsnet"
    discards = ("teacher", "best")
    late_keys = {}
    model: PathNetwork
    best_numbers: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        model, size, stem = config.model, config.data.image_size, chosen_stem(config)
        if model.backbone != "resnet" or stem not in STEMS:
            raise InputError(f"RPSNet has its own network. Leave out model.backbone, and use a stem of {[*STEMS]}.")
        _, stride, pooled = STEMS[stem]
        if size < (smallest := stride << len(pooled)):
            raise InputError(f"data.image_size={size} is too small for RPSNet's {stem} stem. Use at least {smallest}.")
        self.model = PathNetwork(Paths(model.width, stem))

    @classmethod
    def reads_ahead(cls, config: Config, task: Task) -> dict[str, Any]:
        return {"the number of classes in the head": task.bounds[-1]}

    def expand(self, task: Task) -> None:
        model = self.model
        if not task.index:
            model.head = nn.Linear(model.body.dim, task.bounds[-1])
        self.teacher = frozen_copy(model) if task.index else None
        model.seen_classes = task.seen_classes
        self.branches = task.index > 0 and task.index % 2 == 0
        if self.branches:
            model.body.add_path()
        self.best = trainable_copy(_learning(model)) if self.branches and self.settings.candidates > 1 else None
        self.register_buffer("best_numbers", model.body.numbers.clone())

    def stages(self, task: Task, data: TaskData) -> Phases:
        if self.best is None:
            if self.branches:
                self.draw_path()
            yield self.stage(data.samples)
            return
        held_out, highest = self.held_out(data), -math.inf
        for _ in range(self.settings.candidates):
            self.draw_path()
            yield self.stage(np.setdiff1d(data.samples, held_out))
            score = Score("choose", held_out, by_class=True)
            yield score
            if score.value > highest:
                highest = score.value
                self.best.load_state_dict(_learning(self.model).state_dict())
                self.best_numbers.copy_(self.model.body.numbers)
        _learning(self.model).load_state_dict(self.best.state_dict())
        self.model.body.numbers.copy_(self.best_numbers)

    def held_out(self, data: TaskData) -> Ids:
        """A share of each class, so at least one image, unless that is its only one."""
        classes = by_class(data.shuffled(np.unique(data.samples), "held out"), data.labels).values()
        return np.concatenate([ids[1:][: max(1, round(self.settings.held_out * len(ids)))] for ids in classes])

    def draw_path(self) -> None:
        """Start a candidate, with the skip connections and the head as the last task left them."""
        assert self.teacher is not None
        self.model.body.route(torch.randint(self.settings.modules, (LAYERS,)).tolist())
        self.model.body.skips.load_state_dict(self.teacher.body.skips.state_dict())
        self.model.head.load_state_dict(self.teacher.head.state_dict())

    def stage(self, samples: Ids) -> Stage:
        weights = {"kd": 1 if self.task.index < 3 else self.settings.gamma * (self.task.index - 2)}
        return Stage("train", samples, [self.model], self.losses, self.schedule(), 1, weights, teacher=self.teacher)

    def losses(self, batch: Batch) -> Losses:
        images, augment = batch.images, self.config.augment
        if self.settings.rotation:
            degrees = (2 * batch.uniform("rotation", 1)[:, 0] - 1) * self.settings.rotation
            images = rotated(images, degrees, batch.tensor(-np.divide(augment.mean, augment.std, dtype=np.float32)))
        logits = self.model.head(self.model.body(images)).float()
        losses = {"ce": batch.cross_entropy(logits[:, : self.task.seen_classes], batch.labels)}
        if self.task.index:  # its sum is divided by the nominal batch size, also in a short last batch
            share = sum(batch.counts) / self.schedule().batch_size
            losses["kd"] = share * clipped_divergence(logits, batch.teacher(images), batch.labels)
        return losses

    def measurements(self) -> dict[str, Any]:
        return {"modules": self.model.body.numbers[-1].tolist()}
