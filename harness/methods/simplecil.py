"""SimpleCIL and APER (Zhou et al., 2024): the nearest class mean, on features that are fixed after the first task."""

from typing import Any, ClassVar

from torch import Tensor, nn

from harness.config import Config
from harness.methods import Batch, Features, Losses, Method, Phases, Stage, Task, TaskData
from harness.methods.adapters import AdapterSettings, add_adapter, new_class_loss, newest_features
from harness.models.backbones import fixed_backbone
from harness.models.fixed import FixedNetwork, Prototypes
from harness.models.network import freeze


class SimpleCILSettings(AdapterSettings):
    adapt: bool = False  # train an adapter on the first task


class SimpleCIL(Method):
    Settings = SimpleCILSettings
    recipe = "simplecil"
    discards = ("head",)
    late_keys = {}
    uses_memory = False
    keeps_plain: ClassVar[bool] = False  # the backbone's own features, beside the adapted ones
    model: FixedNetwork

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model = FixedNetwork(fixed_backbone(config), plain=self.keeps_plain or not self.settings.adapt)
        self.model.classifier = self.classifier()

    def classifier(self) -> nn.Module:
        return Prototypes()

    def expand(self, task: Task) -> None:
        if self.settings.adapt and not task.index:
            self.head = add_adapter(self.model, self.config, self.settings, task.new_classes)
        elif self.settings.adapt:
            freeze(self.model.adapted[0])
        self.grow(task)

    def grow(self, task: Task) -> None:
        prototypes: Any = self.model.classifier
        prototypes.grow(task.seen_classes, len(self.model.extractors) * self.model.dim)

    def stages(self, task: Task, data: TaskData) -> Phases:
        if self.settings.adapt and not task.index:
            yield Stage("train", data.new, [self.model.adapted[0], self.head], self.losses, self.schedule())
            freeze(self.model.adapted[0])
        yield Features("fit", data.shuffled(data.new, "fit"), self.model.extractors, self.fit)

    def losses(self, batch: Batch) -> Losses:
        return {"ce": new_class_loss(batch, self.head(newest_features(self.model, batch)))}

    def fit(self, features: Tensor, labels: Tensor) -> None:
        """The rows are the task's images, in a random order."""
        prototypes: Any = self.model.classifier
        prototypes.remember(features, labels)


class APER(SimpleCIL):
    recipe = "aper"
    late_keys = {}
    keeps_plain = True
