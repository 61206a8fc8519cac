"""DER with CutMix (Yun et al., 2019): a box of each image comes from another image, and so does part of its label."""

from dataclasses import replace

import torch

from harness.methods import Stage
from harness.methods.der import DER


class CutMix(DER):
    recipe = "der"

    def stages(self, task, data):
        for phase in super().stages(task, data):
            is_main = isinstance(phase, Stage) and phase.name == "train"
            yield replace(phase, transform=self.cut_and_mix) if is_main else phase

    def box(self, batch):
        """A mask of the pixels to replace. It is the same on every rank, and in every call of one step."""
        random, size = batch.generator("box"), batch.images.shape[-1]
        side = round(size * random.uniform() ** 0.5)
        top, left = random.randint(size - side + 1, size=2)
        mask = torch.zeros(size, size, dtype=torch.bool, device=batch.images.device)
        mask[top : top + side, left : left + side] = True
        return mask

    def cut_and_mix(self, batch):
        return torch.where(self.box(batch), batch.partners(batch.images), batch.images)

    def train_losses(self, batch):
        new = self.model.newest(batch.images)
        logits = self.model.classifier(new if batch.frozen is None else torch.cat([batch.frozen, new], dim=1))
        losses = {"ce": self.mixed_loss(batch, logits, batch.labels)}
        if "aux" in self.heads:
            targets = (batch.labels - batch.old_classes + 1).clamp(min=0)  # all old classes count as one
            losses["aux"] = self.mixed_loss(batch, self.heads["aux"](new), targets)
        return losses

    def mixed_loss(self, batch, logits, targets):
        own, pasted = batch.cross_entropy(logits, targets), batch.cross_entropy(logits, batch.partners(targets))
        return own + self.box(batch).float().mean() * (pasted - own)
