"""Clocks and counters for benchmarks."""

import ctypes
import gc
import platform
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from harness.training.distributed import Runtime

COLLECTIVES = {"all_reduce": 0, "all_gather": 0, "all_gather_into_tensor": 0, "reduce": 0, "reduce_scatter_tensor": 1}


def timed(runtime: Runtime, work: Callable[[], object], repeats: int = 1) -> float:
    """Seconds per call, with the device idle before and after."""
    runtime.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    runtime.synchronize()
    return (time.perf_counter() - start) / repeats


def alternated(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each side's figure in each round. They take turns, forwards and then backwards, so that drift hits all alike."""
    figures: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in reversed(figures) if number % 2 else figures:
            figures[name].append(sides[name]())
    return figures


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "least": min(values), "most": max(values)}


def ratio_spread(above: Sequence[float], below: Sequence[float]) -> dict[str, float]:
    """Of each round's own ratio."""
    return spread([a / b for a, b in zip(above, below, strict=True)])


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Callable[[], int]]:
    """Yields a reader of the peak bytes so far: allocated on a GPU, or resident for the whole process on a CPU."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        yield lambda: torch.cuda.max_memory_allocated(device)
        return
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    peak = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.02):
            peak[0] = max(peak[0], process.memory_info().rss)

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield lambda: peak[0]
    finally:
        done.set()
        sampler.join()


@contextmanager
def counted_collectives(runtime: Runtime) -> Iterator[list[tuple[int, float]]]:
    """The (bytes of the full result, seconds) of each collective, ours and DeepSpeed's. None overlaps meanwhile."""
    calls: list[tuple[int, float]] = []
    originals = {name: getattr(dist, name) for name in COLLECTIVES}

    def counting(name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            whole = [*args, *kwargs.values()][COLLECTIVES[name]]
            size = whole.nbytes if isinstance(whole, Tensor) else sum(part.nbytes for part in whole)
            runtime.synchronize()
            start = time.perf_counter()
            if work := originals[name](*args, **kwargs):
                work.wait()
            runtime.synchronize()
            calls.append((size, time.perf_counter() - start))
            return work

        return call

    vars(dist).update({name: counting(name) for name in COLLECTIVES})
    try:
        yield calls
    finally:
        vars(dist).update(originals)


def forward_flops(extractor: nn.Module, image_size: int) -> int:
    """Of one image."""
    image = torch.zeros(1, 3, image_size, image_size, device=next(extractor.parameters()).device)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        extractor.eval()(image)
    return counter.get_total_flops()


def matrix_product_ceiling(runtime: Runtime) -> float:
    """This rank's best FLOP/s on a large product: an explicit one, or the implicit one of an unpadded convolution.

    On a CPU they go to different libraries, and the second can be much the faster.
    """
    cuda = runtime.device.type == "cuda"
    side, rows, repeats = (8192, 2048, 10) if cuda else (2048, 64, 1)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=runtime.device, dtype=runtime.dtype)

    matrix = random(side, side)
    images, kernels = random(rows, 16, 16, 256).permute(0, 3, 1, 2), random(256, 3, 3, 256).permute(0, 3, 1, 2)
    ways = {side**3: lambda: matrix @ matrix, rows * 14 * 14 * kernels.numel(): lambda: torch.conv2d(images, kernels)}
    return max(2 * products / timed(runtime, way, repeats) for products, way in ways.items() for _ in range(6))
