"""Networks made of extractors and a classifier on their concatenated features."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from harness.models.network import Extractor, Network, freeze, is_frozen, trainable_copy


class ExpandableNetwork(Network):
    """Frozen extractors first, then at most one that still learns. A method sets `classifier` for each task.

    The extractors may differ in width. One that has no `dim` is taken to be as wide as the first.
    """

    classifier: nn.Module

    def __init__(self, extractor: Extractor) -> None:
        super().__init__()
        self.first_dim = extractor.dim
        self.extractors = nn.ModuleList([extractor])
        self.alpha: nn.Parameter | None = None  # feature adjustment: one scale per extractor

    @property
    def newest(self) -> nn.Module:
        return self.extractors[-1]

    @property
    def widths(self) -> list[int]:
        return [getattr(extractor, "dim", self.first_dim) for extractor in self.extractors]

    @property
    def dim(self) -> int:
        """The newest extractor's width."""
        return self.widths[-1]

    @property
    def total_dim(self) -> int:
        return sum(self.widths)

    def add_extractor(self, start_from: int | Extractor = -1) -> None:
        """Freeze the newest extractor, and add a copy of `start_from`: an old one's index, or an extractor."""
        freeze(self.newest)
        source = self.extractors[start_from] if isinstance(start_from, int) else start_from
        self.extractors.append(trainable_copy(source))

    def frozen_extractors(self) -> list[nn.Module]:
        return [extractor for extractor in self.extractors if is_frozen(extractor)]

    def features(self, images: Tensor, frozen: Tensor | None = None) -> Tensor:
        known = [] if frozen is None else [frozen]
        done = 0 if frozen is None else sum(end <= frozen.shape[1] for end in accumulate(self.widths))
        return torch.cat([*known, *(extractor(images) for extractor in list(self.extractors)[done:])], dim=1)

    def adjust(self, features: Tensor) -> Tensor:
        """Eq. 5: each extractor's block of [n, total_dim] times its alpha."""
        if self.alpha is None:
            return features
        if len(set(self.widths)) > 1:
            blocks = features.split(self.widths, dim=1)
            return torch.cat([block * self.alpha[index : index + 1] for index, block in enumerate(blocks)], dim=1)
        return (features.unflatten(1, (len(self.extractors), self.dim)) * self.alpha[:, None]).flatten(1)

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier(self.adjust(features))
