"""A whole method: replay that keeps its features near the last task's, then refits its classifier on balanced data."""

from torch import nn
from torch.nn import functional as F

from harness.methods import Method, MethodSettings, Stage
from harness.models.backbones import build_extractor
from harness.models.expandable import ExpandableNetwork
from harness.models.linear import grown_linear
from harness.models.network import frozen_copy


class Anchored(Method):
    recipe = "replay"  # the shipped method whose settings to start from
    defaults = {"stages.refit.epochs": 10, "stages.refit.lr": 0.01}
    discards = ("teacher",)  # each task makes it anew, so it costs no memory

    class Settings(MethodSettings):
        drift_weight: float = 0.5

    def __init__(self, config):
        super().__init__(config)
        self.model = ExpandableNetwork(build_extractor(config))

    def expand(self, task):
        self.teacher = frozen_copy(self.model.newest) if task.index else None
        old = self.model.classifier if task.index else None
        self.model.classifier = grown_linear(old, self.model.dim, task.seen_classes)

    def stages(self, task, data):
        yield Stage("train", data.samples, [self.model], self.losses, self.schedule(), teacher=self.teacher)
        if task.index:
            yield Stage("refit", data.balanced(), [self.model.classifier], self.ce, self.config.schedule("refit"))

    def ce(self, batch):
        return {"ce": F.cross_entropy(self.model(batch.images), batch.labels, reduction="none")}

    def losses(self, batch):
        features = self.model.features(batch.images)
        losses = {"ce": F.cross_entropy(self.model.classify(features), batch.labels, reduction="none")}
        if self.teacher is not None:
            losses["drift"] = (features - batch.teacher(batch.images)).square().mean(1)
        return losses


def small_net():
    """A backbone: any module from images to feature vectors or maps."""
    return nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU())
