"""How fast one core turns image files into two 224-pixel views, and how little of that the training process does."""

import ctypes
import math
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import count, tee
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
import torch

from harness.speed.meters import alternated
from harness.training.distributed import keep_freed_memory
from sharding import open_dataset
from sharding.augment.augmentation import Augmentation
from sharding.dataset import Crop, Loader, LoaderOptions
from sharding.errors import InputError
from sharding.loaders import workers
from sharding.packs import beton
from sharding.packs.manifest import FORMATS
from sharding.packs.packing import Packing, pack
from sharding.plan import Plan
from sharding.sources.source import Source

Epochs = Generator[int, None, None]  # does an epoch each time it is asked, and yields its number of images
Rounds = dict[str, list[float]]

SIZE, VIEWS, BATCH, RECOMMENDED_SIDE = 224, 2, 32, 256
MOST_IMAGES, ROUNDS = 512, 7
GLOBAL_BATCH, RANKS, SMALL_SIZE = 256, (1, 8), 16  # for the time under the GIL
# A row, and what it is compared with.
COMPARED = (
    ("folder", "imagefolder_pil"),
    ("webdataset", "imagefolder_pil"),
    ("ffcv", "imagefolder_pil"),
    ("webdataset_256", "imagefolder_pil"),
    ("ffcv_256", "imagefolder_pil"),
    ("folder_reduced", "folder"),
    ("ffcv", "folder"),
    ("ffcv_256", "stock_ffcv_256"),
)


def measure_loading(source: str, seconds: float = 4.0) -> dict[str, Any]:
    """Time each way of loading for about `seconds`, on up to 512 training images of the dataset at `source`.

    Rates are images per second of CPU time, that of this process and of its workers together. The ways take turns,
    and each figure is the median over the rounds, with their range.
    """
    if not seconds > 0:
        raise InputError(f"The time for each row is {seconds}. Give a positive number of seconds.")
    keep_freed_memory()  # as a run does, and for every side
    threads, left_out = torch.get_num_threads(), {}
    try:
        beton.adapter()
    except InputError as error:
        left_out = dict.fromkeys(("ffcv", "ffcv_256", "stock_ffcv_256"), str(error))
    with tempfile.TemporaryDirectory(prefix="cil-bench") as scratch, ExitStack() as stack:
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(1)
        folder = Path(scratch, "folder")
        images = _copy_sample(source, folder)
        sizes = {"folder": sum(file.stat().st_size for file in folder.glob("train/*/*")) / images}
        for kind in (kind for kind in FORMATS if kind not in left_out):
            for name, side in ((kind, None), (f"{kind}_{RECOMMENDED_SIDE}", RECOMMENDED_SIDE)):
                pack(str(folder), Path(scratch, name), Packing(kind, side))
                with np.load(Path(scratch, name, "index.npz")) as index:
                    sizes[name] = float(index["train"]["size"].mean())

        def loader(path: Path, reduced_jpeg: bool = False) -> Loader:
            options = LoaderOptions(workers=1, reduced_jpeg=reduced_jpeg, processes_after=0)
            return stack.enter_context(closing(open_dataset(str(path)).loader(options)))

        loaders = {name: loader(Path(scratch, name)) for name in sizes}
        ways = {
            "imagefolder_pil": _imagefolder(folder / "train"),
            "folder_reduced": _ours(loader(folder, True), images),
        }
        ways |= {name: _ours(loaders[name], images) for name in loaders}
        if not left_out:
            stock = Path(scratch, "ffcv_256", beton.FILE)
            ways["stock_ffcv_256"] = beton.adapter().stock_views(stock, images, BATCH, SIZE, VIEWS)
        for way in ways.values():
            next(stack.enter_context(closing(way)))  # starts the workers, and fills the page cache
        clock = _clock_with_workers()
        rates = alternated({name: partial(_rate, way, clock, seconds / ROUNDS) for name, way in ways.items()}, ROUNDS)
        native = {name: loaders[name] for name in ("folder", *FORMATS) if name in loaders}
        under_gil = {GLOBAL_BATCH // ranks: _under_gil(native, images, ranks, seconds) for ranks in RANKS}
    return {
        "format": 1,
        "images": images,
        "size": SIZE,
        "views": VIEWS,
        "rounds": ROUNDS,
        "bytes_per_image": sizes,
        "images_per_core_second": {name: median(values) for name, values in rates.items()},
        "images_per_core_second_range": {name: _range(values) for name, values in rates.items()},
        "ratios": [_ratio(rates, row, against) for row, against in COMPARED if row in rates],
        "microseconds_under_gil": [
            {"row": name, "images_a_rank": rows, "at_most": median(values), "range": _range(values)}
            for rows, rounds in under_gil.items()
            for name, values in rounds.items()
        ],
        "left_out": left_out,
    }


def loading_tables(figures: dict[str, Any]) -> list[tuple[list[str], list[list[str]]]]:
    """The headings and rows that show what `measure_loading` found."""
    rates, spans = figures["images_per_core_second"], figures["images_per_core_second_range"]
    speeds = [
        [r["row"], _spread(rates[r["row"]], spans[r["row"]], 0), r["against"], _spread(r["ratio"], r["range"], 2)]
        for r in figures["ratios"]
    ]
    under_gil = [
        [r["row"], str(r["images_a_rank"]), _spread(r["at_most"], r["range"], 1)]
        for r in figures["microseconds_under_gil"]
    ]
    return [
        (["loader", "images per core-second", "against", "ratio"], speeds),
        (["loader", "images a rank and step", "µs an image under the GIL, at most"], under_gil),
    ]


def _spread(middle: float, ends: Sequence[float], digits: int) -> str:
    return f"{middle:,.{digits}f} ({ends[0]:,.{digits}f} to {ends[1]:,.{digits}f})"


def _range(values: Sequence[float]) -> list[float]:
    return [min(values), max(values)]


def _ratio(rates: Rounds, row: str, against: str) -> dict[str, Any]:
    ratios = [a / b for a, b in zip(rates[row], rates[against], strict=True)]
    return {"row": row, "against": against, "ratio": median(ratios), "range": _range(ratios)}


def _clock_with_workers() -> Callable[[], float]:
    """The CPU time of this process and of those below it. Their own clocks are exact; psutil counts in 10 ms."""
    clocks = [time.CLOCK_PROCESS_CPUTIME_ID]
    for child in psutil.Process().children(recursive=True) if workers.AVAILABLE else ():
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(child.pid, ctypes.byref(clock)):
            raise OSError(f"Cannot read the CPU time of process {child.pid}.")
        clocks.append(clock.value)
    return lambda: sum(map(time.clock_gettime, clocks))


def _rate(way: Epochs, clock: Callable[[], float], seconds: float) -> float:
    start, images = clock(), 0
    while not images or clock() - start < seconds:
        images += next(way)
    return images / (clock() - start)


def _under_gil(loaders: dict[str, Loader], images: int, ranks: int, seconds: float) -> Rounds:
    """An upper bound in microseconds an image: all of this process's CPU time, in every thread and in the kernel.

    It covers the plan's draws, the loader, and the random choices of the augmentation. The views are small, which
    leaves out only the copy of their pixels, and that does not hold the GIL.
    """
    augmentation = Augmentation((0.5,) * 3, (0.25,) * 3, flip=True, jitter=(0.4, 0.4, 0.4, 0.1))
    plan = Plan(np.arange(10**6) % images, 0, GLOBAL_BATCH, epochs=1, views=VIEWS)
    plan.draw(0)  # shuffles the epoch
    full_size = torch.empty((VIEWS, GLOBAL_BATCH // ranks, SIZE, SIZE, 3), device="meta")
    steps = range(math.ceil(ranks * seconds / 2))

    def measure(loader: Loader) -> float:
        start = time.process_time()
        asked, drawn = tee(plan.draw(step).of_rank(0, ranks) for step in steps)
        for _, draw in zip(loader.fetch("train", Crop("random", SMALL_SIZE), asked), drawn, strict=True):
            assert draw.keys is not None
            augmentation.choices(full_size, draw.keys)
        return 1e6 * (time.process_time() - start) / (len(steps) * full_size.shape[1])

    return alternated({name: partial(measure, loader) for name, loader in loaders.items()}, ROUNDS)


def _copy_sample(path: str, folder: Path) -> int:
    """Evenly spaced training images, as class folders that ImageFolder reads too."""
    source = open_dataset(path)
    if not isinstance(source, Source) or source.details["max_side"]:
        raise InputError(f"{path} no longer has the original image files. Give the dataset that it was packed from.")
    total = len(source.labels["train"])
    samples = range(0, total, math.ceil(total / MOST_IMAGES)) if source.seekable else range(min(total, MOST_IMAGES))
    for split, chosen in (("train", samples), ("val", samples[:1])):
        (folder / split / "all").mkdir(parents=True)
        for sample in chosen:
            source.picture("train", sample)  # refuses a bad file under its own name
            (folder / split / "all" / f"{sample:09d}.jpg").write_bytes(source.read("train", sample))
    return len(samples)


def _ours(loader: Loader, images: int) -> Epochs:
    for epoch in count():
        plan = Plan(np.arange(images), epoch, BATCH, epochs=1, views=VIEWS)
        batches = loader.fetch("train", Crop("random", SIZE), map(plan.draw, range(plan.steps)))
        yield sum(batch.shape[1] for batch in batches)


def _imagefolder(folder: Path) -> Epochs:
    """It too decodes once for both views and stops at uint8, so it does the same work as ours and no more."""
    from torchvision import datasets, transforms

    view = transforms.Compose([transforms.RandomResizedCrop(SIZE), transforms.PILToTensor()])
    dataset = datasets.ImageFolder(folder, lambda image: [view(image) for _ in range(VIEWS)])
    loader = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True)
    while True:
        yield sum(len(labels) for _, labels in loader)
