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
from typing import Any

from harness.config import hub
from harness.config.files import CONFIGS, Settings, flatten, read_yaml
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
    try:
        if is_timms:
            inputs = _timm_inputs(architecture["pretrained_cfg"])
        elif processor := _processor(name, revision):
            inputs = _processor_inputs(processor)
        else:
            inputs = _without_processor(architecture)
    except (KeyError, TypeError, IndexError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"The files of model.backbone={name} do not say how it takes images: {error!r}.") from None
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
            f"model.backbone={model.backbone} has no preprocessor_config.json to say how its images are normalised. "
            f"Save its image processor there, or give {' and '.join(f'{key}=[R,G,B]' for key in missing)}."
        )
    return inputs


def _inputs(size: int, crop: str, share: float, cubic: bool, mean: list[float], std: list[float]) -> Settings:
    values = size, "random", crop, share, "bicubic" if cubic else "bilinear", list(mean), list(std)
    return dict(zip(INPUT_KEYS, values, strict=True))


def _timm_inputs(own: dict[str, Any]) -> Settings:
    crop = "squash" if own.get("crop_mode") == "squash" else "centre"
    share, cubic = min(1, own.get("crop_pct", 0.875)), own.get("interpolation") != "bilinear"
    return _inputs(own["input_size"][-1], crop, share, cubic, own["mean"], own["std"])


def _processor(name: str, revision: str | None) -> dict[str, Any] | None:
    """The settings of transformers' image processor. None for a folder that has none."""
    files = "preprocessor_config.json", "processor_config.json"  # the second holds CLIP's, beside its tokenizer's
    if Path(name).is_absolute() and not any(Path(name, file).is_file() for file in files):
        return None
    own = hub.read_json(hub.find(name, files, revision))
    return own.get("image_processor", own)


def _without_processor(architecture: dict[str, Any]) -> Settings:
    size = architecture.get("vision_config", architecture).get("image_size", 224)
    inputs = _inputs(size, "squash", 1, False, [], [])
    return {key: value for key, value in inputs.items() if key not in NORMALISATION}


def _processor_inputs(own: dict[str, Any]) -> Settings:
    def side(size: int | dict[str, int]) -> int:
        return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]

    size = side(own["size"])
    crop, share = "squash", 1.0
    if own.get("do_center_crop"):
        resized, size = size, side(own["crop_size"])
        keeps_aspect = isinstance(own["size"], int) or own["size"].get("shortest_edge")
        crop, share = "centre" if keeps_aspect else "squash", min(1, size / resized)
    elif own.get("crop_pct") and size < 384:  # ConvNeXt's processor, which the ResNets use
        crop, share = "centre", min(1, own["crop_pct"])
    cubic = own.get("resample", PILLOW_BILINEAR) != PILLOW_BILINEAR
    return _inputs(size, crop, share, cubic, *_normalisation(own))


def _normalisation(own: dict[str, Any]) -> list[list[float]]:
    """The processor's mean and std, for pixels from 0 to 1."""
    mean, std = (own["image_mean"], own["image_std"]) if own.get("do_normalize", True) else (0.0, 1.0)
    white = 255 * own.get("rescale_factor", 1 / 255) if own.get("do_rescale", True) else 255
    white = 1 if math.isclose(white, 1) else white
    channels = [values if isinstance(values, list) else [values] * 3 for values in (mean, std)]
    return [[value / white for value in values] for values in channels]
