"""Refused input: exit 2, one message with the remedy, and nothing overwritten."""

import json
import os
import shutil

import pytest
from PIL import Image

import harness
from harness.storage.folder import read_metrics
from sharding.files import lock
from tests.support import TINY, Ranks, cil, on_ranks, run_tiny, start_tiny, wait_until, words


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("demo train.epoch=3", "Did you mean train.epochs?"),
        ("demo lr=0.1", "Did you mean train.lr?"),
        ("demo method.lamda1=1", "Did you mean method.lambda1?"),
        ("demo method=der-contrastiv", "Did you mean der-contrastive?"),
        ("cifar100-b0-1", "Did you mean cifar100-b0-10?"),
        ("missing.yaml", "Cannot read missing.yaml"),
        ("demo epochs", "Expected key=value"),
        ("demo train.lr=-1", "train.lr=-1 is not possible"),
        ("demo train.lr=nan", "train.lr=nan is not possible"),
        ("demo train.epochs=true", "train.epochs=true is not possible"),
        ("demo engine.zero_stage=3", "engine.zero_stage=3 is not possible"),
        ("demo protocol.tasks=[3,3]", "protocol.classes=6"),
        ("demo protocol.base=11", "larger than all 10 classes"),
        ("demo protocol.memory=5", "at least 10"),
        ("demo protocol.order=[0,0]", "each class only once"),
        ("demo protocol.order=der-1", "orders 100 classes"),
        ("demo data.image_size=4", "Use at least 8"),
        ("demo method=dytox data.image_size=30", "not a multiple of method.patch"),
        ("demo method.view_bank=1", "two distinct views"),
        ("demo data.validation_per_class=400", "nothing to train on"),
        ("cifar100-mini", "Add data.path"),
        ("cifar100-mini data.path=demo", "has 100 classes, but data.path has 10"),
        ("custom data.path=no/such/folder", "no/such/folder"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, arguments, message):
    done = cil("run", *arguments.split(), "--out", tmp_path / "run")
    assert done.returncode == 2
    assert message in done.stderr
    assert done.stderr.count("error:") == 1
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "run").exists()


def test_an_empty_dataset_is_refused(tmp_path):
    for split in ("train", "val"):
        (tmp_path / "data" / split).mkdir(parents=True)
    done = cil("run", "custom", f"data.path={tmp_path / 'data'}", "--out", tmp_path / "run")
    assert (done.returncode, "train" in done.stderr) == (2, True)


def test_another_experiment_is_refused_with_the_difference(tiny_run):
    before = contents(tiny_run)
    done = cil("demo", "--out", tiny_run, *words(TINY), "method.lambda1=0.5")
    assert done.returncode == 2
    assert "method.lambda1: 0.9 -> 0.5" in done.stderr
    assert contents(tiny_run) == before


@pytest.mark.parametrize("name", ["config.yaml", "results.json"])
def test_someone_elses_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("seed: 3\n")
    assert cil("demo", "--out", tmp_path, *words(TINY)).returncode == 2
    assert contents(tmp_path) == {tmp_path / name: b"seed: 3\n"}


def test_a_finished_run_only_prints_its_results(tiny_run):
    before = contents(tiny_run)
    done = cil("run", tiny_run / "config.yaml", "engine.zero_stage=1", "train.log_every=5", "--out", tiny_run)
    assert done.returncode == 0
    assert f"{json.loads(before[tiny_run / 'results.json'])['avg']:.2f}" in done.stdout
    assert contents(tiny_run) == before


def test_data_may_move_but_not_change(tmp_path):
    for index, name in enumerate(
        f"{split}/{kind}/{n}.png" for split in ("train", "test") for kind in "abcd" for n in "01"
    ):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 24), (index * 15, 0, 0)).save(tmp_path / "data" / name)
    settings = {"model.width": 2, "train.epochs": 1, "engine.device": "cpu"}

    def run(folder):
        return on_ranks(1, harness.run, "custom", tmp_path / "run", settings | {"data.path": tmp_path / folder})[0]

    assert run("data")["classes_per_task"] == [2, 2]
    next((tmp_path / "run" / "checkpoints").glob("*task1*")).unlink()
    (tmp_path / "run" / "results.json").write_text(
        (tmp_path / "run" / "results.json").read_text().replace("complete", "running")
    )
    shutil.copytree(tmp_path / "data", tmp_path / "moved")
    Image.new("RGB", (30, 30), "blue").save(tmp_path / "data" / "train" / "a" / "0.png")
    with pytest.raises(harness.InputError, match="The data differs"):
        run("data")
    assert run("moved")["restarts"] == 1


def test_a_second_start_on_a_live_folder_is_refused_and_a_dead_one_never_blocks(tmp_path):
    long = {"train.epochs": 5000}
    first = start_tiny(tmp_path, long)
    try:
        wait_until(lambda: read_metrics(tmp_path))
        with pytest.raises(harness.InputError, match=f"in use by process {first.processes[0].pid}"):
            run_tiny(tmp_path, long)
    finally:
        first.kill()
    assert list(tmp_path.glob(".lock.*"))
    lock.FolderLock(tmp_path).release()
    assert not list(tmp_path.glob(".lock.*"))


def test_of_many_starts_at_once_one_wins(tmp_path):
    def contend():
        (tmp_path / f"ready{os.getpid()}").touch()
        wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 4)
        try:
            return lock.FolderLock(tmp_path) is not None
        except harness.InputError:
            return False
        finally:
            (tmp_path / f"done{os.getpid()}").touch()
            wait_until(lambda: len(list(tmp_path.glob("done*"))) == 4)

    assert sorted(Ranks(4, contend).results()) == [False, False, False, True]


def test_a_holder_on_another_node_counts_as_alive_while_its_heart_beats(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    holder = lock.FolderLock(tmp_path)
    monkeypatch.setattr(lock, "_machine", lambda: "another node")
    with pytest.raises(harness.InputError, match="in use"):
        lock.FolderLock(tmp_path)

    holder.released.set()  # as when its node loses power, or it is suspended
    holder.heart.join()
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.3)
    successor = lock.FolderLock(tmp_path)
    with pytest.raises(harness.RunError, match="taken over"):
        holder.check()
    holder.release()
    successor.check()
    successor.release()


@pytest.mark.parametrize(("ranks", "zero_stage"), [(1, 0), (2, 2)])
def test_a_non_finite_loss_stops_every_rank_and_names_its_step(tmp_path, ranks, zero_stage):
    def poisoned():
        from harness.experiment.progress import Meter
        from harness.methods.der import DER

        losses, begin, calls = DER.train_losses, Meter.begin, [None] * 3  # a start tries the losses before any step
        Meter.begin = lambda *arguments: calls.clear() or begin(*arguments)

        def with_nan(method, batch):
            calls.append(None)
            bad = len(calls) == 3 and os.environ["RANK"] == str(ranks - 1)
            return {name: value * (float("nan") if bad else 1) for name, value in losses(method, batch).items()}

        DER.train_losses = with_nan
        harness.run("demo", tmp_path, TINY | {"train.log_every": 5, "engine.zero_stage": zero_stage})

    for _, error in Ranks(ranks, poisoned).outcomes():
        assert isinstance(error, harness.RunError)
        assert "not finite at step 3 (task 1, stage train)" in str(error)
    assert not read_metrics(tmp_path)


def test_a_contrastive_loss_at_its_chance_value_gets_a_warning(tmp_path):
    settings = TINY | {"protocol.classes": 2, "train.epochs": 10}
    stuck = cil("demo", "--out", tmp_path / "stuck", *words(settings), "method.temperature=1000")
    assert stuck.stderr.count("warning: Stage train of task 1 ended with cec stuck at its chance value") == 1
    assert run_tiny(tmp_path / "fine", settings)["warnings"] == []
