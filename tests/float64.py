"""Whole runs in float64, which only tests do.

In float32, rounding can put a ReLU on the other side of zero, and a small network then takes another path within a few
steps. In float64 that does not happen in a short run. So two ways to compute it must agree to many digits, at any rate.
"""

from pathlib import Path

import pytest
import safetensors.torch
import torch

import harness
from harness.training import distributed, int8
from tests.support import TINY, SharedRanks, logged, unobserved

OWN_RATE = {key: value for key, value in TINY.items() if key != "train.lr"}
_on_float64_ranks = SharedRanks()


def in_float64(function, *args):
    """It changes PyTorch for the rest of the process, so call it on a rank."""
    if torch.get_default_dtype() == torch.float64:
        return function(*args)
    from_numpy = torch.from_numpy
    torch.set_default_dtype(torch.float64)
    torch.Tensor.float = torch.Tensor.double
    torch.from_numpy = lambda array: from_numpy(array.astype("float64") if array.dtype == "float32" else array)
    distributed.DTYPES["fp32"] = torch.float64
    int8.is_available = lambda: False  # its operators take float32
    torch.float32 = torch.float = torch.float64  # as DeepSpeed reads them
    safetensors.torch.load_file = lambda file, **_: safetensors.torch.load(Path(file).read_bytes())  # not by that name
    return function(*args)


def run_in_float64(out, overrides=None, ranks=1):
    """A tiny run at its recipe's own learning rate."""
    return _on_float64_ranks(ranks, in_float64, unobserved, harness.run, "demo", out, OWN_RATE | (overrides or {}))[0]


def assert_same_losses(folder, reference):
    assert logged(folder) == [pytest.approx(line, abs=1e-8) for line in logged(reference)]
