"""Folders, arrays, tables and others' shards give each image its right class and split."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from sharding import open_dataset
from sharding.dataset import Crop, Reading
from sharding.errors import InputError
from sharding.packs import beton
from sharding.packs.packing import Packing, pack
from tests.data.marked import (
    ANIMALS,
    NUMBERS,
    SHADES,
    assert_read,
    flat,
    folders,
    opened,
    parquet,
    pixels,
    png,
    rows,
    shard,
    split_folders,
    table,
    text,
)
from tests.data.material import everything, file_of, needs_ffcv, picture, put, tar_of

BOTH = ("train", "val")


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("Training", "Testing"),
        ("TRAIN", "Valid"),
        ("train_dataset", "test_dataset"),
        ("trainset", "testset"),
        ("TrainImages", "ValidationImages"),
        ("training set", "test set"),
        ("train2017", "val2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train/images", "val/images"),
        ("unpacked/birds/train", "unpacked/birds/test"),
        ("ILSVRC/Data/CLS-LOC/train", "ILSVRC/Data/CLS-LOC/val"),
    ],
)
def test_splits_are_found_by_their_usual_names(train, val, tmp_path):
    folders(tmp_path / train, "train")
    folders(tmp_path / val, "val")
    assert_read(opened(tmp_path)[0])


def test_any_two_folders_can_be_the_splits_and_both_are_made_absolute(tmp_path, monkeypatch):
    folders(tmp_path / "monday", "train")
    folders(tmp_path / "friday", "val")
    monkeypatch.chdir(tmp_path)
    benchmark, _ = opened("monday::friday")
    monkeypatch.chdir("/")
    assert_read(benchmark)


def test_of_val_and_test_the_output_names_the_one_that_is_scored(tmp_path):
    folders(split_folders(tmp_path) / "test", "test")
    benchmark, said = opened(tmp_path)
    assert_read(benchmark)
    assert "6 images of the split val, and not on test" in said
    benchmark, said = opened(tmp_path, "data.test_split=test")
    assert_read(benchmark, held_out="test")
    assert "3 images of the split test, and not on val" in said
    with pytest.raises(InputError, match=r"has the split\(s\) test, train, val, so data.test_split=spring"):
        opened(tmp_path, "data.test_split=spring")


def test_splits_that_name_their_classes_differently_are_refused_with_some_of_each(tmp_path):
    folders(tmp_path / "train", "train")
    folders(tmp_path / "val", "val", NUMBERS)
    with pytest.raises(InputError, match=r"differ: training has ant, bee, cat, and the test split has 0, 1, 2"):
        opened(tmp_path)


def test_leftovers_and_an_empty_class_are_ignored(tmp_path):
    split_folders(tmp_path)
    for name in ("val/val.tar", "val/prepare.sh", "train/ant.tar", "train/sort.py", "all.zip"):
        put(tmp_path / name, tar_of([]))
    for split in BOTH:
        np.save(tmp_path / f"{split}_features", np.zeros((3, 2)))
    text(tmp_path / "README.txt", "The classes are in train/ and val/.")
    for split in BOTH:
        (tmp_path / split / "asp").mkdir()
    assert_read(opened(tmp_path, "protocol.order=[ant,bee,cat]")[0])
    benchmark, said = opened(tmp_path)
    assert_read(benchmark)
    assert "left out: asp" in said
    with pytest.raises(InputError, match="no train images of asp"):
        opened(tmp_path, "protocol.order=[ant,asp]")


def test_an_archive_that_was_not_unpacked_is_named(tmp_path):
    put(tmp_path / "cifar-100-python.tar.gz", tar_of([("cifar-100-python/meta", pickle.dumps({}))], "w:gz"))
    for path in (tmp_path, tmp_path / "cifar-100-python.tar.gz"):
        with pytest.raises(InputError, match=r"cifar-100-python.tar.gz.* into a folder of your own"):
            opened(path)


def arrays(split):
    return np.stack([pixels(split, y) for _, y in rows(split)]), np.array([y for _, y in rows(split)])


@pytest.mark.parametrize(
    ("images", "labels", "shape_images", "shape_labels"),
    [
        ("x_{}", "y_{}", lambda x: x, lambda y: y),
        ("{}_images", "{}_labels", lambda x: x, lambda y: y.astype(np.uint8)[:, None]),
        ("X_{}", "Y_{}", lambda x: x.transpose(0, 3, 1, 2), lambda y: np.eye(3)[y]),
        ("{}_x", "{}_y", lambda x: x.astype(np.int64), lambda y: y.astype(np.float32)),
    ],
)
@pytest.mark.parametrize("saved", ["npz", "npy", "npz of each split"])
def test_numpy_arrays(images, labels, shape_images, shape_labels, saved, tmp_path):
    content = {images.format(split): shape_images(arrays(split)[0]) for split in BOTH}
    content |= {labels.format(split): shape_labels(arrays(split)[1]) for split in BOTH}
    if saved == "npz":
        np.savez_compressed(tmp_path / "set.npz", **content)
        assert_read(opened(tmp_path / "set.npz")[0], NUMBERS)
    elif saved == "npy":
        for key, values in content.items():
            np.save(tmp_path / key, values)
    else:
        for split in BOTH:
            np.savez(tmp_path / split, content[images.format(split)], content[labels.format(split)])
    assert_read(opened(tmp_path)[0], NUMBERS)


def test_grey_arrays_become_rgb_and_several_labels_for_an_image_are_refused(tmp_path):
    grey = np.arange(4 * 28 * 28, dtype=np.uint8).reshape(4, 28, 28)
    splits = {f"{split}_images": grey for split in ("train", "val", "test")}
    np.savez(tmp_path / "one", **splits, **{f"{s}_labels": [[0], [1], [1], [0]] for s in ("train", "val", "test")})
    dataset = open_dataset(str(tmp_path / "one.npz"))
    assert np.array_equal(everything(dataset, crop=Crop("whole", 28)), grey[..., None].repeat(3, 3))
    assert (dataset.test_split, dataset.labels["test"].tolist()) == ("val", [0, 1, 1, 0])
    np.savez(tmp_path / "many", **splits, **{f"{s}_labels": np.ones((4, 14)) for s in ("train", "val", "test")})
    with pytest.raises(InputError, match="14 labels for each image"):
        opened(tmp_path / "many.npz")


@pytest.mark.parametrize("hundred", [False, True])
def test_cifars_binary_version(hundred, tmp_path):
    def records(split):
        planes = [(y, pixels(split, y, 32).transpose(2, 0, 1).tobytes()) for _, y in rows(split)]
        return [bytes([9, y] if hundred else [y]) + image for y, image in planes]

    if hundred:
        folder, files = tmp_path / "cifar-100-binary", {"train": records("train"), "test": records("val")}
    else:
        folder, files = tmp_path / "cifar-10-batches-bin", {"test_batch": records("val")}
        files |= {f"data_batch_{n + 1}": records("train")[n::5] for n in range(5)}
    for name, own in files.items():
        last = put(folder / f"{name}.bin", b"".join(own))
    text(folder / ("fine_label_names.txt" if hundred else "batches.meta.txt"), "ant\nbee\ncat\n\n")
    assert_read(opened(tmp_path)[0])
    put(last, last.read_bytes()[:-1])
    with pytest.raises(InputError, match="not whole records"):
        opened(tmp_path)


def embedded(file, stem, _):
    return {"bytes": file, "path": f"{stem}.png"}


def number(_, __, label):
    return label


def name(_, __, label):
    return ANIMALS[label]


@pytest.mark.parametrize(
    ("declared", "columns", "names"),
    [
        (None, {"image": embedded, "species": name}, ANIMALS),
        (None, {"png": lambda file, *_: file, "id": lambda _, stem, __: stem, "target": number}, NUMBERS),
        (None, {"file": lambda _, stem, __: f"images/{stem}.png", "label": name}, ANIMALS),
        (ANIMALS, {"image": lambda _, stem, __: {"bytes": None, "path": f"{stem}.png"}, "kind": number}, ANIMALS),
        (["z", "y", "x"], {"image": embedded, "year": lambda *_: 2020, "kind": number}, ["z", "y", "x"]),
    ],
)
def test_parquet_with_images_bytes_or_paths(declared, columns, names, tmp_path):
    for split in BOTH:
        flat(tmp_path / "images", split)
        content = table(split, declared, **columns)
        if content.schema[0].type == pa.struct({"bytes": pa.null(), "path": pa.string()}):
            kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
            content = content.set_column(0, "image", content["image"].cast(kind))
        parquet(tmp_path / f"data/{split}-00000-of-00001.parquet", content)
    assert_read(opened(tmp_path)[0], names)


def test_a_hash_at_the_end_of_a_files_name_is_not_its_number(tmp_path):
    for split in BOTH:
        parquet(tmp_path / f"{split}-00000-of-00001-2a1df75c6bce91a7.parquet", table(split, image=embedded, label=name))
    assert_read(opened(tmp_path)[0])


def test_one_table_with_a_split_column_and_columns_to_choose_from(tmp_path):
    columns = {"photo": embedded, "mask": lambda *_: {"bytes": png("test", 9), "path": ""}, "genus": name}
    parts = [table(split, **columns, site=lambda *_: "north", split=lambda *_, own=split: own) for split in BOTH]
    parquet(tmp_path / "all.parquet", pa.concat_tables(parts))
    with pytest.raises(InputError, match=r"could be in photo, mask.*data.image_column"):
        opened(tmp_path)
    with pytest.raises(InputError, match=r"could be in genus, site.*data.label_column"):
        opened(tmp_path, "data.image_column=photo")
    keys = "data.image_column=photo", "data.label_column=genus"
    chosen = Reading(image_column="photo", label_column="genus")
    pack(str(tmp_path / "all.parquet"), tmp_path / "pack", Packing("webdataset", reading=chosen))
    (source, _), (packed, said) = opened(tmp_path / "all.parquet", *keys), opened(tmp_path / "pack", *keys)
    assert_read(source)
    assert_read(packed)
    assert packed.dataset.fingerprint == source.dataset.fingerprint and "have no effect" in said


def test_a_folder_of_save_to_disk(tmp_path):
    text(tmp_path / "dataset_dict.json", json.dumps({"splits": ["train", "validation"]}))
    for split, folder in ("train", tmp_path / "train"), ("val", tmp_path / "validation"):
        content = table(split, ANIMALS, image=embedded, label=number)
        text(folder / "state.json", "{}")
        for file, part in {"data-00000-of-00002": content[:2], "data-00001-of-00002": content[2:]}.items():
            with (pa.ipc.new_stream if split == "train" else pa.ipc.new_file)(
                str(folder / f"{file}.arrow"), content.schema
            ) as writer:
                writer.write_table(part)
        put(folder / "cache-0a1b.arrow", b"left by map()")
    assert_read(opened(tmp_path)[0])


@pytest.mark.parametrize(
    ("members", "words", "names"),
    [
        (lambda file, y: {"input.png": file, "output.cls": y}, [], NUMBERS),
        (lambda file, y: {"cls": y + 9, "PNG": file}, [], ["9", "10", "11"]),
        (lambda file, y: {"png": file, "json": {"label": y, "width": 8}}, [], NUMBERS),
        (lambda file, y: {"png": file, "meta.json": {"class": ANIMALS[y], "url": "a"}}, [], ANIMALS),
        (lambda file, y: {"png": file, "json": y}, [], NUMBERS),
        (lambda file, y: {"png": file, "json": {"width": 8}, "label.txt": y}, [], NUMBERS),
        (lambda file, y: {"png": file, "json": {"a": 1, "genus": ANIMALS[y]}}, ["data.label_column=genus"], ANIMALS),
        (lambda file, y: {"png": file, "txt": ANIMALS[y].encode()}, ["data.label_column=txt"], ANIMALS),
        (lambda file, y: {"rgb.png": file, "z.png": png("test", 9), "cls": y}, ["data.image_column=rgb.png"], NUMBERS),
    ],
)
def test_the_members_of_a_shard_are_grouped_by_webdatasets_rule(members, words, names, tmp_path):
    for split in BOTH:
        shard(tmp_path / f"{split}-000000.tar", split, members)
    assert_read(opened(tmp_path, *words)[0], names)


def test_img2datasets_output_is_read_from_its_shards(tmp_path):
    for split in BOTH:
        fields = {"caption": None, "url": "a.png", "status": "success", "width": 8}
        shard(tmp_path / split / "00000.tar", split, lambda file, y: {"png": file, "json": fields | {"label": y}})  # noqa: B023
        parquet(tmp_path / split / "00000.parquet", table(split, source=lambda *_: "a.png", label=number))
        text(tmp_path / split / "00000_stats.json", "{}")
    assert_read(opened(tmp_path)[0], NUMBERS)


@pytest.mark.parametrize("ending", ["tar.gz", "tgz"])
def test_gzipped_shards_are_read_and_packed(ending, tmp_path):
    for split in BOTH:
        shard(tmp_path / f"set/{split}-0.{ending}", split, lambda file, y: {"png": file, "cls": y}, "w:gz")
    pack(str(tmp_path / "set"), tmp_path / "pack", Packing("webdataset"))
    for path in ("set", "pack"):
        assert_read(opened(tmp_path / path)[0], NUMBERS)


@pytest.mark.parametrize(
    ("present", "listed", "missing"),
    [
        (["train-000", "train-001", "train-003", "val-0"], 0, "train-002.tar"),
        (["train-002", "train-003", "val-0"], 0, "train-000.tar, train-001.tar"),
        ([*(f"train-{n}" for n in range(1, 10)), "train-11", "val-0"], 0, "train-10.tar"),
        (["train-0", "val-00", "val-02"], 0, "val-01.tar"),
        (["train/00000", "train/00002", "val/00000"], 0, "00001.tar"),
        (["train-0-of-3", "train-1-of-3", "val-0"], 0, "train-2-of-3.tar"),
        (["train-0", "train-1", "val-0"], 3, "train-2.tar"),
    ],
)
def test_a_gap_in_the_shards_is_refused_by_name(present, listed, missing, tmp_path):
    for stem in present:
        shard(tmp_path / f"{stem}.tar", "train", lambda file, y: {"png": file, "cls": y})
    if listed:
        names = [f"train-{n}.tar" for n in range(listed)]
        text(tmp_path / "_info.json", json.dumps({"splits": {"train": {"filenames": names}}}))
    with pytest.raises(InputError, match=rf"lacks {missing}\. "):
        opened(tmp_path)


@needs_ffcv
@pytest.mark.parametrize(("file", "mode"), [("{}_500_0.50_90.ffcv", "raw"), ("imagenet_{}.beton", "jpg")])
def test_a_pair_from_ffcvs_own_writer_is_used_in_place(file, mode, tmp_path):
    ffcv = beton.adapter()
    photos = {
        split: [(np.asarray(picture(n)), y) for n, (_, y) in enumerate(rows(split), SHADES[split])] for split in BOTH
    }
    for split in BOTH:
        fields = {"image": ffcv.RGBImageField(write_mode=mode, jpeg_quality=98), "label": ffcv.IntField()}
        writer = ffcv.DatasetWriter(str(tmp_path / file.format(split)), fields, page_size=1 << 21, num_workers=1)
        writer.from_indexed_dataset(photos[split])
    dataset = opened(tmp_path)[0].dataset
    for split, own in zip(("train", "test"), photos.values(), strict=True):
        assert dataset.labels[split].tolist() == [label for _, label in own]
        error = np.abs([dataset.picture(split, n).astype(int) - photo for n, (photo, _) in enumerate(own)]).mean()
        assert error <= (2 if mode == "jpg" else 0)
    put(cut := tmp_path / file.format("val"), cut.read_bytes()[:-100_000])
    with pytest.raises(InputError, match=f"{cut.name} is truncated"):
        opened(tmp_path)


RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize(
    ("values", "kind", "low", "high"),
    [
        ((RAMP * 1023 / 255).round().astype(np.uint16), "TIFF", 0, 1023),
        ((RAMP * 4095 / 255).round().astype(np.uint16), "PNG", 0, 4095),
        ((RAMP / 255).astype(np.float32), "TIFF", 0, 1),
        ((RAMP * 8 - 1000).astype(np.float32), "TIFF", -1000, 1040),
        (RAMP / 255, "npz", 0, 1),
    ],
)
def test_deep_images_need_their_range_and_then_keep_every_grey_level(values, kind, low, high, tmp_path):
    source = tmp_path / "set"
    if kind == "npz":
        np.savez(
            put(source / "a.npz", b""),
            x_train=[values[::-1], values.T],
            y_train=[0, 1],
            x_test=[values] * 2,
            y_test=[0, 1],
        )
    for folder in ("train/a", "train/b", "val/a", "val/b") * (kind != "npz"):
        own = {"train/a": values[::-1], "train/b": values[:, ::-1]}.get(folder, values)
        put(source / folder / f"0.{kind}", file_of(Image.fromarray(own), kind))
    with pytest.raises(InputError, match=rf"have values from {low} to {high}\..*data.value_range"):
        opened(source)
    with pytest.raises(InputError, match="--value-range"):
        pack(str(source), tmp_path / "pack", Packing("webdataset"))
    benchmark, said = opened(source, f"data.value_range=[{low},{high}]")
    pack(str(source), tmp_path / "pack", Packing("webdataset", reading=Reading(value_range=(low, high))))
    for dataset in (benchmark.dataset, open_dataset(str(tmp_path / "pack"))):
        assert np.array_equal(everything(dataset, "test", Crop("whole", 16))[1], RAMP[..., None].repeat(3, 2))
    assert not said
    assert "Check data.value_range" in opened(source, f"data.value_range=[{low},{100 * high}]")[1]


def test_16_bit_images_that_use_their_whole_range_need_none(tmp_path):
    for turns, folder in enumerate(("train/a", "train/b", "val/a", "val/b")):
        put(tmp_path / folder / "0.png", file_of(Image.fromarray(np.rot90(RAMP * 257, turns).astype(np.uint16)), "PNG"))
    assert np.array_equal(opened(tmp_path)[0].dataset.picture("train", 0)[..., 1], RAMP)
