"""What is known of a pretrained backbone: its architecture, how it takes images, and where its weights are."""

import functools
import hashlib
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, PositiveFloat, PositiveInt

from harness.config import hub
from harness.config.files import CONFIGS, Settings, flatten, read_yaml, validated
from harness.config.schema import Augment, Model
from sharding.errors import InputError
from sharding.files.atomic import reading
from sharding.files.records import Record

BACKBONE = Record("backbone.json", 1, "Delete it, and the backbone is looked up again.")
INPUT_KEYS = (
    *("data.image_size", "augment.crop", "augment.test_crop", "augment.test_share"),
    *("augment.interpolation", "augment.mean", "augment.std"),
)
NORMALISATION = ("augment.mean", "augment.std")
TRANSFORMERS = ("vit", "dinov2", "resnet", "clip", "clip_vision_model")  # the kinds that timm's modules stand in for
# In a config.json, these do not change the network. The lists of names can be very long.
UNREAD = ("id2label", "label2id", "label_names", "label_descriptions")
INCIDENTAL = ("transformers_version", "_name_or_path")
PILLOW_BILINEAR = 2
Read = TypeVar("Read", bound=BaseModel)
Side = PositiveInt | dict[str, PositiveInt | None]
_recorded: list["Source"] = []


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    weights: str | None  # `model.weights`
    revision: str | None  # on the Hub
    architecture: dict[str, Any]  # its config.json
    inputs: Settings  # its own values of INPUT_KEYS, as far as its files give them
    # These two are known only of a backbone that a run has stored.
    recorded: dict[str, Any] | None = None  # its summary
    stored: Path | None = None  # the state of the extractor that was built from it

    @property
    def is_local(self) -> bool:
        return bool(self.weights) or Path(self.name).is_absolute()

    def files(self) -> list[Path]:
        """Its weights as they were published. This fetches them, if need be."""
        return [Path(self.weights)] if self.weights else hub.weight_files(self.name, self.revision)

    @functools.cached_property
    def sha256(self) -> str:
        """Of the file of weights, or of the list of its shards' own."""
        if self.recorded:
            return self.recorded["sha256"]
        hashes = []
        for path in self.files():
            with reading(path), path.open("rb") as file:
                hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
        return hashes[0] if len(hashes) == 1 else hashlib.sha256(" ".join(hashes).encode()).hexdigest()

    def summary(self) -> dict[str, Any]:
        """For the results. A folder's also has a hash of what its config.json and its image processor say."""
        if self.recorded:
            return self.recorded
        found = {"name": self.name, "revision": self.revision, "sha256": self.sha256, "inputs": self.inputs}
        if self.weights:
            found["weights"] = self.weights
        elif not self.revision and (own := hub.registered(self.name)) and own.hf_hub_id:
            found["revision"] = self.files()[0].parent.name
        if Path(self.name).is_absolute():
            network = {key: value for key, value in self.architecture.items() if key not in INCIDENTAL}
            described = json.dumps([network, self.inputs], sort_keys=True)
            found["settings_sha256"] = hashlib.sha256(described.encode()).hexdigest()
        return found


@contextmanager
def stored_in(folder: Path | None) -> Iterator[None]:
    """Inside it, the backbone that the run in `folder` has stored stands in for the one of that name."""
    record = BACKBONE.read(folder) if folder else None
    if not folder or not record:
        yield
        return
    if missing := {"file", "architecture", "name", "revision", "inputs", "sha256"} - record.keys():
        raise InputError(f"{folder / BACKBONE.name} is damaged: it lacks {min(missing)!r}. {BACKBONE.remedy}")
    file, architecture = folder / "checkpoints" / record.pop("file"), record.pop("architecture")
    fields = record["name"], record.get("weights"), record["revision"], architecture, record["inputs"]
    _recorded.append(Source(*fields, record, file if file.is_file() else None))
    try:
        yield
    finally:
        _recorded.pop()


def source_of(model: Model) -> Source:
    alike = [source for source in _recorded if (source.name, source.weights) == (model.backbone, model.weights)]
    return alike[-1] if alike else published(model)


def current_source(model: Model) -> Source:
    """What a new run would get. If the user's folder or file is gone, a run's own copy stands for it."""
    local = Path(model.weights or Path(model.backbone, "config.json"))
    return published(model) if local.is_absolute() and local.is_file() else source_of(model)


def published(model: Model) -> Source:
    """As it is in its own file, folder or repository, whatever a run has stored."""
    name, weights = model.backbone, model.weights
    if weights and not Path(weights).is_file():
        raise InputError(f"model.weights={weights} is not a file. A model's folder goes in model.backbone.")
    own = hub.registered(name)
    is_described_by_timm = own and (weights or own.hf_hub_id != f"timm/{own.architecture}.{own.tag}")
    file = None if is_described_by_timm else hub.find(name, ("config.json",))
    watched = [*(sorted(file.parent.iterdir()) if file else []), *([Path(weights)] if weights else [])]
    states = [path.stat() for path in watched if path.exists()]
    changes = tuple((state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in states)
    return _described(name, weights, file, changes)


@functools.lru_cache(maxsize=8)
def _described(name: str, weights: str | None, file: Path | None, _changes: object) -> Source:
    """From its config.json, or without that `file` from timm's registry."""
    architecture = hub.read_json(file) if file else _from_registry(name, weights)
    architecture = {key: value for key, value in architecture.items() if key not in UNREAD}
    revision = hub.revision_of(name, file) if file else None
    is_timms = {"architecture", "pretrained_cfg"} <= architecture.keys()
    if not is_timms and architecture.get("model_type") not in TRANSFORMERS:
        kind = f"is of the kind {architecture['model_type']!r}" if "model_type" in architecture else "names no kind"
        raise InputError(
            f"The config.json of model.backbone={name} {kind}. It should have timm's keys architecture and "
            "pretrained_cfg, or the model_type of transformers' ViT, DINOv2, ResNet or CLIP. timm has most other "
            "models, under names that begin with timm/."
        )
    if is_timms:
        inputs = _checked(_TimmInputs, architecture["pretrained_cfg"], name).settings()
    elif processor := _processor(name, revision):
        inputs = _checked(_Processor, processor, name).settings()
    else:
        size = architecture.get("vision_config", architecture).get("image_size", 224)
        inputs = _inputs(size, "squash", 1, False, [], [])
    return Source(name, weights, revision, architecture, inputs)


def _from_registry(name: str, weights: str | None) -> dict[str, Any]:
    entry = hub.registered(name)
    own = json.loads(json.dumps(entry.to_dict(remove_source=True)))  # as a run will read it back
    if weights and "." not in name:  # the inputs of timm's own weights say nothing of these
        usual = Augment()
        own |= {"mean": list(usual.mean), "std": list(usual.std)}
        own |= {"crop_pct": 0.875, "crop_mode": "center", "interpolation": "bicubic"}
    return {"architecture": entry.architecture, "pretrained_cfg": own}


def with_full_names(*layers: Settings) -> list[Settings]:
    """Layers of settings, later ones winning, in which the backbone and its weights mean the same from anywhere."""
    merged = {key: value for layer in layers for key, value in layer.items()}
    named = [dict(layer) for layer in layers]
    for layer in named:
        if isinstance(weights := layer.get("model.weights"), str):
            layer["model.weights"] = os.path.abspath(Path(weights).expanduser())  # noqa: PTH100
        if isinstance(backbone := layer.get("model.backbone"), str):
            layer["model.backbone"] = hub.full_name(backbone, bool(merged.get("model.weights")))
    return named


def own_inputs(model: Model, given: Settings) -> Settings:
    """How the model takes images. That is shipped for our presets' models, so reading a preset needs no network."""
    known = read_yaml(CONFIGS / "backbones.yaml")
    inputs = flatten(known[model.backbone]) if model.backbone in known else source_of(model).inputs
    if missing := [key for key in NORMALISATION if key not in inputs and key not in given]:
        raise InputError(
            f"model.backbone={model.backbone} has no image processor that says how its images are normalised. "
            f"Save one there, or give {' and '.join(f'{key}=[R,G,B]' for key in missing)}."
        )
    return inputs


def _inputs(size: int, crop: str, share: float, cubic: bool, mean: list[float], std: list[float]) -> Settings:
    """Without a mean or std that is empty."""
    values = size, "random", crop, share, "bicubic" if cubic else "bilinear", mean, std
    return {key: value for key, value in zip(INPUT_KEYS, values, strict=True) if value != []}


def _checked(kind: type[Read], values: Any, name: str) -> Read:
    return validated(kind, values, f"The files of model.backbone={name} do not say how it takes images. ")


class _TimmInputs(BaseModel, allow_inf_nan=False):
    """What we read of timm's pretrained_cfg."""

    input_size: tuple[int, int, int]
    mean: list[float]
    std: list[float]
    crop_pct: float = 0.875
    crop_mode: str | None = None
    interpolation: str | None = None

    def settings(self) -> Settings:
        crop, cubic = "squash" if self.crop_mode == "squash" else "centre", self.interpolation != "bilinear"
        return _inputs(self.input_size[-1], crop, min(1, self.crop_pct), cubic, self.mean, self.std)


class _Processor(BaseModel, allow_inf_nan=False):
    """What we read of transformers' image processor."""

    size: Side
    do_center_crop: bool | None = None
    crop_size: Side | None = None
    crop_pct: float | None = None
    resample: int = PILLOW_BILINEAR
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: list[float] | float | None = None
    image_std: list[float] | float | None = None

    def settings(self) -> Settings:
        size, crop, share = _side(self.size), "squash", 1.0
        if self.do_center_crop and self.crop_size:
            keeps_aspect = isinstance(self.size, int) or self.size.get("shortest_edge")
            resized, size = size, _side(self.crop_size)
            crop, share = "centre" if keeps_aspect else "squash", min(1, size / resized)
        elif self.crop_pct and size < 384:  # ConvNeXt's processor, which the ResNets use
            crop, share = "centre", min(1, self.crop_pct)
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        return _inputs(size, crop, share, self.resample != PILLOW_BILINEAR, self._rescaled(mean), self._rescaled(std))

    def _rescaled(self, values: list[float] | float | None) -> list[float]:
        """A mean or std, for pixels from 0 to 1."""
        white = 255 * self.rescale_factor if self.do_rescale else 255
        channels = [values] * 3 if isinstance(values, float) else values or []
        return channels if math.isclose(white, 1) else [value / white for value in channels]


def _side(size: Side) -> int:
    if side := size if isinstance(size, int) else size.get("shortest_edge") or size.get("height"):
        return side
    raise InputError(f"The image processor of model.backbone has the size {size}, with no shortest_edge or height.")


def _processor(name: str, revision: str | None) -> dict[str, Any] | None:
    """The settings of transformers' image processor. None for a folder that has none."""
    files = "preprocessor_config.json", "processor_config.json"  # the second holds CLIP's, beside its tokenizer's
    if Path(name).is_absolute() and not any(Path(name, file).is_file() for file in files):
        return None
    own = hub.read_json(hub.find(name, files, revision))
    return own.get("image_processor", own)
