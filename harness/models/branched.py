"""MEMO's network: a backbone whose early layers all tasks share, and whose last part each task has a copy of."""

from typing import Any

import torch
from torch import Tensor, nn

from harness.config import Config
from harness.config.hub import is_pretrained
from harness.models.backbones import build_extractor, build_resnet
from harness.models.network import Extractor, Network, freeze, trainable_copy
from harness.models.pretrained import Pretrained
from harness.models.resnet import ResNet
from sharding.errors import InputError


class Branched(Extractor):
    """Images -> all branches' features, side by side. `dim` is that of one branch."""

    # `forward` grows with each task, and would be compiled again. These two serve any number of branches.
    entry_points = ("shared", "own")
    trunk: Any
    branches: nn.ModuleList

    def add_branch(self) -> None:
        """Freeze the newest branch, and add a copy of it."""
        self.branches.append(trainable_copy(freeze(self.branches[-1])))

    def shared(self, images: Tensor) -> Tensor:
        return self.trunk(images)

    def own(self, branch: nn.Module, shared: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        shared = self.shared(images)
        return torch.cat([self.own(branch, shared) for branch in self.branches], dim=1)


class BranchedResNet(Branched):
    """A branch is the last stage."""

    def __init__(self, resnet: ResNet) -> None:
        super().__init__()
        *early, last = resnet.stages
        self.dim, self.trunk, self.branches = resnet.dim, nn.Sequential(resnet.stem, *early), nn.ModuleList([last])

    def own(self, branch: nn.Module, shared: Tensor) -> Tensor:
        return branch(shared).mean((2, 3))


class BranchedViT(Branched, Pretrained):
    """A branch is the last block with the last norm. It is a `Pretrained`, so it learns at `model.lr_factor`."""

    def __init__(self, vit: Any) -> None:
        Extractor.__init__(self)
        last = nn.Sequential(vit.blocks[-1], vit.norm)
        vit.blocks, vit.norm = vit.blocks[:-1], nn.Identity()
        self.dim, self.trunk, self.branches = vit.embed_dim, vit, nn.ModuleList([last])

    def shared(self, images: Tensor) -> Tensor:
        return self.trunk.forward_features(images)

    def own(self, branch: nn.Module, shared: Tensor) -> Tensor:
        return self.trunk.forward_head(branch(shared))


def build_branched(config: Config) -> Branched:
    if not is_pretrained(name := config.model.backbone):
        return BranchedResNet(build_resnet(config, "MEMO copies a ResNet's last stage."))
    from timm.models.vision_transformer import VisionTransformer

    vit = build_extractor(config).module
    if type(vit) is not VisionTransformer:
        raise InputError(f"Of pretrained networks MEMO takes only a plain ViT, which model.backbone={name} is not.")
    return BranchedViT(vit)


class BranchedNetwork(Network):
    """It has no frozen extractors: the trunk learns through the frozen branches, so their features keep changing."""

    classifier: nn.Module

    def __init__(self, extractor: Branched) -> None:
        super().__init__()
        self.dim, self.extractor = extractor.dim, extractor

    def features(self, images: Tensor, frozen: Tensor | None = None) -> Tensor:
        return self.extractor(images)

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier(features)
