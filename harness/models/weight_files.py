"""Reading a backbone's weights out of safetensors files and PyTorch checkpoints, without running their code."""

import argparse
import pickle
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from sharding.errors import some

State = dict[str, Tensor]
# Where a checkpoint holds two copies of the network, the one that its authors evaluate: DINO's, MoCo's and timm's.
EVALUATED = re.compile(r"(^|\.)(teacher|encoder_q|base_encoder|state_dict_ema|model_ema)\.")
# What training adds around a backbone. Any other part that the architecture lacks suggests a wrong architecture.
HEADS = re.compile(r"head|^fc|classif|decoder|^proj|^pred|prototypes|queue")


def read_tensors(files: Iterable[Path]) -> State:
    """All tensors in the files, by their dotted paths through any nested dictionaries."""
    return {name: tensor for file in files for name, tensor in _tensors_in(_read(file))}


def _read(file: Path) -> Any:
    if file.suffix == ".safetensors":
        return safetensors.torch.load_file(file)
    # DINO's and MAE's checkpoints hold their arguments, and rates as NumPy's numbers. Building those runs no code.
    scalar = np.float64(0).__reduce__()[0]
    plain: list[Any] = [argparse.Namespace, np.dtype, np.dtypes.Float64DType, np.dtypes.Float32DType]
    plain += [(scalar, f"numpy.{module}.multiarray.scalar") for module in ("core", "_core")]
    try:
        with torch.serialization.safe_globals(plain):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"holds a {found[1]}, and loading that could run code" if found else "is no checkpoint of plain tensors"
        raise ValueError(f"it {cause}. Save the network's state_dict() alone") from None


def _tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path.removesuffix("."), value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _tensors_in(inner, f"{path}{key}.")


def under_prefix(tensors: State, names: Collection[str]) -> State:
    """The tensors under the prefix at which most of `names` are found, such as state_dict.module.encoder_q."""
    found: Counter[str] = Counter()
    for key in tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        found.update(key[:start] for start in starts if key[start:] in names)
    if not found:
        raise ValueError(f"it has none of that architecture's weights, such as {min(names)}. It has {some(tensors)}")
    best = [prefix for prefix, count in found.items() if count == max(found.values())]
    chosen = list(filter(EVALUATED.search, best)) or best
    if len(chosen) > 1:
        raise ValueError(f"it holds several such networks, under {some(chosen)}. Save the one that you want alone")
    return {key.removeprefix(chosen[0]): value for key, value in tensors.items() if key.startswith(chosen[0])}


def with_head_of(whole: State, backbone: Collection[str], tensors: State) -> State:
    """The backbone in `tensors`, with the classifier of the network `whole` in place of any head of its own."""
    classifier = {name: value for name, value in whole.items() if name not in backbone}
    layers = tuple(name.rpartition(".")[0] + "." for name in classifier)
    parts = {name.partition(".")[0] for name in backbone}

    def is_head(name: str) -> bool:
        part = name.partition(".")[0]
        return name not in backbone and (name.startswith(layers) or (part not in parts and bool(HEADS.search(part))))

    state = {name: value for name, value in under_prefix(tensors, backbone).items() if not is_head(name)}
    for name, value in state.items():  # or timm would resample the weights for patches of another size
        if name in whole and name.endswith(".weight") and value.shape != whole[name].shape:
            raise ValueError(
                f"its {name} is {list(value.shape)}, where that architecture has {list(whole[name].shape)}"
            )
    return state | classifier
