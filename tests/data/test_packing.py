"""Packs are standard files, reproducible, resumable and honest about what they changed."""

import hashlib
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
import webdataset
from typer.testing import CliRunner

import launchers.commands.pack
from sharding import open_dataset
from sharding.dataset import Crop
from sharding.errors import InputError
from sharding.files import images
from sharding.files.lock import FolderLock
from sharding.packs import beton, conversion, shard_writer
from sharding.packs.packing import Packing, pack
from tests.data.material import FORMATS, WNIDS, class_folders, everything, file_of, needs_ffcv, picture, put


class StopError(Exception):
    pass


def stop_after(phase, count):
    seen = []

    def progress(name, _, more):
        seen.extend([name] * more)
        if seen.count(phase) >= count:
            raise StopError

    return progress


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_webdataset_library_reads_our_shards_and_the_manifest_describes_them(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer, "SHARD_BYTES", 5000)
    pack(str(tiny), tmp_path, Packing("webdataset"))
    shards = sorted(str(shard) for shard in tmp_path.glob("train-*.tar"))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).to_tuple("jpg", "cls", "__url__"))
    expected = [(f.read_bytes(), WNIDS.index(f.parent.name)) for f in sorted(tiny.glob("train/*/*"))]
    assert [(data, int(label)) for data, label, _ in samples] == expected
    assert len({(label, url) for _, label, url in samples}) == len(shards) > 4  # one class a shard
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert (manifest["version"], manifest["class_names"], manifest["counts"]) == (1, WNIDS, {"train": 24, "test": 8})
    assert manifest["source_fingerprint"] == open_dataset(str(tiny)).fingerprint
    assert open_dataset(str(tmp_path)).fingerprint == manifest["source_fingerprint"]
    for entry in manifest["files"]:
        data = (tmp_path / entry["name"]).read_bytes()
        assert (entry["size"], entry["sha256"]) == (len(data), hashlib.sha256(data).hexdigest())


@needs_ffcv
def test_stock_ffcv_reads_our_beton(tmp_path):
    for number, (split, name) in enumerate([("train", "a"), ("train", "b"), ("val", "a"), ("val", "b")]):
        put(
            tmp_path / "set" / split / name / "x.jpg", file_of(picture(number), ("JPEG", "PNG")[number % 2], quality=98)
        )
    pack(str(tmp_path / "set"), tmp_path / "pack", Packing("ffcv"))
    threads = torch.get_num_threads()
    [(pixels, labels)] = list(beton.adapter().ffcv.Loader(str(tmp_path / "pack/images.beton"), 4, num_workers=1))
    torch.set_num_threads(threads)
    assert labels.flatten().tolist() == [0, 1, 0, 1]
    assert np.abs(pixels.numpy().astype(int) - np.stack([picture(number) for number in range(4)])).mean() < 2


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("phase", ["Decoding", "Writing"])
def test_a_stopped_pack_is_no_dataset_and_resumes_to_the_same_bytes(kind, phase, tiny, packed, tmp_path, monkeypatch):
    expected = contents(packed(tiny, kind, 32))
    monkeypatch.setattr(conversion, "IMAGES_PER_PART", 5)
    with pytest.raises(StopError):
        pack(str(tiny), tmp_path, Packing(kind, 32, workers=3), stop_after(phase, 12))
    with pytest.raises(InputError, match="unfinished pack"):
        open_dataset(str(tmp_path))
    with pytest.raises(InputError, match="unfinished pack of"):
        pack(str(tiny), tmp_path, Packing(kind, 16))
    decoded, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda data, name, *rest: decoded.append(name) or decode(data, name, *rest))
    for _ in range(2):
        pack(str(tiny), tmp_path, Packing(kind, 32, workers=1))
        assert contents(tmp_path) == expected
        assert len(decoded) == (22 if phase == "Decoding" else 0)


def test_resizing_keeps_the_aspect_and_shows_in_the_details_and_the_fingerprint(tiny, packed):
    small, source = open_dataset(str(packed(tiny, "webdataset", 28))), open_dataset(str(tiny))
    assert (source.picture("train", 0).shape, small.picture("train", 0).shape) == ((40, 56, 3), (20, 28, 3))
    assert small.details == {"format": "webdataset", "max_side": 28, "skipped": 0}
    assert small.fingerprint != source.fingerprint


@pytest.mark.parametrize("kind", FORMATS)
def test_a_bad_file_stops_packing_until_it_is_skipped_or_removed(kind, tmp_path, tiny, packed):
    source = class_folders(tmp_path / "set")
    bad = put(source / "train/n01443537/broken.jpg", b"\xff\xd8\xff")
    for out in ("skipped", "repaired"):
        with pytest.raises(InputError, match=r"broken.jpg .*--skip-bad"):
            pack(str(source), tmp_path / out, Packing(kind))
    [skipped] = pack(str(source), tmp_path / "skipped", Packing(kind, skip_bad=True)).skipped
    assert (skipped["name"], open_dataset(str(tmp_path / "skipped")).details["skipped"]) == (str(bad), 1)
    bad.unlink()
    pack(str(source), tmp_path / "repaired", Packing(kind))
    clean = contents(packed(tiny, kind))
    assert contents(tmp_path / "repaired") == clean
    assert contents(tmp_path / "skipped") | {"manifest.json": b""} == clean | {"manifest.json": b""}


def test_skipping_may_not_empty_a_class(tmp_path):
    [file] = class_folders(tmp_path / "set", val=1).glob("val/n01443537/*")
    file.write_bytes(b"")
    with pytest.raises(InputError, match="no test images of n01443537"):
        pack(str(tmp_path / "set"), tmp_path / "out", Packing("webdataset", skip_bad=True))


def test_pixel_datasets_are_packed_without_loss(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 28, 28, 3), np.uint8)
    np.savez(tmp_path / "set.npz", x_train=pixels, y_train=np.arange(6) % 2, x_test=pixels[:2], y_test=[0, 1])
    pack(str(tmp_path / "set.npz"), tmp_path / "pack", Packing("webdataset"))
    assert np.array_equal(everything(open_dataset(str(tmp_path / "pack")), crop=Crop("whole", 28)), pixels)


def test_an_out_folder_that_is_not_ours_to_write_is_refused_and_kept(tiny, packed, tmp_path):
    thesis = put(tmp_path / "mine/thesis.tex", b"years")
    finished = shutil.copytree(packed(tiny, "webdataset"), tmp_path / "finished")
    cases = {thesis.parent: "not an empty", thesis: "not an empty", tiny / "pack": "inside the source"}
    with FolderLock(tmp_path / "busy/.unfinished"):
        for out, message in (cases | {finished: "other options", tmp_path / "busy": "Another `cil pack`"}).items():
            with pytest.raises(InputError, match=message):
                pack(str(tiny), out, Packing("webdataset", 32))
    assert contents(thesis.parent) == {"thesis.tex": b"years"}
    assert contents(finished) == contents(packed(tiny, "webdataset"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace('"version": 1', '"version": 2'), "has format 2, and cil reads 1. Upgrade"),
        (lambda text: text[:50], "not a manifest"),
        (lambda text: text.replace("train-000000.tar", "two words.tar"), "malformed"),
    ],
)
def test_a_manifest_from_the_future_or_a_damaged_one_is_refused(edit, message, tiny, packed, tmp_path):
    manifest = shutil.copytree(packed(tiny, "webdataset"), tmp_path / "pack") / "manifest.json"
    manifest.write_text(edit(manifest.read_text()))
    with pytest.raises(InputError, match=message):
        open_dataset(str(manifest))


def test_without_ffcv_the_message_gives_the_install_steps(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ffcv", None)
    monkeypatch.delitem(sys.modules, "sharding.packs.ffcv_adapter", raising=False)
    with pytest.raises(InputError, match=r"install-ffcv.sh .* --conda +\(no root"):
        pack(str(tiny), tmp_path / "out", Packing("ffcv"))
    assert not (tmp_path / "out").exists()


def test_the_command_reports_progress_and_what_it_changed(tmp_path):
    put(class_folders(tmp_path / "set") / "val/n01440764/empty.jpg", b"")
    (app := typer.Typer()).command()(launchers.commands.pack.pack)
    arguments = [str(tmp_path / "set"), "--out", str(tmp_path / "[out]"), "--max-side", "32", "--skip-bad", "--format"]
    assert "Did you mean webdataset?" in str(CliRunner().invoke(app, [*arguments, "webdatset"]).exception)
    result = CliRunner().invoke(app, [*arguments, "webdataset"])
    assert result.exit_code == 0
    for line in (
        "Decoding: 33 of 33",
        "24 training and 8 test images of 4 classes",
        "at most 32 pixels",
        "left out: 1",
    ):
        assert line in result.output


@pytest.mark.system
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 75), (signal.SIGINT, 75), (signal.SIGKILL, -9)])
def test_a_signal_stops_the_command_and_the_same_command_finishes(number, status, photos, packed, tmp_path):
    program = "import typer, launchers.commands.pack, sharding.packs.conversion as c; "
    program += "c.IMAGES_PER_PART = 4; typer.run(launchers.commands.pack.pack)"
    options = ["--format", "webdataset", "--max-side", "256", "--workers", "1", "--out", str(tmp_path)]
    command, root = [sys.executable, "-c", program, str(photos), *options], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root) as process:
        while process.poll() is None and not list(tmp_path.glob(".unfinished/*.npz")):
            time.sleep(0.005)
        process.send_signal(number)
    assert process.returncode == status and not (tmp_path / "manifest.json").exists()
    subprocess.run(command, cwd=root, check=True)
    assert contents(tmp_path) == contents(packed(photos, "webdataset", 256))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("damage", ["flipped", "cut", "missing", "index"])
def test_packing_again_verifies_and_repairs(kind, damage, tiny, packed, tmp_path):
    whole = shutil.copytree(packed(tiny, kind, 32), tmp_path / "pack")
    file = whole / ("index.npz" if damage == "index" else {"ffcv": "images.beton"}.get(kind, "train-000002.tar"))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data[:100] if damage == "cut" else data)
    if damage == "missing":
        file.unlink()
    (app := typer.Typer()).command()(launchers.commands.pack.pack)
    assert f"do not match their checksums: {file.name}." in str(CliRunner().invoke(app, [str(whole)]).exception)
    again = [str(tiny), "--format", kind, "--max-side", "32", "--out", str(whole)]
    for arguments in (again, [str(whole)]):
        assert "Every file now matches its checksum" in CliRunner().invoke(app, arguments).output
        assert contents(whole) == contents(packed(tiny, kind, 32))
