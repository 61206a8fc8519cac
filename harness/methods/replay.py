"""One network and cross-entropy: the floors `finetune` and `replay`, and the upper bound `joint`."""

import numpy as np

from harness.config import Config
from harness.methods import Batch, Losses, Method, Phases, Stage, Task, TaskData
from harness.models.backbones import build_extractor
from harness.models.expandable import ExpandableNetwork
from harness.models.linear import grown_linear


class Replay(Method):
    """Keep training on the new images and the memory."""

    recipe = "replay"
    late_keys = {}
    model: ExpandableNetwork

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model = self.network()

    def network(self) -> ExpandableNetwork:
        return ExpandableNetwork(build_extractor(self.config))

    def expand(self, task: Task) -> None:
        old = self.model.classifier if task.index else None
        self.model.classifier = grown_linear(old, self.model.dim, task.seen_classes)

    def stages(self, task: Task, data: TaskData) -> Phases:
        yield Stage("train", np.concatenate([data.samples, *data.past]), [self.model], self.losses, self.schedule())

    def losses(self, batch: Batch) -> Losses:
        return {"ce": batch.cross_entropy(self.model(batch.images), batch.labels)}


class Finetune(Replay):
    """No memory, and only the new classes' logits are trained."""

    recipe = "finetune"
    late_keys = {}
    uses_memory = False

    def losses(self, batch: Batch) -> Losses:
        logits = self.model(batch.images)[:, batch.old_classes :]
        return {"ce": batch.cross_entropy(logits, batch.labels - batch.old_classes)}


class Joint(Replay):
    """Every image of every class seen so far."""

    recipe = "joint"
    late_keys = {}
    uses_memory = False
    sees_past = True
