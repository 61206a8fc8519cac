"""From the plan's draws to augmented images on the device."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from harness.config import Config
from harness.config.views import augmentation, evaluation_crop, training_crop
from harness.methods import Batch
from harness.training.runtime import Runtime
from sharding.dataset import Loader, Split
from sharding.plan import Draw, Plan, row_counts
from sharding.randomness import make_key


class Feed:
    def __init__(self, config: Config, runtime: Runtime, loader: Loader, labels: NDArray[np.int32]) -> None:
        self.config, self.runtime, self.loader, self.labels = config, runtime, loader, labels

    def images(
        self, split: Split, draws: Iterable[Draw], augmented: bool, randaugment: bool = False
    ) -> Generator[tuple[Draw, Tensor], None, None]:
        """Each draw with its images [views * n, 3, S, S]."""
        crop = training_crop(self.config) if augmented else evaluation_crop(self.config)
        augment = augmentation(self.config, randaugment)
        asked: deque[Draw] = deque()

        def ask() -> Iterator[Draw]:  # the loader reads ahead
            for draw in draws:
                asked.append(draw)
                yield draw

        with closing(self.loader.fetch(split, crop, ask())) as fetched:
            for pixels in fetched:
                draw = asked.popleft()
                images = augment(pixels.to(self.runtime.device, non_blocking=True), draw.keys)
                yield draw, images if self.runtime.tuned else images.contiguous()

    def batches(
        self, plan: Plan, start: int, old_classes: int, randaugment: bool = False
    ) -> Generator[tuple[Draw, Batch], None, None]:
        """This rank's part of each step from `start` on."""
        rank, world_size = self.runtime.rank, self.runtime.world_size
        labels: deque[NDArray[np.int64]] = deque()

        def own_draws() -> Iterator[Draw]:
            for step in range(start, plan.steps):
                draw = plan.draw(step)
                labels.append(self.labels[draw.ids].astype(np.int64))
                yield draw.of_rank(rank, world_size)

        with closing(self.images("train", own_draws(), True, randaugment)) as fetched:
            for step, (draw, images) in enumerate(fetched, start):
                assert draw.keys is not None
                whole = labels.popleft()
                parts = np.split(whole, np.cumsum(row_counts(len(whole), world_size))[:-1])
                rank_labels = [np.concatenate([part] * plan.views) for part in parts]
                key = make_key(plan.key, "step", step)
                yield draw, Batch(images, plan.views, old_classes, rank_labels, draw.keys.ravel(), key)
