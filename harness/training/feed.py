"""From the plan's draws to augmented images on the device."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import tee

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.config import Config
from harness.config.views import augmentation, evaluation_crop, training_crop
from harness.methods import Batch, Stage
from harness.training.distributed import Runtime
from harness.training.fast_paths import shaken
from harness.training.monitors import DataWait
from sharding.dataset import Crop, Loader, Split
from sharding.device import staged
from sharding.plan import Draw, Plan, row_counts
from sharding.randomness import make_key

Tensors = dict[str, Tensor]
NEXT = "next/"  # marks those of a graph's inputs that belong to the following step


@dataclass
class Inputs:
    """What the host prepares for one step on this rank. All that the device needs of it is in `tensors`."""

    draw: Draw
    rank_labels: list[NDArray[np.int64]]
    key: int
    tensors: Tensors
    following: "Inputs | None" = None  # the next step's, if this step is to prepare them
    recording: bool = False  # `tensors` are a graph's
    noise: float = 0  # the share by which the images are changed, to see what rounding can do to a step

    @property
    def is_prepared(self) -> bool:
        """Whether the images are augmented, and have their frozen features."""
        return "frozen" in self.tensors

    @property
    def counts(self) -> tuple[int, ...]:
        """Each rank's rows. They decide the shapes of all the tensors."""
        return tuple(len(labels) for labels in self.rank_labels)

    @property
    def shapes(self) -> tuple[int, ...]:
        """Those counts, and then the following step's."""
        return self.counts + (self.following.counts if self.following else ())

    def shaken(self, noise: float) -> "Inputs":
        return replace(self, noise=noise, following=self.following and self.following.shaken(noise))

    def with_following(self) -> Tensors:
        """A graph's inputs. The step's own come first, since they may lie where the following step's are copied to."""
        theirs = self.following.tensors if self.following else {}
        return self.tensors | {NEXT + name: tensor for name, tensor in theirs.items()}

    def recorded_on(self, tensors: Tensors) -> "Inputs":
        """The same step, reading a graph's copies of `with_following()`."""
        own = {name: tensors[name] for name in self.tensors}
        theirs = {name.removeprefix(NEXT): tensor for name, tensor in tensors.items() if name not in own}
        return replace(
            self, tensors=own, recording=True, following=self.following and self.following.recorded_on(theirs)
        )


class Feed:
    """Fetches draws from the loader, and makes batches of them."""

    def __init__(self, config: Config, runtime: Runtime, loader: Loader, labels: NDArray[np.int32]) -> None:
        self.config, self.runtime, self.loader, self.labels = config, runtime, loader, labels

    def images(
        self, split: Split, draws: Iterable[Draw], augmented: bool, randaugment: bool = False
    ) -> Generator[tuple[Draw, Tensor], None, None]:
        """Each draw with its images [views * n, 3, S, S]."""
        crop = training_crop(self.config) if augmented else evaluation_crop(self.config)
        augment = augmentation(self.config, randaugment)
        with closing(self._pixels(split, crop, draws)) as fetched:
            for draw, pixels in fetched:
                yield draw, self._laid_out(augment(pixels.to(self.runtime.device, non_blocking=True), draw.keys))

    def inputs(self, plan: Plan, steps: Sequence[int], stage: Stage, wait: DataWait) -> Generator[Inputs, None, None]:
        """This rank's part of each of the `steps`."""
        runtime, augment = self.runtime, augmentation(self.config, stage.randaugment)
        global_draws, asked = tee(map(plan.draw, steps))
        own_draws = (draw.of_rank(runtime.rank, runtime.world_size) for draw in asked)
        fetched: Generator[tuple[Draw, Tensor | None], None, None]
        if stage.reads_images:
            fetched = self._pixels("train", training_crop(self.config), own_draws)
        else:
            fetched = ((draw, None) for draw in own_draws)
        with closing(fetched):
            for step, whole in zip(steps, global_draws, strict=True):
                with wait.waiting():
                    draw, pixels = next(fetched)
                assert draw.keys is not None
                labels = self.labels[whole.ids].astype(np.int64)
                parts = np.split(labels, np.cumsum(row_counts(len(labels), runtime.world_size))[:-1])
                rank_labels = [np.concatenate([part] * plan.views) for part in parts]
                arrays = {"labels": np.concatenate(rank_labels)}
                if pixels is None:
                    tensors = {"images": torch.empty(draw.keys.size, 3, 0, 0, device=runtime.device)}
                elif augment.has_policy or not len(draw.ids):  # the shapes inside a policy differ from step to step
                    tensors = {"images": augment(pixels.to(runtime.device, non_blocking=True), draw.keys)}
                else:
                    tensors = {"pixels": pixels}
                    arrays |= augment.choices(pixels, draw.keys)
                tensors |= {name: staged(values, runtime.device) for name, values in arrays.items()}
                yield Inputs(draw, rank_labels, make_key(plan.key, "step", step), tensors)

    def batch(self, inputs: Inputs, old_classes: int) -> Batch:
        """Move a step's inputs to the device, and augment them there."""
        tensors = {name: tensor.to(self.runtime.device, non_blocking=True) for name, tensor in inputs.tensors.items()}
        keys, images = inputs.draw.keys, tensors.get("images")
        assert keys is not None
        if images is None:
            images = augmentation(self.config).apply(tensors["pixels"], tensors)
        frozen = tensors["banked"].float() if "banked" in tensors else tensors.get("frozen")
        if inputs.noise:
            images = shaken(images, inputs.noise)
            frozen = None if frozen is None else shaken(frozen, inputs.noise)
        batch = Batch(self._laid_out(images), len(keys), old_classes, inputs.rank_labels, keys.ravel(), inputs.key)
        batch.all_labels, batch.ids = tensors["labels"], np.tile(inputs.draw.ids, len(keys))
        batch.frozen, batch.recording = frozen, inputs.recording
        return batch

    def _laid_out(self, images: Tensor) -> Tensor:
        return images if self.runtime.tuned else images.contiguous()

    def _pixels(self, split: Split, crop: Crop, draws: Iterable[Draw]) -> Generator[tuple[Draw, Tensor], None, None]:
        asked, kept = tee(draws)  # the loader reads ahead
        with closing(self.loader.fetch(split, crop, asked)) as fetched:
            for pixels in fetched:
                yield next(kept), pixels
