"""The paper's two contrastive losses, with a denominator that spans all ranks.

`cec_loss` and `cfc_loss` suit any training loop. Each rank passes its own views and gets the loss of the global batch;
gradients averaged over ranks, as DDP and DeepSpeed do, are that loss's gradient. Every rank must make the call, even
with no rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from sharding.collectives import exchange_counts, gather, global_mean, rank


def _unit(z: Tensor) -> Tensor:
    return F.normalize(z.to(torch.promote_types(z.dtype, torch.float32)), dim=1)


class Contrast:
    """This rank's views `z` [n, d] as anchors against all ranks' views. Both losses share these similarities.

    `all_labels` [N] are the labels of all ranks' views in rank order, and `counts` the views on each rank.
    Dividing by the temperature amplifies rounding, so everything here runs in at least float32.
    """

    old_share: Tensor  # [n], after `cfc`: the old features' part of each denominator. At 0, CFC only repeats CEC

    def __init__(self, z: Tensor, all_labels: Tensor, counts: Sequence[int], temperature: float) -> None:
        start = sum(counts[: rank()])
        columns = torch.arange(len(all_labels), device=z.device)
        itself = columns[start : start + len(z), None] == columns
        positive = (all_labels[start : start + len(z), None] == all_labels) & ~itself
        with torch.autocast(z.device.type, enabled=False):
            z = _unit(z)
            self.anchors = z / temperature
            similarity = self.anchors @ gather(z, counts).T  # [n, N]
        positives = positive.sum(1)
        self.has_positive = positives > 0
        self.mean_positive = (similarity * positive).sum(1) / positives.clamp(min=1)
        # Finite, so that a batch of one view has a zero gradient and not a NaN.
        self.log_denominator = similarity.masked_fill(itself, -1e30).logsumexp(1)

    def cec(self) -> Tensor:
        """Eq. 1, one term per anchor: [n]."""
        return (self.log_denominator - self.mean_positive) * self.has_positive

    def cfc(
        self, is_new: Tensor, old_z: Tensor, old_counts: Sequence[int] | None = None, counted: Tensor | None = None
    ) -> Tensor:
        """Eq. 2, one term per anchor, 0 for memory views: [n].

        All ranks' `old_z` [m, d] join the denominator, or only those of them that the mask `counted` [M] marks.
        """
        with torch.autocast(old_z.device.type, enabled=False):
            old_similarity = self.anchors @ gather(_unit(old_z), old_counts).T  # [n, M]
        if counted is not None:
            old_similarity = old_similarity.masked_fill(~counted, -1e30)
        log_denominator = torch.cat([self.log_denominator[:, None], old_similarity], dim=1).logsumexp(1)
        self.old_share = -(self.log_denominator - log_denominator).detach().expm1()
        return (log_denominator - self.mean_positive) * (self.has_positive & is_new)


def _contrast(z: Tensor, labels: Tensor, temperature: float) -> Contrast:
    if z.dim() != 2 or labels.shape != z.shape[:1]:
        raise ValueError(f"Expected z [views, d] and labels [views], got {list(z.shape)} and {list(labels.shape)}.")
    if not temperature > 0:
        raise ValueError(f"The temperature should be positive, not {temperature}.")
    counts = exchange_counts(z)
    return Contrast(z, gather(labels, counts), counts, temperature)


def cec_loss(z: Tensor, labels: Tensor, temperature: float = 0.1) -> Tensor:
    """The current-feature contrastive loss (Eq. 1), divided by the number of views in the global batch.

    z [n, d] holds the projections of all this rank's views, in any order, and labels [n] their classes.
    """
    return global_mean(_contrast(z, labels, temperature).cec())


def cfc_loss(z: Tensor, labels: Tensor, is_new: Tensor, old_z: Tensor, temperature: float = 0.1) -> Tensor:
    """The cross-feature contrastive loss (Eq. 2), divided by the number of views in the global batch.

    is_new [n] marks the views of the current task's images. old_z [m, d] holds the projection of every old extractor's
    feature of every memory view on this rank. If the rank has none, project the empty tensor all the same: each rank's
    `old_z` must be in the graph for the ranks to meet in the backward pass.
    """
    if is_new.shape != labels.shape:
        raise ValueError(f"Expected is_new {list(labels.shape)} like labels, got {list(is_new.shape)}.")
    old_z = old_z.reshape(0, z.shape[-1]) if not old_z.numel() else old_z.flatten(0, -2)
    return global_mean(_contrast(z, labels, temperature).cfc(is_new.bool(), old_z))
