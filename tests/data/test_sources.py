"""Each layout of the same images is the same dataset; a broken one is refused by name."""

import hashlib
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from PIL import Image
from scipy.io import savemat
from torchvision.datasets import ImageFolder

from harness.benchmark.data import planned_benchmark
from harness.config import load_config
from sharding import open_dataset
from sharding.dataset import Crop, LoaderOptions
from sharding.errors import InputError
from sharding.files import images
from sharding.packs.packing import Packing, pack
from sharding.sources import cifar, tar_index
from tests.data.material import WNIDS, assert_same_dataset, class_folders, everything, put, tar_of


def files(root, split):
    return [(file, WNIDS.index(file.parent.name)) for file in sorted(root.glob(f"{split}/*/*"))]


def devkit(tiny):
    """Its class numbers, like the real one's, are not in wnid order."""
    number = dict(zip(WNIDS, (3, 1, 4, 2), strict=True))
    synsets = np.array([(number[w], w) for w in sorted(WNIDS, key=number.get)], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(meta := io.BytesIO(), {"synsets": synsets[:, None]})
    truth = "".join(f"{number[f.parent.name]}\n" for f in sorted(tiny.glob("val/*/*"), key=lambda f: f.name))
    members = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": truth.encode()}
    return tar_of([(f"ILSVRC2012_devkit_t12/data/{name}", data) for name, data in members.items()], "w:gz")


def as_ilsvrc_tars(tiny, root):
    def members(pattern):
        return [(file.name, file.read_bytes()) for file in sorted(tiny.glob(pattern), reverse=True)]

    put(root / "ILSVRC2012_img_train.tar", tar_of((f"{w}.tar", tar_of(members(f"train/{w}/*"))) for w in WNIDS[::-1]))
    put(root / "ILSVRC2012_img_val.tar", tar_of(members("val/*/*")))
    put(root / "ILSVRC2012_devkit_t12.tar.gz", devkit(tiny))


def as_flat_val(tiny, root):
    shutil.copytree(tiny / "train", root / "train")
    for file, _ in files(tiny, "val"):
        put(root / "val" / file.name, file.read_bytes())
    put(root / "ILSVRC2012_devkit_t12.tar.gz", devkit(tiny))


def as_kaggle(tiny, root):
    inner = root / "ILSVRC/Data/CLS-LOC"
    as_flat_val(tiny, inner)
    (inner / "ILSVRC2012_devkit_t12.tar.gz").unlink()
    put(inner / "test/ILSVRC2012_test_00000001.JPEG", b"unlabelled")
    rows = [f"{f.stem},{f.parent.name} 1 2 30 40 {f.parent.name} 5 6 7 8 \n" for f, _ in files(tiny, "val")]
    (root / "LOC_val_solution.csv").write_text("ImageId,PredictionString\n" + "".join(rows))


def as_parquet(tiny, root):
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": WNIDS}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    (root / "data").mkdir()
    for split, name in (("train", "train"), ("val", "validation")):
        rows = [{"image": {"bytes": f.read_bytes(), "path": f.name}, "label": y} for f, y in files(tiny, split)]
        for part, some in enumerate((rows[:7], rows[7:])):
            table = pa.Table.from_pylist(some, metadata=metadata)
            pq.write_table(table, root / f"data/{name}-{part:05d}-of-00002.parquet", row_group_size=5)


def as_foreign_shards(tiny, root):
    for split in ("train", "val"):
        with webdataset.ShardWriter(str(root / f"imagenet-{split}-%04d.tar"), maxcount=7, verbose=0) as writer:
            for file, label in files(tiny, split):
                writer.write({"__key__": file.stem, "jpg": file.read_bytes(), "cls": label, "json": {}})


@pytest.mark.parametrize("convert", [as_ilsvrc_tars, as_flat_val, as_kaggle, as_parquet, as_foreign_shards])
def test_a_layout_and_its_pack_equal_the_class_folders_and_the_source_stays_untouched(convert, tiny, tmp_path):
    (source := tmp_path / "source").mkdir()
    convert(tiny, source)
    before = {path: path.stat().st_mtime_ns for path in (source, *source.rglob("*"))}
    pack(str(source), tmp_path / "pack", Packing("webdataset"))
    for path in (source, tmp_path / "pack"):
        dataset = open_dataset(str(path))
        assert dataset.class_names == (["0", "1", "2", "3"] if convert is as_foreign_shards else WNIDS)
        assert_same_dataset(dataset, open_dataset(str(tiny)))
    assert {path: path.stat().st_mtime_ns for path in (source, *source.rglob("*"))} == before


def test_folder_ids_and_labels_are_imagefolders(tiny):
    dataset = open_dataset(str(tiny))
    found = [(dataset.name("train", sample), label) for sample, label in enumerate(dataset.labels["train"])]
    assert found == ImageFolder(tiny / "train").samples


def test_a_fingerprint_follows_the_content_and_a_check_is_repeated_only_after_a_change(tiny, tmp_path, monkeypatch):
    copy, ids = shutil.copytree(tiny, tmp_path / "moved"), np.arange(24)
    assert open_dataset(str(copy)).fingerprint == open_dataset(str(tiny)).fingerprint
    decoded = []
    monkeypatch.setattr(images, "decode", lambda _, name, *rest: decoded.append(name))
    for _ in range(2):
        open_dataset(str(copy)).check("train", ids)
        assert len(decoded) == 24
    file = files(copy, "train")[3][0]
    file.write_bytes(file.read_bytes() + b"edited")
    assert open_dataset(str(copy)).fingerprint != open_dataset(str(tiny)).fingerprint
    open_dataset(str(copy)).check("train", ids)
    assert len(decoded) == 48


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: shutil.rmtree(root / "val/n01443537"), "no test images of n01443537"),
        (lambda root: shutil.copytree(root / "val/n01443537", root / "val/new"), "no train images of new"),
        (lambda root: put(root / "train/loose.jpg", b""), "loose.jpg is in no class folder"),
        (lambda root: shutil.rmtree(root / "val"), "no test split"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_incomplete_folders_are_refused(damage, message, tmp_path):
    damage(class_folders(tmp_path / "set", train=1, val=1))
    with pytest.raises(InputError, match=message):
        planned_benchmark(load_config("custom", {"data.path": tmp_path / "set"}))


def test_kaggles_table_may_come_from_a_spreadsheet_but_must_label_every_image(tiny, tmp_path):
    as_kaggle(tiny, tmp_path)
    table = tmp_path / "LOC_val_solution.csv"
    lines = table.read_text().splitlines()
    table.write_bytes("\r\n".join(['"' + line.replace(",", '";"') + '"' for line in lines] + [";"]).encode("utf-8-sig"))
    assert open_dataset(str(tmp_path / "ILSVRC/Data/CLS-LOC")).labels["test"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    table.write_text("\n".join(lines[:-1]))
    with pytest.raises(InputError, match=f"{lines[-1][:23]}.JPEG has no label"):
        open_dataset(str(tmp_path))
    table.write_text("\n".join([*lines, "ILSVRC2012_val_00000099,n01440764 1 2 3 4"]))
    with pytest.raises(InputError, match="lacks 1 labelled images, such as ILSVRC2012_val_00000099"):
        open_dataset(str(tmp_path))


def test_foreign_shards_are_read_by_pattern_url_and_pipe_and_indexed_once(tiny, tmp_path, serve):
    (folder := tmp_path / "shards").mkdir()
    as_foreign_shards(tiny, folder)
    server = serve(folder)
    server.drops["imagenet-train-0001.tar"] = 1
    for form in (f"{folder}/%s", f"pipe:cat {folder}/%s", f"{server.url}/%s"):
        pattern = f"{form % 'imagenet-train-{0000..0003}.tar'}::{form % 'imagenet-val-000{0,1}.tar'}"
        assert everything(open_dataset(pattern), cache_dir=tmp_path).equal(everything(open_dataset(str(tiny))))
    server.requests.clear()
    open_dataset(pattern).check("train", np.arange(24))
    assert list(server.requests.values()) == [1] * 6  # to see that they are the same
    pack(pattern, tmp_path / "pack", Packing("webdataset"))
    assert_same_dataset(open_dataset(str(tmp_path / "pack")), open_dataset(str(tiny)))
    with pytest.raises(InputError, match=r"Cannot read .*imagenet-train-0004.tar"):
        open_dataset(pattern.replace("0003", "0004"))


@pytest.mark.parametrize("where", ["between samples", "inside a sample", "bad header"])
def test_a_truncated_shard_is_refused_even_where_tar_readers_stop_in_silence(where, tiny, tmp_path):
    as_foreign_shards(tiny, tmp_path)
    shard = tmp_path / "imagenet-train-0001.tar"
    _, _, offset, size, *_ = tar_index.scan(str(shard)).records[2].item()
    data, boundary = shard.read_bytes(), offset + -(-size // 512) * 512 + 1024
    cuts = {"between samples": data[:boundary], "inside a sample": data[: offset + 9]}
    shard.write_bytes(cuts.get(where, data[:boundary] + b"?" * 512 + data[boundary + 512 :]))
    with pytest.raises(InputError, match=r"imagenet-train-0001.tar is truncated"):
        open_dataset(str(tmp_path))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("a.jpg", b"x")], r"a.jpg in .*val-9.tar has no label"),
        ([("a.cls", b"1")], r"val-9.tar holds no images"),
        ([("a.cls", b"1"), ("b.cls", b"1"), ("b.jpg", b"x")], r"a.cls in .*val-9.tar has no image"),
        ([("a.cls", b"cat"), ("a.jpg", b"x")], "holds a class number"),
        ([("a.cls", b"1"), ("a.jpg", b"x")], r"a.jpg in .*val-9.tar is not an image"),
    ],
)
@pytest.mark.parametrize("remote", [False, True])
def test_a_malformed_sample_of_a_foreign_shard_is_named(members, message, remote, tiny, tmp_path, serve):
    as_foreign_shards(tiny, tmp_path)
    put(tmp_path / "val-9.tar", tar_of(members))
    root = serve(tmp_path).url if remote else tmp_path
    with pytest.raises(InputError, match=message):
        dataset = open_dataset(f"{root}/{{imagenet-train-{{0000..0003}},imagenet-val-{{0000..0001}},val-9}}.tar")
        dataset.check("test", np.arange(9))


def test_parquet_that_is_too_large_is_sent_to_pack_and_an_unfinished_download_is_refused(tiny, tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    as_parquet(tiny, source)
    monkeypatch.setattr("sharding.sources.source.MAX_HELD_BYTES", 1000)
    with pytest.raises(InputError, match="cil pack"):
        open_dataset(str(source)).loader(LoaderOptions())
    assert pack(str(source), tmp_path / "pack", Packing("webdataset")).counts == {"train": 24, "test": 8}
    os.truncate(second := source / "data/train-00001-of-00002.parquet", 100)
    with pytest.raises(InputError, match=f"{second.name} is not readable Parquet"):
        open_dataset(str(source))
    second.unlink()
    with pytest.raises(InputError, match="one of 2 files, but its split has 1"):
        open_dataset(str(source))


def test_real_cifar_100_parquet_gives_the_fine_labels_and_exact_pixels(photos):
    folder = photos.parent / "cifar100"
    dataset = open_dataset(str(folder))
    assert np.bincount(dataset.labels["train"]).tolist() == [500] * 100
    assert dataset.class_names[:2] == ["apple", "aquarium_fish"]
    row = pq.ParquetFile(folder / "train-00001-of-00002.parquet").read_row_group(1).slice(7, 1).to_pylist()[0]
    assert dataset.labels["train"][26_007] == row["fine_label"]
    assert np.array_equal(dataset.picture("train", 26_007), Image.open(io.BytesIO(row["img"]["bytes"])))


CIFAR_ROWS = np.random.RandomState(0).randint(0, 256, (4, 3072), np.uint8)


def cifar_files(protocol=2):
    batch = pickle.dumps({"data": CIFAR_ROWS, "fine_labels": [1, 0, 0, 1]}, protocol)
    return {"meta": pickle.dumps({"fine_label_names": ["apple", "bee"]}, protocol), "train": batch, "test": batch}


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar_is_downloaded_on_request_verified_and_read_plane_by_plane(protocol, tmp_path, serve, monkeypatch):
    archive = tar_of([(f"cifar-100-python/{name}", data) for name, data in cifar_files(protocol).items()], "w:gz")
    server = serve(put(tmp_path / "site/cifar.tar.gz", archive).parent)
    monkeypatch.setattr(cifar, "URL", f"{server.url}/cifar.tar.gz")
    monkeypatch.setattr(cifar, "MD5", hashlib.md5(archive).hexdigest())
    server.drops["cifar.tar.gz"], path = 2, str(tmp_path / "data")  # torchvision asks twice, first for redirects
    with pytest.raises(InputError, match="Could not download"):
        open_dataset(path, download=True)
    for _ in range(2):
        dataset = open_dataset(path, download=True)
    assert server.requests["cifar.tar.gz"] == 4
    assert (dataset.class_names, dataset.labels["test"].tolist()) == (["apple", "bee"], [1, 0, 0, 1])
    assert everything(dataset, crop=Crop("whole", 32))[3, 5, 7].tolist() == CIFAR_ROWS[3, 5 * 32 + 7 :: 1024].tolist()


def test_a_cifar_file_cannot_run_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for name, data in (cifar_files() | {"train": pickle.dumps(Touch())}).items():
        put(tmp_path / name, data)
    with pytest.raises(InputError, match="train is not a readable CIFAR file"):
        open_dataset(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_the_demo_has_ten_balanced_classes_of_grey_images():
    demo = open_dataset("demo")
    assert [np.bincount(labels).tolist() for labels in demo.labels.values()] == [[400] * 10, [100] * 10]
    pixels = everything(demo, "test", Crop("whole", 28))
    assert pixels.shape == (1000, 28, 28, 3) and pixels[..., 0].equal(pixels[..., 2]) and pixels.max() == 255


def test_the_cli_can_import_errors_and_pack_without_heavy_libraries():
    code = "import sys, sharding.errors, launchers.commands.pack; print({'torch', 'cv2', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=Path(__file__).parents[2]) == "set()\n"
