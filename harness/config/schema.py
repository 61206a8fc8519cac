"""Every config key, with its type, range and default. `docs/reference/configuration.md` says what each means."""

from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from harness.config.hub import is_pretrained

FORMAT = 1
# Marks a key that stored runs may lack. Its default does what they did, and is no part of an experiment's identity.
ADDED = "added"
LARGEST_NUMBER = 1e30
OPTIMIZERS = ("sgd", "adam", "adamw", "muon")

Share = Annotated[float, Field(ge=0, le=1)]
Epochs = Annotated[int, Field(ge=1, le=100_000)]
Layout = Literal["folder", "list", "parquet", "arrow", "arrays", "cifar", "ilsvrc", "webdataset", "beton"]
BatchSize = Annotated[int, Field(ge=1, le=1 << 20)]
# What a stored run may keep from the release that began it. `stored.py` says what each does.
Rule = Literal["first-release", "float-frozen", "scored-copies", "dropped-alpha"]


def _null_is(off: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: off if value is None else value)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)

    @field_validator("*")
    @classmethod
    def _fits_float32(cls, value: Any) -> Any:
        if isinstance(value, float) and abs(value) > LARGEST_NUMBER:
            raise ValueError(f"it should be at most {LARGEST_NUMBER:g}, as training computes in 32 bits or fewer")
        return value

    def unused_additions(self) -> list[str]:
        fields = type(self).model_fields.items()
        return [key for key, field in fields if ADDED in field.metadata and getattr(self, key) == field.default]


class Data(Section):
    path: str | None = None
    download: bool = False
    train_per_class: PositiveInt | None = None
    test_per_class: PositiveInt | None = None
    validation_per_class: NonNegativeInt | Literal["auto"] = 0  # "auto" is a tenth of each class
    test_fraction: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, ADDED] = None
    layout: Annotated[Layout | None, ADDED] = None
    test_split: Annotated[str | None, ADDED] = None
    image_column: Annotated[str | None, ADDED] = None
    label_column: Annotated[str | None, ADDED] = None
    value_range: Annotated[tuple[float, float] | None, ADDED] = None
    image_size: Annotated[int, Field(ge=1, le=1024)] = 32
    jpeg: Annotated[Literal["exact", "reduced"], ADDED] = "exact"
    workers: Annotated[int, Field(ge=0, le=256)] | None = None
    cache_dir: str | None = None
    cache_gb: PositiveFloat = 200
    feature_cache_gb: NonNegativeFloat = 10

    @field_validator("value_range")
    @classmethod
    def _rising(cls, values: tuple[float, float] | None) -> tuple[float, float] | None:
        if values and values[0] >= values[1]:
            raise ValueError("it should be [low,high], with the lower value first")
        return values


class Augment(Section):
    crop: Literal["pad", "random"] = "pad"
    smallest_crop: Annotated[float, Field(gt=0, le=1), ADDED] = 0.08  # of the area, in a random crop
    padding: Annotated[int, Field(ge=0, le=64)] = 4
    flip: bool = True
    brightness: Share = 0
    contrast: Share = 0
    saturation: Share = 0
    randaugment: bool = False
    autoaugment: Annotated[Literal["none", "cifar10", "imagenet"], ADDED] = "none"
    cutout: Annotated[int, Field(ge=0, le=1024), ADDED] = 0
    supcon: bool = False
    test_crop: Literal["whole", "squash", "centre"] = "whole"
    test_share: Annotated[float, Field(ge=0.1, le=1), ADDED] = 0.875
    interpolation: Annotated[Literal["bilinear", "bicubic"], ADDED] = "bilinear"
    mean: tuple[Share, Share, Share] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)


class Protocol(Section):
    dataset: Literal[
        "cifar100",
        "imagenet100",
        "imagenet1000",
        "tiny-imagenet",
        "cub200",
        "cub200-pilot",
        "imagenet-r",
        "imagenet-r-pilot",
        "any",
    ] = "any"
    subset: Literal["der", "pycil"] = "der"
    order: int | list[int] | list[str] | str = "natural"
    classes: PositiveInt | None = None
    base: NonNegativeInt | None = None
    increment: PositiveInt | None = None
    tasks: Annotated[Annotated[list[PositiveInt], Field(min_length=1)] | None, ADDED] = None
    shots: Annotated[PositiveInt | None, ADDED] = None
    imbalance: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, ADDED] = None
    memory: NonNegativeInt | None = None
    memory_per_class: NonNegativeInt | None = None
    budget_mb: Annotated[PositiveFloat | None, ADDED] = None
    budget_tflop: Annotated[PositiveFloat | None, ADDED] = None
    exemplars: Annotated[Literal["herding", "random", "own"], ADDED] = "herding"
    memories: Annotated[int, Field(ge=1, le=64)] = 1

    @field_validator("order", mode="plain")
    @classmethod
    def _name_seed_or_list(cls, order: Any) -> Any:
        if isinstance(order, list):
            numbers = all(str(entry).isdecimal() and str(int(entry)) == str(entry) for entry in order)
            return [int(entry) if numbers else str(entry) for entry in order]
        if not isinstance(order, int | str):
            raise ValueError("should be the name of an order, a seed, or a list of classes")
        return int(order) if str(order).isdecimal() else str(order)


class Model(Section):
    backbone: str = "resnet"
    weights: Annotated[str | None, ADDED] = None
    lr_factor: Annotated[float, Field(gt=0, le=1), ADDED] = 0.001  # of a stage's rate, for pretrained weights
    width: Annotated[int, Field(ge=1, le=512)] = 64
    blocks: Annotated[int, Field(ge=1, le=64)] | None = None
    stem: Literal["auto", "cifar", "cifar-strided", "imagenet", "imagenet-3x3"] = "auto"
    zero_init: bool = True
    batch_norm: Literal["global", "per-rank"] = "global"

    @model_validator(mode="after")
    def _weights_have_an_architecture(self) -> Self:
        if self.weights and not is_pretrained(self.backbone):
            raise ValueError(
                f"model.weights needs one of timm's architectures, such as model.backbone=resnet50 or "
                f"vit_base_patch16_224, which {self.backbone} is not"
            )
        return self


class MethodSettings(Section):
    """The keys under `method.`. A method adds its own in a subclass."""

    name: str = "der-contrastive"


class RecordedSettings(MethodSettings):
    """The keys of a user's method as a run recorded them. Reading these does not import the method."""

    model_config = ConfigDict(extra="allow")


class Schedule(Section):
    """How one stage is optimised. `warmup` and `milestones` are in epochs."""

    epochs: Epochs = 170
    # The length in steps. The `epochs`, with the warm-up and the milestones, are then stretched over them.
    steps: Annotated[Annotated[int, Field(ge=1, le=10**9)] | None, ADDED] = None
    batch_size: BatchSize = 128
    drop_last: bool = False
    optimizer: str = "sgd"
    lr: PositiveFloat = 0.1
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    nesterov: Annotated[bool, ADDED] = False
    weight_decay: NonNegativeFloat = 5e-4
    muon_rest: Annotated[Literal["sgd", "adam", "adamw"], ADDED] = "sgd"  # for the parameters that are not Muon's
    muon_factor: Annotated[PositiveFloat, ADDED] = 1
    muon_momentum: Annotated[float, Field(ge=0, lt=1), ADDED] = 0.8
    muon_weight_decay: Annotated[NonNegativeFloat, ADDED] = 0.05
    label_smoothing: Annotated[float, Field(ge=0, lt=1), ADDED] = 0
    clip: NonNegativeFloat = 0
    warmup: NonNegativeFloat = 0
    warmup_from: NonNegativeFloat | None = None
    decay: Literal["milestones", "linear", "cosine", "cosine-by-epoch", "quarter-cosine"] = "milestones"
    milestones: list[NonNegativeFloat] = []
    milestone_factor: Annotated[float, Field(gt=0, le=1), ADDED] = 0.1
    final_lr: NonNegativeFloat = 0

    @field_validator("optimizer")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in OPTIMIZERS and ":" not in name:
            raise ValueError(f"it should be {', '.join(OPTIMIZERS)}, or your own as file.py:name")
        return name

    @property
    def has_own_optimizer(self) -> bool:
        return ":" in self.optimizer

    @property
    def elementwise_optimizer(self) -> str:
        """The one whose rate is `lr`. Muon's own is derived from it."""
        return self.muon_rest if self.optimizer == "muon" else self.optimizer


class Train(Schedule):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    log_every: PositiveInt = 20
    min_steps: Annotated[int, Field(ge=0, le=100_000), _null_is(0)] = 200
    short_stages: list[str] = []  # those that `min_steps` applies to; each recipe names its own
    short_lr: NonNegativeFloat = 0  # up to which a lengthened stage's rate rises, for recipes whose own is tiny
    # `load_config` sets these two to "auto".
    frozen_precision: Annotated[Literal["auto", "int8", "same"], _null_is("same"), ADDED] = "same"
    classifier_views: Annotated[Literal["auto"] | Annotated[int, Field(ge=0, le=1024)], _null_is(0), ADDED] = 0


class Engine(Section):
    zero_stage: Annotated[int, Field(ge=0, le=2)] = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    tuned: bool = True
    compile: bool | None = None
    cuda_graphs: bool | None = None
    capture_collectives: bool = False
    frozen: Literal["loop", "streams", "grouped", "cudnn"] = "loop"
    overlap: bool = True
    recompute: bool = False
    bank_dir: str | None = None
    timeout_seconds: Annotated[float, Field(ge=1, le=86_400)] = 600


class Checkpoint(Section):
    every_seconds: NonNegativeFloat = 300
    accept_edits: bool = False


class Wandb(Section):
    # Other YAML readers turn a bare `off` into false before it gets here, and W&B's own word is "disabled".
    mode: Annotated[
        Literal["off", "offline", "online"],
        BeforeValidator(lambda mode: "off" if str(mode).lower() in ("false", "disabled") else mode),
    ] = "off"
    project: str = "cil-harness"
    entity: str | None = None
    group: str | None = None
    name: str | None = None


class Config(Section):
    format: int = FORMAT
    kept_rules: list[Rule] = []
    preset: str = "custom"
    seed: Annotated[int, Field(ge=0, lt=1 << 63)] = 1993
    data: Data = Data()
    augment: Augment = Augment()
    protocol: Protocol = Protocol()
    model: Model = Model()
    method: SerializeAsAny[MethodSettings] = MethodSettings()
    train: Train = Train()
    stages: dict[str, Schedule] = {}  # a stage's keys that are not set follow `train`
    engine: Engine = Engine()
    checkpoint: Checkpoint = Checkpoint()
    wandb: Wandb = Wandb()
    _unconverted_rates: dict[str, Any] = {}  # those that `load_config` has changed for another optimiser, as they were

    @model_validator(mode="after")
    def _cutout_fits(self) -> Self:
        if (side := self.augment.cutout) > self.data.image_size:
            raise ValueError(f"augment.cutout={side} is larger than data.image_size={self.data.image_size}. Lower it")
        return self

    @model_validator(mode="after")
    def _has_pretrained_weights(self) -> Self:
        if "lr_factor" not in self.model.unused_additions() and not is_pretrained(self.model.backbone):
            raise ValueError(
                f"model.lr_factor is for pretrained weights, and model.backbone={self.model.backbone} has none"
            )
        return self

    @property
    def is_from_first_release(self) -> bool:
        """Whether these are the settings of a run or sweep that the first release stored."""
        return "first-release" in self.kept_rules

    @property
    def own_code(self) -> list[str]:
        """The references to a user's own method, backbone and optimisers."""
        optimizers = [schedule.optimizer for schedule in (self.train, *self.stages.values())]
        return [name for name in dict.fromkeys([self.method.name, self.model.backbone, *optimizers]) if ":" in name]

    def schedule(self, stage: str = "train") -> Schedule:
        """The `train` schedule, changed by what `stages.<stage>` sets. `train.steps` is for the main stage alone."""
        own = self.stages[stage].model_dump(exclude_unset=True) if stage in self.stages else {}
        own = own if stage in ("train", "first") else {"steps": None} | own
        return Schedule(**(self.train.model_dump(include=set(Schedule.model_fields)) | own))

    def as_dict(self) -> dict[str, Any]:
        """Plain data, as in a run's `config.yaml`."""
        stages = {name: stage.model_dump(mode="json", exclude_unset=True) for name, stage in self.stages.items()}
        return self.model_dump(mode="json") | {"stages": stages}

    def as_yaml(self) -> str:
        return yaml.safe_dump(self.as_dict(), sort_keys=False)

    def changed(self, section: str, **values: Any) -> "Config":
        """A copy with other values, which are not checked, in one section."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
