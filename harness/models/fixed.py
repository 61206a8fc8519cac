"""Networks on a backbone that never changes, with classifiers that are computed and not trained."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.models.network import Extractor, Network, is_frozen


class FixedNetwork(Network):
    """The features of the backbone itself if `plain`, and then those of each of the `adapted` extractors."""

    classifier: nn.Module
    gives_logits = False

    def __init__(self, backbone: Extractor, plain: bool) -> None:
        super().__init__()
        self.backbone, self.adapted = backbone, nn.ModuleList()
        self.plain, self.dim = plain, backbone.dim

    @property
    def extractors(self) -> list[nn.Module]:
        return [self.backbone, *self.adapted] if self.plain else list(self.adapted)

    def frozen_extractors(self) -> list[nn.Module]:
        return list(itertools.takewhile(is_frozen, self.extractors))

    def needs_images(self) -> bool:
        return not all(map(is_frozen, self.extractors))

    def features(self, images: Tensor, frozen: Tensor | None = None) -> Tensor:
        known, done = ([], 0) if frozen is None else ([frozen], frozen.shape[1] // self.dim)
        return torch.cat([*known, *(extractor(images) for extractor in self.extractors[done:])], dim=1)

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier(features)


class Prototypes(nn.Module):
    """The cosine to each class's mean of raw features."""

    means: Tensor  # [classes, d]

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(0, 0))

    def grow(self, classes: int, dim: int) -> None:
        self.means = F.pad(self.means, (0, dim - self.means.shape[1], 0, classes - len(self.means)))

    def remember(self, features: Tensor, labels: Tensor) -> None:
        for label in labels.unique().tolist():
            self.means[label] = features[labels == label].double().mean(0)

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=1) @ F.normalize(self.means, dim=1).T


class SubspacePrototypes(Prototypes):
    """EASE's: a mean under each task's adapter. A class's own task counts most."""

    def __init__(self, dim: int, alpha: float) -> None:
        super().__init__()
        self.dim, self.alpha, self.bounds = dim, alpha, [0]

    def add_task(self, classes: int) -> None:
        self.bounds.append(self.bounds[-1] + classes)
        tasks = len(self.bounds) - 1
        self.grow(self.bounds[-1], tasks * self.dim)
        shares = torch.full((self.bounds[-1], tasks), self.alpha / max(1, tasks - 1))
        for task, (start, end) in enumerate(itertools.pairwise(self.bounds)):
            shares[start:end, task] = 1
        self.register_buffer("shares", shares)

    def remember(self, features: Tensor, labels: Tensor) -> None:
        """An old class never met the later adapters. There, it is a mix of the classes that it is like in its own."""
        super().remember(features, labels)
        means = self.means.unflatten(1, (-1, self.dim))
        for own, later in itertools.combinations(range(means.shape[1]), 2):
            old, known = means[self.bounds[own] : self.bounds[own + 1]], means[self.bounds[later] :]
            likeness = F.normalize(old[:, own], dim=1) @ F.normalize(known[:, own], dim=1).T
            old[:, later] = likeness.softmax(1) @ known[:, later]

    def forward(self, features: Tensor) -> Tensor:
        features, means = (F.normalize(rows.unflatten(1, (-1, self.dim)), dim=2) for rows in (features, self.means))
        return features.flatten(1) @ (means * self.get_buffer("shares")[:, :, None]).flatten(1).T
