"""Networks made of extractors and a classifier on their concatenated features."""

import torch
from torch import Tensor, nn

from harness.models.network import Extractor, Network, freeze, is_frozen, trainable_copy


class ExpandableNetwork(Network):
    """Frozen extractors first, then at most one that still learns. A method sets `classifier` for each task."""

    classifier: nn.Module

    def __init__(self, extractor: Extractor) -> None:
        super().__init__()
        self.dim = extractor.dim
        self.extractors = nn.ModuleList([extractor])
        self.alpha: nn.Parameter | None = None  # feature adjustment: one scale per extractor

    @property
    def newest(self) -> nn.Module:
        return self.extractors[-1]

    @property
    def total_dim(self) -> int:
        return self.dim * len(self.extractors)

    def add_extractor(self, start_from: int = -1) -> None:
        """Freeze the newest extractor, and add one that starts as a copy of an old one."""
        freeze(self.newest)
        self.extractors.append(trainable_copy(self.extractors[start_from]))

    def frozen_extractors(self) -> list[nn.Module]:
        return [extractor for extractor in self.extractors if is_frozen(extractor)]

    def features(self, images: Tensor, frozen: Tensor | None = None) -> Tensor:
        known = [] if frozen is None else [frozen]
        done = 0 if frozen is None else frozen.shape[1] // self.dim
        return torch.cat([*known, *(extractor(images) for extractor in list(self.extractors)[done:])], dim=1)

    def adjust(self, features: Tensor) -> Tensor:
        """Eq. 5: each extractor's block of [n, t * d] times its alpha."""
        if self.alpha is None:
            return features
        return (features.unflatten(1, (len(self.extractors), self.dim)) * self.alpha[:, None]).flatten(1)

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier(self.adjust(features))
