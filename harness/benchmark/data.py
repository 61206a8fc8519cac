"""Open the dataset that a config names, or a stand-in for it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from harness.benchmark.protocol import Benchmark
from harness.config import Config
from sharding import open_dataset
from sharding.dataset import Dataset, Loader, LoaderOptions, Reading, RemoteChecksums
from sharding.errors import InputError
from sharding.files.transport import is_remote

# classes, training images, test images. ImageNet's classes differ a little in size; here they are equal.
SIZES = {
    "cifar100": (100, 50_000, 10_000),
    "imagenet100": (1000, 1_281_167, 50_000),
    "imagenet1000": (1000, 1_281_167, 50_000),
    "tiny-imagenet": (200, 100_000, 10_000),
    "cub200": (200, 5_994, 5_794),
    "cub200-pilot": (200, 9_430, 2_358),
    "imagenet-r": (200, 30_000, 0),
    "imagenet-r-pilot": (200, 24_000, 6_000),
}
Results = Mapping[str, Any]


class StandIn(Dataset):
    """Labels without images, so that a preset can be planned before the data is at hand."""

    def __init__(self, classes: int, train: int, test: int) -> None:
        self.class_names = [f"class {label}" for label in range(classes)]
        self.labels = {"train": np.arange(train, dtype=np.int32) % classes}
        self.labels["test"] = np.arange(test, dtype=np.int32) % classes
        self.fingerprint, self.details = "stand-in", {}

    def loader(self, options: LoaderOptions) -> Loader:
        raise InputError("A stand-in has no images. Add data.path=FOLDER.")


def reading(config: Config, begun: Results | None = None) -> Reading:
    """`begun` are the results so far, if the run has started before."""
    data = config.data
    return Reading(
        test_split=data.test_split,
        test="unused" if data.validation_per_class or data.test_fraction else "required",
        image_column=data.image_column,
        label_column=data.label_column,
        value_range=data.value_range,
        accepted=begun is not None or config.is_from_first_release,
        layout=data.layout,
        earlier_layout=begun["dataset"].get("format") if begun else None,
        drops_alpha="dropped-alpha" in config.kept_rules,
    )


def configured_dataset(config: Config, begun: Results | None = None, remote: RemoteChecksums = ()) -> Dataset:
    if config.data.path is None:
        fetch = " Add data.download=true to fetch CIFAR-100 into it." if config.protocol.dataset == "cifar100" else ""
        raise InputError(f"No dataset is given. Add data.path=FOLDER.{fetch}")
    how = replace(reading(config, begun), remote_checksums=remote)
    return open_dataset(config.data.path, download=config.data.download, reading=how)


def remote_checksums(config: Config, begun: Results | None = None) -> RemoteChecksums:
    """What the remote shards hold now, if there are any. One rank finds it out, and all open the data with it."""
    is_fetched = any(map(is_remote, (config.data.path or "").split("::")))
    return configured_dataset(config, begun).remote_checksums if is_fetched else ()


def is_same_data(results: Results, dataset: Dataset) -> bool:
    """Whether a run was made on this data: by content, or by fingerprint where either side has recorded no content."""
    stored = results["dataset"]
    if stored.get("content") and dataset.content:
        return bool(stored["content"] == dataset.content)
    return bool(stored["fingerprint"] == dataset.fingerprint)


def benchmark_on(config: Config, dataset: Dataset, begun: Results | None = None, planning: bool = False) -> Benchmark:
    """The tasks on a dataset. A run that has begun keeps the class order that it recorded."""
    if not begun or not is_same_data(begun, dataset):
        return Benchmark(config, dataset, None, planning)
    if begun.get("kept_tasks"):  # one that went on to new classes also keeps the sizes of its tasks
        config = config.changed("protocol", tasks=begun["classes_per_task"])
    return Benchmark(config, dataset, begun.get("class_order"), planning)


def checked_benchmark(config: Config, begun: Results | None = None, remote: RemoteChecksums = ()) -> Benchmark:
    """The tasks, once every image that they use is known to be readable."""
    benchmark = benchmark_on(config, configured_dataset(config, begun, remote), begun)
    dataset, trained = benchmark.dataset, np.concatenate(benchmark.train)
    if benchmark.learns_unlabelled and not begun:
        raise InputError(
            "One class is called -1, which often marks images with no label. Remove those images, or list the classes "
            "to learn in protocol.order, with -1 if it is one."
        )
    dataset.check("train", trained)
    dataset.check(benchmark.held_out_split, np.concatenate(benchmark.held_out))
    if not begun and len(trained) > 1 and dataset.are_alike(trained):
        raise InputError(
            f"All {len(trained):,} training images in {config.data.path} show the same picture, so there is nothing to "
            "learn. Open a few. If they are blank, export them again, or give the source of a pack in its place."
        )
    return benchmark


def planned_benchmark(config: Config) -> Benchmark:
    """The tasks on the configured data, or without any on a dataset of the published size."""
    if config.data.path is None and config.protocol.dataset in SIZES:
        return Benchmark(config, StandIn(*SIZES[config.protocol.dataset]))
    return Benchmark(config, configured_dataset(config), planning=True)
