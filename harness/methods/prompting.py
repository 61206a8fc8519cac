"""L2P (Wang et al., 2022), DualPrompt (Wang et al., 2022) and CODA-Prompt (Smith et al., 2023)."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, model_validator

from harness.config import Config
from harness.methods import Batch, Losses, Method, MethodSettings, Phases, Stage, Task, TaskData
from harness.methods.adapters import new_class_loss
from harness.models.backbones import fixed_backbone
from harness.models.network import Extractor
from harness.models.prompts import CodaPrompts, DualPrompts, Prompted, PromptNetwork, PromptPool
from harness.models.tuned import require_vit
from sharding.errors import InputError

Count = Annotated[int, Field(ge=1, le=1024)]


class Prompting(Method):
    """Prompts and the newest head learn to tell the task's own classes apart."""

    uses_memory = False
    model: PromptNetwork

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        backbone = fixed_backbone(config)
        require_vit(backbone, config.model.backbone)
        self.model = PromptNetwork(backbone, self.prompts(backbone))
        require_vit(backbone, config.model.backbone, self.model.prompted.blocks_needed)

    def prompts(self, backbone: Extractor) -> Prompted:
        raise NotImplementedError

    def expand(self, task: Task) -> None:
        self.model.add_task(task.new_classes)

    def stages(self, task: Task, data: TaskData) -> Phases:
        trains = [self.model.prompted, self.model.heads[-1]]
        yield Stage("train", data.new, trains, self.losses, self.schedule(), frozen=[self.model.backbone])

    def losses(self, batch: Batch) -> Losses:
        assert batch.frozen is not None
        ce = new_class_loss(batch, self.model.heads[-1](self.model.features(batch.images, batch.frozen)))
        closeness = self.model.prompted.closeness(batch.frozen)
        return {"ce": ce} if closeness is None else {"ce": ce, "pull": -closeness}


class DualPromptSettings(MethodSettings):
    length: Count = 5
    pull_weight: NonNegativeFloat = 0.1


class L2PSettings(DualPromptSettings):
    pool: Count = 10
    chosen: Count = 5

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.chosen > self.pool:
            raise ValueError(f"method.chosen={self.chosen} is more than method.pool={self.pool}. Lower it")
        return self


class CodaPromptSettings(MethodSettings):
    length: Count = 4  # keys, and as many values
    pool: Count = 100


class L2P(Prompting):
    Settings = L2PSettings
    recipe = "l2p"
    late_keys = {}

    def prompts(self, backbone: Extractor) -> Prompted:
        return PromptPool(backbone, self.settings.pool, self.settings.length, self.settings.chosen)


class DualPrompt(Prompting):
    Settings = DualPromptSettings
    recipe = "dualprompt"
    late_keys = {}

    def prompts(self, backbone: Extractor) -> Prompted:
        return DualPrompts(backbone, self.settings.length)


class CodaPrompt(Prompting):
    Settings = CodaPromptSettings
    recipe = "coda-prompt"
    late_keys = {}

    def prompts(self, backbone: Extractor) -> Prompted:
        return CodaPrompts(backbone, self.settings.length)

    @classmethod
    def reads_ahead(cls, config: Config, task: Task) -> dict[str, Any]:
        return {"the number of tasks that share the pool": len(task.bounds) - 1}

    def expand(self, task: Task) -> None:
        pool, tasks, dim = self.settings.pool, len(task.bounds) - 1, self.model.backbone.dim
        if not tasks <= pool <= dim:
            raise InputError(
                f"method.pool={pool} should be between {tasks}, for one component a task, and {dim}, the most that "
                "can be orthogonal in this backbone."
            )
        assert isinstance(self.model.prompted, CodaPrompts)
        self.model.prompted.per_task = pool // tasks
        super().expand(task)
