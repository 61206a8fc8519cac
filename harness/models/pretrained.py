"""Pretrained networks. All are timm's modules, whichever library their weights were published for."""

import copy
import functools
import hashlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from harness.config.pretrained import Source
from harness.models import from_transformers
from harness.models.network import Extractor
from harness.models.weight_files import read_tensors, with_head_of
from sharding.errors import InputError
from sharding.files.notes import digest


class Pretrained(Extractor):
    """Its features are what its own classifier read: a ViT's class token after the last norm, or pooled maps."""

    identity: str | None = None  # of its weights and architecture, once it is fixed as it was published

    def __init__(self, module: nn.Module, image_size: int) -> None:
        super().__init__()
        self.module = module.eval()
        with torch.no_grad():
            self.dim = module(torch.zeros(1, 3, image_size, image_size)).shape[1]

    def forward(self, images: Tensor) -> Tensor:
        return self.module(images)


def build_pretrained(source: Source, image_size: int) -> Pretrained:
    """A copy of its own. It draws nothing from torch's generator, so it is the same whether or not it is the first."""
    device = torch.get_default_device()
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        return copy.deepcopy(_loaded(source, image_size)).to(device)


def identity_of(source: Source, image_size: int) -> str:
    return digest(source.sha256, sorted(source.architecture.items()), image_size)


@functools.lru_cache(maxsize=1)  # a run builds its method for the forecast, for training and for the audit
def _loaded(source: Source, image_size: int) -> Pretrained:
    files = [] if source.stored else source.files()
    try:
        if "pretrained_cfg" in source.architecture:
            module = _of_timm(source, image_size, files)
        else:
            module = from_transformers.build(source.architecture, image_size, read_tensors(files) if files else None)
        extractor = Pretrained(module, image_size)
        if source.stored:
            extractor.load_state_dict(_stored_state(source.stored))
    except Exception as error:
        cause = f"its config.json or weights lack {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"model.backbone={source.name} cannot be built for data.image_size={image_size} from "
            f"{source.stored or files[0]}: {' '.join(cause.split())[:400]}"
        ) from None
    return extractor


def _stored_state(path: Path) -> dict[str, Tensor]:
    """Damaged weights would go into the shared cache under the name of sound ones."""
    content = path.read_bytes()
    if not hashlib.sha256(content).hexdigest().startswith(path.stem.rpartition("-")[2]):
        raise ValueError("the file does not match its checksum. Delete it, and the backbone is looked up again")
    return safetensors.torch.load(content)


def _of_timm(source: Source, image_size: int, files: list[Path]) -> nn.Module:
    import timm

    architecture = source.architecture
    own = {key: value for key, value in architecture["pretrained_cfg"].items() if key not in ("url", "hf_hub_id")}
    own |= {"input_size": (3, image_size, image_size), "custom_load": False}
    # With its own number of classes. With any other, timm would let missing weights pass.
    own["num_classes"] = architecture.get("num_classes", own.get("num_classes", 1000))
    arguments = dict(architecture.get("model_args") or {})
    arguments |= {"img_size": image_size} if "img_size" in arguments else {}
    for key, value in (arguments | {"num_classes": own["num_classes"]}).items():
        if isinstance(value, str) and value.replace(".", "").isdecimal():
            raise ValueError(f"its config.json has {key}: {value!r}, where a number without quotes is expected")

    def create(**weights: Any) -> Any:
        return timm.create_model(architecture["architecture"], bool(weights), own | weights, **arguments)

    if not files:
        module = create()
    elif source.is_local or len(files) > 1:
        blank = create()
        whole = blank.state_dict()
        blank.reset_classifier(0)
        module = create(state_dict=with_head_of(whole, blank.state_dict(), read_tensors(files)), label_offset=0)
    else:  # as it was published, which may be in a layout that only timm knows
        module = create(file=str(files[0]))
    module.reset_classifier(0)
    return module
