"""The name and files of a pretrained model, which is in timm's registry, on the Hugging Face Hub or in a folder."""

import json
import os
import re
from pathlib import Path
from typing import Any

from sharding.errors import InputError, some

WEIGHT_FILES = (
    *("model.safetensors", "pytorch_model.bin"),
    *("model.safetensors.index.json", "pytorch_model.bin.index.json"),
)
# Ours, and torchvision's. timm has some of the same names, with weights.
FROM_SCRATCH = re.compile(
    r"convit|convnet|resnet(18|32|32-conv|34|50|101|152)?|resnext(50_32x4d|101_32x8d|101_64x4d)|wide_resnet(50|101)_2"
)


def is_pretrained(backbone: str) -> bool:
    """`backbone` is a full name: a repository such as timm/resnet18.a1_in1k, or an absolute path."""
    return "/" in backbone and ":" not in backbone and not backbone.endswith(".py")


def full_name(backbone: str, has_weights: bool = False) -> str:
    """A name that means the same from any directory and with any timm. `has_weights` if `model.weights` is set."""
    backbone = re.sub(r"^hf[-_]hub:", "", backbone)
    if ":" in backbone or backbone.endswith(".py") or (FROM_SCRATCH.fullmatch(backbone) and not has_weights):
        return backbone
    path = Path(backbone).expanduser()
    if path.is_file() and (path.suffix or "/" in backbone):
        raise InputError(
            f"model.backbone={backbone} is a file. For a file of weights, name their architecture as timm does: "
            f"model.backbone=ARCHITECTURE model.weights={backbone}, such as resnet50 or vit_base_patch16_224."
        )
    if backbone.startswith((".", "/", "~")) or (path / "config.json").is_file() or ("/" in backbone and path.is_dir()):
        return os.path.abspath(path)  # noqa: PTH100 - it also removes "..", and follows no link
    name, at, revision = backbone.removeprefix("timm/").partition("@")
    if "/" in name or (backbone.startswith("timm/") and "." in name):
        return backbone
    known = _timm_name(name, has_weights)
    return known + at + revision if known else backbone


def _timm_name(name: str, has_weights: bool) -> str | None:
    """None if it is no name of timm's. An architecture that gets a file of weights needs no tag."""
    import timm

    name = timm.models.get_deprecated_models().get(name) or name
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        return f"timm/{name}" if tag else None  # a later timm may have it, and so the Hub
    if has_weights and not tag:
        return f"timm/{name}"
    own = registered(f"timm/{name}")
    if not own or not (own.has_weights or has_weights):
        others = timm.list_pretrained(f"{architecture}.*")
        remedy = f"It has {some(others, 8)}." if others else "Give your own with model.weights=FILE."
        raise InputError(f"timm has no pretrained weights called {name}. {remedy}")
    tagged = f"{architecture}.{own.tag}" if own.tag else architecture
    # A repository of another name may serve several architectures, so it cannot stand for this one.
    return own.hf_hub_id if (own.hf_hub_id or "").endswith(f"/{tagged}") else f"timm/{tagged}"


def registered(name: str) -> Any:
    """The entry in timm's registry for a full name, or None."""
    owner, _, short = name.partition("@")[0].partition("/")
    if not owner:
        return None
    import timm

    try:
        own = timm.get_pretrained_cfg(short)
    except RuntimeError:  # an unknown tag
        return None
    return own if own and (owner == "timm" or own.hf_hub_id == f"{owner}/{short}") else None


def weight_files(name: str, revision: str | None) -> list[Path]:
    """The file that holds a model's weights, or its shards. This fetches them, if need be."""
    own = registered(name)
    if own and own.url and not own.hf_hub_id:
        return [_downloaded(name, own.url)]
    if own and own.hf_hub_id:
        name = own.hf_hub_id + "".join(name.partition("@")[1:])
    file = find(name, (own.hf_hub_filename,) if own and own.hf_hub_filename else WEIGHT_FILES, revision)
    if not file.name.endswith(".index.json"):
        return [file]
    shards = read_json(file).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{file} lists no files of weights under weight_map.")
    return [find(name, (shard,), revision) for shard in sorted(set(map(str, shards.values())))]


def _downloaded(name: str, url: str) -> Path:
    """Into PyTorch's cache, where timm itself looks for the weights that are not on the Hub."""
    from timm.models._hub import download_cached_file

    if "@" in name:
        raise InputError(f"model.backbone={name} is not on the Hub, so it has no revisions. Leave out the @.")
    try:
        return Path(download_cached_file(url, check_hash=False))
    except OSError as error:
        raise InputError(
            f"Cannot fetch the weights of model.backbone={name} from {url}: {error}. Fetch them on another machine, "
            "and add model.weights=FILE."
        ) from None


def find(name: str, files: tuple[str, ...], revision: str | None = None) -> Path:
    """The first of `files` that the model has. The Hub is asked only if none of them was fetched before."""
    if Path(name).is_absolute():
        if found := [Path(name, file) for file in files if Path(name, file).is_file()]:
            return found[0]
        raise InputError(
            f"model.backbone={name} should be a folder with {files[0]}, as timm's save_for_hf or transformers' "
            "save_pretrained writes it."
        )
    import huggingface_hub

    repository, _, pinned = name.partition("@")
    causes = []
    for local, file in ((local, file) for local in (True, False) for file in files):
        try:
            at = revision or pinned or None
            return Path(huggingface_hub.hf_hub_download(repository, file, revision=at, local_files_only=local))
        except Exception as error:  # the Hub's own, and those of its HTTP client
            causes += [] if local else [" ".join(str(error).split())[:200]]
    raise InputError(
        f"model.backbone={name} is not a folder, and its {files[0]} is neither in this machine's Hugging Face cache "
        "nor to be had from the Hub. Check the name. With no network here, run the same command with --dry-run on a "
        f"machine that has one and shares HF_HOME. The Hub's client says: {causes[0]}"
    )


def revision_of(name: str, file: Path) -> str | None:
    """The commit of a file that `find` gave, by which the cache names its folder."""
    return None if Path(name).is_absolute() else file.parent.name


def _number(text: str) -> float:
    """Some programs write a size as 768.0."""
    return int(float(text)) if float(text).is_integer() else float(text)


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes(), parse_float=_number)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the model's {path}: {error}") from None
    if not isinstance(fields, dict):
        raise InputError(f"The model's {path} should hold one JSON object, and holds a {type(fields).__name__}.")
    return fields
