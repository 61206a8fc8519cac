"""Make a small stand-in for ImageNet: 1,000 class folders of crops of a few real photographs.

    python benchmarks/imagenet_standin.py PHOTOS OUT

It has ImageNet's layout and number of classes, for trying the pipeline. Accuracies on it mean nothing.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image


def make_standin(photos: Path, out: Path, classes: int = 1000, train: int = 3, test: int = 1, side: int = 48) -> None:
    """A class is one region of one photograph, and its images are shifted crops of it, in differing shapes."""
    files = sorted(path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        raise SystemExit(f"{photos} holds no JPEG files.")
    random = np.random.RandomState(0)
    for first, file in enumerate(files[:classes]):
        with Image.open(file) as image:
            image.draft("RGB", (4 * side, 4 * side))
            photo = image.convert("RGB").resize((4 * side, 4 * side))
        for label in range(first, classes, len(files)):
            wnid, corner = f"n{label:08d}", random.randint(0, 2 * side, 2)
            for number in range(train + test):
                left, top = corner + random.randint(0, side // 4, 2)
                width, height = side + random.randint(0, side // 2, 2)
                folder = out / ("train" if number < train else "val") / wnid
                folder.mkdir(parents=True, exist_ok=True)
                photo.crop((left, top, left + width, top + height)).save(folder / f"{wnid}_{number}.JPEG", quality=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    make_standin(arguments.photos, arguments.out)
