"""Our own method: DER in which each new extractor trains alone, so that a step costs the same in every task."""

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from harness.config import Config
from harness.methods import SECOND_TASK, Batch, Herd, Losses, Method, MethodSettings, Phases, Stage, Task, TaskData
from harness.methods.expansion import auxiliary_targets
from harness.models.backbones import build_extractor
from harness.models.expandable import ExpandableNetwork
from harness.models.network import freeze


class FastDERSettings(MethodSettings):
    aux_weight: NonNegativeFloat = 1


class FastDER(Method):
    Settings = FastDERSettings
    recipe = "der-fast"
    discards = ("head", "aux", "log_shares")
    late_keys = dict.fromkeys(["method.aux_weight", "train.frozen_precision"], SECOND_TASK)
    late_keys |= {"train.classifier_views": "balance"}
    capturable = True
    model: ExpandableNetwork
    log_shares: Tensor  # of each class in the task's training set

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model = ExpandableNetwork(build_extractor(config))

    def expand(self, task: Task) -> None:
        model = self.model
        if task.index:
            model.add_extractor()
        self.head = nn.Linear(model.dim, task.seen_classes, bias=False)  # these two see the new extractor alone
        self.aux = nn.Linear(model.dim, task.new_classes + 1, bias=False)
        self.register_buffer("log_shares", torch.zeros(task.seen_classes))

        # The old classes keep their weights on the old extractors. The rest is zero until the new one has trained.
        classifier = nn.Linear(model.total_dim, task.seen_classes, bias=False)
        with torch.no_grad():
            classifier.weight.zero_()
            if task.index:
                classifier.weight[: task.old_classes, : -model.dim] = model.classifier.get_parameter("weight")
        model.classifier = classifier

    def stages(self, task: Task, data: TaskData) -> Phases:
        model = self.model
        shares = data.class_counts(data.samples) / len(data.samples)
        self.log_shares.copy_(torch.from_numpy(np.log(shares, dtype=np.float32)))
        yield Stage(
            "train",
            data.samples,
            [model.newest, self.head, *([self.aux] if task.index else [])],
            self.train_losses,
            self.schedule(),
            capturable=self.capturable,
        )
        freeze(model.newest)
        self.copy_head()
        if task.index:
            yield Stage(
                "balance",
                data.balanced(),
                [model.classifier],
                self.balance_losses,
                self.config.schedule("balance"),
                frozen=model.frozen_extractors(),
                capturable=self.capturable,
                classifier_only=True,
                needs_images=type(self).balance_losses is not FastDER.balance_losses,
            )
        yield Herd(embed=model.newest)

    def train_losses(self, batch: Batch) -> Losses:
        """Adding `log_shares` spares the head from learning that the old classes are rare."""
        features = self.model.newest(batch.images)
        losses = {"ce": batch.cross_entropy(self.head(features) + self.log_shares, batch.labels)}
        if self.task.index:
            losses["aux"] = batch.cross_entropy(self.aux(features), auxiliary_targets(batch.labels, batch.old_classes))
        return losses

    @torch.no_grad()
    def copy_head(self) -> None:
        """The new classes start from the head's rows, which learned from all their images, less the mean old row."""
        rows, old = self.head.weight, self.task.old_classes
        mean = rows[:old].mean(0) if old else rows.mean(0)
        self.model.classifier.get_parameter("weight")[old:, -self.model.dim :] = rows[old:] - mean

    def balance_losses(self, batch: Batch) -> Losses:
        assert batch.frozen is not None
        return {"ce": batch.cross_entropy(self.model.classify(batch.frozen), batch.labels)}
