"""`images.safetensors`: which images each task trains and is scored on, with a checksum of each.

A later run finds them again by these checksums, in a dataset where they have other ids.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from harness.benchmark.data import checked_benchmark, is_same_data
from harness.benchmark.protocol import Benchmark
from harness.config import Config
from harness.storage.entries import Damaged, digest
from harness.storage.folder import Results
from sharding.dataset import Hashes, RemoteChecksums, Split
from sharding.errors import InputError
from sharding.files.atomic import reading, write_atomically
from sharding.plan import Ids

IMAGES = "images.safetensors"
ROLES = ("train", "held_out")


@dataclass(frozen=True)
class Images:
    """Those of one task and role, in the order of the run."""

    ids: Ids
    labels: NDArray[np.int32]  # places in the class order
    checksums: NDArray[np.uint32]  # as they were stored
    hashes: Hashes | None = None  # of the originals, if the run knew them


TaskImages = dict[str, Images]  # by role


def split_of(benchmark: Benchmark, role: str) -> Split:
    return "train" if role == "train" else benchmark.held_out_split


def images_of(benchmark: Benchmark) -> list[TaskImages]:
    found: list[TaskImages] = [{} for _ in benchmark.tasks]
    for role, tasks in zip(ROLES, (benchmark.train, benchmark.held_out), strict=True):
        split, ends = split_of(benchmark, role), np.cumsum([len(ids) for ids in tasks])
        checksums = np.split(benchmark.dataset.checksums(split, np.concatenate(tasks)), ends[:-1])
        for task, ids, own in zip(found, tasks, checksums, strict=True):
            hashes = benchmark.dataset.hashes(split)[ids] if benchmark.dataset.content else None
            task[role] = Images(ids, benchmark.labels[split][ids], own, hashes)
    return found


def encoded(tasks: list[TaskImages]) -> bytes:
    arrays: dict[str, np.ndarray] = {}
    for index, task in enumerate(tasks):
        for role, images in task.items():
            arrays[f"{index}/{role}"] = np.stack([images.ids, images.labels, images.checksums]).astype(np.uint32)
            if images.hashes is not None:
                arrays[f"{index}/{role}/hashes"] = images.hashes
    return safetensors.numpy.save(arrays)


def read_images(folder: Path, results: Results) -> list[TaskImages]:
    path = folder / IMAGES
    if not path.exists():
        raise Damaged(f"{path} is missing.")
    with reading(path):
        content = path.read_bytes()
    if digest(content) != results.get("images"):
        raise Damaged(f"{path} is damaged, or is another run's.")
    arrays = safetensors.numpy.load(content)

    def images(name: str) -> Images:
        ids, labels, checksums = arrays[name]
        return Images(ids.astype(np.int64), labels.astype(np.int32), checksums, arrays.get(f"{name}/hashes"))

    return [{role: images(f"{index}/{role}") for role in ROLES} for index in range(results["tasks"])]


def known_images(folder: Path, config: Config, results: Results) -> list[TaskImages] | None:
    """A run's images. If it has no list of them, one is made while its data is still in its place."""
    with suppress(Damaged):
        return read_images(folder, results)
    with suppress(InputError):
        benchmark = checked_benchmark(config, results)
        if is_same_data(results, benchmark.dataset) and not results.get("kept_tasks"):
            return images_of(benchmark)
    return None


def record_images(folder: Path, benchmark: Benchmark, results: Results | None) -> str:
    """Write the file, unless the run already has it. Returns its digest, for the results."""
    if results:
        with suppress(Damaged):
            read_images(folder, results)
            return results["images"]
    content = encoded(images_of(benchmark))
    write_atomically(folder / IMAGES, content)
    return digest(content)


def benchmark_of(folder: Path, config: Config, results: Results | None, remote: RemoteChecksums = ()) -> Benchmark:
    """The tasks of the run in `folder`. One that went on to new classes keeps the images of the run before it."""
    benchmark = checked_benchmark(config, results, remote)
    if results and results.get("kept_tasks") and is_same_data(results, benchmark.dataset):
        try:
            kept = read_images(folder, results)[: results["kept_tasks"]]
        except Damaged as error:
            raise Damaged(f"{error} It says which images the run holds out, so copy it back.") from None
        for index, task in enumerate(kept):
            benchmark.train[index], benchmark.held_out[index] = task["train"].ids, task["held_out"].ids
    return benchmark
