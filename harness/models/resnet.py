"""DER's ResNet-18 and the CIFAR ResNet-32, at any width and depth."""

from collections.abc import Sequence

from torch import Tensor, nn

from harness.models.network import Extractor

# name -> kernel, stride, max-pool
STEMS = {"cifar": (3, 1, False), "cifar-strided": (3, 2, False), "imagenet": (7, 2, True), "imagenet-3x3": (3, 1, True)}


def conv_bn(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, zero_init: bool, padded_shortcut: bool) -> None:
        super().__init__()
        self.first = conv_bn(inputs, outputs, 3, 1 if inputs == outputs else 2)
        self.second = conv_bn(outputs, outputs, 3, 1)
        self.shortcut: nn.Module = nn.Identity()
        # On a CPU, the weight gradient of a strided 1 × 1 convolution of fewer than 16 channels-last channels writes
        # out of bounds (oneDNN, in torch 2.14). Picking the pixels first computes the same.
        self.picks_pixels = inputs != outputs and (padded_shortcut or inputs < 16)
        if inputs != outputs and padded_shortcut:
            self.shortcut = nn.ZeroPad3d((0, 0, 0, 0, 0, outputs - inputs))
        elif inputs != outputs:
            self.shortcut = conv_bn(inputs, outputs, 1, 1 if self.picks_pixels else 2)
        self.activation: nn.Module = nn.ReLU(inplace=True)
        if zero_init:
            nn.init.zeros_(self.second.get_parameter("1.weight"))

    def forward(self, x: Tensor) -> Tensor:
        skipped = self.shortcut(x[:, :, ::2, ::2] if self.picks_pixels else x)
        return self.activation(self.second(self.first(x).relu_()).add_(skipped))


class ResNet(Extractor):
    """Stages of basic blocks. Each stage after the first halves the resolution."""

    entry_points = ("forward", "maps")

    def __init__(
        self, widths: Sequence[int], blocks: int, stem: str, zero_init: bool = True, padded_shortcuts: bool = False
    ) -> None:
        super().__init__()
        kernel, stride, pooled = STEMS[stem]
        self.dim = widths[-1]
        self.stride = stride * 2 ** (pooled + len(widths) - 1)
        pool = [nn.MaxPool2d(3, 2, 1)] if pooled else []
        self.stem = nn.Sequential(conv_bn(3, widths[0], kernel, stride), nn.ReLU(inplace=True), *pool)
        self.stages = nn.ModuleList(
            nn.Sequential(*(Block(width if i else inputs, width, zero_init, padded_shortcuts) for i in range(blocks)))
            for inputs, width in zip([widths[0], *widths], widths, strict=False)
        )

    def maps(self, images: Tensor) -> list[Tensor]:
        """Each stage's output."""
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        for stage in self.stages:
            x = stage(x)
        return x.mean((2, 3))
