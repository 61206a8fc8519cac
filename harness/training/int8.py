"""Frozen extractors in 8-bit integers on an x86 CPU, by oneDNN's operators.

Activations stay uint8 up to the last feature map. Sums of integers are exact, so an image's features do not depend on
its batch or on the number of threads.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.config import Config
from harness.methods import Stage
from harness.models.convnet import ConvNet, MaxPool, PooledConv, Whitening, max_pool
from harness.models.resnet import Block, ResNet
from sharding.errors import InputError

# Not 127: without VNNI, oneDNN adds pairs of products in 16 bits, and those of trained weights overflow.
LARGEST_WEIGHT = 63
SCALES_PER_OCTAVE = 16
CHECKED_VIEWS, LARGEST_ERROR = 16, 0.15  # of the features, by their norm. It is about 0.04 for a trained network
OUR_LAYERS: tuple[type, ...] = (ResNet, Block, ConvNet, MaxPool, PooledConv, Whitening, nn.Sequential, nn.ModuleList)
OUR_LAYERS += (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d, nn.ZeroPad3d, nn.Identity)


def is_available() -> bool:
    return torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()


def can_quantise(extractor: nn.Module) -> bool:
    """Whether it is one of our own networks as it was built. A method may change one, as UCIR takes a ReLU out."""
    parts = list(extractor.modules())
    return (
        type(extractor) in (ResNet, ConvNet)
        and all(type(part) in OUR_LAYERS and not (part._forward_hooks or part._forward_pre_hooks) for part in parts)
        and all(type(part.activation) is nn.ReLU for part in parts if isinstance(part, Block))
    )


def device_takes_int8(config: Config, device: torch.device) -> bool:
    """Whether the device can run int8 extractors. If not, `train.frozen_precision=int8` is refused."""
    is_possible = device.type == "cpu" and is_available()
    if config.train.frozen_precision == "int8" and not is_possible:
        raise InputError("train.frozen_precision=int8 needs an x86 CPU with AVX2 as the device. Use auto or same.")
    return is_possible


def stage_takes_int8(config: Config, stage: Stage) -> bool:
    """The same for a stage's frozen extractors, on any device. Transformed images could leave their 8-bit ranges."""
    if config.train.frozen_precision not in ("auto", "int8") or not stage.frozen:
        return False
    is_possible = all(map(can_quantise, stage.frozen)) and not stage.transform
    if config.train.frozen_precision == "int8" and not is_possible:
        other = f"frozen extractors of another kind on model.backbone={config.model.backbone}"
        raise InputError(
            f"train.frozen_precision=int8 is for the harness's own networks and views, and {config.method.name} has "
            f"{'a transform' if stage.transform else other}. Use auto or same."
        )
    return is_possible


class Grid(NamedTuple):
    """A uint8 value v stands for (v - zero) * scale."""

    scale: float
    zero: int

    @classmethod
    def of(cls, values: Tensor) -> "Grid":
        """Its range is rounded up to a coarse step, so that the last bits of a float32 pass do not change it."""
        largest = float(values.abs().max().nan_to_num().clamp(min=1e-6))
        largest = 2 ** (math.ceil(math.log2(largest) * SCALES_PER_OCTAVE) / SCALES_PER_OCTAVE)
        return cls(largest / 127, 128) if values.min() < 0 else cls(largest / 255, 0)

    def rounded(self, values: Tensor) -> Tensor:
        return (values / self.scale).add_(self.zero + 0.5).clamp_(0, 255).to(torch.uint8)


class Int8Conv(nn.Module):
    """A convolution from one grid to another."""

    def __init__(self, conv: Any, source: Grid, target: Grid, relu: bool = True) -> None:
        super().__init__()
        self.source, self.target, self.activation = source, target, "relu" if relu else "none"
        self.scales = (conv.weight.abs().amax((1, 2, 3)) / LARGEST_WEIGHT).clamp(min=1e-12)  # one for each filter
        self.zeros = torch.zeros(len(self.scales), dtype=torch.int64)
        self.weight = (conv.weight / self.scales.view(-1, 1, 1, 1)).round().to(torch.int8).contiguous()
        self.bias, self.geometry = conv.bias, (conv.stride, conv.padding, conv.dilation, conv.groups)
        self.packed: dict[torch.Size, Tensor] = {}

    def _operands(self, x: Tensor) -> tuple[Any, ...]:
        if x.shape not in self.packed:  # oneDNN's layout depends on the shape, and it copies a wrong one in each call
            pack = torch.ops.onednn.qconv_prepack
            self.packed[x.shape] = pack(self.weight, self.scales, *self.source, *self.geometry, x.shape)
        return x, *self.source, self.packed[x.shape], self.scales, self.zeros

    def forward(self, x: Tensor) -> Tensor:
        output: tuple[Any, ...] = *self.target, None, self.activation, [], ""
        return torch.ops.onednn.qconv_pointwise(*self._operands(x), self.bias, *self.geometry, *output)

    def added_to(self, skipped: Tensor, grid: Grid, x: Tensor) -> Tensor:
        """relu(conv(x) + skipped), written over `skipped`."""
        output: tuple[Any, ...] = *self.target, None, *grid, "sum", 1.0, "relu", [], ""
        return torch.ops.onednn.qconv2d_pointwise.binary(
            *self._operands(x), skipped, self.bias, *self.geometry, *output
        )


def _pooled(x: Tensor) -> Tensor:
    """MaxPool2d(3, 2, 1), by rows and then by columns. PyTorch's own also notes where each maximum was."""
    for dim in (2, 3):
        lines = x.transpose(0, dim)
        largest, between = lines[::2].clone(), lines[1::2]
        largest[: len(between)].clamp_min_(between)
        largest[1:].clamp_min_(between[: len(largest) - 1])
        x = largest.transpose(0, dim)
    return x


class Int8Block(nn.Module):
    """A residual block. It may overwrite its input."""

    def __init__(self, block: Any, sample: Tensor, source: Grid) -> None:
        super().__init__()
        self.picks_pixels = block.picks_pixels
        self.first = Int8Conv(block.first[0], source, Grid.of(block.first(sample).relu_()))
        self.second = Int8Conv(block.second[0], self.first.target, Grid.of(block(sample)))
        self.target = self.second.target
        self.shortcut, self.shortcut_grid = block.shortcut, source  # passing values on and padding need no change
        if isinstance(block.shortcut, nn.Sequential):
            self.shortcut_grid = Grid.of(block.shortcut(self._picked(sample)))
            self.shortcut = Int8Conv(block.shortcut[0], source, self.shortcut_grid, relu=False)

    def _picked(self, x: Tensor) -> Tensor:
        return x[:, :, ::2, ::2] if self.picks_pixels else x

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x)
        skipped = self.shortcut(self._picked(x)).contiguous(memory_format=torch.channels_last)
        return self.second.added_to(skipped, self.shortcut_grid, hidden)


def _parts(extractor: Any) -> tuple[nn.Module, list[nn.Module]]:
    """What stays in floating point, and the layers after it. Whitening would amplify the rounding of its input."""
    if isinstance(extractor, ConvNet):
        return extractor.stem, list(extractor.layers)
    return nn.Identity(), [*extractor.stem, *(block for stage in extractor.stages for block in stage)]


class Int8Extractor(nn.Module):
    """From an extractor with its BatchNorm folded. Each grid covers the values that the `sample` images give there."""

    @torch.no_grad()
    def __init__(self, extractor: nn.Module, sample: Tensor) -> None:
        super().__init__()
        self.stem, layers = _parts(extractor)
        x = self.stem(sample)
        self.first_grid = grid = Grid.of(x)
        self.steps: list[Callable[[Tensor], Tensor]] = []
        for layer in layers:
            source, x = x, layer(x)
            if isinstance(layer, nn.MaxPool2d):
                self.steps.append(_pooled)
            elif isinstance(layer, Block):
                self.steps.append(block := Int8Block(layer, source, grid))
                grid = block.target
            elif isinstance(layer, nn.Sequential):  # a convolution, which takes in the ReLU that follows it
                self.steps.append(conv := Int8Conv(layer[0], grid, Grid.of(x.relu())))
                grid = conv.target
            if isinstance(layer, PooledConv):
                self.steps.append(max_pool)
        self.last_grid, self.dim = grid, x.shape[1]
        exact = x[:CHECKED_VIEWS].mean((2, 3))
        self.error = float((self(sample[:CHECKED_VIEWS]) - exact).norm() / (exact.norm() + 1e-12))

    def forward(self, images: Tensor) -> Tensor:
        if not len(images):
            return images.new_zeros(0, self.dim)
        with torch.autocast("cpu", enabled=False):
            x = self.first_grid.rounded(self.stem(images))
        for step in self.steps:
            x = step(x)
        return x.float().mean((2, 3)) * self.last_grid.scale
