"""A plain convolutional network behind a whitening stem, for short schedules on small images."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from harness.models.network import Extractor
from harness.models.resnet import conv_bn

COLOURS = [[1.0, 1.0, 1.0], [1.0, 0.0, -1.0], [1.0, -2.0, 1.0]]  # brightness, red against blue, green against both
HAAR = [[1.0, 1.0], [1.0, -1.0]]  # the sum and the difference of two neighbours
SMALLEST_VARIANCE = 5e-4  # or the stem would amplify noise without limit, such as the colour of grey images


class Whitening(nn.Module):
    """Each 2 × 2 patch as 12 values of unit variance, whose positive and negative parts become 24 channels.

    Neighbouring pixels and colours are so alike that a first layer is slow to learn their differences. Their sums and
    differences are close to the principal components of photos, so the filters need no fitting.
    """

    channels = 24
    filters: Tensor

    def __init__(self, stride: int) -> None:
        super().__init__()
        colours, haar = (F.normalize(torch.tensor(rows), dim=1) for rows in (COLOURS, HAAR))
        filters = torch.einsum("ac,by,dx->abdcyx", colours, haar, haar).reshape(12, 3, 2, 2)
        self.register_buffer("filters", torch.cat([filters, -filters]))
        self.stride, self.norm = stride, nn.BatchNorm2d(self.channels, SMALLEST_VARIANCE, affine=False)

    def forward(self, images: Tensor) -> Tensor:
        images = F.pad(images, (0, 1, 0, 1))  # so that the size stays even
        return self.norm(F.conv2d(images, self.filters.to(images.dtype), stride=self.stride)).relu_()


def _pairs(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    """The even and the odd lines along `dim`."""
    return x.unflatten(dim, (x.shape[dim] // 2, 2)).unbind(dim + 1)


class _LargerOfPairs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        even, odd = _pairs(x, dim)
        larger = torch.maximum(even, odd)
        ctx.save_for_backward(torch.ge(even, odd, out=torch.empty_like(larger)))  # as numbers, which vectorise
        ctx.dim, ctx.shape = dim, x.shape
        return larger

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        spread = torch.empty(ctx.shape, dtype=grad.dtype, memory_format=torch.channels_last)
        even, odd = _pairs(spread, ctx.dim)
        torch.mul(grad, ctx.saved_tensors[0], out=even)
        torch.sub(grad, even, out=odd)
        return spread, None


@fx.wrap
def max_pool(x: Tensor) -> Tensor:
    """Over 2 × 2 windows. PyTorch's CPU kernel keeps a 64-bit index for each, and takes several times as long."""
    if x.device.type != "cpu" or x.shape[2] % 2 or x.shape[3] % 2 or torch.compiler.is_compiling():
        return F.max_pool2d(x, 2, ceil_mode=True)
    for dim in (2, 3):
        x = _LargerOfPairs.apply(x, dim) if x.requires_grad else torch.maximum(*_pairs(x, dim))
    return x


class MaxPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return max_pool(x)


class PooledConv(nn.Sequential):
    """A convolution, max-pooling, and then BatchNorm, which so has a quarter of the values to normalise.

    The BatchNorm has no scale to learn. So it commutes with the maximum, and can be folded into the convolution.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        conv, norm = conv_bn(inputs, outputs, 3, 1)
        norm.register_parameter("weight", None)
        super().__init__(conv, MaxPool(), norm)


class ConvNet(Extractor):
    """Three stages, each of which halves the resolution and then has `blocks` more convolutions."""

    def __init__(self, width: int, blocks: int, stem_stride: int) -> None:
        super().__init__()
        self.dim, self.stride = 4 * width, 8 * stem_stride
        self.stem, self.layers = Whitening(stem_stride), nn.Sequential()
        inputs = self.stem.channels
        for outputs in (width, 2 * width, 4 * width):
            for layer in (PooledConv(inputs, outputs), *(conv_bn(outputs, outputs, 3, 1) for _ in range(blocks))):
                self.layers.extend([layer, nn.ReLU(inplace=True)])
            inputs = outputs

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(self.stem(images)).mean((2, 3))
