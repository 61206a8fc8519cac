"""Lists and spreadsheets give each image its right class, however they were saved, or are refused with the cause."""

import numpy as np
import pytest

from sharding import open_dataset
from sharding.errors import InputError
from tests.data.marked import ANIMALS, NUMBERS, assert_read, flat, folders, lines, opened, png, rows, text
from tests.data.material import put

BOTH = ("train", "val")


@pytest.mark.parametrize(
    ("ending", "top", "form", "names"),
    [
        ("txt", "", "images/{stem}.png {zero}", NUMBERS),
        ("txt", "", "images/{stem}.png {one}", ["1", "2", "3"]),
        ("txt", "", "./images/{stem}.png\t{name}", ANIMALS),
        ("txt", "", "/images/{stem}.png {zero}", NUMBERS),
        ("txt", "", "images\\{stem}.png   {name}  \r", ANIMALS),
        ("txt", "# path label\n\n", "{stem}.png {name}\n", ANIMALS),
        ("txt", "", "{zero} images/{stem}.png", NUMBERS),
        ("txt", "", "{name} images/{stem}.png", ANIMALS),
        ("txt", "", "images/{stem}.png a {name}", ["a ant", "a bee", "a cat"]),
        ("txt", "", "{stem} {zero}", NUMBERS),
        ("csv", "", "images/{stem}.png,{name}", ANIMALS),
        ("csv", "\ufeffFile Name;Species\r\n", "{stem}.png;{name}\r", ANIMALS),
        ("csv", "sep=;\npath;label\n", "images/{stem}.png;{zero},0", NUMBERS),
        ("csv", "Field survey,,\n,,\n,label,path\n", "7,{name},images/{stem}.png", ANIMALS),
        ("csv", '"path","label"\n', '"images/{stem}.png","{name}, wild"', [f"{name}, wild" for name in ANIMALS]),
        ("csv", "id,breed\n", "{stem},{name}", ANIMALS),
        ("csv", "Width,Height,Roi.X1,ClassId,Path\n", "8,8,1,{zero},images/{stem}.png", NUMBERS),
        ("csv", "path,label,class_name\n", "images/{stem}.png,{zero},{name}", NUMBERS),
        ("tsv", "image\tclass\t\t\n", "images/{stem}.png\t{name}\t\t", ANIMALS),
    ],
)
def test_a_file_for_each_split(ending, top, form, names, tmp_path):
    for split in BOTH:
        flat(tmp_path / "images", split)
        text(tmp_path / f"{split}.{ending}", top + lines(form, split))
    train, val = (tmp_path / f"{split}.{ending}" for split in BOTH)
    for path in (tmp_path, train, f"{train}::{val}"):
        assert_read(opened(path)[0], names)


@pytest.mark.parametrize(
    ("top", "train", "val"),
    [
        ("path,label,split\n", "{stem}.png,{name},train", "{stem}.png,{name},test"),
        ("Set;Datei;Art\n", "Training;{stem}.png;{name}", "Validation;{stem}.png;{name}"),
        ("path,label,is_valid\n", "{stem}.png,{name},False", "{stem}.png,{name},True"),
        ("", "{stem}.png {name} train", "{stem}.png {name} val"),
    ],
)
def test_one_file_for_all_splits(top, train, val, tmp_path):
    for split in BOTH:
        flat(tmp_path / "images", split)
    file = text(tmp_path / "labels.csv", top + lines(val, "val") + lines(train, "train"))
    for path in (tmp_path, file):
        assert_read(opened(path)[0])


def test_a_split_is_known_however_it_was_typed_and_one_of_another_name_is_pointed_out(tmp_path):
    for split in ("train", "val", "test"):
        flat(tmp_path, split)
    own = lines("{stem}.png,{name},train", "train").replace("train", " Train.", 1)
    own += lines("{stem}.png,{name},val", "val") + lines("{stem}.png,{name},trian", "test")
    benchmark, said = opened(text(tmp_path / "all.csv", "path,label,split\n" + own))
    assert_read(benchmark)
    assert said == "The images of these splits are not used: trian."


def test_a_split_column_is_found_when_its_first_thousands_of_rows_are_of_one_split(tmp_path):
    put(tmp_path / "a.png", png("train", 0))
    put(tmp_path / "b.png", png("train", 1))
    text(tmp_path / "all.csv", "path,label,part\n" + "a.png,ant,train\nb.png,bee,train\n" * 5000 + "a.png,ant,test\n")
    assert [len(labels) for labels in open_dataset(str(tmp_path)).labels.values()] == [10_000, 1]


@pytest.mark.parametrize("file", ["val.txt", "val/labels.csv", "meta/val.txt"])
@pytest.mark.parametrize("form", ["{stem}.png {zero}", "{stem}.png,{name}"])
def test_beside_named_training_folders_a_number_is_a_place_among_the_sorted_names(file, form, tmp_path):
    folders(tmp_path / "train", "train")
    flat(tmp_path / "val", "val")
    text(tmp_path / file, lines(form, "val"))
    assert_read(opened(tmp_path)[0])


def test_numbers_of_a_list_take_the_names_of_the_training_folders(tmp_path):
    folders(tmp_path / "train", "train")
    flat(tmp_path / "val", "val")
    text(tmp_path / "train.txt", lines("{name}/{stem}.png {zero}", "train"))
    text(tmp_path / "val.txt", lines("{stem}.png {zero}", "val"))
    assert_read(opened(tmp_path)[0])


def test_each_split_folder_may_hold_its_own_table_and_the_same_file_names(tmp_path):
    for split in BOTH:
        for number, (_, label) in enumerate(rows(split)):
            put(tmp_path / split / f"{number}.png", png(split, label))
        own = "".join(f"{number}.png,{ANIMALS[label]}\n" for number, (_, label) in enumerate(rows(split)))
        text(tmp_path / split / "metadata.csv", "file_name,label\n" + own)
    assert_read(opened(tmp_path)[0])


def test_a_list_of_paths_alone_takes_its_classes_from_their_folders(tmp_path):
    for split in BOTH:
        folders(tmp_path / "images", split)
        text(tmp_path / "meta" / f"{split}.txt", lines("{name}/{stem}", split))
    assert_read(opened(tmp_path)[0])


def test_beside_class_folders_a_table_gives_the_labels_only_if_it_says_so(tmp_path):
    folders(tmp_path, "train")
    file = text(tmp_path / "notes.csv", "file,size\n" + lines("{name}/{stem}.png,{one}", "train"))
    with pytest.raises(
        InputError, match=r"label files \(.*notes.csv\), or as class folders \(.*ant, .*data.layout=folder"
    ):
        opened(tmp_path, "data.test_fraction=0.25")
    benchmark, said = opened(tmp_path, "data.test_fraction=0.25", "data.layout=folder")
    assert benchmark.class_names == ANIMALS and f"not used: {tmp_path.name}/notes.csv" in said
    assert opened(file, "data.test_fraction=0.25")[0].class_names == ["1", "2", "3"]
    text(file, file.read_text().replace("size", "label"))
    assert opened(tmp_path, "data.test_fraction=0.25")[0].class_names == ["1", "2", "3"]


def test_a_class_called_minus_one_must_be_asked_for_and_an_image_in_both_lists_is_not_scored(tmp_path):
    for split in BOTH:
        flat(tmp_path, split)
    text(tmp_path / "train.txt", lines("{stem}.png {zero}", "train").replace(" 2", " -1") + "100_2.png 0\n")
    text(tmp_path / "val.txt", lines("{stem}.png {zero}", "val").replace(" 2", " -1"))
    with pytest.raises(InputError, match=r"One class is called -1.*protocol.order"):
        opened(tmp_path)
    assert opened(tmp_path, "protocol.order=[0,1]")[0].class_names == ["0", "1"]
    benchmark, said = opened(tmp_path, "protocol.order=[1,-1,0]")
    assert benchmark.class_names == ["1", "-1", "0"] and said.startswith("1 test images are copies of training images")


def test_a_column_for_each_class_is_read_as_one_label(tmp_path):
    for split in BOTH:
        flat(tmp_path / split, split)
        own = "".join(f"{stem}.png, {', '.join(map(str, np.eye(3, dtype=int)[y]))}\n" for stem, y in rows(split))
        text(tmp_path / split / "_classes.csv", "filename, ant, bee, cat\n" + own)
    assert_read(opened(tmp_path)[0])
    text(tmp_path / "val/_classes.csv", "filename, ant, bee, cat\n100_0.png, 1, 0, 1\n")
    with pytest.raises(InputError, match=r"100_0.png has 2 of"):
        opened(tmp_path)


@pytest.mark.parametrize("sorted_by_hand", [False, True])
def test_tiny_imagenet_as_downloaded(sorted_by_hand, tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    folders(root / "train", "train", inner="images")
    text(root / "train/ant/ant_boxes.txt", "0_2.png\t0\t0\t7\t7\n")
    (folders if sorted_by_hand else flat)(root / "val/images", "val")
    text(root / "val/val_annotations.txt", lines("{stem}.png\t{name}\t0\t1\t7\t7", "val"))
    flat(root / "test/images", "test")
    text(root / "wnids.txt", "cat\nant\nbee\n")
    text(root / "words.txt", "ant\temmet, pismire\n")
    for path in (root, tmp_path):
        assert_read(opened(path)[0])


def test_cub_200_as_downloaded(tmp_path):
    root, names = tmp_path / "CUB_200_2011", ["001.Ant", "002.Bee", "003.Cat"]
    images = list(enumerate(sorted((y, stem, split) for split in BOTH for stem, y in rows(split)), 1))
    for split in BOTH:
        folders(root / "images", split, names)
    text(tmp_path / "attributes.txt", "1 has_bill_shape::curved\n")
    text(root / "classes.txt", "1 001.Ant\n2 002.Bee\n3 003.Cat\n")
    text(root / "images.txt", "".join(f"{n} {names[y]}/{stem}.png\n" for n, (y, stem, _) in images))
    text(root / "image_class_labels.txt", "".join(f"{n} {y + 1}\n" for n, (y, _, _) in reversed(images)))
    text(root / "train_test_split.txt", "".join(f"{n} {int(split == 'train')}\n" for n, (_, _, split) in images))
    for path in (root, tmp_path):
        assert_read(opened(path)[0], names)


def test_columns_that_could_each_be_the_label_must_be_chosen(tmp_path):
    for split in BOTH:
        flat(tmp_path, split)
        text(tmp_path / f"{split}.csv", "photo,mask,genus,site\n" + lines("{stem}.png,m.png,{name},north", split))
    with pytest.raises(InputError, match=r"could be in photo, mask.*data.image_column"):
        opened(tmp_path)
    with pytest.raises(InputError, match=r"could be in genus, site.*data.label_column"):
        opened(tmp_path, "data.image_column=photo")
    assert_read(opened(tmp_path, "data.image_column=photo", "data.label_column=Genus")[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"100_0.png 1\n100_1.png 3\n", "run from 1 to 3.* 0 to 2 is expected"),
        (b"100_0.png,ant\n100_1.png,\n", "no label for 100_1.png"),
        (b"100_0.png,ant\n100_0.png,bee\n", "gives 100_0.png the labels ant, bee"),
        (b"100_0.png,ant\n100_1.png,Ant\n", "the labels ant, Ant"),
        (b"100_0.png,ant\n100_1.png,ant.\n", r"the labels ant, ant\."),
        (b"val/100_0.png\nval/100_1.png\n", "no column of labels, and its images all lie in val"),
        (b'100_0.png,1\n100_1.png,"1,000"\n', "the label 1,000, which may be thousands"),
        (b"100_0.png,0.5\n100_1.png,1.5\n", "labels such as 0.5, 1.5"),
        (b"gone.png,ant\nlost.png,bee\n", "such as gone.png, which is neither there nor"),
        (b"100_0.png,cat\n100_1.png,bee\n100_2.png,ant\ngone.png,ant\n", "gone.png"),
        ("100_0.png,ant\n".encode("utf-16"), "val.csv is not text in the encoding UTF-8"),
    ],
)
def test_a_faulty_label_file_is_refused_with_what_it_holds(content, message, tmp_path):
    folders(tmp_path / "train", "train")
    flat(tmp_path / "val", "val")
    put(tmp_path / "val.csv", content)
    with pytest.raises(InputError, match=message):
        opened(tmp_path)


def test_an_empty_training_list_is_not_taken_for_a_lack_of_test_images(tmp_path):
    flat(tmp_path / "images", "val")
    text(tmp_path / "test.txt", lines("images/{stem}.png {name}", "val"))
    text(tmp_path / "train.txt", "")
    with pytest.raises(InputError, match=r"split\(s\) test, and no training split"):
        opened(tmp_path)


def test_a_competitions_unlabelled_test_file_is_refused_and_can_be_done_without(tmp_path):
    flat(tmp_path / "train_images", "train")
    flat(tmp_path / "test_images", "val")
    text(tmp_path / "train.csv", "image_id,label\n" + lines("{stem}.png,{name}", "train"))
    text(tmp_path / "test.csv", "image_id\n" + lines("{stem}.png", "val"))
    text(tmp_path / "sample_submission.csv", "image_id,label\n" + lines("{stem}.png,ant", "val"))
    with pytest.raises(InputError, match=r"data.test_fraction"):
        opened(tmp_path)
    benchmark, _ = opened(tmp_path, "data.test_fraction=0.25")
    assert (benchmark.class_names, sum(map(len, benchmark.held_out))) == (ANIMALS, 3)
