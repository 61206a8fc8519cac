"""MCG's network (Cai et al., 2023): an expert and a head per task, weighted by a gate with a centroid per class."""

import torch
from torch import Tensor, nn

from harness.models.expandable import ExpandableNetwork
from harness.models.network import Extractor


class TaskHeads(nn.ModuleList):
    """Head j reads only block j of the features."""

    def forward(self, features: Tensor) -> Tensor:
        blocks = features.chunk(len(self), dim=1)
        return torch.cat([head(block) for head, block in zip(self, blocks, strict=True)], dim=1)


class Gate(nn.Module):
    def __init__(self, extractor: Extractor) -> None:
        super().__init__()
        self.extractor, self.centroids = extractor, nn.ParameterList()

    @property
    def sizes(self) -> list[int]:
        return [len(centroids) for centroids in self.centroids]

    def add_task(self, classes: int) -> None:
        dim = self.extractor.dim
        self.centroids.append(nn.Parameter(torch.randn(classes, dim) * dim**-0.5))

    def forward(self, images: Tensor) -> Tensor:
        """Dot products with every centroid: [n, centroids]."""
        return self.extractor(images) @ torch.cat(list(self.centroids)).T

    def task_scores(self, images: Tensor) -> Tensor:
        """Each task's best centroid: [n, tasks]."""
        return torch.stack([scores.amax(1) for scores in self(images).split(self.sizes, dim=1)], dim=1)


class GatedNetwork(ExpandableNetwork):
    classifier: TaskHeads

    def __init__(self, expert: Extractor, gate: Extractor, temperature: float) -> None:
        super().__init__(expert)
        self.classifier, self.gate, self.temperature = TaskHeads(), Gate(gate), temperature

    def weigh(self, logits: Tensor, task_scores: Tensor) -> Tensor:
        weights = (task_scores.float() / self.temperature).softmax(1).split(1, dim=1)
        blocks = logits.split(self.gate.sizes, dim=1)
        return torch.cat([block * weight for block, weight in zip(blocks, weights, strict=True)], dim=1)

    def forward(self, images: Tensor, frozen: Tensor | None = None) -> Tensor:
        return self.weigh(super().forward(images, frozen), self.gate.task_scores(images))
