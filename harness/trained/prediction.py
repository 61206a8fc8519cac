"""What a saved model makes of image files."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from harness.config.views import augmentation, evaluation_crop
from harness.methods import Method
from harness.terminal import printable
from sharding.augment.crops import cut
from sharding.dataset import ValueRange
from sharding.errors import InputError
from sharding.files.images import read_image
from sharding.sources.file_names import is_clutter, is_image, is_sidecar

log = logging.getLogger(__name__)
Best = list[tuple[str, float]]  # class names with their softmax scores, best first
FILES_AT_ONCE = 16


def image_files(paths: Sequence[Path]) -> list[Path]:
    """Each file as it is, and in a folder's place the images at any depth under it, sorted."""
    files = []
    for path in (path.expanduser() for path in paths):
        if not (found := sorted(_images_under(path)) if path.is_dir() else [path]):
            raise InputError(f"{path} holds no image file, at any depth.")
        files += found
    return files


def _images_under(folder: Path) -> Iterator[Path]:
    """As in training, a picture may have any name. Whatever is left out is named."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse):
        seen.add(Path(parent).resolve())
        for name in sorted([*filter(is_clutter, folders), *names]):
            if reason := _why_left_out(path := Path(parent, name)):
                log.warning(f"Left out {printable(str(path))}: {reason}.")
            else:
                yield path
        folders[:] = [name for name in folders if not is_clutter(name) and Path(parent, name).resolve() not in seen]


def _refuse(error: OSError) -> None:
    raise InputError(f"Cannot read {error.filename}: {error.strerror}.")


def _why_left_out(path: Path) -> str | None:
    if is_clutter(path.name):
        return "it is hidden, or the operating system's"
    if is_image(path.name):  # if it is damaged, reading it is an error
        return None
    if path.is_file() and not is_sidecar(path.name):
        with suppress(InputError, OSError):
            read_image(path)
            return None
    return "it is not an image"


def predict(method: Method, files: Sequence[Path], top: int, value_range: ValueRange | None) -> Iterator[Best]:
    """Images are prepared as in evaluation."""
    model, crop, normalise = method.model, evaluation_crop(method.config), augmentation(method.config)
    for start in range(0, len(files), FILES_AT_ONCE):
        images = [cut(read_image(file, value_range), crop) for file in files[start : start + FILES_AT_ONCE]]
        with torch.no_grad():
            scores = model(normalise(torch.stack([torch.tensor(image) for image in images])[None], None)).softmax(1)
        best = scores.topk(min(top, scores.shape[1]))
        for labels, values in zip(best.indices.tolist(), best.values.tolist(), strict=True):
            yield [(model.class_names[label], value) for label, value in zip(labels, values, strict=True)]
