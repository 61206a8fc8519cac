"""Compiled kernels and CUDA graphs depend on the user's machine. Each is checked there, and dropped if it fails."""

import functools
import itertools
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.errors import RunError
from harness.models.network import Extractor
from sharding.collectives import gather_objects, rank

log = logging.getLogger(__name__)
COMPILE, CUDA_GRAPHS = "compile", "cuda_graphs"  # as their keys under `engine.`
TITLES = {COMPILE: "compiled kernels", CUDA_GRAPHS: "CUDA graphs"}
Paths = frozenset[str]
PLAIN: Paths = frozenset()
Effects = dict[str, dict[str, Tensor]]  # what a step computed or changed: a kind, such as "gradients", and then a name
NOISE_ALLOWED, ROUNDINGS_ALLOWED = 3, 4
PATIENCE_SECONDS = 10  # of a rank whose trial has failed, for the others to end theirs
_trial_numbers = itertools.count()


def _entry_points(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """Only the extractors in it: a classifier changes shape with each task, and would have them compiled again."""
    extractors = [part for part in module.modules() if isinstance(part, Extractor)]
    return [(part, name) for part in extractors for name in part.entry_points] or [(module, "forward")]


def compile_extractors(module: nn.Module) -> None:
    """Their kernels are cached by class and shapes, so every later task reuses them."""
    options: dict[str, Any] = {"fallback_random": True}  # so dropout draws the same numbers as it does uncompiled
    for part, name in _entry_points(module):
        vars(part)[name] = torch.compile(getattr(part, name), dynamic=False, options=options)


@contextmanager
def compiled_extractors(module: nn.Module) -> Iterator[None]:
    compile_extractors(module)
    try:
        yield
    finally:
        for part, name in _entry_points(module):
            del vars(part)[name]


def kernels_of(paths: Paths) -> AbstractContextManager[object]:
    """Inside it, compiled modules run their plain code unless `paths` says otherwise."""
    return torch.compiler.set_stance("default" if COMPILE in paths else "force_eager")


@functools.cache
def try_compiler(device: torch.device) -> None:
    """Build one small kernel. A rank with no compiler must find that out alone, and not between two collectives."""
    torch.compile(lambda x: x.sin() + 1, dynamic=False)(torch.zeros(8, device=device))


class Disagreement(Exception):
    """A fast path ran to its end, and gave another result than the plain one."""


class BrokenCapture(Exception):
    """The driver gave up a recording. PyTorch's streams, allocator and generator are then unfit for further use."""


def shaken(images: Tensor, rounding: float) -> Tensor:
    """The images, changed by about one rounding error."""
    return images * (1 + rounding * (images * 1000).sin())


def _norm(tensor: Tensor) -> float:
    return float(tensor.detach().float().norm())


class Reference:
    """The effects of the `plain` path on an `example`, and how far each tensor of a correct path may be from them.

    A deep network amplifies rounding by a factor that depends on its weights, so no fixed tolerance suits all. We
    measure it: the plain path runs again, on images that are changed by one rounding error.
    """

    def __init__(self, plain: Callable[[Any], Effects], example: Any, precision: str) -> None:
        rounding = 2.0**-8 if precision == "bf16" else 2.0**-11  # GPUs round float32 products as they do fp16
        changed = shaken(example, rounding) if isinstance(example, Tensor) else example.shaken(rounding)
        self.effects, noisy = plain(example), plain(changed)
        self.allowed: dict[tuple[str, str], float] = {}
        for kind, tensors in self.effects.items():
            sizes = {name: _norm(own) for name, own in tensors.items()}
            noise = {name: _norm(noisy[kind][name] - own) for name, own in tensors.items()}
            # One sample of a small tensor's noise may be low by chance, so each gets at least its kind's usual share.
            usual = statistics.median([noise[name] / size for name, size in sizes.items() if size] or [0])
            for name, size in sizes.items():
                own_noise = max(noise[name], usual * size)
                self.allowed[kind, name] = NOISE_ALLOWED * own_noise + ROUNDINGS_ALLOWED * rounding * size + 1e-7

    def check(self, effects: Effects) -> None:
        for (kind, name), allowed in self.allowed.items():
            error = _norm(effects[kind][name] - self.effects[kind][name])
            if math.isfinite(allowed) and not error <= allowed:  # a run that has diverged is not the path's fault
                raise Disagreement(f"the {kind} differ by {error:.2g} in {name}, where rounding explains {allowed:.2g}")


@dataclass
class FastPaths:
    """Those that the run asked for, less those that have failed. All ranks hold the same ones at all times."""

    asked: Paths
    device: torch.device
    precision: str
    host_group: "dist.ProcessGroup | None"
    dropped: dict[str, str] = field(default_factory=dict)  # path -> the reason; recorded in the results

    @property
    def open(self) -> Paths:
        return self.asked.difference(self.dropped)

    def check(
        self,
        wanted: Paths,
        effects: Callable[[Any, Paths], Effects],
        first: Any,
        second: Any,
        communicates: bool = True,
    ) -> None:
        """Build the `wanted` paths on the `first` example, and compare their `effects` on the `second` with the plain.

        They are added one at a time, so that a failure is put down to the right one.
        """
        if COMPILE in wanted & self.open:
            self.attempt(COMPILE, lambda: try_compiler(self.device), communicates=False)
        if not wanted & self.open:
            return
        reference, passed = Reference(lambda example: effects(example, PLAIN), second, self.precision), PLAIN

        def trial(paths: Paths) -> None:
            effects(first, paths)
            reference.check(effects(second, paths))

        for path in (COMPILE, CUDA_GRAPHS):
            if path in wanted & self.open and self.attempt(
                path, functools.partial(trial, passed | {path}), communicates
            ):
                passed |= {path}

    def attempt(self, path: str, trial: Callable[[], object], communicates: bool) -> bool:
        """Make a trial on every rank. If it raises on any, all drop `path`, or else the run stops with the remedy.

        It `communicates` if it may hold collectives.
        """
        reason, is_fatal, left_midway = "", False, False
        try:
            trial()
        except Exception as error:
            if "gloo/transport" in str(error):  # another rank has gone, and has said why
                raise
            reason, is_fatal = _summary(error), isinstance(error, BrokenCapture)
            left_midway = communicates and not isinstance(error, Disagreement)
        if self.host_group is not None:
            self._meet_after_trial(self.host_group, path, reason, left_midway)
        failures = [found for found in gather_objects((is_fatal, reason), self.host_group) if found[1]]
        if not failures:
            return True
        is_fatal, reason = max(failures, key=lambda found: found[0])
        if is_fatal:
            stop = _cannot_go_on(path, reason)
            stop.on_every_rank = True  # type: ignore[attr-defined]
            raise stop
        self.dropped[path] = reason
        if rank() == 0:
            log.warning(
                f"The run goes on without {TITLES[path]}, which failed their check here ({reason}). "
                f"It is the same experiment, only slower. engine.{path}=false skips the check."
            )
        return False

    def _meet_after_trial(self, group: dist.ProcessGroup, path: str, reason: str, left_midway: bool) -> None:
        """A rank that left its trial midway may have left the others in a collective, which only its exit can end.

        So it says why at once, and looks for them in the store, where a wait can be given up.
        """
        store, name = group.get_group_store(), f"cil/trial/{next(_trial_numbers)}"
        if left_midway and store.add(f"{name}/failed", 1) == 1:
            log.warning(f"On rank {rank()}, {TITLES[path]} failed their check ({reason}).")
        if self.device.type == "cuda" and (left_midway or not reason):  # its collectives may be only queued so far
            torch.cuda.synchronize(self.device)
        store.add(name, 1)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while left_midway and store.add(name, 0) < group.size():
            if time.monotonic() > deadline:
                raise _cannot_go_on(path, f"on rank {rank()}, which the others still wait for: {reason}")
            time.sleep(0.05)


def _cannot_go_on(path: str, reason: str) -> RunError:
    return RunError(
        f"The run cannot go on after {TITLES[path]} failed their check ({reason}). Nothing saved is lost. Run the same "
        f"command with engine.{path}=false, which is the same experiment."
    )


def _summary(error: Exception) -> str:
    """The compiler's messages run to pages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])}"[:300]
