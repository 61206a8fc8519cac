"""Which classes are learned, in what tasks and from which images, and what the user is told of it."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness.benchmark.data import StandIn, configured_dataset, planned_benchmark
from harness.benchmark.notices import data_departures, doubts
from harness.benchmark.protocol import Benchmark
from harness.config import load_config
from sharding.errors import InputError
from sharding.packs.packing import Packing, pack
from tests.data.marked import ANIMALS, assert_read, flat, folders, opened, parquet, shard, shown, split_folders, table
from tests.data.material import FORMATS, class_folders, file_of, put
from tests.support import TINY, cil, run_tiny, words

TWELVE = [str(number) for number in range(12)]


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    return split_folders(tmp_path_factory.mktemp("numbered"), TWELVE)


@pytest.mark.parametrize(
    ("order", "classes"),
    [
        ("natural", list(range(12))),
        ("[10,2,0,3]", [10, 2, 0, 3]),
        ('["10","2"]', [10, 2]),
        ("7", np.random.RandomState(7).permutation(12).tolist()),
    ],
)
def test_folders_that_are_named_by_numbers_follow_the_numbers(order, classes, numbered):
    assert_read(opened(numbered, f"protocol.order={order}")[0], [str(label) for label in classes], classes=classes)


def test_cifar_in_numbered_folders_gets_the_published_classes(tmp_path):
    split_folders(tmp_path, [str(number) for number in range(100)])
    first = [68, 56, 78, 8, 23, 84, 90, 65, 74, 76]
    benchmark, _ = opened(tmp_path, "protocol.order=pycil", "protocol.classes=10", preset="cifar100-b0-10")
    assert_read(benchmark, [str(label) for label in first], classes=first)
    assert "has 400 images, and cifar100 has 50,000" in opened(tmp_path, preset="cifar100-b0-10")[1]


def test_integers_in_an_order_are_names_only_if_all_of_them_are(tmp_path):
    for split in ("train", "val"):
        shard(tmp_path / f"{split}.tar", split, lambda file, y: {"png": file, "cls": y + 1})
    assert_read(opened(tmp_path, "protocol.order=[3,1]")[0], ["3", "1"], classes=[2, 0])
    benchmark, said = opened(tmp_path, "protocol.order=[0,1]")
    assert_read(benchmark, ["1", "2"])
    assert "count as places from 0. The classes learned are 1, 2" in said


def test_a_run_of_the_first_release_and_any_begun_run_keep_their_order(numbered):
    old = load_config("custom", {"data.path": numbered}).model_copy(update={"kept_rules": ["first-release"]})
    benchmark = Benchmark(old, configured_dataset(old))
    assert benchmark.class_names == sorted(TWELVE)
    assert "keeps the class order that it was stored with" in doubts(old, benchmark)[0]
    new = load_config("custom", {"data.path": numbered})
    assert Benchmark(new, configured_dataset(new), list(range(12))).class_names == sorted(TWELVE)


@pytest.mark.parametrize(
    ("settings", "sizes", "told"),
    [
        ("protocol.classes=11 protocol.increment=3", [3, 3, 3, 2], True),
        ("protocol.base=5 protocol.increment=4", [5, 4, 3], True),
        ("protocol.base=2 protocol.increment=5", [2, 5, 5], False),
        ("protocol.increment=4 protocol.tasks=[6,3,2,1]", [6, 3, 2, 1], False),
        ("protocol.tasks=[6,3,2,1] protocol.increment=4", [4, 4, 4], False),
    ],
)
def test_tasks_may_be_uneven(settings, sizes, told, numbered):
    benchmark, said = opened(numbered, *settings.split())
    assert benchmark.tasks[-1].sizes == sizes
    assert [len(ids) for ids in benchmark.train] == [4 * size for size in sizes]
    assert (f"The last task has only {sizes[-1]} of" in said) == told


def test_task_sizes_must_add_up(numbered):
    with pytest.raises(InputError, match="adds up to 9 classes, but there are 12"):
        opened(numbered, "protocol.tasks=[6,3]")


def as_class_folders(root):
    folders(root, "train")
    put(root / "README.txt", b"ant\nbee\ncat\n")


def as_images_beside_notes(root):
    folders(root / "Images", "train")
    put(root / "Annotation/ant/0_2", b"<annotation/>")


def with_a_test_split_of_other_classes(root):
    folders(root / "train", "train")
    folders(root / "val", "val", ["ant", "elk"])


def with_an_unlabelled_test_split(root):
    folders(root / "train", "train")
    flat(root / "test", "test")


@pytest.mark.parametrize(
    "write",
    [
        as_class_folders,
        as_images_beside_notes,
        lambda root: folders(root / "train", "train"),
        with_a_test_split_of_other_classes,
        with_an_unlabelled_test_split,
        lambda root: parquet(root / "train-0.parquet", table("train", ANIMALS, png=lambda *a: a[0], y=lambda *a: a[2])),
    ],
)
@pytest.mark.parametrize("setting", ["data.test_fraction=0.25", "data.validation_per_class=1"])
def test_without_a_test_split_images_of_each_class_are_set_aside(write, setting, tmp_path):
    write(tmp_path)
    with pytest.raises(InputError):
        opened(tmp_path)
    benchmark, _ = opened(tmp_path, setting)
    assert (benchmark.dataset.class_names, benchmark.held_out_split) == (ANIMALS, "train")
    assert shown(benchmark, "train", benchmark.held_out) == [(0, 0, 0), (1, 1, 0), (2, 2, 0)]
    assert sorted(np.concatenate([*benchmark.train, *benchmark.held_out])) == list(range(12))


def test_a_test_split_that_may_not_be_opened_stops_only_the_runs_that_need_it(tmp_path, monkeypatch):
    def scandir(path, listed=os.scandir):  # permissions would not stop root
        if Path(path).name == "val":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return listed(path)

    split_folders(tmp_path)
    monkeypatch.setattr(os, "scandir", scandir)
    assert opened(tmp_path, "data.validation_per_class=1")[0].class_names == ANIMALS
    with pytest.raises(InputError, match=r"Cannot read .*val \(Permission denied"):
        opened(tmp_path)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_pack_of_data_with_no_test_split_and_an_empty_class_gives_the_same_share(kind, tmp_path):
    folders(tmp_path / "set", "train")
    (tmp_path / "set/asp").mkdir()
    pack(str(tmp_path / "set"), tmp_path / "pack", Packing(kind))
    with pytest.raises(InputError, match="no test split"):
        opened(tmp_path / "pack")
    source, packed = (opened(tmp_path / name, "data.test_fraction=0.25")[0] for name in ("set", "pack"))
    assert packed.class_names == ANIMALS
    assert np.array_equal(packed.held_out, source.held_out)
    for file in (tmp_path / "pack").glob("*.beton"):
        assert opened(file, "data.test_fraction=0.25")[0].class_names == ANIMALS


def test_a_share_for_testing_is_stratified_the_same_for_every_seed_and_hidden_from_tuning():
    data = StandIn(3, 0, 0)
    data.labels["train"] = np.repeat([0, 1, 2], [100, 20, 10])

    def divided(settings):
        benchmark = Benchmark(load_config("custom", {"data.test_fraction": 0.2} | settings), data)
        return [set(np.concatenate(tasks).tolist()) for tasks in (benchmark.train, benchmark.held_out)]

    train, test = divided({})
    assert np.bincount(data.labels["train"][list(test)]).tolist() == [20, 4, 2]
    assert not {0, 1, 2} <= test and not {97, 98, 99} <= test
    assert divided({"seed": 5, "protocol.order": 5}) == [train, test]
    tuned, validation = divided({"data.validation_per_class": 2})
    assert len(validation) == 6 and tuned | validation == train


def test_a_dataset_of_one_class_is_pointed_out(tmp_path):
    assert "one class only (photos)" in opened(class_folders(tmp_path, classes=["photos"]))[1]


@pytest.mark.parametrize(
    ("preset", "side", "images"), [("tiny-imagenet", 64, 100_000), ("cub200", 224, 5_994), ("imagenet-r", 224, 24_000)]
)
def test_the_presets_of_200_classes(preset, side, images):
    config = load_config(preset)
    benchmark = planned_benchmark(config)
    assert (config.data.image_size, benchmark.tasks[-1].sizes) == (side, [20] * 10)
    assert sum(map(len, benchmark.train)) == images


def test_a_published_figure_is_flagged_beside_another_training_set_or_an_unknown_imagenet_100():
    cifar, names = load_config("cifar100-b0-10"), [f"thing {number}" for number in range(100)]
    assert data_departures(cifar, {"class_names": names, "train_images_per_task": [5000] * 10}) == []
    [flag] = data_departures(cifar, {"class_names": names, "train_images_per_task": [4500] * 10})
    assert "45,000 images, and cifar100 has 50,000" in flag
    [flag] = data_departures(
        load_config("imagenet100-b0-10"), {"class_names": names, "train_images_per_task": [129_395]}
    )
    assert "cannot be verified as der's ImageNet-100" in flag


def test_custom_points_to_photos_only_when_it_shrinks_large_images(tmp_path, numbered):
    for red, folder in enumerate(("train/a", "train/b", "val/a", "val/b")):
        put(tmp_path / folder / "0.png", file_of(Image.new("RGB", (400, 300), (red, 0, 0)), "PNG"))
    assert "about 300 pixels on their shorter side" in opened(tmp_path)[1] and "`photos`" in opened(tmp_path)[1]
    assert opened(tmp_path, preset="photos")[1] == opened(numbered)[1] == ""
    photos, imagenet = load_config("photos"), load_config("imagenet100-b0-10")
    assert (photos.data.image_size, photos.augment.crop, photos.train.epochs) == (224, "random", imagenet.train.epochs)


def test_a_model_predicts_on_deep_images_with_the_range_that_it_was_trained_with(tmp_path):
    levels = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)
    deep, plain = (file_of(Image.fromarray(values), "PNG") for values in (levels.astype(np.uint16) * 4, levels))
    for turns, folder in enumerate(("train/a", "train/b", "val/a", "val/b")):
        turned = np.rot90(levels, turns).astype(np.uint16) * 4
        put(tmp_path / "set" / folder / "0.png", file_of(Image.fromarray(turned), "PNG"))
    settings = {"data.path": tmp_path / "set", "data.value_range": [0, 1020], "data.image_size": 8}
    run_tiny(tmp_path / "run", settings | {"protocol.classes": 2, "method": "finetune"}, preset="custom")
    files = [put(tmp_path / "deep.png", deep), put(tmp_path / "plain.png", plain)]
    of_deep, of_plain = (cil("predict", tmp_path / "run", file).stdout.replace(str(file), "") for file in files)
    assert of_deep == of_plain != ""


def test_a_run_says_how_it_read_the_data_and_keeps_its_doubts_with_the_results(tmp_path):
    folders(split_folders(tmp_path / "set") / "test", "test")
    settings = TINY | {"protocol.classes": 3, "train.epochs": 1, "method": "finetune", "data.image_size": 8}
    settings |= {"data.path": tmp_path / "set", "protocol.increment": 2, "data.value_range": "[0,9]"}
    planned, done = (cil("run", "custom", *words(settings), last) for last in ("--dry-run", f"--out={tmp_path}/run"))
    for output in (planned, done):
        assert "Scored on 6 images of the split val" in output.stdout, output.stderr
        assert "The data is read as class folders" in output.stderr and "3 classes (ant, bee, cat)" in output.stderr
        assert "The last task has only 1 of" in output.stderr
        assert "warning: data.value_range has no effect" in output.stderr
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert (results["classes_per_task"], results["train_images_per_task"]) == ([2, 1], [8, 4])
    assert "data.value_range has no effect" in results["warnings"][0]
