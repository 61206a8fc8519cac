"""Tiny datasets whose images show their own class and split, so that a misread label or row cannot pass."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from harness.benchmark.data import checked_benchmark
from harness.benchmark.notices import doubts, notices
from harness.config import load_config, parse_overrides
from tests.data.material import file_of, put, tar_of

ANIMALS = ["ant", "bee", "cat"]
NUMBERS = ["0", "1", "2"]
EACH = {"train": 4, "val": 2, "test": 1}  # images of a class
SHADES = {"train": 0, "val": 100, "test": 200}
SERIALS = itertools.count()


def rows(split, classes=3):
    """(a name of its own, its class), with the last class first and the classes mixed."""
    return [(f"{SHADES[split]}_{n}", classes - 1 - n % classes) for n in range(classes * EACH[split])]


def pixels(split, label, side=8):
    """Red gives the class, and green the split."""
    return np.full((side, side, 3), (2 * label, SHADES[split], 50), np.uint8)


def png(split, label, side=8):
    """No two are copies: each ends in bytes of its own, which decoders ignore."""
    return file_of(Image.fromarray(pixels(split, label, side)), "PNG") + b"%d" % next(SERIALS)


def folders(folder, split, names=ANIMALS, inner=""):
    for stem, label in rows(split, len(names)):
        put(folder / names[label] / inner / f"{stem}.png", png(split, label))


def split_folders(root, names=ANIMALS):
    for split in ("train", "val"):
        folders(root / split, split, names)
    return root


def flat(folder, split):
    for stem, label in rows(split):
        put(folder / f"{stem}.png", png(split, label))


def lines(form, split):
    """`form` for each image, with its {stem}, and its class as {name}, counted from {zero} and from {one}."""
    fields = [{"stem": stem, "name": ANIMALS[y], "zero": y, "one": y + 1} for stem, y in rows(split)]
    return "".join(form.format(**own) + "\n" for own in fields)


def text(path, content):
    return put(path, content.encode())


def table(split, names=None, /, **columns):
    """Each column is a function of an image's file, stem and class. `names` are declared for the last one."""
    cells = {key: [cell(png(split, y), stem, y) for stem, y in rows(split)] for key, cell in columns.items()}
    features = {list(columns)[-1]: {"_type": "ClassLabel", "names": names}}
    return pa.table(cells, metadata={"huggingface": json.dumps({"info": {"features": features}})} if names else None)


def parquet(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(content, path)


def shard(path, split, members, mode="w"):
    """`members` gives the endings and contents of a sample from its file and class."""
    files = [(f"{stem}.{e}", c) for stem, y in rows(split) for e, c in members(png(split, y), y).items()]
    put(path, tar_of([(name, c if isinstance(c, bytes) else json.dumps(c).encode()) for name, c in files], mode))


def opened(path, *words, preset="custom"):
    """The benchmark of a command line, and what it would say of the data after its description."""
    config = load_config(preset, parse_overrides([f"data.path={path}", *words]))
    benchmark = checked_benchmark(config)
    return benchmark, "\n".join([*notices(config, benchmark)[1:], *doubts(config, benchmark)])


def shown(benchmark, split, tasks):
    """Sorted (the class learned, the class that the image shows, its split's shade)."""
    ids = np.concatenate(tasks).tolist()
    colours = [benchmark.dataset.picture(split, sample)[0, 0].tolist() for sample in ids]
    labels = benchmark.labels[split][ids].tolist()
    return sorted((label, red // 2, green) for label, (red, green, _) in zip(labels, colours, strict=True))


def assert_read(benchmark, names=ANIMALS, held_out="val", classes=None):
    """`classes` are those that the images show, in the order of learning."""
    assert benchmark.class_names == names
    for split, tasks, own in ("train", benchmark.train, "train"), ("test", benchmark.held_out, held_out):
        expected = [(place, y, SHADES[own]) for place, y in enumerate(classes or range(len(names)))]
        assert shown(benchmark, split, tasks) == sorted(expected * EACH[own])
