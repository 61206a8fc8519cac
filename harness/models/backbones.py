"""The extractor that `model.backbone` names."""

import torch
from torch import Tensor, nn

from harness.config.hub import is_pretrained
from harness.config.plugins import load_object
from harness.config.pretrained import source_of
from harness.config.schema import Config
from harness.models.convnet import ConvNet
from harness.models.network import Extractor, freeze
from harness.models.pretrained import Pretrained, build_pretrained, identity_of
from harness.models.resnet import ResNet
from sharding.errors import InputError, suggestion

OWN = ("resnet", "resnet32", "resnet32-conv", "convnet")


class Foreign(Extractor):
    """Any module that turns images into feature vectors, or into feature maps, which are averaged."""

    def __init__(self, name: str, module: nn.Module, image_size: int) -> None:
        super().__init__()
        self.module = module
        try:
            with torch.no_grad():
                shape = module.eval()(torch.zeros(2, 3, image_size, image_size)).shape
        except Exception as error:
            raise InputError(f"model.backbone={name} fails on data.image_size={image_size}: {error}") from error
        if len(shape) not in (2, 4):
            raise InputError(f"model.backbone={name} should return [n, d] or [n, d, h, w], not {list(shape)}.")
        self.dim, self.pooled = shape[1], len(shape) == 2

    def forward(self, images: Tensor) -> Tensor:
        output = self.module(images)
        return output if self.pooled else output.mean((2, 3))


def _torchvision(name: str) -> nn.Module:
    import torchvision

    known = torchvision.models.list_models(torchvision.models, include=["resnet*", "resnext*", "wide_resnet*"])
    if name not in known:
        hint = suggestion(name, [*OWN, *known])
        raise InputError(
            f"model.backbone={name} is not a known network, a pretrained model's name or folder, or a "
            f"file.py:factory. {hint}"
        )
    network = torchvision.models.get_model(name)
    network.fc = nn.Identity()
    return network


def chosen_stem(config: Config) -> str:
    """`model.stem`, with `auto` decided by the size of the images."""
    if config.model.stem != "auto":
        return config.model.stem
    if config.data.image_size <= 48:
        return "cifar"
    return "imagenet" if config.data.image_size > 96 else "cifar-strided"


def build_extractor(config: Config) -> Extractor:
    model, size = config.model, config.data.image_size
    if is_pretrained(model.backbone):
        return build_pretrained(source_of(model), size)
    if model.backbone not in OWN:
        module = load_object(model.backbone)() if ":" in model.backbone else _torchvision(model.backbone)
        if not isinstance(module, nn.Module):
            raise InputError(f"model.backbone={model.backbone} should return a torch.nn.Module.")
        return Foreign(model.backbone, module, size)

    stem = chosen_stem(config)
    extractor: ResNet | ConvNet
    if model.backbone == "convnet":
        extractor = ConvNet(model.width, model.blocks or 1, 1 if stem == "cifar" else 2)
    elif model.backbone == "resnet":
        extractor = ResNet([model.width << stage for stage in range(4)], model.blocks or 2, stem, model.zero_init)
    else:
        widths = [max(1, model.width // 4) << stage for stage in range(3)]
        extractor = ResNet(widths, model.blocks or 5, stem, model.zero_init, model.backbone == "resnet32")
    smallest = max(8, extractor.stride // 2)
    if size < smallest:
        raise InputError(
            f"data.image_size={size} is too small for a backbone that shrinks images {extractor.stride} times. "
            f"Use at least {smallest}."
        )
    return extractor


def fixed_backbone(config: Config) -> Extractor:
    """Frozen, for a method that never trains it. A user's own factory is trusted to load weights."""
    name = config.model.backbone
    if not is_pretrained(name) and ":" not in name:
        raise InputError(
            f"{config.method.name} never trains its backbone, and model.backbone={name} has random weights. Name a "
            "pretrained one, such as timm/resnet18.a1_in1k or facebook/dinov2-small."
        )
    backbone = build_extractor(config)
    if isinstance(backbone, Pretrained):
        backbone.identity = identity_of(source_of(config.model), config.data.image_size)
    return freeze(backbone)


def build_resnet(config: Config, reason: str) -> ResNet:
    """For a method that needs the stages of one of our own ResNets, for the `reason` given."""
    extractor = build_extractor(config)
    if not isinstance(extractor, ResNet):
        raise InputError(f"{reason} Use model.backbone=resnet or resnet32.")
    return extractor
