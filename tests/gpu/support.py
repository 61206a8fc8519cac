"""Running a function on GPUs, real or simulated, and counting what it launches there."""

import functools
from collections import Counter
from contextlib import contextmanager
from multiprocessing import forkserver
from unittest.mock import patch

from tests.support import TINY, Ranks

# Nothing is compiled here, so that all of it also runs on the simulated GPU.
ON_GPU = TINY | {"engine.device": "cuda", "engine.compile": False}
EXACT = {"train.precision": "fp32", "train.frozen_precision": "same"}
PLAIN = {"engine.cuda_graphs": False}
WITH_COLLECTIVES = {"engine.capture_collectives": True}


@functools.cache
def real_gpus():
    import torch

    return torch.cuda.device_count()


@functools.cache
def _server(simulated):
    """A fork server beside the CPU's. DeepSpeed starts a real CUDA when it is imported, and that cannot be forked."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["tests.simulated_gpu.preload"] if simulated else ["harness.api", "torch._dynamo"])
    return server


def _without_tf32(function, *args, **kwargs):
    import torch

    torch.backends.cudnn.allow_tf32 = False  # float32 is compared to float32's rounding
    return function(*args, **kwargs)


def start_on_gpus(count, function, *args, simulated=False, **kwargs):
    server = _server(simulated or real_gpus() < count)
    with patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
        return Ranks(count, _without_tf32, function, *args, **kwargs)


def on_gpus(count, function, *args, **kwargs):
    """Each rank's result. With `simulated=True` it runs on the simulated GPU even where there are real ones."""
    return start_on_gpus(count, function, *args, **kwargs).results()


@contextmanager
def waits_refused():
    import torch

    def refuse(*args):
        raise RuntimeError("called a synchronizing CUDA operation (torch.cuda.synchronize)")

    torch.cuda.set_sync_debug_mode("error")
    try:
        with patch.object(torch.cuda, "synchronize", refuse):  # the debug mode misses this one
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def counted_launches():
    """By name: each operation, copy and collective on the GPU, and each replay of a graph."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    launches, replay = Counter(), torch.cuda.CUDAGraph.replay

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            output, name = operation(*args, **(kwargs or {})), operation._opname
            on_gpu = any(getattr(value, "is_cuda", False) for value in tree_leaves((args, output)))
            if on_gpu and not operation.is_view and "empty" not in name and name != "_unsafe_view":
                launches[name] += 1
            return output

    def counting_replay(graph):
        launches["replay"] += 1
        replay(graph)

    with patch.object(torch.cuda.CUDAGraph, "replay", counting_replay), Counting():
        yield launches
