"""The cosine classifier of UCIR and PODNet."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class CosineClassifier(nn.Module):
    """Each task has its own weights [classes, proxies, d], so that old ones can be left out of training."""

    def __init__(self, dim: int, proxies: int) -> None:
        super().__init__()
        self.dim, self.proxies = dim, proxies
        self.weights, self.scale = nn.ParameterList(), nn.Parameter(torch.ones(1))

    def add_task(self, classes: int) -> None:
        self.weights.append(nn.Parameter(torch.empty(classes, self.proxies, self.dim).uniform_(-1, 1) * self.dim**-0.5))

    @torch.no_grad()
    def imprint(self, directions: Tensor) -> None:
        """Point the newest weights along `directions`, at the old weights' mean norm."""
        norm = torch.cat(list(self.weights)[:-1]).norm(dim=2).mean()
        self.weights[-1].copy_(F.normalize(directions.view_as(self.weights[-1]), dim=2) * norm)

    def similarity(self, features: Tensor) -> Tensor:
        """[n, classes]: the cosine; with several proxies, their scores 2 cos - 2 weighted by their own softmax."""
        with torch.autocast(features.device.type, enabled=False):
            weights = F.normalize(torch.cat(list(self.weights)), dim=2)
            cosines = (F.normalize(features.float(), dim=1) @ weights.flatten(0, 1).T).unflatten(1, weights.shape[:2])
        if self.proxies == 1:
            return cosines[:, :, 0]
        scores = 2 * cosines - 2
        return (scores.softmax(2) * scores).sum(2)

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * self.similarity(features)
