"""`engine.frozen=cudnn`: frozen ResNets whose convolutions also add the bias and the shortcut, and apply the ReLU."""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from harness.models.resnet import Block, ResNet


class CudnnConv(nn.Module):
    """relu(conv(x) + skipped), in one of cuDNN's kernels."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias
        self.geometry: tuple[Any, Any, Any, int] = conv.stride, conv.padding, conv.dilation, conv.groups

    def forward(self, x: Tensor, skipped: Tensor | None = None) -> Tensor:
        x = x.to(self.weight.dtype)  # autocast does not know these operators
        if skipped is None:
            return torch.cudnn_convolution_relu(x, self.weight, self.bias, *self.geometry)
        return torch.cudnn_convolution_add_relu(x, self.weight, skipped.to(x.dtype), 1.0, self.bias, *self.geometry)


class FusedBlock(nn.Module):
    def __init__(self, block: Block) -> None:
        super().__init__()
        self.first, self.second = CudnnConv(block.first[0]), CudnnConv(block.second[0])  # type: ignore[arg-type]
        self.shortcut, self.picks_pixels = block.shortcut, block.picks_pixels

    def forward(self, x: Tensor) -> Tensor:
        skipped = self.shortcut(x[:, :, ::2, ::2] if self.picks_pixels else x)
        return self.second(self.first(x), skipped)


def _is_folded(pair: nn.Module) -> bool:
    return [type(layer) for layer in pair.children()] == [nn.Conv2d, nn.Identity]


def _is_plain(block: nn.Module) -> TypeGuard[Block]:
    """A method may have changed a block, as UCIR takes the last ReLU out."""
    if type(block) is not Block or type(block.activation) is not nn.ReLU:
        return False
    return _is_folded(block.first) and _is_folded(block.second)


def fuse(module: nn.Module) -> None:
    """Changes the ResNets in `module`, whose BatchNorm must be folded. All else stays as it is."""
    for resnet in [part for part in module.modules() if type(part) is ResNet]:
        if any(part._forward_hooks or part._forward_pre_hooks for part in resnet.modules()):
            continue
        stem = resnet.stem
        if _is_folded(stem[0]) and type(stem[1]) is nn.ReLU:
            stem[0], stem[1] = CudnnConv(stem[0][0]), nn.Identity()  # type: ignore[index]
        for stage in resnet.stages:
            for name, block in list(stage.named_children()):
                if _is_plain(block):
                    stage.set_submodule(name, FusedBlock(block))
