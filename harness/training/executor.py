"""What carries out a method's phases on this rank. Runs, analyses and speed measurements all train through it."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from harness.benchmark.protocol import Benchmark
from harness.benchmark.stored import rows_of
from harness.config import Config
from harness.config.views import augmentation, evaluation_crop
from harness.methods import Method, Stage, Task
from harness.methods.lifecycle import supplied
from harness.training.distributed import Control
from harness.training.feed import Feed
from harness.training.frozen import FrozenPath
from harness.training.inference import Inference
from harness.training.optimizer import OptimizerState
from harness.training.trainer import StageTrainer
from sharding.dataset import LoaderOptions, Needs
from sharding.device import to_device
from sharding.plan import Draw, Ids

HELD_AT_ONCE = 256


class Executor:
    """A `trainer` does a stage, and `inference` does herding, surveys and evaluation.

    They share one loader and one set of prepared frozen extractors, which both last from task to task.
    """

    def __init__(self, config: Config, benchmark: Benchmark, control: Control) -> None:
        self.config, self.benchmark, self.control, self.runtime = config, benchmark, control, control.runtime
        cache_dir = config.data.cache_dir
        options = LoaderOptions(
            workers=self.runtime.workers,
            pin_memory=self.runtime.device.type == "cuda",
            reduced_jpeg=config.data.jpeg == "reduced",
            cache_dir=Path(os.path.expandvars(cache_dir)).expanduser() if cache_dir else None,
            cache_bytes=int(config.data.cache_gb * 1e9),
        )
        self._loader = benchmark.dataset.loader(options)
        self._feed = Feed(config, self.runtime, self._loader, benchmark.labels["train"])
        self._frozen_path = FrozenPath(self.runtime, config.engine.frozen)
        self.inference = Inference(benchmark, self._feed, self._frozen_path, control)

    def prefetch(self, task: Task, memory: Ids, with_past: bool = False) -> None:
        """Let the loader copy a task's images to this node. Call it before the task's first phase."""
        benchmark, seen = self.benchmark, task.index + 1
        new = np.concatenate(benchmark.train[:seen]) if with_past else benchmark.train[task.index]
        needs = Needs(new, memory, np.concatenate(benchmark.held_out[:seen]), benchmark.held_out_split)
        self.control.wait_for(lambda: self._loader.stage(needs), "fetching the task's shards")

    def trainer(
        self, method: Method, stage: Stage, key: int, done: int = 0, optimizer_state: OptimizerState | None = None
    ) -> StageTrainer:
        if stage.on_hand is not None and len(stage.on_hand):
            stage = supplied(stage, images_on_hand=self._held(stage.on_hand))
        return StageTrainer(method, stage, key, self._feed, self._frozen_path, self.control, done, optimizer_state)

    def _held(self, ids: Ids) -> Callable[[Ids], Tensor]:
        """Read these training images once. The function gives any of them, normalised and on the device."""
        draws = (Draw(ids[start : start + HELD_AT_ONCE]) for start in range(0, len(ids), HELD_AT_ONCE))
        with closing(self._loader.fetch("train", evaluation_crop(self.config), draws)) as fetched:
            pixels = torch.cat([part.clone() for part in self.control.each(fetched)], dim=1)

        def images(wanted: Ids) -> Tensor:
            rows = rows_of(wanted, ids)
            if (rows < 0).any():
                raise LookupError(f"Image {wanted[rows < 0][0]} is not among the stage's `on_hand`.")
            return augmentation(self.config)(to_device(pixels.numpy()[:, rows], self.runtime.device), None)

        return images

    def close(self) -> None:
        self._loader.close()
