"""The data and the method that a step is timed on. Speed does not depend on what the images show."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from harness.benchmark.protocol import Benchmark
from harness.config import Config
from harness.methods import Method, Stage
from harness.methods.lifecycle import new_method, phases
from sharding import open_dataset
from sharding.dataset import Dataset, Split
from sharding.packs.packing import Packing, pack
from sharding.plan import Ids
from sharding.sources.arrays import ArraySource

CLASSES = 100
DISTINCT_FILES = 32


def _photo(random: np.random.RandomState) -> Image.Image:
    """500 × 375 with detail at several scales, so that its JPEG is about as large as one of ImageNet's."""
    layers = [Image.fromarray(random.randint(0, 256, (3 * n, 4 * n, 3), np.uint8)).resize((500, 375)) for n in (3, 30)]
    pixels = 0.6 * np.array(layers[0]) + 0.4 * np.array(layers[1]) + random.normal(0, 9, (375, 500, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def photos(folder: Path, per_class: int, max_side: int | None) -> tuple[Dataset, list[Any]]:
    """Write class folders and their pack. Returns the pack, and the training files by sample id for the baseline."""
    random = np.random.RandomState(0)
    originals = [folder / f"{index}.jpg" for index in range(DISTINCT_FILES)]
    for path in originals:
        _photo(random).save(path, quality=92)
    for split, count in ("train", per_class), ("val", 1):
        for label in range(CLASSES):
            (folder / "images" / split / f"{label:03d}").mkdir(parents=True)
            for index in range(count):
                link = folder / "images" / split / f"{label:03d}" / f"{index:05d}.jpg"
                original = originals[(label * count + index) % DISTINCT_FILES]
                if split == "train":
                    link.hardlink_to(original)
                else:  # a copy of a training image is not scored, and decoders ignore the extra byte
                    link.write_bytes(original.read_bytes() + b"\0")
    pack(str(folder / "images"), folder / "pack", Packing("webdataset", max_side))
    return open_dataset(str(folder / "pack")), sorted(map(str, folder.glob("images/train/*/*.jpg")))


def thumbnails(per_class: int) -> tuple[Dataset, list[Any]]:
    counts: dict[Split, int] = {"train": per_class, "test": 1}
    random = np.random.RandomState(0)
    pixels = {split: random.randint(0, 256, (CLASSES * n, 32, 32, 3), np.uint8) for split, n in counts.items()}
    labels: dict[Split, Any] = {split: np.arange(CLASSES).repeat(n) for split, n in counts.items()}
    return ArraySource("synthetic", [f"{label:03d}" for label in range(CLASSES)], pixels, labels), list(pixels["train"])


def main_stage(
    config: Config, benchmark: Benchmark, task: int, samples: int, memory_share: float
) -> tuple[Method, Stage]:
    """The method as it stands in `task` (from 0), and its first stage on so many images."""
    method = new_method(config, benchmark.tasks[: task + 1])
    remembered = round(samples * memory_share) if task else 0
    memory: Ids = np.concatenate(benchmark.train[: max(1, task)])[:remembered]
    stage = next(phases(method, benchmark.data(method.task, memory)))
    assert isinstance(stage, Stage)
    stage.samples, stage.events = np.concatenate([benchmark.train[task][: samples - remembered], memory]), {}
    return method, stage
