"""Methods as researchers write them: some use the far ends of the interface, and some break its rules."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional as F

from harness.methods import Features, Method, Score, Stage, Statistics, Survey
from harness.methods.der import DER
from harness.methods.replay import Replay
from harness.models.backbones import build_extractor
from harness.models.network import Network, freeze, trainable_copy


class Prototypes(Network):
    def __init__(self, extractor):
        super().__init__()
        self.extractor = freeze(extractor)

    def frozen_extractors(self):
        return [self.extractor]

    def features(self, images, frozen=None):
        return self.extractor(images) if frozen is None else frozen

    def classify(self, features):
        return -torch.cdist(features, self.centres)


class NeverTrains(Method):
    recipe, uses_memory = "finetune", False

    def __init__(self, config):
        super().__init__(config)
        self.model = Prototypes(build_extractor(config))

    def expand(self, task):
        old = self.model.centres if task.index else torch.zeros(0, self.model.extractor.dim)
        self.keep(torch.cat([old, torch.zeros(task.new_classes, old.shape[1])]))

    def keep(self, centres):
        self.model.register_buffer("centres", centres)

    def stages(self, task, data):
        def measure(chunk):
            members = F.one_hot(chunk.labels - task.old_classes, task.new_classes).double()
            return {"total": members.T @ chunk.frozen.double(), "count": members.sum(0)}

        def store(sums):
            self.model.centres[task.old_classes :] = sums["total"] / sums["count"][:, None]

        yield Statistics("centres", data.new, measure, store, frozen=self.model.frozen_extractors())


class CentresInAnAttribute(NeverTrains):
    def keep(self, centres):
        self.model.centres = centres


class LateBuffer(Replay):
    def stages(self, task, data):
        self.register_buffer("late", torch.ones(1))
        yield from super().stages(task, data)


class AnchorInAnAttribute(Replay):
    def expand(self, task):
        self.anchor = {name: value.clone() for name, value in self.model.newest.state_dict().items()}
        super().expand(task)


class ClashingNames(Replay):
    def losses(self, batch):
        logits = self.model(batch.images)
        return {"loss": F.cross_entropy(logits, batch.labels, reduction="none"), "task": logits.square().mean(1)}


class PlainNames(ClashingNames):
    def losses(self, batch):
        return dict(zip(["first", "second"], super().losses(batch).values(), strict=True))


class Rounds(Replay):
    """It trains until a buffer that each round overwrites says stop, and then once more if a score is above zero."""

    def expand(self, task):
        super().expand(task)
        self.register_buffer("seen", torch.zeros(()))

    def stages(self, task, data):
        while self.seen < 2 * len(data.new):
            yield Stage("round", data.samples, [self.model], self.losses, self.schedule())
            yield Statistics("count", data.new, lambda chunk: {"n": len(chunk.ids)}, self.count)
        self.seen.zero_()
        score = Score("label", data.samples, lambda chunk: chunk.labels, by_class=True)
        yield score
        if score.value == (task.seen_classes - 1) / 2:
            yield Stage("reward", data.new, [self.model.classifier], self.losses, self.schedule())

    def count(self, sums):
        self.seen += sums["n"]


class DecidesByAnAttribute(Replay):
    def stages(self, task, data):
        found = {}
        yield Statistics("count", data.new, lambda chunk: {"n": len(chunk.ids)}, found.update)
        yield Stage("informed" if found else "blind", data.samples, [self.model], self.losses, self.schedule())


class Adapts(Replay):
    """In the first and the third task, one block of a frozen network learns."""

    def __init__(self, config):
        super().__init__(config)
        freeze(self.model.newest)

    def stages(self, task, data):
        block = [] if task.index == 1 else [self.model.newest.stages[2]]
        yield Stage("train", data.samples, [self.model, *block], self.losses, self.schedule())


class AdaptsWhatItCaches(Adapts):
    def stages(self, task, data):
        extractor = self.model.newest
        yield Stage("train", data.samples, [extractor.stem], self.losses, self.schedule(), frozen=[extractor])


class ShiftsAnOldExtractor(DER):
    def stages(self, task, data):
        yield from super().stages(task, data)
        if task.index == 1:
            self.model.extractors[0].stem[0][1].running_mean.data += 1


class KeepsTheLast(Replay):
    def choose_exemplars(self, features, label, count):
        return torch.arange(len(features)).flip(0)

    def exemplar_values(self, chunk):
        return {"id": torch.tensor(chunk.ids), "ones": torch.ones(len(chunk.ids), self.task.index + 1)}

    def losses(self, batch):
        losses = super().losses(batch)
        if self.task.index:
            ids = batch.tensor(batch.ids)
            losses["wrong"] = (batch.stored("id") != ids * ~batch.is_new).float()
            losses["wrong"] += batch.stored("ones").sum(1) != (batch.labels // 2 + 1) * ~batch.is_new
        return losses


class ChoosesOneTwice(Replay):
    def choose_exemplars(self, features, label, count):
        return [0] * count


class NormAndGate(nn.BatchNorm2d):
    def forward(self, maps):
        return F.silu(super().forward(maps))


def gated_net():
    return nn.Sequential(nn.Conv2d(3, 4, 5, 3), NormAndGate(4), nn.Conv2d(4, 6, 3, 2), NormAndGate(6))


class KeepsAndScores(KeepsTheLast):
    """Its last stage happens only after a score, so a forecast does not know where its herding comes."""

    unused_in_first_task = ()

    def stages(self, task, data):
        yield from super().stages(task, data)
        score = Score("label", data.new, lambda chunk: chunk.labels)
        yield score
        if score.value > 0:
            yield Stage("reward", data.samples, [self.model.classifier], self.losses, self.schedule())


class FailsLate(Replay):
    def stages(self, task, data):
        events = {15: self.misspelt} if task.index == 2 else {}
        yield Stage("train", data.samples, [self.model], self.losses, self.schedule(), events=events)

    def misspelt(self):
        self.model.clasifier.reset_parameters()


class EditsItsImages(DER):
    """`method.how` changes the images, so that the frozen features no longer match."""

    class Settings(DER.Settings):
        how: str = "in place"

    def train_losses(self, batch):
        images, how = batch.images, self.settings.how
        if how == "in place":
            images.neg_()
        elif how == "replace":
            batch = replace(batch, images=-images)
        else:
            batch.images = -images
        if how == "with its features" and self.task.index:
            batch.frozen = torch.cat([part(batch.images) for part in self.model.frozen_extractors()], dim=1)
        losses = super().train_losses(batch)
        batch.images = images if how == "and put back" else batch.images
        return losses


class Negates(DER):
    """Its extra loss is the error of the frozen features."""

    def stages(self, task, data):
        for stage in super().stages(task, data):
            yield replace(stage, transform=lambda batch: -batch.images, losses=self.with_error(stage))

    def with_error(self, stage):
        def losses(batch):
            error = batch.images[:, 0, 0, 0] * 0
            if stage.frozen:
                error = (batch.frozen - torch.cat([part(batch.images) for part in stage.frozen], dim=1)).abs().amax(1)
            return stage.losses(batch) | {"error": error, "darkest": batch.images.amin((1, 2, 3))}

        return losses


class Weighs(Replay):
    """It has the loss "drift" in the last task alone."""

    class Settings(Replay.Settings):
        weighed: str = "drift"

    def stages(self, task, data):
        weights = {self.settings.weighed: 3}
        yield Stage("train", data.samples, [self.model], self.losses, self.schedule(), weights=weights)

    def losses(self, batch):
        drift = batch.global_mean(torch.ones(len(batch.images)))
        return super().losses(batch) | ({"drift": drift} if self.task.index == 2 else {})


class CountsEvents(Replay):
    """Each event appends its digit to a number, which every step logs."""

    def expand(self, task):
        super().expand(task)
        self.register_buffer("digits", torch.zeros(()))

    def stages(self, task, data):
        epochs = {0.6: 2, 0.5: 1, 0.99: 3, 1: 4}
        events = {epoch: lambda digit=digit: self.digits.mul_(10).add_(digit) for epoch, digit in epochs.items()}
        yield Stage("train", data.new, [self.model], self.losses, self.schedule(), events=events)

    def losses(self, batch):
        return super().losses(batch) | {"digits": self.digits.clone()}

    def measurements(self):
        return {"digits": int(self.digits)}


class AveragesItsTeacher(Replay):
    def expand(self, task):
        super().expand(task)
        self.average = trainable_copy(self.model.newest)

    def stages(self, task, data):
        events = {0.5: lambda: self.average.load_state_dict(self.model.newest.state_dict())}
        yield Stage("train", data.new, [self.model], self.losses, self.schedule(), teacher=self.average, events=events)


class MeasuresWhatItTrains(Replay):
    def expand(self, task):
        super().expand(task)
        self.register_buffer("means", torch.zeros(2, self.model.dim))

    def stages(self, task, data):
        yield from super().stages(task, data)
        yield Features("cached", data.new, [self.model.newest], lambda rows, _: self.means[0].copy_(rows.mean(0)))
        yield Survey("live", data.new, self.model.newest, lambda rows: rows.mean(0), self.keep)

    def keep(self, by_class):
        self.means[1] = by_class.mean(0)

    def measurements(self):
        return {"gap": float((self.means[0] - self.means[1]).abs().max())}
