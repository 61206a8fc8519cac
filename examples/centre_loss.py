"""One more loss on the paper's method: pull each feature towards a learned centre of its class."""

from torch import nn

from harness.methods.der import DER


class CentreLoss(DER):
    class Settings(DER.Settings):
        centre_weight: float = 0.01  # the key method.centre_weight, which weighs the loss named "centre"

    def expand(self, task):
        super().expand(task)
        self.heads["centres"] = nn.Embedding(task.seen_classes, self.model.dim)

    def feature_losses(self, batch, new, old):
        distances = (new - self.heads["centres"](batch.labels)).square().mean(1)
        return super().feature_losses(batch, new, old) | {"centre": distances}
