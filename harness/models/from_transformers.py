"""transformers' ViT, DINOv2, CLIP and ResNet as timm's modules, so that methods need one implementation of each.

`own` is a model's config.json, and `theirs` its weights, or None to build the bare network.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.models.weight_files import State, under_prefix

Own = dict[str, Any]
KINDS = ("vit", "dinov2", "clip")
# timm's names, with those in the files of each of the KINDS.
NAMES = {
    "cls_token": ("embeddings.cls_token", "embeddings.cls_token", "embeddings.class_embedding"),
    "pos_embed": (*["embeddings.position_embeddings"] * 2, "embeddings.position_embedding.weight"),
    "patch_embed.proj": (*["embeddings.patch_embeddings.projection"] * 2, "embeddings.patch_embedding"),
    "norm_pre": ("", "", "pre_layrnorm"),
    "norm": ("layernorm", "layernorm", "post_layernorm"),
    "blocks": ("encoder.layer", "encoder.layer", "encoder.layers"),
    # Inside a block.
    "norm1": ("layernorm_before", "norm1", "layer_norm1"),
    "query": ("attention.attention.query", "attention.attention.query", "self_attn.q_proj"),
    "key": ("attention.attention.key", "attention.attention.key", "self_attn.k_proj"),
    "value": ("attention.attention.value", "attention.attention.value", "self_attn.v_proj"),
    "attn.proj": ("attention.output.dense", "attention.output.dense", "self_attn.out_proj"),
    "norm2": ("layernorm_after", "norm2", "layer_norm2"),
    "mlp.fc1": ("intermediate.dense", "mlp.fc1", "mlp.fc1"),
    "mlp.fc2": ("output.dense", "mlp.fc2", "mlp.fc2"),
}
# A CLIP's config.json leaves out the settings of its vision tower that have these values.
CLIP_DEFAULTS: Own = {
    **{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12},
    **{"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
}


def build(own: Own, image_size: int, theirs: State | None) -> nn.Module:
    if own["model_type"] == "resnet":
        return _resnet(own, theirs)
    if own["model_type"].startswith("clip"):
        own = CLIP_DEFAULTS | own.get("vision_config", own) | {"model_type": "clip"}
    return _vit(own, image_size, theirs)


def _number(own: Own, key: str) -> Any:
    if type(own[key]) not in (int, float) or own[key] <= 0:
        raise ValueError(f"its config.json has {key}: {own[key]!r}, where a positive number is expected")
    return own[key]


def _vit(own: Own, image_size: int, theirs: State | None) -> nn.Module:
    from timm.models.vision_transformer import VisionTransformer

    kind, dim, patch = own["model_type"], _number(own, "hidden_size"), _number(own, "patch_size")
    if own.get("use_swiglu_ffn") or own["hidden_act"] not in ("gelu", "quick_gelu"):
        found = "use_swiglu_ffn" if own.get("use_swiglu_ffn") else f"hidden_act: {own['hidden_act']!r}"
        raise ValueError(f"its config.json has {found}, and only GELU and QuickGELU are converted. Name timm's copy")
    module = VisionTransformer(
        img_size=image_size,
        patch_size=patch,
        num_classes=0,
        embed_dim=dim,
        depth=_number(own, "num_hidden_layers"),
        num_heads=_number(own, "num_attention_heads"),
        mlp_ratio=_number(own, "mlp_ratio") if kind == "dinov2" else _number(own, "intermediate_size") / dim,
        qkv_bias=own.get("qkv_bias", True),
        init_values=1.0 if kind == "dinov2" else None,
        pre_norm=kind == "clip",
        act_layer=own["hidden_act"],
        norm_layer=functools.partial(nn.LayerNorm, eps=_number(own, "layer_norm_eps")),
        weight_init="skip",
    )
    if theirs is not None:
        names = {ours: spellings[KINDS.index(kind)] for ours, spellings in NAMES.items()}
        theirs = under_prefix(theirs, [names["cls_token"]])
        state = {name: _converted(name, theirs, names) for name in module.state_dict()}
        _refuse_left_over(theirs, names["blocks"])
        state["cls_token"] = state["cls_token"].view(1, 1, -1)
        state["pos_embed"] = _resized(state["pos_embed"].view(1, -1, state["cls_token"].shape[2]), image_size // patch)
        module.load_state_dict(state)
    return module


def _converted(name: str, theirs: State, names: dict[str, str]) -> Tensor:
    """Take timm's tensor `name` out of `theirs`."""
    owner, _, leaf = name.rpartition(".")
    if not owner:
        return theirs.pop(names[name])
    if not owner.startswith("blocks."):
        return theirs.pop(f"{names[owner]}.{leaf}")
    _, number, part = owner.split(".", 2)
    layer = f"{names['blocks']}.{number}"
    if part == "attn.qkv":
        return torch.cat([theirs.pop(f"{layer}.{names[role]}.{leaf}") for role in ("query", "key", "value")])
    if part in ("ls1", "ls2"):
        return theirs.pop(f"{layer}.layer_scale{part[-1]}.lambda1")
    return theirs.pop(f"{layer}.{names[part]}.{leaf}")


def _refuse_left_over(theirs: State, blocks: str) -> None:
    if left := [name for name in theirs if name.startswith(f"{blocks}.")]:
        raise ValueError(f"its weights have {min(left)}, for which its config.json has no place")


def _resnet(own: Own, theirs: State | None) -> nn.Module:
    from timm.models.resnet import BasicBlock, Bottleneck, ResNet

    usual = {"embedding_size": 64, "hidden_act": "relu"}
    usual |= {"downsample_in_first_stage": False, "downsample_in_bottleneck": False}
    if odd := [key for key, value in usual.items() if own.get(key, value) != value]:
        raise ValueError(f"its config.json has {odd[0]}: {own[odd[0]]!r}, and only {usual[odd[0]]!r} is converted")
    block: Any = Bottleneck if own["layer_type"] == "bottleneck" else BasicBlock
    widths = tuple(width // block.expansion for width in own["hidden_sizes"])
    module = ResNet(block, tuple(own["depths"]), num_classes=0, channels=widths)
    if theirs is not None:
        theirs = under_prefix(theirs, [_resnet_name("conv1.weight")])
        module.load_state_dict({name: theirs.pop(_resnet_name(name)) for name in module.state_dict()})
        _refuse_left_over(theirs, "encoder")
    return module


def _resnet_name(name: str) -> str:
    """Theirs for one of timm's, such as layer2.0.bn3.bias."""
    *path, leaf = name.split(".")
    kind = "convolution" if path[-1].startswith("conv") or path[-1] == "0" else "normalization"
    if len(path) == 1:
        return f"embedder.embedder.{kind}.{leaf}"
    stage, block, part = path[:3]
    part = "shortcut" if part == "downsample" else f"layer.{int(part[-1]) - 1}"
    return f"encoder.stages.{int(stage[-1]) - 1}.layers.{block}.{part}.{kind}.{leaf}"


def _resized(positions: Tensor, side: int) -> Tensor:
    """As transformers does in each forward pass: bicubic, with no antialiasing."""
    token, grid = positions[:, :1].float(), positions[:, 1:].float()
    planes = grid.unflatten(1, (math.isqrt(grid.shape[1]), -1)).permute(0, 3, 1, 2)
    return torch.cat([token, F.interpolate(planes, (side, side), mode="bicubic").flatten(2).transpose(1, 2)], dim=1)
