"""FeCAM's classifier: the Mahalanobis distance to each class's mean, under that class's own correlations."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.models.network import freeze

ROUNDING = 2.0**-23  # of float32, in which the features were computed


def covariance(rows: Tensor) -> Tensor:
    """Of [n, d]. It is zero for a single row."""
    centred = rows - rows.mean(0)
    return centred.T @ centred / max(1, len(rows) - 1)


def shrunk(matrix: Tensor, diagonal: float, off_diagonal: float) -> Tensor:
    """Add so many times the diagonal's mean to the diagonal, and the mean of the other non-zero entries to the rest."""
    identity = torch.eye(len(matrix)).to(matrix)
    rest = matrix * (1 - identity)
    rest_mean = rest.sum() / rest.count_nonzero().clamp(min=1)
    return matrix + diagonal * matrix.diagonal().mean() * identity + off_diagonal * rest_mean * (1 - identity)


def as_correlations(matrix: Tensor) -> Tensor:
    """A covariance at unit variances. A feature that never varies is correlated with no other."""
    deviations = matrix.diagonal().sqrt()
    deviations = deviations.where(deviations > 0, 1)
    return (matrix / deviations / deviations[:, None]).fill_diagonal_(1)


class TaskClasses(nn.Module):
    """The classes of one task. They are a module of their own, so that they are frozen, and saved only once."""

    means: Tensor  # [classes, d], of unit length
    precisions: Tensor  # [classes, d, d]

    def __init__(self, classes: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(classes, dim))
        self.register_buffer("precisions", torch.zeros(classes, dim, dim))

    def forward(self, directions: Tensor) -> Tensor:
        gaps = directions - self.means[:, None]
        return -(gaps @ self.precisions * gaps).sum(2).T


class Mahalanobis(nn.Module):
    """Minus the squared distances, between features and means that are raised to `power` and scaled to unit length.

    While it has a `head`, that gives the scores instead.
    """

    def __init__(self, dim: int, power: float = 1) -> None:
        super().__init__()
        self.dim, self.power, self.tasks = dim, power, nn.ModuleList()
        self.head: nn.Module | None = None

    def add_task(self, classes: int) -> None:
        if self.tasks:
            freeze(self.tasks[-1])
        self.tasks.append(TaskClasses(classes, self.dim))

    def raised(self, features: Tensor) -> Tensor:
        """Tukey's transform. A negative feature, such as a transformer has, keeps its sign."""
        return features.sign() * features.abs() ** self.power

    def remember(self, features: Tensor, labels: Tensor, correlations: Callable[[Tensor], Tensor]) -> None:
        """Fit the newest task's classes. `correlations` makes a class's matrix from its covariance."""
        newest = self.tasks[-1]
        for place, label in enumerate(labels.unique().tolist()):
            rows = features[labels == label].double()
            matrix = correlations(covariance(self.raised(rows)))
            newest.get_buffer("means")[place] = F.normalize(self.raised(rows.mean(0)), dim=0)
            newest.get_buffer("precisions")[place] = torch.linalg.pinv(matrix, rtol=self.dim * ROUNDING, hermitian=True)

    def forward(self, features: Tensor) -> Tensor:
        if self.head is not None:
            return self.head(features)
        directions = F.normalize(self.raised(features), dim=1)
        return torch.cat([task(directions) for task in self.tasks], dim=1)
