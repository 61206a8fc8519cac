"""Every config key, with its type, range, default and meaning.

`scripts/write_keys.py` makes docs/reference/keys.md from this file, so the links in the meanings start from that page.
"""

from dataclasses import dataclass, field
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
Rule = Literal["first-release", "float-frozen", "released-recipes", "scored-copies", "dropped-alpha"]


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
        return [key for key, info in fields if ADDED in info.metadata and getattr(self, key) == info.default]


class Data(Section):
    path: str | None = None
    """Where the dataset is. [Data](data.md) lists the layouts."""
    download: bool = False
    """Fetch CIFAR-100 if it is missing."""
    train_per_class: PositiveInt | None = None
    """Use only the first so many training images of each class."""
    test_per_class: PositiveInt | None = None
    """The same for test images."""
    validation_per_class: NonNegativeInt | Literal["auto"] = 0
    """Hold out so many training images of each class, and score on those. `auto` takes a tenth."""
    test_fraction: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, ADDED] = None
    """Set this share of each class's training images aside as the test set."""
    layout: Annotated[Layout | None, ADDED] = None
    """Which [reading of a folder](data.md#how-a-folder-is-read) to take, where it has several."""
    test_split: Annotated[str | None, ADDED] = None
    """The [split](data.md#splits) to score on. Setting it clears `data.test_fraction`, and the reverse."""
    image_column: Annotated[str | None, ADDED] = None
    """The [column](data.md#columns) of the images, where several could be meant."""
    label_column: Annotated[str | None, ADDED] = None
    """The same for the labels."""
    value_range: Annotated[tuple[float, float] | None, ADDED] = None
    """`[low,high]`, the values that become black and white in [images of more than 8 bits](data.md#image-files)."""
    image_size: Annotated[int, Field(ge=1, le=1024)] = 32
    """The side of the images that the network sees, up to 1,024 pixels."""
    jpeg: Annotated[Literal["exact", "reduced"], ADDED] = "exact"
    """`reduced` [decodes large JPEGs at a smaller size](data.md#image-files)."""
    workers: Annotated[int, Field(ge=0, le=256)] | None = None
    """The processes that decode images on each rank. If unset, the rank's share of the cores, less one with a GPU."""
    cache_dir: str | None = None
    """The folder of [the node's cache](data.md#the-nodes-cache)."""
    cache_gb: PositiveFloat = 200
    """The size of that cache."""
    feature_cache_gb: NonNegativeFloat = 10
    """The size of [the cache of a pretrained backbone's features](../guides/pretrained.md#run-it-again-in-seconds). 0
    is none."""

    @field_validator("value_range")
    @classmethod
    def _rising(cls, values: tuple[float, float] | None) -> tuple[float, float] | None:
        if values and values[0] >= values[1]:
            raise ValueError("it should be [low,high], with the lower value first")
        return values


class Augment(Section):
    crop: Literal["pad", "random"] = "pad"
    """`pad` pads with zeros and then crops. `random` resizes a random box."""
    smallest_crop: Annotated[float, Field(gt=0, le=1), ADDED] = 0.08
    """The least share of the area that a `random` box covers."""
    padding: Annotated[int, Field(ge=0, le=64)] = 4
    """The pixels that `pad` adds on each side."""
    flip: bool = True
    """Mirror images at random."""
    brightness: Share = 0
    """The strength of the first colour jitter."""
    contrast: Share = 0
    """That of the second."""
    saturation: Share = 0
    """That of the third."""
    randaugment: bool = False
    """RandAugment in place of the jitter: timm's 15 operations, 2 draws, magnitude 9 ± 0.5, probability 0.5,
    bilinear."""
    autoaugment: Annotated[Literal["none", "cifar10", "imagenet"], ADDED] = "none"
    """Adds AutoAugment's policy `cifar10` or `imagenet` (Cubuk et al., 2019). Shifts are by whole pixels, rotations and
    shears bilinear, and the fill grey."""
    cutout: Annotated[int, Field(ge=0, le=1024), ADDED] = 0
    """The side of one black square that is put on each view last. It may reach over the edge."""
    supcon: bool = False
    """SupCon's stronger views, in place of the crop and the jitter."""
    test_crop: Literal["whole", "squash", "centre"] = "whole"
    """`whole`; `squash`, which resizes to a square and takes the middle, as DER does; or `centre`, which keeps the
    proportions."""
    test_share: Annotated[float, Field(ge=0.1, le=1), ADDED] = 0.875
    """The share of a side that `squash` and `centre` keep."""
    interpolation: Annotated[Literal["bilinear", "bicubic"], ADDED] = "bilinear"
    """How crops are resized. `bicubic` is slower."""
    mean: tuple[Share, Share, Share] = (0.485, 0.456, 0.406)
    """Subtracted from the three channels."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    """Divides the three channels."""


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
    """The dataset that `data.path` is checked to be. `any` switches the check off."""
    subset: Literal["der", "pycil"] = "der"
    """Whose hundred classes ImageNet-100 means: `der` or `pycil`."""
    order: int | list[int] | list[str] | str = "natural"
    """The order of the classes: a seed, a list of [classes](data.md#classes), or a name. `der-1` to `der-3` are DER's
    CIFAR-100 trials 2 to 4, and `pycil` and `imagenet` are seed 1993."""
    classes: PositiveInt | None = None
    """Use only the first so many classes of the order."""
    base: NonNegativeInt | None = None
    """The number of classes in the first task."""
    increment: PositiveInt | None = None
    """The number in each later task. The last takes what is left."""
    tasks: Annotated[Annotated[list[PositiveInt], Field(min_length=1)] | None, ADDED] = None
    """The number in every task, such as `[50,25,15,10]`, in place of those two."""
    shots: Annotated[PositiveInt | None, ADDED] = None
    """The most training images of each class after the first task."""
    imbalance: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, ADDED] = None
    """A [long tail](configuration.md#few-shots-and-long-tails): the smallest class's share of the largest one's
    images."""
    memory: NonNegativeInt | None = None
    """The number of exemplars in all. Setting this or either of the next two keys clears the others."""
    memory_per_class: NonNegativeInt | None = None
    """The number for each class. A class with fewer images keeps them all."""
    budget_mb: Annotated[PositiveFloat | None, ADDED] = None
    """A [budget](configuration.md#budgets) of memory, which decides the number of exemplars."""
    budget_tflop: Annotated[PositiveFloat | None, ADDED] = None
    """A budget of arithmetic, which decides the number of steps."""
    exemplars: Annotated[Literal["herding", "random", "own"], ADDED] = "herding"
    """How they are chosen: `herding`, `random`, or `own`, which a method that has its own rule starts with."""
    memories: Annotated[int, Field(ge=1, le=64)] = 1
    """The number of separate memories that share that size, as in DyTox's "distributed memory"."""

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
    """`resnet`, `resnet32`, `resnet32-conv` (with convolutions as shortcuts), `convnet`, a torchvision ResNet such as
    `resnet50`, [a pretrained model](../guides/pretrained.md#choose-a-backbone), or [your own](../guides/own-method.md).
    DyTox and RPSNet have their own networks."""
    weights: Annotated[str | None, ADDED] = None
    """[A file of pretrained weights](../guides/pretrained.md#weights-in-one-file) for that architecture."""
    lr_factor: Annotated[float, Field(gt=0, le=1), ADDED] = 0.001
    """The share of a stage's rate at which pretrained weights learn."""
    width: Annotated[int, Field(ge=1, le=512)] = 64
    """64 is every network's published width. The first stage has so many channels in `resnet` and `convnet`, but a
    quarter of them in `resnet32`."""
    blocks: Annotated[int, Field(ge=1, le=64)] | None = None
    """The blocks in each of the network's stages."""
    stem: Literal["auto", "cifar", "cifar-strided", "imagenet", "imagenet-3x3"] = "auto"
    """The first layers: `cifar`, `cifar-strided`, `imagenet` or `imagenet-3x3`. `auto` chooses by the image size."""
    zero_init: bool = True
    """Start each block's last BatchNorm at scale 0, as DER does."""
    batch_norm: Literal["global", "per-rank"] = "global"
    """`per-rank` is faster, but makes the result depend on the number of ranks."""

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
    """The method, also written as `method`. [Methods](methods.md) has each one's further keys."""


class RecordedSettings(MethodSettings):
    """The keys of a user's method as a run recorded them. Reading these does not import the method."""

    model_config = ConfigDict(extra="allow")


class Schedule(Section):
    """How one stage is optimised. `warmup` and `milestones` are in epochs."""

    epochs: Epochs = 170
    """The length of the main stage. Changing it scales every stage, warm-up and milestone that you do not set along
    with it."""
    steps: Annotated[Annotated[int, Field(ge=1, le=10**9)] | None, ADDED] = None
    """The length in steps. The epochs, warm-up and milestones are stretched over them. Other stages do not inherit
    it."""
    batch_size: BatchSize = 128
    """The images in a step, over all ranks together."""
    drop_last: bool = False
    """Leave out an epoch's short last batch."""
    optimizer: str = "sgd"
    """`sgd`, `adam`, `adamw`, `muon` or your own. See [Optimisers](configuration.md#optimisers)."""
    lr: PositiveFloat = 0.1
    """The learning rate."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum, or Adam's β₁."""
    nesterov: Annotated[bool, ADDED] = False
    """Make SGD's momentum Nesterov's."""
    weight_decay: NonNegativeFloat = 5e-4
    """Added to the gradient, or decoupled in `adamw`."""
    muon_rest: Annotated[Literal["sgd", "adam", "adamw"], ADDED] = "sgd"
    """The optimiser of the parameters that are not Muon's. It is the one that `muon` replaced."""
    muon_factor: Annotated[PositiveFloat, ADDED] = 1
    """Multiplies Muon's rate."""
    muon_momentum: Annotated[float, Field(ge=0, lt=1), ADDED] = 0.8
    """Muon's Nesterov momentum."""
    muon_weight_decay: Annotated[NonNegativeFloat, ADDED] = 0.05
    """Muon's decoupled weight decay."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1), ADDED] = 0
    """The share of each target that is spread over all classes. A method whose losses would ignore it refuses it."""
    clip: NonNegativeFloat = 0
    """The largest norm of the gradient. 0 is no limit."""
    warmup: NonNegativeFloat = 0
    """The epochs of warm-up."""
    warmup_from: NonNegativeFloat | None = None
    """The rate from which warm-up rises linearly. If unset, it climbs DER's staircase."""
    decay: Literal["milestones", "linear", "cosine", "cosine-by-epoch", "quarter-cosine"] = "milestones"
    """`milestones`, `linear`, `cosine`, `cosine-by-epoch`, or CODA-Prompt's `quarter-cosine`."""
    milestones: list[NonNegativeFloat] = []
    """The epochs at which the rate falls."""
    milestone_factor: Annotated[float, Field(gt=0, le=1), ADDED] = 0.1
    """The factor by which it falls."""
    final_lr: NonNegativeFloat = 0
    """Where a linear or cosine decay ends."""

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
    """`bf16`, `fp16` or `fp32`. `auto` is fp32 on a CPU, bf16 on a GPU that has it, and otherwise fp16. Scores are
    always computed in fp32."""
    log_every: PositiveInt = 20
    """The steps between lines of `metrics.jsonl`. A stage's last step is always logged."""
    min_steps: Annotated[int, Field(ge=0, le=100_000), _null_is(0)] = 200
    """The fewest steps of a [short stage](configuration.md#short-stages)."""
    short_stages: list[str] = []
    """The stages that this applies to. Each recipe names its own."""
    short_lr: NonNegativeFloat = 0
    """The rate up to which a lengthened stage's may rise."""
    frozen_precision: Annotated[Literal["auto", "int8", "same"], _null_is("same"), ADDED] = "same"
    """[`int8`](configuration.md#frozen-extractors-in-int8), or the `same` as the rest. A new run starts from `auto`."""
    classifier_views: Annotated[Literal["auto"] | Annotated[int, Field(ge=0, le=1024)], _null_is(0), ADDED] = 0
    """The [fixed views](configuration.md#fixed-views-for-a-classifier) of a classifier's stage, or 0 for fresh ones. A
    new run starts from `auto`."""


class Engine(Section):
    zero_stage: Annotated[int, Field(ge=0, le=2)] = 0
    """DeepSpeed's ZeRO stage: 0, 1 or 2. It saves little, as only one extractor trains."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto`, `cpu` or `cuda`."""
    tuned: bool = True
    """`false` is the plain path that tests compare with: no folding, caches, channels-last, compilation or graphs."""
    compile: bool | None = None
    """Compile the extractors. If unset, a GPU does. Short or unevenly divided batches run eagerly."""
    cuda_graphs: bool | None = None
    """If unset, [whole steps](../guides/gpus.md#which-steps-are-one-launch) are recorded where they can be, and
    otherwise frozen extractors and teachers, up to 512 views of 64 pixels. `true` lifts that limit."""
    capture_collectives: bool = False
    """Record whole steps on several GPUs too. `cil doctor` says whether that works."""
    frozen: Literal["loop", "streams", "grouped", "cudnn"] = "loop"
    """How frozen extractors run: in a `loop`, on their own `streams`, as one `grouped` network, or in `cudnn`'s fused
    convolutions. They agree to rounding, and `cil bench` times each."""
    overlap: bool = True
    """With several ranks, [fill the waits](../guides/gpus.md#several-gpus) with the next step's frozen work."""
    recompute: bool = False
    """Recompute activations block by block, for a batch that does not fit. The trained extractor is then not
    compiled."""
    bank_dir: str | None = None
    """The folder for [the view bank](methods.md#the-view-bank), on a local disk. If unset, the temporary one."""
    timeout_seconds: Annotated[float, Field(ge=1, le=86_400)] = 600
    """How long a rank waits for the others in one collective operation."""


class Checkpoint(Section):
    every_seconds: NonNegativeFloat = 300
    """The time between checkpoints, and so the most training that a sudden kill can lose."""
    accept_edits: bool = False
    """Continue an unfinished run although [your code has changed](runs.md#what-counts-as-the-same-experiment)."""


class Wandb(Section):
    # Other YAML readers turn a bare `off` into false before it gets here, and W&B's own word is "disabled".
    mode: Annotated[
        Literal["off", "offline", "online"],
        BeforeValidator(lambda mode: "off" if str(mode).lower() in ("false", "disabled") else mode),
    ] = "off"
    """`online` or `offline` [tracks](sweeps.md#tracking) the run in Weights & Biases."""
    project: str = "cil-harness"
    """Its project there."""
    entity: str | None = None
    """Its user or team."""
    group: str | None = None
    """Its group."""
    name: str | None = None
    """Its name. If unset, the folder's."""


@dataclass(frozen=True)
class InReleases:
    """What the same arguments of `load_config` gave in the releases. It is no part of a config's value."""

    rates: dict[str, Any] = field(default_factory=dict, compare=False)  # before another optimiser converted them
    recipe: dict[str, Any] = field(default_factory=dict, compare=False)  # key -> its value then, or None if not set


class Config(Section):
    format: int = FORMAT
    """The version of a stored config."""
    kept_rules: list[Rule] = []
    """The defaults of an earlier release that a stored run goes on with. cil sets this key itself."""
    preset: str = "custom"
    """The [preset](configuration.md#presets) that a file starts from."""
    seed: Annotated[int, Field(ge=0, lt=1 << 63)] = 1993
    """The seed of everything random but the class order and the held-out images."""
    data: Data = Data()
    augment: Augment = Augment()
    protocol: Protocol = Protocol()
    model: Model = Model()
    method: SerializeAsAny[MethodSettings] = MethodSettings()
    train: Train = Train()
    stages: dict[str, Schedule] = {}
    """`stages.NAME.KEY` sets a key from `train.epochs` to `train.final_lr` for one stage. `first` is the first task's
    main stage."""
    engine: Engine = Engine()
    checkpoint: Checkpoint = Checkpoint()
    wandb: Wandb = Wandb()
    _in_releases: InReleases = InReleases()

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
