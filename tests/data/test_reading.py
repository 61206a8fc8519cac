"""A folder has one reading, which is shown, or is refused with advice that works. Pictures survive decoding."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

from harness.benchmark.data import checked_benchmark, configured_dataset
from harness.benchmark.notices import notices
from harness.config import load_config
from sharding import open_dataset
from sharding.dataset import Crop, Reading
from sharding.errors import InputError
from sharding.files import images
from sharding.packs.packing import Packing, pack
from tests.data.marked import (
    ANIMALS,
    NUMBERS,
    assert_read,
    flat,
    folders,
    lines,
    opened,
    pixels,
    png,
    rows,
    shard,
    shown,
    split_folders,
    text,
)
from tests.data.material import FORMATS, everything, file_of, picture, put

BOTH, SHARE = ("train", "val"), "data.test_fraction=0.25"


def assert_labelled(benchmark):
    """Each image that is trained on or scored shows the class that it is given."""
    found = shown(benchmark, "train", benchmark.train) + shown(benchmark, benchmark.held_out_split, benchmark.held_out)
    assert len(benchmark.class_names) == 3 and len(found) >= 12 and all(given == own for given, own, _ in found)


def by_site(root, heading="file,label", encoding="utf-8", form="{site}/IMG_{stem}.png,{name}"):
    """Photographs in a folder for each site, and their species in a sheet."""
    found = [heading]
    for number, (stem, label) in enumerate(rows("train")):
        site = ("north", "south")[number // 6]
        put(root / site / f"IMG_{stem}.png", png("train", label))
        found.append(form.format(site=site, stem=stem, name=("Abeille", "Guêpe", "Épeire")[label]))
    return put(root / "labels.csv", "\r\n".join(found).encode(encoding))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_sheet_in_another_encoding_is_refused_by_name_and_never_passed_over(encoding, tmp_path):
    by_site(tmp_path, encoding=encoding)
    with pytest.raises(InputError, match=r'labels.csv is not text in the encoding UTF-8.*"CSV UTF-8"'):
        opened(tmp_path, SHARE)
    by_site(tmp_path, encoding="utf-8-sig")
    put(tmp_path / "README.txt", "Photographié en été.".encode(encoding))
    assert_labelled(opened(tmp_path, SHARE)[0])


def test_a_workbook_beside_folders_is_not_passed_over(tmp_path):
    folders(tmp_path, "train")
    put(tmp_path / "labels.xlsx", b"PK\3\4\0\xff")
    with pytest.raises(InputError, match=r"labels.xlsx\), or as class folders"):
        opened(tmp_path, SHARE)
    with pytest.raises(InputError, match=r'labels.xlsx is not text.*"CSV UTF-8"'):
        opened(tmp_path, SHARE, "data.layout=list")


def test_a_run_that_has_begun_keeps_its_reading(tmp_path):
    by_site(tmp_path, encoding="cp1252")
    config = load_config("custom", {"data.path": tmp_path, "data.test_fraction": 0.25})
    assert configured_dataset(config, {"dataset": {"format": "folder"}}).class_names == ["north", "south"]


def test_the_reading_is_shown_with_all_that_is_not_used(tmp_path):
    folders(split_folders(tmp_path / "set") / "test", "test")
    text(tmp_path / "set/all.csv", lines("train/{name}/{stem}.png,{one}", "train"))
    config = load_config(
        "custom", {"data.path": tmp_path / "set", "protocol.classes": 2, "data.validation_per_class": 1}
    )
    assert notices(config, checked_benchmark(config)) == [
        "The data is read as class folders (set/test, set/train, set/val): 12 training and 6 test images of 3 classes "
        "(ant, bee, cat).",
        "The protocol does not use these classes: cat.",
        "The images of these splits are not used: val, test.",
    ]
    assert "These files are not used: set/all.csv." in opened(tmp_path / "set")[1]


def test_label_files_beside_class_folders_can_be_chosen(tmp_path):
    for split in BOTH:
        text(split_folders(tmp_path) / f"{split}.txt", lines(f"{split}/{{name}}/{{stem}}.png x{{name}}", split))
    assert_read(opened(tmp_path)[0])
    assert_read(opened(tmp_path, "data.layout=list")[0], [f"x{name}" for name in ANIMALS])


def pets(root):
    """Oxford-IIIT Pet: lists of ids with three numbers, beside masks that have the images' names."""
    for split, name in ("train", "trainval"), ("val", "test"):
        flat(root / "images", split)
        text(root / f"annotations/{name}.txt", lines("{stem} {one} 1 2", split))
        for stem, _ in rows(split):
            put(root / f"annotations/trimaps/{stem}.png", png("test", 9))


def test_oxford_pets_lists_are_found_and_never_name_the_masks(tmp_path):
    pets(tmp_path)
    for path in (tmp_path, tmp_path / "annotations/trainval.txt"):
        with pytest.raises(InputError, match=r"annotations/trainval.txt has 1, 2, 3, 4.*data.label_column"):
            opened(path, SHARE)
        assert_read(opened(path, "data.label_column=2")[0], ["1", "2", "3"])


def test_a_run_that_took_images_and_masks_for_classes_still_finds_its_data(tmp_path):
    flat(tmp_path / "images", "train")
    flat(tmp_path / "masks", "test")
    begun = Reading(test="unused", accepted=True, earlier_layout="folder")
    assert open_dataset(str(tmp_path), reading=begun).class_names == ["images", "masks"]


def test_images_and_their_masks_are_not_two_classes(tmp_path):
    for name in ("images", "masks"):
        folders(tmp_path / name, "train" if name == "images" else "test")
    assert opened(tmp_path, SHARE)[0].class_names == ANIMALS


def two_parts(root):
    by_site(root, "lesion,isic_number,dx,age", form="L{stem},IMG_{stem},{name},40.0")


def test_the_images_of_one_sheet_may_lie_in_several_folders(tmp_path):
    sheet = by_site(tmp_path, "lesion_id,image_id,dx,age", form="L{stem},IMG_{stem},{name},40.0")
    for path in (tmp_path, sheet):
        assert_labelled(opened(path, SHARE, "data.label_column=dx")[0])
    shutil.copy(min(tmp_path.glob("north/*")), tmp_path / "south")
    with pytest.raises(InputError, match=r"IMG_0_0, which are in .*north, .*south alike"):
        opened(sheet, SHARE, "data.label_column=dx")


def test_a_class_that_the_splits_spell_differently_is_named_on_both_sides(tmp_path):
    (split_folders(tmp_path) / "train/bee").rename(tmp_path / "train/bees")
    with pytest.raises(InputError, match=r"Only the training split has bees, and only the test split has bee.*rename"):
        opened(tmp_path)


def shards_beside_folders(root):
    for split in BOTH:
        shard(split_folders(root) / f"{split}-0.tar", split, lambda file, y: {"png": file, "cls": y})


def two_configurations(root):
    for name in ("small", "large"):
        (root / name).mkdir()
        for split in BOTH:
            labels = [y for _, y in rows(split)]
            np.savez(root / name / split, x=[pixels(split, y) for y in labels], y=labels)


def unlabelled_val(root):
    folders(root / "train", "train")
    flat(root / "val", "val")
    folders(root / "test", "test")


def unusual_names(root):
    for split, name in zip(BOTH, ("train_2020", "train_2021"), strict=True):
        folders(root / name, split)


def only_copies(root):
    folders(root / "train", "train")
    shutil.copytree(root / "train", root / "val")


def extra_test_class(root):
    put(split_folders(root) / "val/dog/0.png", png("val", 3))


def class_missing_from_val(root):
    shutil.rmtree(split_folders(root) / "val/bee")


def log_beside_folders(root):
    folders(root / "train", "train")
    text(root / "train.csv", "epoch,loss\n1,2\n2,1\n")


def gap_in_shards(root):
    for stem in ("train-0", "train-2", "val-0"):
        shard(root / f"{stem}.tar", stem[:-2], lambda file, y: {"png": file, "cls": y})


def two_label_files(root):
    flat(root, "train")
    for name in ("first", "second"):
        text(root / f"{name}.csv", lines("{stem}.png,{name}", "train"))


# How the data is made, the keys that it is given, and then each piece of advice with the words that follow it.
ADVICE = [
    (
        lambda root: folders(root, "train"),
        [],
        {SHARE[:-1]: SHARE, "data.validation_per_class=N": "data.validation_per_class=1"},
    ),
    (pets, [], {"data.label_column=NAME": "data.label_column=2"}),
    (two_parts, [SHARE], {"data.layout=list": "data.layout=list data.image_column=isic_number data.label_column=dx"}),
    (
        shards_beside_folders,
        [],
        {"data.layout=folder": "data.layout=folder", "data.layout=webdataset": "data.layout=webdataset"},
    ),
    (two_configurations, [], {"Give the folder or the file of one": "data.path=ROOT/small"}),
    (unlabelled_val, [], {"data.test_split=test": "data.test_split=test", SHARE[:-1]: SHARE}),
    (unusual_names, [], {"data.path=TRAIN::TEST": "data.path=ROOT/train_2020::ROOT/train_2021"}),
    (only_copies, [], {SHARE[:-1]: SHARE}),
    (extra_test_class, [], {"protocol.order": "protocol.order=[ant,bee,cat]"}),
    (class_missing_from_val, [], {SHARE[:-1]: SHARE}),
    (log_beside_folders, [SHARE], {"data.layout=folder": "data.layout=folder"}),
    (gap_in_shards, [], {"name them: data.path=": "data.path=ROOT/train-{0,2}.tar::ROOT/val-0.tar"}),
    (two_label_files, [SHARE], {"Give one as data.path": "data.path=ROOT/first.csv"}),
]


@pytest.mark.parametrize(("make", "keys", "advice"), ADVICE)
def test_following_the_advice_of_a_refusal_gives_the_right_classes(make, keys, advice, tmp_path):
    make(tmp_path)
    with pytest.raises(InputError) as refusal:
        opened(tmp_path, *keys)
    for said, words in advice.items():
        assert said in str(refusal.value)
        assert_labelled(opened(tmp_path, *keys, *words.replace("ROOT", str(tmp_path)).split())[0])


def test_the_advice_of_cil_pack_names_its_own_options_and_a_pack_does_without_bad_images(tmp_path):
    shards_beside_folders(tmp_path / "set")
    with pytest.raises(InputError, match="Choose with --layout=folder or --layout=webdataset"):
        pack(str(tmp_path / "set"), tmp_path / "pack", Packing("webdataset"))
    put(tmp_path / "set/train/ant/bad.png", b"")
    with pytest.raises(InputError, match=re.escape("`cil pack --skip-bad`")):
        opened(tmp_path / "set", "data.layout=folder")
    pack(
        str(tmp_path / "set"), tmp_path / "pack", Packing("webdataset", skip_bad=True, reading=Reading(layout="folder"))
    )
    assert_read(opened(tmp_path / "pack")[0])
    assert_read(opened(tmp_path / "set", "data.layout=webdataset")[0], NUMBERS)


STROKES = np.eye(16, dtype=np.uint8) * 255


def inked(colour, strokes=STROKES):
    image = Image.new("RGBA", strokes.shape, colour)
    image.putalpha(Image.fromarray(strokes))
    return image


@pytest.mark.parametrize(
    ("ink", "ground"),
    [((0, 0, 0), 255), ((255, 255, 255), 0), ((240, 235, 250), 0), ((128, 128, 128), 255), ((255, 255, 0), 255)],
)
def test_ink_of_any_colour_stays_visible_on_a_transparent_ground(ink, ground):
    image, expected = inked(ink), np.where(STROKES[..., None], ink, ground)
    palette = Image.fromarray(STROKES // 255).convert("P")
    palette.putpalette(ink * 2)
    files = [file_of(image, "PNG"), file_of(image, "WEBP", lossless=True), file_of(palette, "PNG", transparency=0)]
    for data in (*files, np.array(image)):
        assert np.array_equal(images.decode(data, ""), expected)


def test_black_and_white_ink_together_lie_on_grey_and_soft_edges_blend_as_in_pillow():
    both = np.array(inked((0, 0, 0)))
    both[8:, :, :3] = 255
    assert np.unique(images.decode(file_of(Image.fromarray(both), "PNG"), "")).tolist() == [0, 128, 255]
    soft = inked((10, 60, 200), np.arange(256, dtype=np.uint8).reshape(16, 16))
    expected = Image.alpha_composite(Image.new("RGBA", soft.size, "white"), soft).convert("RGB")
    assert np.abs(images.decode(file_of(soft, "PNG"), "").astype(int) - expected).max() <= 1


def drawings(root):
    for turns, folder in enumerate(("train/a", "train/b", "val/a", "val/b")):
        put(root / folder / "0.png", file_of(inked((0, 0, 0), np.roll(STROKES, turns, 0)), "PNG"))
    return root


@pytest.mark.parametrize("kind", ["folder", *FORMATS])
def test_every_loader_shows_strokes_on_a_transparent_ground(kind, tmp_path, packed):
    dataset = opened(packed(drawings(tmp_path), kind))[0].dataset
    for options in ({}, {"processes_after": 0}):
        assert np.array_equal(everything(dataset, crop=Crop("whole", 16), **options)[0, ..., 1], 255 - STROKES)
    assert dataset.details["transparent"]


def test_a_stored_run_goes_on_ignoring_transparency(tmp_path):
    config = load_config("custom", {"data.path": drawings(tmp_path)}).model_copy(
        update={"kept_rules": ["dropped-alpha"]}
    )
    for options in ({}, {"processes_after": 0}):
        assert not everything(configured_dataset(config), **options).any()


def test_training_images_that_are_all_alike_are_refused(tmp_path):
    for side, folder in enumerate(("train/a", "train/b", "val/a", "val/b"), 8):
        put(tmp_path / folder / "0.png", file_of(Image.new("RGB", (side, side)), "PNG"))
    with pytest.raises(InputError, match=r"All 2 training images .* show the same picture"):
        opened(tmp_path)


def test_a_folders_pictures_are_those_that_training_would_take_and_the_rest_is_named(tmp_path):
    from sharding.pictures import pictures_under

    kinds = {"a.avif": "AVIF", "b.jfif": "JPEG", "deep/c": "PNG", "deep/d.download": "WEBP"}
    files = [put(tmp_path / "train/x" / name, file_of(picture(1), kind)) for name, kind in kinds.items()]
    others = [put(tmp_path / "train/x" / name, b"text") for name in (".DS_Store", "notes.txt")]
    dataset = open_dataset(str(tmp_path), reading=Reading(test="wanted"))
    assert [dataset.name("train", n) for n in range(4)] == list(map(str, files))
    others.append(put(tmp_path / "train/x/photo.heic", b"ftypheic"))
    (tmp_path / "train/x/loop").symlink_to(tmp_path)
    assert pictures_under(tmp_path) == (files, others)
