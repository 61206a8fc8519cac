"""The two classic baselines without a memory: LwF holds the old outputs in place, and EWC the old weights."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from harness.methods import SECOND_TASK, Batch, Chunk, Losses, MethodSettings, Phases, Statistics, Task, TaskData
from harness.methods.distillation import Distilled, distillation
from harness.methods.replay import Finetune


class LwFSettings(MethodSettings):
    kd_weight: NonNegativeFloat = 3


class LwF(Distilled):
    """Learning without forgetting (Li and Hoiem, 2016): `finetune`, with the old logits distilled on the new images."""

    Settings = LwFSettings
    recipe = "lwf"
    late_keys = {"method.kd_weight": SECOND_TASK}
    uses_memory = False

    def stages(self, task: Task, data: TaskData) -> Phases:
        yield self.main_stage(data.samples, [self.model], by_class_share=False)

    def losses(self, batch: Batch) -> Losses:
        logits, old = self.model(batch.images), batch.old_classes
        losses = {"ce": batch.cross_entropy(logits[:, old:], batch.labels - old)}
        return losses | ({"kd": distillation(logits, batch.teacher(batch.images))} if self.task.index else {})


class EWCSettings(MethodSettings):
    penalty_weight: NonNegativeFloat = 1000
    fisher_max: PositiveFloat = 1e-4


class EWC(Finetune):
    """Elastic weight consolidation (Kirkpatrick et al., 2017), with one running Fisher estimate, as PyCIL has it."""

    Settings = EWCSettings
    recipe = "ewc"
    discards = ("anchor", "is_old")
    late_keys = {"method.penalty_weight": SECOND_TASK}
    # Each has one entry for each weight of the model, in the order of `weights`.
    anchor: Tensor  # the weights as the task began
    fisher: Tensor
    is_old: Tensor  # whether the last task had this weight

    def weights(self) -> Tensor:
        return torch.cat([parameter.flatten() for parameter in self.model.parameters()])

    def expand(self, task: Task) -> None:
        before = {name: parameter.numel() for name, parameter in self.model.named_parameters() if task.index}
        super().expand(task)
        # The classifier's new rows come after its old ones.
        is_old = torch.cat([torch.arange(p.numel()) < before.get(name, 0) for name, p in self.model.named_parameters()])
        fisher = torch.zeros(len(is_old))
        if task.index:
            fisher[is_old] = self.fisher
        self.register_buffer("anchor", self.weights().detach())
        self.register_buffer("fisher", fisher)
        self.register_buffer("is_old", is_old)

    def stages(self, task: Task, data: TaskData) -> Phases:
        yield from super().stages(task, data)
        yield Statistics(
            "fisher",
            data.new,
            self.squared_gradient,
            self.update_fisher,
            gradients=[self.model],
            chunk_size=self.config.train.batch_size,
            augmented=True,
        )

    def losses(self, batch: Batch) -> Losses:
        losses = super().losses(batch)
        if self.task.index:
            losses["penalty"] = (self.fisher * (self.weights() - self.anchor).square()).sum() / 2
        return losses

    def squared_gradient(self, chunk: Chunk) -> dict[str, Tensor]:
        """Of a batch's mean loss, with BatchNorm on that batch's statistics. The running ones stay as they are."""
        statistics = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        self.model.train(len(chunk.images) > 1)
        logits = torch.func.functional_call(self.model, statistics, chunk.images)
        self.model.eval()
        gradients = chunk.gradients(F.cross_entropy(logits, chunk.labels)).values()
        return {"squares": torch.cat([part.flatten() for part in gradients]).square(), "batches": logits.new_ones(())}

    def update_fisher(self, sums: dict[str, Tensor]) -> None:
        """The old estimate counts by the old classes' share."""
        new = (sums["squares"] / sums["batches"]).clamp(max=self.settings.fisher_max).float()
        self.fisher.copy_(new.lerp(self.fisher, self.is_old.float() * self.task.old_classes / self.task.seen_classes))
