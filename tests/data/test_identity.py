"""Data is known by the content of every image, and a copy of a training image is never scored."""

import os
import shutil

import numpy as np
import pytest

from harness.benchmark.data import checked_benchmark, planned_benchmark
from harness.benchmark.notices import doubts
from harness.config import load_config
from sharding import open_dataset
from sharding.dataset import Reading
from sharding.errors import InputError
from sharding.files import images, notes
from sharding.packs.packing import Packing, pack
from tests.data.marked import ANIMALS, assert_read, folders, opened, png, shard, split_folders, text
from tests.data.material import FORMATS, as_a_release_packed_it, everything, file_of, picture, put


def bitmap(seed):
    return file_of(picture(seed, 10, 10), "BMP")


def bitmaps(root, listed=False):
    """300 training files of one size, too many for a sample to cover. Returns one that it misses."""
    for split, numbers in ("train", range(300)), ("val", range(300, 304)):
        for n in numbers:
            put(root / ("images" if listed else split) / "ab"[n % 2] / f"{n:03d}.bmp", bitmap(n))
        if listed:
            text(root / f"{split}.txt", "".join(f"images/{'ab'[n % 2]}/{n:03d}.bmp {n % 2}\n" for n in numbers))
    return root / ("images/b/001.bmp" if listed else "train/a/002.bmp")


def replace_in_secret(file, content):
    """With the same size and modification time."""
    before = file.stat()
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("listed", [False, True])
def test_any_edit_changes_the_content_and_unchanged_files_are_not_read_again(listed, tmp_path, monkeypatch):
    file = bitmaps(tmp_path / "set", listed)
    before = open_dataset(str(tmp_path / "set"))
    assert open_dataset(str(shutil.copytree(tmp_path / "set", tmp_path / "moved"))).content == before.content
    with monkeypatch.context() as patch:
        patch.setattr(images, "image_hash", None)
        assert open_dataset(str(tmp_path / "set")).content == before.content
    replace_in_secret(file, bitmap(999))
    after = open_dataset(str(tmp_path / "set"))
    assert after.fingerprint == before.fingerprint and after.content != before.content
    assert np.flatnonzero(after.hashes("train") != before.hashes("train")).tolist() == [1]


def test_nothing_is_remembered_of_a_file_so_new_that_an_edit_could_keep_its_times(tmp_path, monkeypatch):
    file = put(tmp_path / "a", b"")
    assert notes.files_stamp([file])
    monkeypatch.setattr(notes, "SETTLED_NS", 3600 * 10**9)
    assert notes.files_stamp([file]) is None


def test_an_image_that_could_not_be_read_is_tried_again(tiny, monkeypatch):
    def failing(path):
        raise images.BadImageError(path, "cannot be read (Input/output error)")

    dataset = open_dataset(str(tiny))
    with monkeypatch.context() as patch:
        patch.setattr(images, "read_file", failing)
        assert not dataset.hashes("test").any()
    assert open_dataset(str(tiny)).hashes("test").all()


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("max_side", "released"), [(None, False), (None, True), (8, True)])
def test_packing_again_notices_any_edit_of_the_source(kind, max_side, released, tmp_path):
    file, arguments = bitmaps(tmp_path / "set"), (str(tmp_path / "set"), tmp_path / "pack", Packing(kind, max_side))
    pack(*arguments)
    if released:
        as_a_release_packed_it(tmp_path / "pack")
    assert pack(*arguments).counts == {"train": 300, "test": 4}
    replace_in_secret(file, bitmap(999))
    with pytest.raises(InputError, match="holds a pack of other data"):
        pack(*arguments)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_pack_remembers_its_original_images(kind, tiny, packed):
    source, whole, small = (open_dataset(str(path)) for path in (tiny, packed(tiny, kind), packed(tiny, kind, 16)))
    assert whole.content == source.content != small.content
    assert np.array_equal(small.hashes("train"), source.hashes("train"))
    assert not np.array_equal(small.checksums("train", np.arange(24)), source.checksums("train", np.arange(24)))


def write_shards(folder, shift):
    for split in ("train", "val"):
        shard(folder / f"{split}.tar", split, lambda file, y: {"png": file, "cls": y + shift})


@pytest.mark.parametrize("form", ["local", "pipe", "url", "etag"])
def test_shards_that_were_replaced_are_read_anew(form, tmp_path, serve):
    server = serve(tmp_path, etags=form == "etag")
    start = {"local": tmp_path, "pipe": f"pipe:cat {tmp_path}"}.get(form, server.url)
    path = f"{start}/train.tar::{start}/val.tar"
    write_shards(tmp_path, 0)
    old = open_dataset(path)
    everything(old, cache_dir=tmp_path / "node")
    write_shards(tmp_path / "new", 5)
    for name in ("train.tar", "val.tar"):
        replace_in_secret(tmp_path / name, (tmp_path / "new" / name).read_bytes())
    new = open_dataset(path)
    assert (old.class_names, new.class_names) == (["0", "1", "2"], ["5", "6", "7"])
    assert everything(new, cache_dir=tmp_path / "node")[:, 0, 0, 0].tolist() == (2 * new.labels["train"]).tolist()
    server.requests.clear()
    again = open_dataset(path, reading=Reading(remote_checksums=() if form == "etag" else new.remote_checksums))
    assert again.content == new.content and not server.requests


def test_a_relative_command_in_another_project_reads_that_projects_shards(tmp_path, monkeypatch):
    for shift in (0, 5):
        write_shards(tmp_path / str(shift), shift)
        monkeypatch.chdir(tmp_path / str(shift))
        assert open_dataset("pipe:cat train.tar::pipe:cat val.tar").class_names[0] == str(shift)


def with_copies(root):
    """Four training files are in val/ too, one of them under another class."""
    split_folders(root)
    for name in ("ant/0_2.png", "ant/0_5.png", "bee/0_1.png"):
        shutil.copy(root / "train" / name, root / "val" / name)
    shutil.copy(root / "train/cat/0_0.png", root / "val/bee/other.png")
    return root


@pytest.mark.parametrize("kind", ["folder", *FORMATS])
def test_test_images_that_copy_training_images_are_left_out(kind, tmp_path, packed):
    benchmark, said = opened(packed(with_copies(tmp_path), kind))
    assert [len(ids) for ids in benchmark.held_out] == [6] and "4 test images are copies of training images" in said
    assert benchmark.copies() == {"left_out": 4, "scored": 0}
    if kind == "folder":
        assert_read(benchmark)


def test_a_class_with_only_copies_to_score_is_refused(tmp_path):
    folders(tmp_path / "images", "train")
    names = [f"{file.relative_to(tmp_path)} {file.parent.name}\n" for file in sorted(tmp_path.glob("images/*/*"))]
    text(tmp_path / "train.txt", "".join(names))
    text(tmp_path / "val.txt", "".join(f"./{name}" for name in names))
    for path in (tmp_path, f"{tmp_path}/images::{tmp_path}/images"):
        with pytest.raises(InputError, match=r"12 of the 12 test images are copies.* none of ant, bee, cat"):
            opened(path)


@pytest.mark.parametrize(
    "key", ["data.test_fraction=0.25", "data.validation_per_class=1", "data.validation_per_class=auto"]
)
def test_a_hold_out_keeps_copies_together(key, tmp_path):
    folders(tmp_path, "train")
    rows = [f"{file.relative_to(tmp_path)} {file.parent.name}\n" for file in sorted(tmp_path.glob("*/*"))]
    disputed = [
        shutil.copy(file, tmp_path / "bee" / f"also-{file.name}") for file in sorted(tmp_path.glob("ant/*"))[1:]
    ]
    rows = rows * 3 + [f"bee/{file.name} bee\n" for file in disputed]
    benchmark, said = opened(text(tmp_path / "all.txt", "".join(rows)), key)
    trained, scored = (
        [benchmark.dataset.stored("train", n) for n in ids[0]] for ids in (benchmark.train, benchmark.held_out)
    )
    assert not set(trained) & set(scored) and len(scored) == len(set(scored))
    assert scored[0] == min(tmp_path.glob("ant/*")).read_bytes()  # the one that is not a bee too
    assert len(trained) + 3 * len(scored) == len(rows) and f"{2 * len(scored)} images are copies of held-out" in said


def test_a_class_of_one_repeated_image_has_nothing_to_hold_out(tmp_path):
    folders(tmp_path, "train")
    for number in range(4):
        put(tmp_path / "dog" / f"{number}.png", bitmap(0))
    with pytest.raises(InputError, match="'dog', with 1 different images among its 4, nothing to train on"):
        opened(tmp_path, "data.test_fraction=0.25")


def test_an_automatic_validation_set_is_a_tenth_of_each_class(tmp_path):
    for label, count in enumerate((2, 19, 30)):
        for number in range(count):
            put(tmp_path / ANIMALS[label] / f"{number}.png", png("train", label))
    benchmark, _ = opened(tmp_path, "data.validation_per_class=auto")
    assert np.bincount(benchmark.labels["train"][benchmark.held_out[0]]).tolist() == [1, 1, 3]


def test_a_stored_run_goes_on_scoring_its_copies_and_says_so(tmp_path):
    config = load_config("custom", {"data.path": with_copies(tmp_path)})
    config = config.model_copy(update={"kept_rules": ["scored-copies"]})
    benchmark = checked_benchmark(config)
    assert benchmark.copies() == {"left_out": 0, "scored": 4} and len(benchmark.held_out[0]) == 10
    assert any("4 scored images are copies" in line for line in doubts(config, benchmark))


@pytest.mark.parametrize(
    ("copied", "expected"), [(10, {"left_out": 0, "scored": 10}), (11, {"left_out": 11, "scored": 0})]
)
def test_a_named_benchmark_keeps_its_published_split_unless_it_is_full_of_copies(
    copied, expected, tmp_path, monkeypatch
):
    train, test = np.random.RandomState(0).randint(0, 256, (2, 200, 4, 4, 3), np.uint8)
    test[:copied] = train[:copied]
    np.savez(tmp_path / "set", x_train=train, x_test=test, y_train=np.arange(200) % 100, y_test=np.arange(200) % 100)
    config = load_config("cifar100-b0-10", {"data.path": tmp_path})
    with monkeypatch.context() as patch:
        patch.setattr(images, "image_hash", None)
        assert sum(map(len, planned_benchmark(config).held_out)) == 200
    assert checked_benchmark(config).copies() == expected
