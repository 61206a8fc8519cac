"""Where the releases' recipes differ from today's. `stored.py` uses this to go on with what a release began."""

from typing import Any

RENAMED = {"wa": "wa-pycil"}  # a release's name for a method -> today's
_PLAIN_VIEWS = {"augment.autoaugment": None, "augment.cutout": None}
# A method's file -> a section of it -> the values that the releases had there. None: they did not set the key.
CORRECTED: dict[str, dict[str, dict[str, Any]]] = {
    "beef": {
        "cifar100": _PLAIN_VIEWS,
        "imagenet100-b50": {"model.stem": None, "method.alignment": None, "method.energy_weight": None},
    },
    "bic": {"mini": {"stages.correct.epochs": "60", "stages.correct.lr": "0.01"}},
    "der": {"mini": {"method.delta": None}},
    "dytox": {"mini": {"train.lr": "2e-3"}},
    "foster": {"cifar100": _PLAIN_VIEWS, "imagenet": _PLAIN_VIEWS},
    "mcg": {"mini": {"method.delta": None, "method.gate_randaugment": None}},
    "podnet": {"imagenet100-b50": {"model.stem": None}},
    "seed": {
        "all": {"method.last_relus": None},
        "cifar": {"model.backbone": "resnet32"},
        "cifar100": _PLAIN_VIEWS,
        "imagenet": _PLAIN_VIEWS,
    },
    "tagfex": {"mini": _PLAIN_VIEWS},
}
