"""Image files as people have them, and the boxes cut from them."""

import os
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from sharding import open_dataset
from sharding.augment import crops
from sharding.dataset import Crop
from sharding.errors import InputError
from sharding.files import images
from sharding.randomness import derive
from tests.data.material import FORMATS, class_folders, everything, file_of, picture, put

COLOUR = picture(1, 48, 48)
GREY = COLOUR.convert("L")
PALETTE = COLOUR.quantize(256)


def turned(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it a quarter clockwise
    return file_of(COLOUR.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, quality=98, subsampling=0)


ODD_FILES = {
    "browser.avif": (file_of(COLOUR, "AVIF", quality=100, subsampling="4:4:4"), COLOUR),
    "cmyk.JPEG": (file_of(COLOUR.convert("CMYK"), quality=98), COLOUR),
    "deep.png": (file_of(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "PNG"), GREY),
    "grey.JPEG": (file_of(GREY, quality=98), GREY),
    "palette.png": (file_of(PALETTE, "PNG", transparency=bytes([255] * 256)), PALETTE),
    "png_really.JPEG": (file_of(COLOUR, "PNG"), COLOUR),
    "progressive.JPEG": (file_of(COLOUR, progressive=True, quality=98, subsampling=0), COLOUR),
    "rgba.PNG": (file_of(COLOUR.convert("RGBA"), "PNG"), COLOUR),
    "turned.jpg": (turned("JPEG"), COLOUR),
    "turned.png": (turned("PNG"), COLOUR),
    "v1.2 crème brûlée.webp": (file_of(COLOUR, "WEBP", lossless=True), COLOUR),
}


@pytest.mark.parametrize("kind", ["folder", *FORMATS])
def test_every_loader_sees_odd_files_as_a_viewer_does_and_ignores_clutter(kind, tmp_path, packed):
    for split, form in (("train", "NFC"), ("test", "NFD")):
        folder = tmp_path / split / unicodedata.normalize(form, "café au lait")
        for name, (data, _) in ODD_FILES.items():
            put(folder / name, data)
        for name in (".DS_Store", "._grey.JPEG", "Thumbs.db", ".ipynb_checkpoints/grey.JPEG", "notes.txt"):
            put(folder / name, b"clutter")
            put(folder.parent / name, b"clutter")
    dataset = open_dataset(str(packed(tmp_path, kind)))
    assert dataset.class_names == ["café au lait"]
    for view, (name, (_, expected)) in zip(everything(dataset, crop=Crop("whole", 48)), ODD_FILES.items(), strict=True):
        assert np.abs(view.numpy().astype(int) - np.asarray(expected.convert("RGB"))).mean() < 2.5, name


BAD_FILES = {
    "empty": (b"", "not an image"),
    "web page": (b"<html>404</html>", "not an image"),
    "cut jpeg": (file_of(picture(0, 200, 200))[:2000], "cannot be decoded"),
    "cut png": (file_of(picture(0, 200, 200), "PNG")[:2000], "cannot be decoded"),
    "huge": (b"P5 9000 9000 255 " + bytes(100), "9000 × 9000 pixels, over the limit"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_refused_by_name_when_checked_and_when_fetched(case, tmp_path):
    data, problem = BAD_FILES[case]
    put(class_folders(tmp_path) / "train/n01443537/odd one.jpg", data)
    dataset = open_dataset(str(tmp_path))
    dataset.check("train", np.flatnonzero(dataset.labels["train"] == 0))
    for attempt in (lambda: dataset.check("train", np.arange(25)), lambda: everything(dataset, workers=2)):
        with pytest.raises(InputError, match=f"n01443537/odd one.jpg .*{problem}"):
            attempt()


def test_a_giant_file_and_a_named_pipe_are_refused_without_being_read(tmp_path):
    os.truncate(put(tmp_path / "film.jpg", b""), 2**36)
    with pytest.raises(InputError, match=r"film.jpg is larger than the limit"):
        images.read_image(tmp_path / "film.jpg")
    os.mkfifo(class_folders(tmp_path) / "val/n01440764/pipe.jpg")
    with pytest.raises(InputError, match=r"pipe.jpg is .* not a file"):
        open_dataset(str(tmp_path))


@pytest.mark.parametrize(("height", "width"), [(375, 500), (300, 90), (3, 400), (1, 1)])
def test_random_boxes_are_distributed_as_torchvisions(height, width):
    crop, count = Crop("random", 224), 2000
    chances = crops.view_chances(crop, derive(7, np.arange(count))[None], count)
    top, bottom, left, right = np.array([crops.box(crop, height, width, c) for [c] in chances]).T
    assert ((top >= 0) & (top < bottom) & (bottom <= height) & (left >= 0) & (left < right) & (right <= width)).all()
    torch.manual_seed(0)
    image = torch.empty(1, height, width)
    theirs = np.array([transforms.RandomResizedCrop.get_params(image, crop.area, (3 / 4, 4 / 3)) for _ in range(count)])
    sides = np.array([height, width] * 2)
    ours = np.stack([top, left, bottom - top, right - left], axis=1)
    quartiles = [np.quantile(boxes / sides, [0.25, 0.5, 0.75], axis=0) for boxes in (ours, theirs)]
    np.testing.assert_allclose(*quartiles, atol=0.04)


@pytest.mark.parametrize("side", [(375, 500), (96, 128)])
@pytest.mark.parametrize(("kind", "resize"), [("squash", (256, 256)), ("centre", 256)])
def test_the_test_crops_match_the_published_transforms(kind, resize, side):
    image = picture(3, *side)
    expected = np.asarray(transforms.Compose([transforms.Resize(resize), transforms.CenterCrop(224)])(image))
    assert np.abs(crops.cut(np.array(image), Crop(kind, 224)).astype(int) - expected).mean() < 1


@pytest.mark.parametrize("shape", [(90, 70), (20, 70), (20, 30)])
def test_resampling_is_pillows_bilinear_even_on_noise(shape):
    noise = np.random.RandomState(0).randint(0, 256, (*shape, 3), np.uint8)
    expected = np.asarray(Image.fromarray(noise).resize((32, 32), Image.Resampling.BILINEAR))
    assert np.abs(crops.cut(noise, Crop("whole", 32)).astype(int) - expected).max() <= 1
