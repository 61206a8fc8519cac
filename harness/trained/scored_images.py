"""The images that `cil eval` scores a model on: its run's own held-out images, or another dataset's."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.benchmark.copies import are_among
from harness.benchmark.data import reading
from harness.benchmark.memory import first_of_each_class
from harness.benchmark.protocol import Benchmark
from harness.benchmark.tasks import Task
from harness.config import Config
from harness.config.files import dotted
from harness.storage.folder import Results, read_config
from harness.storage.images import Images, known_images
from sharding import open_dataset
from sharding.dataset import Dataset, Hashes, Split
from sharding.errors import InputError, some
from sharding.plan import Ids

log = logging.getLogger(__name__)
# These choose among a dataset's images. On other data, the run's own values of them mean nothing.
CHOOSING_KEYS = ("data.layout", "data.test_split", "data.test_per_class", "data.image_column", "data.label_column")
HOLDING_KEYS = ("data.test_fraction", "data.validation_per_class")  # may be switched off, to score on the test split
READING_KEYS = ("data.value_range", "train.precision")


def for_other_data(config: Config, overrides: Mapping[str, Any]) -> Config:
    unset = [key.removeprefix("data.") for key in CHOOSING_KEYS if key not in dotted(overrides)]
    return config.changed("data", **dict.fromkeys(unset))


class OtherImages(Benchmark):
    """Another dataset's test split, or all of it if it has none, with the labels of a trained model's classes."""

    def __init__(self, config: Config, folder: Path, results: Results, task: Task) -> None:
        assert config.data.path is not None
        self.dataset = open_dataset(config.data.path, reading=replace(reading(config), test="wanted"))
        self.class_names = results["class_names"][: task.seen_classes]
        self.tasks = [Task(index, task.bounds) for index in range(task.index + 1)]
        split: Split = "test" if len(self.dataset.labels["test"]) else "train"
        self.held_out_split = split

        known = {name: label for label, name in enumerate(self.class_names)}
        renumbered = np.array([known.get(name, -1) for name in self.dataset.class_names], dtype=np.int32)
        self.labels = {name: renumbered[labels] for name, labels in self.dataset.labels.items()}
        labels = self.labels[split]
        ids = self._known(labels, config.data.path)
        self.dataset.check(split, ids)
        ids = self._not_learned(ids, folder, results, task)
        ids = first_of_each_class(ids, labels, config.data.test_per_class)
        self.held_out = [ids[(labels[ids] >= own.old_classes) & (labels[ids] < own.seen_classes)] for own in self.tasks]

    def _known(self, labels: np.ndarray, path: str) -> Ids:
        ids, theirs = np.flatnonzero(labels >= 0), self.dataset.labels[self.held_out_split]
        unknown = [self.dataset.class_names[label] for label in np.unique(theirs[labels < 0])]
        if not len(ids):
            raise InputError(
                f"Classes are matched by name, and none of those in {path} ({some(unknown)}) is one of the model's "
                f"({some(self.class_names)})."
            )
        if unknown:
            count = len(labels) - len(ids)
            log.warning(f"Left out {count:,} images of classes that the model has not learned: {some(unknown)}.")
        return ids

    def _not_learned(self, ids: Ids, folder: Path, results: Results, task: Task) -> Ids:
        """Those of `ids` that the model was not trained on, in whichever split and form they are now."""
        known = known_images(folder, read_config(folder), results) or []
        trained = [images["train"] for images in known[: task.index + 1]]
        learned = self._learned(ids, trained) if trained else np.zeros(len(ids), bool)
        obstacle = None if learned.any() else self._unrecognisable(trained, results["dataset"])
        if obstacle and self.held_out_split == "train":
            raise InputError(
                f"data.path has no test split, and the images that the model was trained on cannot be told from the "
                f"others: {obstacle}. Name images that it has not seen as a test split, with data.path=TRAIN::TEST."
            )
        if obstacle:
            log.warning(f"The test split is taken to hold no training image. That cannot be checked: {obstacle}.")
        if learned.all():
            which = "has no test split" if self.held_out_split == "train" else "has a test split"
            raise InputError(f"data.path {which}, and the model has been trained on all of its images.")
        if learned.any():
            log.warning(f"Left out {learned.sum():,} images that the model has been trained on.")
        return ids[~learned]

    def _learned(self, ids: Ids, trained: list[Images]) -> np.ndarray:
        """By the hash of the original, or by the label and the CRC-32 of either the original or the stored image."""

        def marks(labels: np.ndarray, checksums: np.ndarray) -> Hashes:
            return labels.astype(np.uint64) << 32 | checksums.astype(np.uint32)

        split, known = self.held_out_split, [marks(own.labels, own.checksums) for own in trained]
        for own in trained:
            known += [] if own.hashes is None else [own.hashes, marks(own.labels, own.hashes)]
        labels, hashes = self.labels[split][ids], self.dataset.hashes(split)[ids]
        ours = np.stack([hashes, marks(labels, hashes), marks(labels, self.dataset.checksums(split, ids))])
        return np.asarray(are_among(ours, np.concatenate(known)).any(0))

    def _unrecognisable(self, trained: list[Images], run_data: Mapping[str, Any]) -> str | None:
        """Why a trained image might be here and match nothing."""
        if not trained:
            return "the run has no list of its images, and its data is no longer in its place"
        theirs, ours = (
            [details.get(key) for key in ("format", "max_side")] for details in (run_data, self.dataset.details)
        )
        if theirs != ours and trained[0].hashes is None and _is_converted(run_data):
            return "the run's data was a pack that changed its images, and kept no checksums of the originals"
        if theirs != ours and self.dataset.content is None and _is_converted(self.dataset.details):
            return "this pack changed its images, and kept no checksums of the originals, as a new `cil pack` does"
        return None


def _is_converted(details: Mapping[str, Any]) -> bool:
    """Whether data may be a pack that stores other bytes than its source had."""
    is_changed = details.get("max_side") or details.get("value_range")
    return details.get("format") == "ffcv" or (details.get("format") == "webdataset" and bool(is_changed))


def image_name(dataset: Dataset, split: Split, sample: int) -> str:
    return dataset.name(split, sample) if hasattr(dataset, "name") else f"{split} image {sample}"
