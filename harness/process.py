"""A run borrows its caller's process, and puts back the process-wide settings that it changes.

Two things stay. The process group is shared by later runs, and glibc cannot tell what its allocator's thresholds were.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from harness import signals
from harness.terminal import outliving_readers
from harness.training import distributed, optimizer


@contextmanager
def borrowed_process() -> Iterator[None]:
    """Within it, gradients are on and a stop signal only sets a flag."""
    with signals.catching(), outliving_readers(), warnings.catch_warnings(), torch.enable_grad(), ExitStack() as undo:
        undo.callback(_set_environment, dict(os.environ))
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        if hasattr(os, "sched_getaffinity"):
            undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        for set_once in distributed._claim_cores, optimizer._deepspeed:  # the next run must make these settings again
            undo.callback(set_once.cache_clear)
        yield


@contextmanager
def borrowed_gpus(device: str) -> Iterator[None]:
    """The current GPU and the GPUs' generators. Reading them starts CUDA, which a run on the CPU must not do."""
    with ExitStack() as undo:
        if device != "cpu" and torch.cuda.is_available():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            undo.enter_context(torch.cuda.device(torch.cuda.current_device()))
        yield


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
