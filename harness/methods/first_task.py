"""FeCAM, FeTrIL and ACIL: no exemplars. The backbone learns the first task, and later ones only fit a classifier."""

from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from harness.config import Config
from harness.methods import Batch, Features, Losses, Method, MethodSettings, Phases, Stage, Task, TaskData
from harness.methods.simplecil import SimpleCIL
from harness.models.backbones import build_extractor
from harness.models.cosine import CosineClassifier
from harness.models.fixed import FixedNetwork
from harness.models.linear import fit_linear, grown_linear
from harness.models.mahalanobis import Mahalanobis, as_correlations, shrunk
from harness.models.network import freeze
from harness.models.ridge import ROWS, RidgeClassifier, RidgeSums

HEAD_MOMENTUM = 0.9
PILOT_SHRINKAGE = 100


class FirstTask(Method):
    """Train with cross-entropy on the first task and freeze. Then `fit` gets the features of each task's images."""

    uses_memory = False
    model: FixedNetwork

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model = FixedNetwork(build_extractor(config), plain=True)

    def expand(self, task: Task) -> None:
        if task.index:
            freeze(self.model.backbone)

    def first_head(self) -> nn.Module:
        """The classifier with which the backbone trains."""
        return self.model.classifier

    def stages(self, task: Task, data: TaskData) -> Phases:
        if not task.index:
            yield Stage("train", data.new, [self.model.backbone, self.first_head()], self.losses, self.schedule())
            freeze(self.model.backbone)
        yield Features("fit", data.new, self.model.extractors, partial(self.fit, key=data.key))

    def losses(self, batch: Batch) -> Losses:
        return {"ce": batch.cross_entropy(self.first_head()(self.model.backbone(batch.images)), batch.labels)}

    def fit(self, features: Tensor, labels: Tensor, key: int) -> None:
        """Every rank gets all rows, and the same `key` for its random numbers."""
        raise NotImplementedError


class FeCAMSettings(MethodSettings):
    power: Annotated[float, Field(gt=0, le=1)] = 0.5
    diagonal: PositiveFloat = 1
    off_diagonal: NonNegativeFloat = 1


class FeCAM(FirstTask):
    """Goswami et al., 2023. As in their code, the first task is scored by its cosine head."""

    Settings = FeCAMSettings
    recipe = "fecam"
    late_keys = {}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model.classifier = Mahalanobis(self.model.dim, self.settings.power)

    def expand(self, task: Task) -> None:
        super().expand(task)
        distances: Any = self.model.classifier
        distances.add_task(task.new_classes)
        distances.head = None
        if not task.index:
            distances.head = CosineClassifier(self.model.dim, proxies=1)
            distances.head.add_task(task.new_classes)

    def fit(self, features: Tensor, labels: Tensor, key: int) -> None:
        distances: Any = self.model.classifier
        shrink = partial(shrunk, diagonal=self.settings.diagonal, off_diagonal=self.settings.off_diagonal)
        distances.remember(features, labels, lambda matrix: as_correlations(shrink(shrink(matrix))))


class PilotFeCAM(SimpleCIL):
    """FeCAM as LAMDA-PILOT has it for pretrained backbones: it correlates the rows of each shrunk covariance."""

    recipe = "fecam-pilot"
    late_keys = {}

    def classifier(self) -> nn.Module:
        return Mahalanobis(self.model.dim)

    def grow(self, task: Task) -> None:
        distances: Any = self.model.classifier
        distances.add_task(task.new_classes)

    def fit(self, features: Tensor, labels: Tensor) -> None:
        distances: Any = self.model.classifier
        floor = PILOT_SHRINKAGE * torch.diag(features.new_ones(self.model.dim))
        distances.remember(features, labels, lambda matrix: torch.corrcoef(matrix + floor))


class FeTrILSettings(MethodSettings):
    head_epochs: PositiveInt = 50
    head_batch_size: PositiveInt = 128
    head_lr: PositiveFloat = 0.05
    head_weight_decay: NonNegativeFloat = 5e-4


class FeTrIL(FirstTask):
    """Petit et al., 2023. An old class borrows the features of the new class most like it, moved to its own mean."""

    Settings = FeTrILSettings
    recipe = "fetril"
    late_keys = {}
    means: Tensor  # [classes, d]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.register_buffer("means", torch.zeros(0, self.model.dim))

    def expand(self, task: Task) -> None:
        super().expand(task)
        old = self.model.classifier if task.index else None
        self.model.classifier = grown_linear(old, self.model.dim, task.seen_classes)
        self.model.gives_logits = True
        self.means = F.pad(self.means, (0, 0, 0, task.new_classes))

    def fit(self, features: Tensor, labels: Tensor, key: int) -> None:
        old, classes = self.task.old_classes, range(self.task.old_classes, self.task.seen_classes)
        own = [(labels == label).nonzero()[:, 0] for label in classes]
        self.means[old:] = torch.stack([features[rows].double().mean(0) for rows in own])
        if not old:
            return
        directions = F.normalize(self.means, dim=1)
        lenders = [own[nearest] for nearest in (directions[:old] @ directions[old:].T).argmax(1).tolist()] + own
        targets = torch.cat([torch.full_like(rows, label) for label, rows in enumerate(lenders)])
        centred, rows, settings = features - self.means[labels], torch.cat(lenders), self.settings
        fit_linear(  # no image is involved, so it is not a stage
            self.model.classifier,
            lambda batch: centred[rows[batch]] + self.means[targets[batch]],
            targets,
            key,
            epochs=settings.head_epochs,
            batch_size=settings.head_batch_size,
            lr=settings.head_lr,
            momentum=HEAD_MOMENTUM,
            weight_decay=settings.head_weight_decay,
        )


class ACILSettings(MethodSettings):
    features: Annotated[int, Field(ge=1, le=20_000)] = 8192
    penalty: PositiveFloat = 0.1


class ACIL(FirstTask):
    """Zhuang et al., 2022: ridge regression on random features. Running sums give what their recursion gives."""

    Settings = ACILSettings
    recipe = "acil"
    discards = ("head",)
    late_keys = {}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        dim, width = self.model.dim, self.settings.features
        self.model.classifier, self.sums = RidgeClassifier(dim, width), RidgeSums(width)
        self.model.classifier.get_buffer("project.weight").uniform_(-(dim**-0.5), dim**-0.5)

    def expand(self, task: Task) -> None:
        super().expand(task)
        self.head = None if task.index else nn.Linear(self.model.dim, task.new_classes, bias=False)
        ridge: Any = self.model.classifier
        ridge.weight, self.sums.targets = (
            F.pad(old, (0, task.new_classes)) for old in (ridge.weight, self.sums.targets)
        )

    def first_head(self) -> nn.Module:
        assert self.head is not None
        return self.head

    def fit(self, features: Tensor, labels: Tensor, key: int) -> None:
        ridge: Any = self.model.classifier
        for rows, own in zip(features.split(ROWS), labels.split(ROWS), strict=True):
            self.sums.add(ridge.project(rows), own)
        ridge.weight.copy_(self.sums.solve(self.settings.penalty))
