"""DyTox's network (Douillard et al., 2022): a ConViT encoder, a task-attention block, a token and head per task."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.models.network import Extractor, Network

DROP_PATH = 0.1  # at the task-attention block; it rises linearly from 0 at the first block


def _linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.trunc_normal_(layer.weight, std=0.02)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def _mlp(dim: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(dim), _linear(dim, 4 * dim), nn.GELU(), _linear(4 * dim, dim))


def _learned(*shape: int) -> nn.Parameter:
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(shape), std=0.02))


def task_head(dim: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(dim), _linear(dim, outputs))


def _dropped(branch: Tensor, draws: Tensor | None, index: int, rate: float) -> Tensor:
    """Stochastic depth. `draws` [n, 2] are the plan's uniform numbers for a block's two branches; None at test time."""
    return branch if draws is None else branch * ((draws[:, index, None, None] >= rate) / (1 - rate)).to(branch.dtype)


class GatedPositionalBlock(nn.Module):
    """Each head mixes attention by content with attention by position, and starts as one tap of a 3 × 3 convolution."""

    offsets: Tensor

    def __init__(self, dim: int, heads: int, side: int, drop_path: float) -> None:
        super().__init__()
        self.heads, self.drop_path = heads, drop_path
        self.norm, self.qkv, self.out = nn.LayerNorm(dim), _linear(dim, 3 * dim, bias=False), _linear(dim, dim)
        self.position, self.gate, self.mlp = _linear(3, heads), nn.Parameter(torch.ones(heads)), _mlp(dim)
        taps = math.isqrt(heads)
        with torch.no_grad():
            self.qkv.weight[2 * dim :] = torch.eye(dim)
            for head in range(taps * taps):
                b, a = (place - (taps - 1) / 2 for place in divmod(head, taps))
                self.position.weight[head] = torch.tensor([2 * b, 2 * a, -1])
        y, x = torch.arange(side * side) // side, torch.arange(side * side) % side
        dx, dy = x - x[:, None], y - y[:, None]  # [query, key]
        self.register_buffer("offsets", torch.stack([dx, dy, dx**2 + dy**2], dim=2).float(), persistent=False)

    def attend(self, x: Tensor) -> Tensor:
        """Both attentions have rows that sum to 1, and so has their mix. Mixing their outputs is therefore the same as
        mixing the matrices, and leaves the content half to the fused kernel."""
        query, key, value = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # [n, h, tokens, d]
        by_content = F.scaled_dot_product_attention(query, key, value) if x.shape[0] else query + key + value
        with torch.autocast(x.device.type, enabled=False):  # squared offsets are too large for bf16
            nearness = F.linear(self.offsets, self.position.weight.float(), self.position.bias.float()).softmax(1)
        by_position = torch.einsum("qkh,nhkd->nhqd", nearness.to(value.dtype), value)
        gate = self.gate.sigmoid()[:, None, None].to(value.dtype)
        return self.out(torch.lerp(by_content, by_position, gate).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, draws: Tensor | None = None) -> Tensor:
        x = x + _dropped(self.attend(self.norm(x)), draws, 0, self.drop_path)
        return x + _dropped(self.mlp(x), draws, 1, self.drop_path)


class Encoder(Extractor):
    """Images -> patch tokens [n, tokens, dim]."""

    def __init__(self, image_size: int, patch: int, dim: int, heads: int, blocks: int) -> None:
        super().__init__()
        self.dim, side = dim, image_size // patch
        self.patches, self.positions = nn.Conv2d(3, dim, patch, patch), _learned(side * side, dim)
        rates = (DROP_PATH * block / blocks for block in range(blocks))
        self.blocks = nn.ModuleList(GatedPositionalBlock(dim, heads, side, rate) for rate in rates)

    def forward(self, images: Tensor, draws: Tensor | None = None) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        for index, block in enumerate(self.blocks):
            x = block(x, None if draws is None else draws[:, 2 * index : 2 * index + 2])
        return x


class TaskAttention(nn.Module):
    """Each task token attends to itself and to the patches. All tokens share one pass over the patches."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(dim)
        self.query, self.key_value = _linear(dim, dim, bias=False), _linear(dim, 2 * dim, bias=False)
        self.out, self.mlp = _linear(dim, dim), _mlp(dim)

    def forward(self, tokens: Tensor, patches: Tensor, draws: Tensor | None = None) -> Tensor:
        """tokens [t, d] and patches [n, p, d] -> embeddings [n, t, d]."""
        tasks = len(tokens)
        x = self.norm(torch.cat([tokens.expand(patches.shape[0], -1, -1), patches], dim=1))
        query = self.query(x[:, :tasks]).unflatten(2, (self.heads, -1)).transpose(1, 2)
        key, value = self.key_value(x).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        places = torch.arange(x.shape[1], device=x.device)
        hidden = (places < tasks) & (places != places[:tasks, None])  # the other tasks' tokens
        attention = (query @ key.transpose(2, 3) / math.sqrt(query.shape[3])).masked_fill(hidden, -math.inf).softmax(3)
        x = tokens + _dropped(self.out((attention @ value).transpose(1, 2).flatten(2)), draws, 0, DROP_PATH)
        return x + _dropped(self.mlp(x), draws, 1, DROP_PATH)


class TokenNetwork(Network):
    def __init__(self, image_size: int, patch: int, dim: int, heads: int, blocks: int) -> None:
        super().__init__()
        self.dim, self.draws_needed = dim, 2 * (blocks + 1)
        self.encoder, self.task_attention = Encoder(image_size, patch, dim, heads, blocks), TaskAttention(dim, heads)
        self.tokens, self.classifiers = nn.ParameterList(), nn.ModuleList()

    def add_task(self, classes: int) -> None:
        self.tokens.append(_learned(self.dim))
        self.classifiers.append(task_head(self.dim, classes))

    def embed(self, patches: Tensor, draws: Tensor | None = None) -> Tensor:
        """Each task's embedding, concatenated: [n, t * d]."""
        tokens = torch.stack(list(self.tokens))
        return self.task_attention(tokens, patches, None if draws is None else draws[:, -2:]).flatten(1)

    def features(self, images: Tensor, frozen: Tensor | None = None) -> Tensor:
        return self.embed(self.encoder(images))

    def classify(self, features: Tensor) -> Tensor:
        blocks: Sequence[Tensor] = features.split(self.dim, dim=1)
        return torch.cat([head(block) for head, block in zip(self.classifiers, blocks, strict=True)], dim=1)
