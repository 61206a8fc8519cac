"""The multi-centroid gate, MCG (Cai et al., 2023): DER's experts with a head each, and then a gate to weigh them."""

import functools
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from harness.methods import Batch, Losses, Phases, Stage, Task, TaskData
from harness.methods.der import DER, DERSettings
from harness.models.backbones import build_extractor
from harness.models.gated import GatedNetwork
from harness.models.linear import grown_linear

EPSILON = 1e-5


class MCGSettings(DERSettings):
    gate_temperature: PositiveFloat = 12
    gate_randaugment: bool = True


def match_centroids(class_scores: NDArray, present: NDArray, bounds: tuple[int, ...]) -> NDArray[np.int64]:
    """Each class's centroid: within each task, the one-to-one matching with the greatest total score.

    `class_scores` [classes, centroids] are the class means' dot products. Classes not `present` take no centroid.
    """
    from scipy.optimize import linear_sum_assignment

    matched = np.zeros(len(class_scores), dtype=np.int64)
    for start, end in pairwise(bounds):
        classes = start + np.flatnonzero(present[start:end])
        rows, columns = linear_sum_assignment(np.nan_to_num(class_scores[classes, start:end]), maximize=True)
        matched[classes[rows]] = start + columns
    return matched


def centroid_offsets(class_counts: NDArray, sizes: list[int]) -> NDArray[np.float32]:
    """For each centroid, the log of its task's images per centroid, as a share over the tasks."""
    per_centroid = np.add.reduceat(class_counts, np.cumsum([0, *sizes[:-1]])) / sizes
    return np.log(per_centroid / per_centroid.sum() + EPSILON).repeat(sizes).astype(np.float32)


class MCG(DER):
    Settings = MCGSettings
    recipe = "mcg"
    late_keys = DER.late_keys | {"train.frozen_precision": "gate"}  # which has a frozen expert in the first task
    cross_entropies = ("ce", "centroid")
    capturable = True  # the stages that it takes from DER. The gate's matches centroids on the host.
    model: GatedNetwork

    def network(self) -> GatedNetwork:
        return GatedNetwork(build_extractor(self.config), build_extractor(self.config), self.settings.gate_temperature)

    def classifier(self, task: Task) -> nn.Module:
        return self.model.classifier.append(nn.Linear(self.model.dim, task.new_classes, bias=False))

    def expand(self, task: Task) -> None:
        super().expand(task)
        self.model.gate.add_task(task.new_classes)
        classes = task.seen_classes
        self.class_map: nn.Module = grown_linear(self.class_map if task.index else None, classes, classes)

    def stages(self, task: Task, data: TaskData) -> Phases:
        yield from super().stages(task, data)
        yield Stage(
            "gate",
            data.samples,
            [self.model.gate, self.class_map],
            functools.partial(self.gate_losses, class_counts=data.class_counts(data.samples)),
            self.config.schedule("gate"),
            frozen=self.model.frozen_extractors(),
            view_bank=self.settings.view_bank or 0,
            randaugment=self.settings.gate_randaugment,
        )

    def gate_losses(self, batch: Batch, class_counts: NDArray) -> Losses:
        assert batch.frozen is not None
        task, scores = self.task, self.model.gate(batch.images).float()
        # A dot product with a class's mean feature is the mean of its images' scores.
        sums = scores.new_zeros(task.seen_classes, task.seen_classes).index_add_(0, batch.labels, scores.detach())
        in_batch = np.bincount(np.concatenate(batch.rank_labels), minlength=task.seen_classes)
        means = np.array(batch.global_sum(sums[None]).tolist()) / in_batch.clip(min=1)[:, None]
        targets = batch.tensor(match_centroids(means, in_batch > 0, task.bounds[: task.index + 2]))[batch.labels]

        offsets = batch.tensor(centroid_offsets(class_counts, task.sizes))
        priors = batch.tensor(np.log(class_counts / class_counts.sum() + EPSILON).astype(np.float32))
        experts = self.model.classify(batch.frozen).float().log_softmax(1)
        imitation = (self.class_map(scores) + priors).log_softmax(1)
        return {
            "centroid": F.cross_entropy(scores + offsets, targets, reduction="none"),
            "kl": F.kl_div(imitation, experts, reduction="none", log_target=True).sum(1),
        }

    def scores(self, images: Tensor, frozen: Tensor | None) -> dict[str, Tensor]:
        model = self.model
        logits, tasks = model.classify(model.features(images, frozen)), model.gate.task_scores(images)
        return {"accuracy": model.weigh(logits, tasks), "ungated": logits, "gate_task": tasks}
