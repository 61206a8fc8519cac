"""What a saved model makes of image files."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from harness.config.views import augmentation, evaluation_crop
from harness.methods import Method
from harness.terminal import printable
from sharding.augment.crops import cut
from sharding.dataset import ValueRange
from sharding.errors import InputError
from sharding.files.images import read_image
from sharding.pictures import pictures_under

log = logging.getLogger(__name__)
Best = list[tuple[str, float]]  # class names with their `Network.shown_scores`, best first
FILES_AT_ONCE = 16


def image_files(paths: Sequence[Path]) -> list[Path]:
    """Each file as it is, and in a folder's place the images at any depth under it, sorted. Others are named."""
    files = []
    for path in (path.expanduser() for path in paths):
        found, others = pictures_under(path) if path.is_dir() else ([path], [])
        for other in others:
            log.warning(f"Left out {printable(str(other))}: it is hidden, or no image.")
        if not found:
            raise InputError(f"{path} holds no image file, at any depth.")
        files += found
    return files


def predict(method: Method, files: Sequence[Path], top: int, value_range: ValueRange | None) -> Iterator[Best]:
    """The `top` classes of each file, which is prepared as in evaluation."""
    model, crop, normalise = method.model, evaluation_crop(method.config), augmentation(method.config)
    drops_alpha = "dropped-alpha" in method.config.kept_rules
    for start in range(0, len(files), FILES_AT_ONCE):
        images = [
            cut(read_image(file, value_range, drops_alpha), crop) for file in files[start : start + FILES_AT_ONCE]
        ]
        with torch.no_grad():
            scores = model(normalise(torch.stack([torch.tensor(image) for image in images])[None], None))
        best = model.shown_scores(scores).topk(min(top, scores.shape[1]))
        for labels, values in zip(best.indices.tolist(), best.values.tolist(), strict=True):
            yield [(model.class_names[label], value) for label, value in zip(labels, values, strict=True)]
