"""Home folders that refuse `flock`, and caches that cannot be written, stop nothing."""

import errno
import fcntl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sharding import open_dataset
from sharding.files import lock
from sharding.files.notes import remembered
from sharding.packs.packing import Packing, pack
from tests.data.material import FORMATS, everything, put, tar_of
from tests.support import TINY, assert_same_run, cil, words


def plain_shards(tiny, folder):
    for split in ("train", "val"):
        members = []
        for label, of_class in enumerate(sorted((tiny / split).iterdir())):
            for file in sorted(of_class.iterdir()):
                members += [(f"{file.stem}.cls", b"%d" % label), (f"{file.stem}.jpg", file.read_bytes())]
        put(folder / f"{split}.tar", tar_of(members))
    return folder


@pytest.mark.parametrize("number", [524, errno.ENOLCK])
def test_data_is_indexed_checked_packed_and_copied_where_flock_is_refused(number, tiny, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(number, "this file system has no locks")

    for name in ("flock", "lockf"):
        monkeypatch.setattr(fcntl, name, refuse)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    shards = str(plain_shards(tiny, tmp_path / "shards"))
    open_dataset(shards).check("train", np.arange(24))
    pack(shards, tmp_path / "pack", Packing("webdataset"))
    with_cache = open_dataset(str(tmp_path / "pack"))
    assert everything(with_cache, cache_dir=tmp_path / "node").equal(everything(open_dataset(str(tiny))))
    notes = [path.parent.name for path in (tmp_path / "home").rglob("*") if path.is_file()]
    assert {name.partition("-")[0] for name in notes} == {"decoded", "indexes", "levels"}


def test_a_run_whose_caches_cannot_be_written_warns_and_gives_the_same_result(tiny, tmp_path, monkeypatch):
    settings = TINY | {"protocol.classes": 4, "data.train_per_class": 6, "data.test_per_class": 2, "train.epochs": 1}
    settings |= {"data.path": plain_shards(tiny, tmp_path / "shards"), "protocol.memory": 4, "augment.crop": "random"}
    settings |= {"protocol.order": "natural", "augment.test_crop": "squash"}
    usual = cil("demo", *words(settings), "--out", tmp_path / "usual")

    blocked = put(tmp_path / "a-file", b"") / "cache"  # unwritable for root too
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocked))
    done = cil("demo", *words(settings), f"data.cache_dir={blocked}", "--out", tmp_path / "run")
    assert (usual.returncode, done.returncode) == (0, 0), done.stderr
    assert done.stderr.count(f"warning: Cannot write in {blocked}") == 1
    assert done.stderr.count(f"warning: Cannot keep copies of the data in {blocked}") == 1
    assert_same_run(tmp_path / "run", tmp_path / "usual")


@pytest.mark.parametrize("kind", FORMATS)
def test_remote_data_is_copied_to_the_temporary_folder_if_its_cache_is_unwritable(
    kind, tiny, packed, serve, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    dataset, blocked = open_dataset(serve(packed(tiny, kind)).url), put(tmp_path / "a-file", b"")
    assert everything(dataset, cache_dir=blocked).equal(everything(open_dataset(str(packed(tiny, kind)))))
    assert list(tmp_path.glob("cil-cache-*/entries/*"))


def test_work_that_many_ask_for_at_once_is_done_once():
    calls, together = [], threading.Barrier(4)

    def work():
        calls.append(time.sleep(0.1))
        return b"found"

    def ask(_):
        together.wait()
        return remembered("topic", "key", work)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == [b"found"] * 4
    assert len(calls) == 1


def test_a_rival_that_takes_the_number_of_a_holder_that_just_let_go_keeps_the_lock(tmp_path, monkeypatch):
    first, rivals, look = lock.FolderLock(tmp_path), [], lock._dead_holder

    def look_while_it_changes_hands(path, patience):
        first.release()
        left = look(path, patience)
        rivals.append(lock.FolderLock(tmp_path))
        return left

    monkeypatch.setattr(lock, "_dead_holder", look_while_it_changes_hands)
    with pytest.raises(lock.Busy):
        lock.FolderLock(tmp_path)
    with rivals[0] as rival:
        rival.check()
