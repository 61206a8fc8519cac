"""What a user should know of how the data was read and divided, and how it departs from the published data."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from harness.benchmark.data import SIZES
from harness.benchmark.orders import class_order, imagenet100_of, means_names
from harness.benchmark.protocol import Benchmark
from harness.config import Config
from harness.config.advice import large_batch_cautions, starting_recipe
from harness.config.recipes import recipe
from sharding.errors import InputError, some
from sharding.sources.splits import held_out_names

# Of the classes that a preset learns. The ImageNet-100s are the lengths of the lists that `configs/orders.yaml` cites.
TRAINING_IMAGES = {name: train for name, (_, train, _) in SIZES.items()} | {"der": 129_395, "pycil": 128_856}
MUCH_LARGER = 3  # times data.image_size


def scored_on(config: Config, benchmark: Benchmark) -> str:
    count = f"{sum(map(len, benchmark.held_out)):,} images"
    if config.data.validation_per_class:
        return f"{count} held out of the training split (data.validation_per_class)"
    if config.data.test_fraction:
        return f"{count} set aside from the training split (data.test_fraction)"
    return f"{count} of the split {benchmark.dataset.test_split or 'test'}"


def description(benchmark: Benchmark) -> list[str]:
    """How the data was read, unless it is built in."""
    dataset = benchmark.dataset
    if not dataset.layout or dataset.details["format"] == "demo":
        return []
    names, used = dataset.class_names, {*benchmark.class_order, *benchmark.empty_classes}
    train, test = (len(dataset.labels[split]) for split in ("train", "test"))
    counts = f"{train:,} training and {test:,} test images" if dataset.test_split else f"{train:,} images"
    found = [f"The data is read as {dataset.layout}: {counts} of {len(names):,} classes ({some(names)})."]
    if unused := [name for label, name in enumerate(names) if label not in used]:
        found.append(f"The protocol does not use these classes: {some(unused)}.")
    return found


def notices(config: Config, benchmark: Benchmark) -> list[str]:
    """Choices that were made for the user."""
    dataset, protocol = benchmark.dataset, config.protocol
    found = description(benchmark) + starting_recipe(config)
    if config.data.test_fraction and dataset.test_split:
        found.append(f"The split {dataset.test_split} is not used. To score on it, add data.test_fraction=null.")
    elif benchmark.held_out_split == "test" and (rivals := held_out_names(dataset.unused_splits)):
        found.append(f"Scoring on {scored_on(config, benchmark)}, and not on {some(rivals)}. data.test_split chooses.")
    others = [
        name for name in dataset.unused_splits if benchmark.held_out_split == "train" or not held_out_names([name])
    ]
    if config.data.validation_per_class and not config.data.test_fraction and dataset.test_split:
        others.insert(0, dataset.test_split)
    if others:
        found.append(f"The images of these splits are not used: {some(others)}.")
    left_out = [label for label in benchmark.empty_classes if label not in benchmark.class_order]
    if left_out and protocol.dataset == "any" and not isinstance(protocol.order, list):
        found.append(f"Classes with no images are left out: {some(dataset.class_names[label] for label in left_out)}.")
    sizes = benchmark.tasks[-1].sizes
    if protocol.increment and len(sizes) > 1 and sizes[-1] < protocol.increment:
        found.append(
            f"The last task has only {sizes[-1]} of protocol.increment={protocol.increment} classes, as in PyCIL. "
            "protocol.tasks sets any sizes."
        )
    numbers = [entry for entry in protocol.order if isinstance(entry, int)] if isinstance(protocol.order, list) else []
    is_numbered = all(name.isdecimal() for name in dataset.class_names)
    if is_numbered and numbers and not means_names(numbers, dataset.class_names):
        found.append(
            "Not all numbers in protocol.order are class names, so they count as places from 0. The classes "
            f"learned are {some(benchmark.class_names)}."
        )
    shrinks = config.preset == "custom" and config.data.image_size == 32
    if shrinks and (side := dataset.typical_side() or 0) >= MUCH_LARGER * 32:
        found.append(
            f"These images are about {side} pixels on their shorter side, and `custom` shrinks them to 32. The "
            "preset `photos` keeps their detail, at 224 pixels."
        )
    return found


def doubts(config: Config, benchmark: Benchmark) -> list[str]:
    """What may make the result another one than the user expects."""
    dataset, protocol = benchmark.dataset, config.protocol
    found = [*dataset.notices, *large_batch_cautions(config.preset)]
    if recipe(config.preset, config.method.name).untrained:
        found.append(f"The recipe of {config.method.name} for {config.preset} has never been trained at full size.")
    if not dataset.details:  # a stand-in
        return found
    found += _copies(benchmark)
    if unused := some(f"{path.parent.name}/{path.name}" for path in dataset.unused_files):
        found.append(f"These files are not used: {unused}. To read them, give them as data.path, or set data.layout.")
    if dataset.details.get("transparent") and "dropped-alpha" in config.kept_rules:
        found.append("This run goes on ignoring transparency, as it began. A new one lays such images on a ground.")
    if len(dataset.class_names) - len(benchmark.empty_classes) == 1:
        found.append(f"data.path has one class only ({some(benchmark.class_names)}), so every answer will be right.")
    if benchmark.learns_unlabelled:
        found.append("One class is called -1, which often marks images with no label. protocol.order can leave it out.")
    if config.is_from_first_release:
        with suppress(InputError):
            if benchmark.class_order != class_order(protocol, dataset.class_names, benchmark.empty_classes):
                found.append(
                    f"This run keeps the class order that it was stored with ({some(benchmark.class_names)}). A new "
                    "one would order classes that are named by numbers by those numbers."
                )
    if protocol.classes is None and not isinstance(protocol.order, list):
        size = int((benchmark.labels["train"] >= 0).sum())
        found += _other_size(config, size) + _unverified(config, benchmark.class_names)
    return found


def _copies(benchmark: Benchmark) -> list[str]:
    left_out, scored = benchmark.copies().values()
    if left_out and benchmark.held_out_split == "test":
        return [f"{left_out:,} test images are copies of training images, and are not scored."]
    if left_out:
        return [f"{left_out:,} images are copies of held-out images, and are neither trained on nor scored."]
    if scored and not benchmark.is_published:
        return [
            f"{scored:,} scored images are copies of training images, so the scores are too high. This run goes on as "
            "it began. A run in a new folder leaves them out."
        ]
    return []


def data_departures(config: Config, results: Mapping[str, Any]) -> list[str]:
    """The flags that a published figure needs beside this run, on account of its training set or its preset."""
    flags = large_batch_cautions(config.preset) + _unverified(config, results["class_names"])
    if "train_images_per_task" not in results:
        return [*flags, "This run did not record the size of its training set, which may not be the published one."]
    return flags + _other_size(config, sum(results["train_images_per_task"]))


def _other_size(config: Config, size: int) -> list[str]:
    dataset = config.protocol.dataset
    expected = TRAINING_IMAGES.get(config.protocol.subset if dataset == "imagenet100" else dataset, size)
    return [f"Our training set has {size:,} images, and {dataset} has {expected:,}."] if size != expected else []


def _unverified(config: Config, class_names: list[str]) -> list[str]:
    protocol = config.protocol
    if protocol.dataset != "imagenet100" or imagenet100_of(class_names) == protocol.subset:
        return []
    return [
        f"Our classes ({some(class_names, 3)}) cannot be verified as {protocol.subset}'s ImageNet-100, which is "
        "known by its wnids. Several different subsets go by that name."
    ]
