"""The `exps/*.json` of PyCIL and of LAMDA-PILOT as our settings.

The toolboxes are github.com/LAMDA-CL/PyCIL at f3509b8, and github.com/LAMDA-CL/LAMDA-PILOT at 5240714. PILOT's files
have the key backbone_type where PyCIL's have convnet_type.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config.files import MAX_BYTES, Settings, flatten
from harness.config.rates import is_rate
from harness.config.recipes import recipe
from harness.config.schema import Config
from harness.terminal import command
from sharding.errors import InputError, some

METHODS = {name: name for name in ("finetune", "replay", "icarl", "bic", "podnet", "foster")} | {"wa": "wa-pycil"}
METHODS |= {name: name for name in ("lwf", "ewc", "memo", "tagfex")} | {"der": "der-pycil", "beefiso": "beef"}
METHODS |= {name: name for name in ("fetril", "acil", "pass", "fecam")}  # FeCAM's authors keep PyCIL's format
DATASETS: dict[str, Settings] = {
    "cifar10": {"preset": "custom", "augment.mean": [0.4914, 0.4822, 0.4465], "augment.std": [0.2023, 0.1994, 0.201]},
    "cifar100": {"preset": "cifar100-b0-10"},
    "imagenet100": {"preset": "imagenet100-b0-10", "protocol.subset": "pycil", "augment.test_crop": "centre"},
    "imagenet1000": {"preset": "imagenet1000-b0-10", "augment.test_crop": "centre", "augment.brightness": 0.24705882},
}
DOWNLOADS = {"cifar10": "data/cifar-10-batches-py", "cifar100": "data/cifar-100-python"}  # where PyCIL keeps them
# By the classes of the first task and of each later one.
CIFAR100_PRESETS = {(20, 20): "b0-5", (5, 5): "b0-20", (50, 25): "b50-2"}
MOST_MILESTONES = 1000
BACKBONES = {"resnet32": "resnet32", "resnet18": "resnet", "resnet34": "resnet34", "resnet50": "resnet50"}
# PyCIL's other methods keep their schedules in their source, and ignore such keys in the file.
_SCHEDULE = {
    **{"init_epochs": "stages.first.epochs", "init_lr": "stages.first.lr", "lr": "train.lr"},
    **{"init_weight_decay": "stages.first.weight_decay", "weight_decay": "train.weight_decay"},
    **{"batch_size": "train.batch_size", "num_workers": "data.workers"},
}
_MILESTONES = {
    **{"init_epoch": "stages.first.epochs", "init_milestones": "stages.first.milestones"},
    **{"init_lr": "stages.first.lr", "init_weight_decay": "stages.first.weight_decay"},
    **{"epochs": "train.epochs", "milestones": "train.milestones", "lrate": "train.lr"},
    **{"weight_decay": "train.weight_decay", "batch_size": "train.batch_size"},
    **{"init_lr_decay": "stages.first.milestone_factor", "lrate_decay": "train.milestone_factor"},
}
_FIRST_TASK = {"init_epochs": "train.epochs", "init_lr": "train.lr", "init_weight_decay": "train.weight_decay"}
METHOD_KEYS = {
    "fecam": {
        **_FIRST_TASK,
        **{"batch_size": "train.batch_size", "num_workers": "data.workers"},
        **{"beta": "method.power", "alpha1": "method.diagonal", "alpha2": "method.off_diagonal"},
    },
    "fetril": {
        **_FIRST_TASK,
        **{"batch_size": "train.batch_size", "num_workers": "data.workers", "epochs": "method.head_epochs"},
        **{"lr": "method.head_lr", "weight_decay": "method.head_weight_decay"},
    },
    "acil": {
        **_FIRST_TASK,
        **{"init_batch_size": "train.batch_size", "num_workers": "data.workers", "warmup": "train.warmup"},
        **{"milestones": "train.milestones", "decay": "train.milestone_factor"},
        **{"buffer_size": "method.features", "gamma": "method.penalty"},
    },
    "pass": {
        **{key: f"train.{key}" for key in ("epochs", "lr", "batch_size", "weight_decay")},
        **{"gamma": "train.milestone_factor", "num_workers": "data.workers", "temp": "method.temperature"},
        **{"lambda_fkd": "method.drift_weight", "lambda_proto": "method.means_weight"},
    },
    "foster": _SCHEDULE
    | {"boosting_epochs": "train.epochs", "compression_epochs": "stages.compress.epochs"}
    | {"beta1": "method.beta1", "beta2": "method.beta2"},
    "beef": _SCHEDULE
    | {"expansion_epochs": "train.epochs", "fusion_epochs": "stages.fuse.epochs"}
    | {"energy_weight": "method.energy_weight", "logits_alignment": "method.alignment"},
    "memo": _MILESTONES | {"alpha_aux": "method.aux_weight", "train_base": "method.train_trunk"},
    "tagfex": {
        **{"init_interpolation_factor": "method.interpolation", "infonce_temp": "method.temperature"},
        **{"proj_hidden_dim": "method.projector_hidden", "proj_output_dim": "method.projector_dim"},
        **{"attn_num_heads": "method.heads", "aux_factor": "method.aux_weight"},
        **{"trans_cls_factor": "method.merge_weight", "transfer_factor": "method.transfer_weight"},
        **{"contrast_factor": "method.contrast_weight", "contrast_kd_factor": "method.prediction_weight"},
    },
}
# What our methods always do, so that only another value is lost.
BUILT_IN: dict[str, Settings] = {
    "foster": {"T": 2, "oofc": "ft", "lambda_okd": 1, "wa_value": 1, "is_teacher_wa": False, "is_student_wa": False},
    "beef": {"T": 2, "is_compress": False, "reduce_batch_size": False},
    "memo": {"train_adaptive": False, "debug": False, "skip": False, "scheduler": "steplr", "t_max": None},
    "tagfex": {"kd_temp": 2, "aug": 2},
    "fecam": {"T": 2, "ncm": False, "diagonal": False}
    | dict.fromkeys(("tukey", "per_class", "full_cov", "shrink", "norm_cov"), True),
    "fetril": {"T": 2},
    "pass": {"T": 2},
    "acil": {"type": "MultiStep", "inplace_repeat": 1},
}
REASONS = {"prefix": "--out names the run", "device": "--nproc sets the number of GPUs"}
REASONS |= {"ta_convnet_type": "PyCIL does not read it either", "infonce_kd_temp": "method.temperature serves for both"}
REASONS |= {"IL_batch_size": "the solution does not depend on it"}

PILOT_METHODS = {name: name for name in ("simplecil", "ranpac", "ease", "l2p", "dualprompt", "finetune", "icarl")}
PILOT_METHODS |= {"foster": "foster", "memo": "memo", "der": "der-pycil"}
PILOT_METHODS |= {"aper_adapter": "aper", "coda_prompt": "coda-prompt", "fecam": "fecam-pilot"}
PILOT_DATASETS = {  # our preset, and where PILOT keeps the data
    "cifar224": ("cifar100-pretrained", "data/cifar-100-python"),
    "imagenetr": ("imagenet-r-pretrained", "data/imagenet-r"),
    "cub": ("cub200-pretrained", "data/cub"),
    "imageneta": ("photos", "data/imagenet-a"),
    "objectnet": ("photos", "data/objectnet"),
    "omnibenchmark": ("photos", "data/omnibenchmark"),
    "vtab": ("photos", "data/vtab-cil/vtab"),
}
PILOT_BACKBONE = re.compile(
    r"(pretrained_vit_b16|vit_base_patch16)_224(?P<in21k>_in21k)?(_adapter|_ease|_l2p|_dualprompt|_coda_prompt|_memo)?"
)
_TUNING = {"tuned_epoch": "train.epochs", "init_lr": "train.lr", "batch_size": "train.batch_size"}
_TUNING |= {"weight_decay": "train.weight_decay"}
_PROMPTS = _TUNING | {"length": "method.length", "pull_constraint_coeff": "method.pull_weight"}
PILOT_KEYS = {
    **dict.fromkeys(("finetune", "icarl", "der-pycil"), _MILESTONES),
    **{name: METHOD_KEYS[name] for name in ("foster", "memo")},
    "simplecil": {},
    **dict.fromkeys(("aper", "fecam-pilot"), _TUNING | {"ffn_num": "method.rank"}),
    "ranpac": _TUNING | {"ffn_num": "method.rank", "M": "method.features"},
    "ease": {
        **{"init_epochs": "stages.first.epochs", "init_lr": "stages.first.lr"},
        **{"later_epochs": "train.epochs", "later_lr": "train.lr", "batch_size": "train.batch_size"},
        **{"weight_decay": "train.weight_decay", "ffn_num": "method.rank", "alpha": "method.alpha"},
    },
    "l2p": _PROMPTS | {"size": "method.pool", "top_k": "method.chosen"},
    "dualprompt": _PROMPTS,
    "coda-prompt": _TUNING,
}
# What PILOT's code does differently from our recipe, whatever the file says.
PILOT_FIXED: dict[str, Settings] = {
    "der-pycil": {"method.align": False},
    "memo": {"method.align": False},
    "foster": {"method.beta1_step": 0},
    "ranpac": {"method.adapt": True},
    "coda-prompt": {"train.drop_last": True},
}
_POOL = {
    **{"get_original_backbone": True, "global_pool": "token", "prompt_pool": True, "prompt_key": True},
    **{"freeze": ["blocks", "patch_embed", "cls_token", "norm", "pos_embed"], "embedding_key": "cls"},
    **{"initializer": "uniform", "prompt_key_init": "uniform", "shared_prompt_key": False},
    **{"predefined_key": "", "pull_constraint": True, "batchwise_prompt": False},
}
PILOT_BUILT_IN: dict[str, Settings] = BUILT_IN | {
    "icarl": {"T": 2},
    "ranpac": {"use_RP": True, "use_simplecil": False},
    "ease": {
        **{"use_diagonal": False, "recalc_sim": True, "use_init_ptm": False, "beta": 0, "use_old_data": False},
        **{"use_reweight": True, "moni_adam": False, "adapter_num": -1},
    },
    "l2p": _POOL | {"head_type": "prompt", "use_prompt_mask": False, "shared_prompt_pool": False},
    "dualprompt": {
        **_POOL,
        **{"head_type": "token", "use_prompt_mask": True, "shared_prompt_pool": True, "same_key_value": False},
        **{"use_g_prompt": True, "g_prompt_layer_idx": [0, 1], "use_prefix_tune_for_g_prompt": True, "top_k": 1},
        **{"use_e_prompt": True, "e_prompt_layer_idx": [2, 3, 4], "use_prefix_tune_for_e_prompt": True},
    },
}
PILOT_USUAL: Settings = {"pretrained": True, "drop": 0, "drop_path": 0, "reinit_optimizer": True}
PILOT_UNREAD = {  # in its own files, and never read by these methods' code
    "simplecil": ("tuned_epoch", "init_lr", "batch_size", "weight_decay", "min_lr", "optimizer"),
    "der-pycil": ("T",),
}
REASONS |= {"batchwise_prompt": "each image chooses its prompts, since a vote in a test batch leaks the task"}
REASONS |= {"size": "each task gets a prompt of its own"}


@dataclass(frozen=True)
class Translation:
    toolbox: str
    settings: Settings
    lost: list[str]  # what could not be carried over

    def described(self, config: Config, overrides: Mapping[str, Any]) -> str:
        """`config` is what the file has become with `overrides`, which are dotted keys."""
        now = flatten(config.as_dict())
        keys = {key: now[key] if is_rate(key) else value for key, value in self.settings.items()}
        keys = {key: value for key, value in keys.items() if key not in overrides} | dict(overrides)
        texts = {key.removesuffix(".name"): _written(value) for key, value in keys.items()}
        words = ["cil", "run", texts.pop("preset"), *(f"{key}={text}" for key, text in texts.items())]
        lines = [f"These are {self.toolbox}'s settings. The same as keys:", f"  {command(*words)}"]
        return "\n".join([*lines, *["Not carried over:"] * bool(self.lost), *(f"  {line}" for line in self.lost)])


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def translate(path: Path, method: str | None = None) -> Translation | None:
    """None unless `path` is a toolbox's file. `method` is one that the user has chosen in place of the file's."""
    if path.suffix.lower() != ".json" or not path.is_file() or path.stat().st_size > MAX_BYTES:
        return None
    content = path.read_bytes()
    try:
        given = json.loads(content)
    except (ValueError, RecursionError) as error:
        if b'"model_name"' in content:
            raise InputError(f"{path} is not valid JSON: {error}.") from None
        return None
    if not isinstance(given, dict) or "model_name" not in given:
        return None
    return (_Pilot if "backbone_type" in given else _PyCIL)(path, given).run(method)


class _Translator:
    """Takes each key out of `left` as it is carried over."""

    toolbox: str
    methods: dict[str, str]  # ours, by the toolbox's names

    def __init__(self, path: Path, given: dict[str, Any]) -> None:
        self.path, self.found, self.left = path, list(given), dict(given)
        self.lost: list[str] = []

    def run(self, chosen: str | None) -> Translation:
        name = self._take("model_name", str).lower()
        if name not in self.methods and chosen is None:
            raise InputError(
                f"{self.path} has model_name {name!r}, which is not implemented here as {self.toolbox} has it. Its "
                f"{', '.join(self.methods)} are. To run another method on the file's protocol, add method=NAME."
            )
        settings = self.translated(name, chosen or self.methods[name])
        for key, value in self.left.items():
            reason = f" ({REASONS[key]})" if key in REASONS else ""
            self.lost.append(f"{some([key])}: {json.dumps(value)[:80]}{reason}")
        return Translation(self.toolbox, settings, self.lost)

    def translated(self, name: str, method: str) -> Settings:
        """`name` is the file's method, and `method` the one of ours that will run."""
        raise NotImplementedError

    def _take(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.left.pop(key, default)
        if value is None:
            raise InputError(f"{self.path} has {some(self.found, 20)}, and lacks {self.toolbox}'s key {key}.")
        if type(value) is not kind:
            raise InputError(f"{self.path} has {key}: {json.dumps(value)[:80]}, where {kind.__name__} is expected.")
        return value

    def _renamed(self, keys: dict[str, str]) -> Settings:
        return {ours: self.left.pop(key) for key, ours in keys.items() if key in self.left}

    def _pass_over(self, built_in: Settings) -> None:
        self.left = {key: value for key, value in self.left.items() if (key, value) not in built_in.items()}

    def _tasks(self, base: int, increment: int) -> Settings:
        """With the memory, the seed and the class order."""
        settings: Settings = {}
        if base != increment:
            settings["protocol.base"] = base
        settings["protocol.increment"] = increment
        if self._take("fixed_memory", bool, False):
            settings["protocol.memory_per_class"] = self._take("memory_per_class", int)
        else:
            settings["protocol.memory"] = self._take("memory_size", int)
        for unused in ("memory_size", "memory_per_class"):  # by the toolbox too
            self.left.pop(unused, None)
        seeds = [self._take("seed", int)] if isinstance(self.left.get("seed"), int) else self._take("seed", list)
        if not seeds or not all(type(seed) is int for seed in seeds):
            raise InputError(f"{self.path} has seed: {json.dumps(seeds)[:80]}, where a list of numbers is expected.")
        shuffled = self._take("shuffle", bool)
        for seed in seeds[1:]:
            order = f" protocol.order={seed}" if shuffled else ""
            self.lost.append(f"seed {seed} (a run has one seed; for this one add seed={seed}{order} and another --out)")
        return settings | {"seed": seeds[0], "protocol.order": seeds[0] if shuffled else "natural"}


class _PyCIL(_Translator):
    toolbox, methods = "PyCIL", METHODS

    def translated(self, name: str, method: str) -> Settings:
        if name == method == "acil":
            self._lift_configuration()
        is_augmented = method == METHODS.get(name) and method in ("tagfex", "foster", "beef")
        settings = self._protocol(is_augmented) | {"method.name": method}
        if not method.startswith("dytox"):
            settings |= self._backbone(settings["preset"], has_base="protocol.base" in settings)
        if method == METHODS.get(name):
            settings |= self._training(settings["preset"], method)
            self._pass_over(
                {"aug": 1, "infonce_kd_temp": settings.get("method.temperature")} | BUILT_IN.get(method, {})
            )
            if method == "foster":
                settings["method.beta1_step"] = 0
            if method == "podnet":
                self.lost.append("PyCIL's training of PODNet: ours follows its authors' code")
        return settings

    def _lift_configuration(self) -> None:
        """ACIL's file has a section for each dataset, and in that one for the schedule."""
        if "configurations" in self.left:
            own = self._take("configurations", dict).get(str(self.left.get("dataset")))
            self.left |= own if isinstance(own, dict) else {}
        self.left |= self._take("scheduler", dict, {})

    def _protocol(self, is_augmented: bool) -> Settings:
        """`is_augmented` if our recipe has AutoAugment or Cutout, which in PyCIL come with the dataset."""
        name = self._take("dataset", str).lower()
        if (dataset := name.removesuffix("_aa")) not in DATASETS:
            self.lost.append(f"dataset: {some([dataset])} (the preset `photos` takes its place; give data.path)")
        settings = dict(DATASETS.get(dataset, {"preset": "photos"}))
        if name != dataset:
            settings |= {"augment.autoaugment": "cifar10", "augment.cutout": 16}
        elif is_augmented:
            settings |= {"augment.autoaugment": "none", "augment.cutout": 0}
        base, increment = self._take("init_cls", int), self._take("increment", int)
        if dataset == "cifar100":
            nearest = "b50-5" if base > increment else "b0-10"
            settings["preset"] = f"cifar100-{CIFAR100_PRESETS.get((base, increment), nearest)}"
        if dataset in DOWNLOADS and Path(DOWNLOADS[dataset]).is_dir():
            settings["data.path"] = DOWNLOADS[dataset]
        return settings | self._tasks(base, increment)

    def _training(self, preset: str, method: str) -> Settings:
        """Lengths that are all the recipe's own are left out, so that `train.epochs` scales them as it always does."""
        settings = self._renamed(METHOD_KEYS.get(method, {}))
        if method == "tagfex" and "method.contrast_weight" in settings:  # PyCIL's factor weighs both InfoNCE losses
            factors = settings["method.contrast_weight"], settings.get("method.prediction_weight", 2)
            if all(isinstance(factor, int | float) for factor in factors):
                settings["method.prediction_weight"] = math.prod(factors)
        if method == "fetril" and "train.batch_size" in settings:
            settings["method.head_batch_size"] = settings["train.batch_size"]
        if method == "acil" and self.left.get("type") == "CosineAnnealing":
            del self.left["type"]
            settings |= {"train.decay": "cosine-by-epoch", "train.final_lr": 1e-6, "train.milestones": []}
        if method == "pass" and type(epochs := settings.get("train.epochs")) is int and "step_size" in self.left:
            step = max(1, self._take("step_size", int))
            settings["train.milestones"] = list(range(step, epochs, step)[:MOST_MILESTONES])
        usual = {key: value for layer in recipe(preset, method).layers for key, value in layer.items()}
        lengths = [key for key in settings if key.endswith((".epochs", ".milestones"))]
        if all(_written(settings[key]) == _written(usual.get(key)).replace('"', "") for key in lengths):
            return {key: value for key, value in settings.items() if key not in lengths}
        return settings

    def _backbone(self, preset: str, has_base: bool) -> Settings:
        """`has_base` if the first task differs in size from the others, for which PyCIL changes ImageNet's stem."""
        name = self._take("convnet_type", str).lower()
        backbone = BACKBONES.get(name.removeprefix("cosine_").removeprefix("memo_"))
        if backbone is None:
            self.lost.append(f"convnet_type: {some([name])} (the method's own backbone is used)")
            return {}
        if name.startswith("cosine_"):
            self.lost.append(f"the details of {name} (our plain {name.removeprefix('cosine_')} is used)")
        settings: Settings = {"model.backbone": backbone, "model.zero_init": False}
        has_large_images = preset.startswith(("imagenet", "photos"))
        has_small_stem = not has_large_images or (has_base and preset.startswith("imagenet"))
        if name == "memo_resnet18":
            settings["model.stem"] = "imagenet"  # on any data
        elif backbone == "resnet" and has_small_stem and has_large_images:
            settings["model.stem"] = "imagenet-3x3"
        elif backbone in ("resnet34", "resnet50") and has_small_stem:
            self.lost.append(f"the 3 × 3 stem that PyCIL gives {name} here (torchvision's 7 × 7 one is used)")
        return settings


class _Pilot(_Translator):
    toolbox, methods = "PILOT", PILOT_METHODS

    def translated(self, name: str, method: str) -> Settings:
        dataset = self._take("dataset", str).lower()
        preset, place = PILOT_DATASETS.get(dataset, ("photos", None))
        if not place:
            self.lost.append(f"dataset: {some([dataset])} (the preset `photos` takes its place; give data.path)")
        settings: Settings = {"preset": preset} | ({"data.path": place} if place and Path(place).is_dir() else {})
        settings |= self._tasks(self._take("init_cls", int), self._take("increment", int))
        is_own = method == PILOT_METHODS.get(name)
        settings |= {"method.name": method, "model.backbone": self._backbone(is_own)}
        settings |= self._images(dataset, is_coda=is_own and name == "coda_prompt")
        return settings | (self._training(method) if is_own else {})

    def _backbone(self, is_own: bool) -> str:
        """The weights that these names mean in timm 0.6.12, which PILOT needs."""
        name = self._take("backbone_type", str).lower()
        if not (PILOT_BACKBONE.fullmatch if is_own else PILOT_BACKBONE.match)(name):
            raise InputError(
                f"{self.path} has backbone_type {name!r}, which is not implemented here. PILOT's ViT-B/16 is, plain or "
                "with adapters or a pool of prompts. SSF and VPT are not."
            )
        return "timm/vit_base_patch16_224." + ("augreg_in21k" if "_in21k" in name else "augreg_in21k_ft_in1k")

    def _images(self, dataset: str, is_coda: bool) -> Settings:
        """PILOT does not normalise. CODA-Prompt has transforms of its own on two datasets."""
        settings: Settings = {"data.image_size": 224, "augment.mean": [0, 0, 0], "augment.std": [1, 1, 1]}
        settings |= {"augment.crop": "random", "augment.brightness": 0, "augment.test_share": 0.875}
        if is_coda and dataset in ("cifar224", "imagenetr"):
            crop = "whole" if dataset == "cifar224" else "centre"
            return settings | {"augment.test_crop": crop, "augment.interpolation": "bilinear"}
        self.lost.append("PILOT's bilinear resizing in training (bicubic is used, as in its tests)")
        return settings | {
            "augment.test_crop": "centre",
            "augment.interpolation": "bicubic",
            "augment.smallest_crop": 0.05,
        }

    def _training(self, method: str) -> Settings:
        for key in ("vpt_type", "prompt_token_num", *PILOT_UNREAD.get(method, ())):
            self.left.pop(key, None)
        if method == "ease":  # it takes a missing or zero setting from the first task's
            for key in ("lr", "epochs"):
                if not self.left.get(f"later_{key}") and f"init_{key}" in self.left:
                    self.left[f"later_{key}"] = self.left[f"init_{key}"]
        keys = PILOT_KEYS[method]
        settings = self._renamed(keys) | PILOT_FIXED.get(method, {})
        if "init_weight_decay" not in keys:
            settings |= self._tuning(method) if keys else {}
        elif {"train.lr", "stages.first.lr"} <= settings.keys():  # the whole backbone learns at the file's rates
            settings |= {"train.optimizer": "sgd", "model.lr_factor": 1}
        if method == "coda-prompt":
            settings |= self._components()
        self._pass_over(PILOT_USUAL | PILOT_BUILT_IN.get(method, {}))
        if method == "dualprompt":
            self._pass_over({"g_prompt_length": settings.get("method.length")})
        return settings

    def _tuning(self, method: str) -> Settings:
        """The optimiser and the decay of the methods that train adapters or prompts."""
        settings: Settings = {}
        is_plain_cosine = method in ("aper", "ranpac", "fecam-pilot")  # these read no scheduler; "adam" is AdamW
        if "optimizer" in self.left:
            optimizer = self._take("optimizer", str)
            settings["train.optimizer"] = "adamw" if is_plain_cosine and optimizer == "adam" else optimizer
        scheduler = "cosine" if is_plain_cosine else self.left.pop("scheduler", None)
        least = self.left.pop("min_lr", None)
        if scheduler == "cosine" and method == "coda-prompt":
            settings["train.decay"] = "quarter-cosine"
        elif scheduler == "cosine":
            settings |= {"train.decay": "cosine-by-epoch"} | ({"train.final_lr": least} if least else {})
        elif scheduler in ("constant", "steplr"):
            steps = {"init_milestones": "train.milestones", "init_lr_decay": "train.milestone_factor"}
            settings |= {"train.decay": "milestones"} | (self._renamed(steps) if scheduler == "steplr" else {})
        elif scheduler is not None:
            self.left["scheduler"] = scheduler
        return settings

    def _components(self) -> Settings:
        """CODA-Prompt's prompt_param: the pool's size, the keys and values of a prompt, and a penalty that we lack."""
        match self.left.get("prompt_param"):
            case [int(pool), int(rows) | float(rows), penalty]:
                del self.left["prompt_param"]
                self.lost += [f"the orthogonality penalty of {penalty} in prompt_param"] if penalty else []
                return {"method.pool": pool, "method.length": int(rows) // 2}
        return {}
