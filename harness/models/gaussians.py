"""SEED's network: a few experts, each with a Gaussian for every class that came after it."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.models.network import Network

TEMPERATURE = 3


def fit_gaussians(features: Tensor, shrinkage: float) -> Tensor:
    """One class's features [n, experts, d] -> [experts, 1 + d, d]: the mean, then W with WᵀW = 1 / covariance."""
    features = features.double().transpose(0, 1)
    mean, identity = features.mean(1, keepdim=True), torch.eye(features.shape[2], device=features.device).double()
    covariance = (features - mean).mT @ (features - mean) / max(1, features.shape[1] - 1)
    # The same floor for every class. Most directions have almost no variance, so a floor in proportion to the class's
    # own spread would decide the log-determinant, and the tightest classes would take the others' images.
    covariance = (1 - shrinkage) * covariance + shrinkage * identity
    whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), identity, upper=False)
    return torch.cat([mean, whitening], dim=1).float()


def log_likelihood(features: Tensor, gaussians: Tensor) -> Tensor:
    """features [n, d] under gaussians [classes, 1 + d, d]: [n, classes]."""
    mean, whitening = gaussians[:, 0], gaussians[:, 1:]
    whitened = (features - mean[:, None]) @ whitening.mT  # [classes, n, d]
    log_scale = whitening.diagonal(dim1=1, dim2=2).log().sum(1) - mean.shape[1] * math.log(2 * math.pi) / 2
    return log_scale - whitened.square().sum(2).T / 2


def mean_pairwise_kl(gaussians: Tensor) -> float:
    """KL(p ‖ q), averaged over the ordered pairs of different classes. The log-determinants cancel in that mean."""
    mean, whitening = gaussians[:, 0].double(), gaussians[:, 1:].double()
    precision, classes, dim = whitening.mT @ whitening, *mean.shape
    traces = torch.einsum("qij,pij->pq", precision, torch.linalg.inv(precision))
    distances = ((mean - mean[:, None]) @ whitening.mT).square().sum(2)
    return float((traces + distances - dim).sum() / 2 / max(1, classes * (classes - 1)))


class GaussianNetwork(Network):
    def __init__(self, expert: nn.Module, dim: int) -> None:
        super().__init__()
        self.dim, self.experts, self.tasks = dim, nn.ModuleList([expert]), 0

    def add_task(self, classes: int) -> None:
        self.register_buffer(f"gaussians{self.tasks}", torch.zeros(classes, len(self.experts), 1 + self.dim, self.dim))
        self.tasks += 1

    def gaussians(self, task: int) -> Tensor:
        return self.get_buffer(f"gaussians{task}")

    def features(self, images: Tensor, frozen: Tensor | None = None) -> Tensor:
        return torch.cat([expert(images) for expert in self.experts], dim=1)

    def classify(self, features: Tensor) -> Tensor:
        """The log of each class's softmax score, averaged over the experts that know it. Expert e came with task e."""
        classes, votes = sum(len(self.gaussians(task)) for task in range(self.tasks)), []
        with torch.autocast(features.device.type, enabled=False):
            for expert, own in enumerate(features.float().split(self.dim, dim=1)):
                known = torch.cat([self.gaussians(task)[:, expert] for task in range(expert, self.tasks)])
                scores = (log_likelihood(own, known) / TEMPERATURE).log_softmax(1)
                votes.append(F.pad(scores, (classes - len(known), 0), value=-math.inf))
        stacked = torch.stack(votes)
        return stacked.logsumexp(0) - stacked.isfinite().sum(0).clamp(min=1).log()
