"""Crop boxes, each a pure function of a view's key and its image's size, and cutting them out."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from sharding.dataset import Crop
from sharding.files.images import Pixels
from sharding.plan import Draw
from sharding.randomness import Keys, uniform

Box = tuple[int, int, int, int]  # top, bottom, left, right; the ends are exclusive
Chances = Sequence[float]  # the uniform numbers that decide one view's box

TRIES = 10
WIDEST = 4 / 3


def view_count(crop: Crop, draw: Draw) -> int:
    if crop.kind != "random":
        return 1
    if draw.keys is None:
        raise ValueError("A random crop needs a draw with keys.")
    return len(draw.keys)


def view_chances(crop: Crop, keys: Keys | None, count: int) -> Sequence[Sequence[Chances]]:
    """What `box` needs for each view of each image, [count][views], from the `keys` [views, count]."""
    if crop.kind != "random" or keys is None:
        return [[()]] * count
    return uniform(keys.T, "box", 2 + 2 * TRIES).tolist()


def box(crop: Crop, height: int, width: int, chance: Chances = ()) -> Box:
    if crop.kind == "whole":
        return 0, height, 0, width
    if crop.kind == "random":
        return _random_box(crop.area, height, width, chance)
    rows, columns = (height, width) if crop.kind == "squash" else (min(height, width),) * 2
    return _centred(height, width, max(1, round(rows * crop.share)), max(1, round(columns * crop.share)))


def _random_box(area: tuple[float, float], height: int, width: int, chance: Chances) -> Box:
    """The Inception crop: a uniform area and a log-uniform aspect, drawn again while the box does not fit."""
    for attempt in range(2, 2 + 2 * TRIES, 2):
        pixels = height * width * (area[0] + (area[1] - area[0]) * chance[attempt])
        aspect = WIDEST ** (2 * chance[attempt + 1] - 1)
        rows, columns = round(math.sqrt(pixels / aspect)), round(math.sqrt(pixels * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(chance[0] * (height - rows + 1)), int(chance[1] * (width - columns + 1))
            return top, top + rows, left, left + columns
    return _centred(height, width, min(height, round(width * WIDEST)), min(width, round(height * WIDEST)))


def _centred(height: int, width: int, rows: int, columns: int) -> Box:
    top, left = (height - rows) // 2, (width - columns) // 2
    return top, top + rows, left, left + columns


def reduction(crop: Crop, height: int, width: int) -> int:
    """The most that a JPEG decoder may shrink the image by, such that no box of `crop` falls below the view's size.

    It does not depend on the boxes that were drawn, so a view's pixels do not depend on the image's other views.
    """
    if crop.kind == "random":
        side = min(height, width, round(math.sqrt(height * width * crop.area[0] / WIDEST)))
    else:
        top, bottom, left, right = box(crop, height, width)
        side = min(bottom - top, right - left)
    return next((factor for factor in (8, 4, 2) if side >= factor * crop.size), 1)


def reduced_box(where: Box, factor: int) -> Box:
    """The nearest box in an image that is `factor` times smaller."""
    top, bottom, left, right = ((edge + factor // 2) // factor for edge in where)
    return top, bottom, left, right


def cut_into(view: Pixels, image: Pixels, where: Box) -> None:
    """Resample as Pillow's bilinear filter does, which the published recipes use, but with faster kernels."""
    top, bottom, left, right = where
    part, size = image[top:bottom, left:right], len(view)
    if max(part.shape[:2]) <= size:
        cv2.resize(part, (size, size), dst=view, interpolation=cv2.INTER_LINEAR)
    else:  # shrinking needs the wider filter that OpenCV's bilinear lacks
        import torch  # FFCV's workers never come here

        planes = torch.from_numpy(np.ascontiguousarray(part))[None].permute(0, 3, 1, 2)
        smaller = torch.nn.functional.interpolate(planes, (size, size), mode="bilinear", antialias=True)
        view[:] = smaller.numpy()[0].transpose(1, 2, 0)


def cut_bicubic(view: Pixels, image: Pixels, where: Box) -> None:
    """With Pillow's own filter, which most pretrained models were trained and scored with."""
    top, bottom, left, right = where
    part = Image.fromarray(image[top:bottom, left:right])
    view[:] = np.asarray(part.resize((len(view), len(view)), Image.Resampling.BICUBIC))


def cut(image: Pixels, crop: Crop) -> Pixels:
    """What a loader gives for `image` under a crop that is not random, uint8 [size, size, 3]."""
    if crop.kind == "random":
        raise ValueError("A random crop needs keys; fetch it through a loader.")
    view = np.empty((crop.size, crop.size, 3), np.uint8)
    resample = cut_bicubic if crop.interpolation == "bicubic" else cut_into
    resample(view, image, box(crop, image.shape[0], image.shape[1]))
    return view
