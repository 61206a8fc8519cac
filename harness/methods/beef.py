"""BEEF (Wang et al., 2023): each task's extractor learns alone, with an energy loss, and then joins the rest."""

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from harness.methods import Batch, Losses, MethodSettings, Phases, Stage, Task, TaskData
from harness.methods.compression import Compressing
from harness.methods.foster import Beta
from harness.methods.replay import Replay
from harness.models.linear import grown_linear
from harness.models.network import freeze

SAMPLER_STEPS, SAMPLER_RATE, SAMPLER_NOISE = 3, 0.01, 0.001


def scaled_gradient(value: Tensor, inputs: Tensor) -> Tensor:
    """The gradient of a positive scalar. In fp16 it would underflow on its way back, so the value is scaled to
    about 256 first. The factor is a power of two, which changes no bit at the other precisions."""
    factor = (8 - value.detach().clamp(min=1e-12).log2().round()).exp2()
    return torch.autograd.grad(value * factor, inputs)[0].nan_to_num(posinf=0, neginf=0) / factor


class BEEFSettings(MethodSettings):
    energy_weight: NonNegativeFloat = 0.01
    alignment: PositiveFloat = 1.7


class BEEF(Replay):
    Settings = BEEFSettings
    recipe = "beef"
    discards = ("head", "fusion")
    late_keys = {}
    output_of: Tensor  # for each class, the output of the new extractor's head that stands for it

    def expand(self, task: Task) -> None:
        if task.index:
            self.model.add_extractor(start_from=0)
        old = self.model.classifier if task.index else None
        self.model.classifier = fused = grown_linear(old, self.model.total_dim, task.seen_classes)
        fused.weight.data[task.old_classes :] = fused.weight.data[:, -self.model.dim :] = 0
        # One backward prototype per old task, the new classes, and one forward prototype per class seen.
        self.own_outputs = task.index + task.new_classes
        self.head = grown_linear(None, self.model.dim, self.own_outputs + task.seen_classes)
        self.fusion = nn.Parameter(torch.zeros(2, task.index))  # each old task's alpha and beta
        outputs = [*np.repeat(range(task.index), task.sizes[:-1]), *range(task.index, self.own_outputs)]
        self.register_buffer("output_of", torch.tensor(outputs), persistent=False)

    def stages(self, task: Task, data: TaskData) -> Phases:
        model = self.model
        yield Stage("train", data.samples, [model.newest, self.head], self.losses, self.schedule(), passes=2)
        freeze(model.newest)
        if task.index:
            schedule, frozen = self.config.schedule("fuse"), model.frozen_extractors()
            yield Stage(
                "fuse",
                data.balanced(),
                [self.fusion],
                self.fusion_losses,
                schedule,
                frozen=frozen,
                classifier_only=True,
                needs_images=False,
            )
        with torch.no_grad():
            weight, bias = self.contribution()
            model.classifier.get_parameter("weight")[:, -model.dim :] += weight
            model.classifier.get_parameter("bias").add_(bias)

    def contribution(self) -> tuple[Tensor, Tensor]:
        """The weights [classes, d] and biases that the new extractor adds to each class's logit."""
        rows = self.output_of
        alpha, beta = F.pad(self.fusion, (0, self.task.new_classes))[:, rows]
        return (1 + alpha)[:, None] * self.head.weight[rows], (1 + alpha) * self.head.bias[rows] + beta

    def fusion_losses(self, batch: Batch) -> Losses:
        assert batch.frozen is not None
        newest = batch.frozen[:, -self.model.dim :]
        logits = self.model.classifier(batch.frozen) + F.linear(newest, *self.contribution())
        return {"ce": batch.cross_entropy(logits, batch.labels)}

    def losses(self, batch: Batch) -> Losses:
        all_targets, old_tasks = self.output_of[batch.all_labels], self.task.index
        logits = self.head(self.model.newest(batch.images))
        aligned = torch.cat(
            [logits[:, :old_tasks] / self.settings.alignment, logits[:, old_tasks : self.own_outputs]], 1
        )
        sampled = self.head(self.model.newest(self.sample(batch))).index_fill(1, all_targets, 0.0)
        return {
            "ce": batch.cross_entropy(aligned, batch.own(all_targets)),
            "energy": F.cross_entropy(sampled, batch.labels + self.own_outputs, reduction="none"),
        }

    def sample(self, batch: Batch) -> Tensor:
        """The images upside down, moved to lower the log of the global batch's softmax mass on forward prototypes."""
        extractor, images = self.model.newest.eval(), batch.images.flip(2, 3)
        noise = batch.generator("sampler").normal(0, SAMPLER_NOISE, (SAMPLER_STEPS, *images.shape[1:]))
        signs = (batch.uniform("sampler", SAMPLER_STEPS) - 0.5).sign()
        for step, shared_noise in enumerate(batch.tensor(noise.astype(np.float32))):
            images.requires_grad_()
            mass = self.head(extractor(images)).float().softmax(1)[:, self.own_outputs :].sum(1)
            gradient = scaled_gradient(mass.sum(), images) / batch.global_sum(mass.detach()).clamp(min=1e-12)
            images = images.detach() - SAMPLER_RATE * gradient + signs[:, step, None, None, None] * shared_noise
        extractor.train()
        return images


class BEEFCompressSettings(BEEFSettings):
    beta2: Beta = 0.97


class BEEFCompress(Compressing, BEEF):
    Settings = BEEFCompressSettings
    recipe = "beef-compress"
    late_keys = {}

    def expand(self, task: Task) -> None:
        if task.index:
            self.start_from_student(task)
        super().expand(task)

    def stages(self, task: Task, data: TaskData) -> Phases:
        yield from super().stages(task, data)
        if task.index:
            yield self.compression(data)
