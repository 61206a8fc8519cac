"""The second promise: what the release stored opens whole, and its commands continue it or reuse it.

Every expected value comes from the release's own processes.
"""

import csv
import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.promises import probes
from tests.support import cil

pytestmark = pytest.mark.system

# The release must understand these, so they do not follow `tests.support.TINY`.
SIZE = ["data.train_per_class=11", "data.test_per_class=20", "model.width=4", "engine.device=cpu"]
SIZE += ["train.epochs=2", "train.batch_size=8", "train.lr=0.02", "train.log_every=1"]
THREE_TASKS = [*SIZE, "protocol.classes=6", "protocol.memory=18"]
TWO_TASKS = [*SIZE, "protocol.classes=4", "protocol.memory=12"]
AS_RELEASED = ["train.min_steps=0", "train.frozen_precision=same", "train.classifier_views=0"]  # for a new run
DER_AS_RELEASED = [*AS_RELEASED, "method.delta=5"]
OF_THE_START = {"seconds", "cpu_seconds", "restarts", "code_hash", "versions", "hardware"}


def today(*arguments):
    done = cil(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def record_of(folder):
    """The files that training would touch, with their times and contents."""
    names = ("config.yaml", "results.json", "metrics.jsonl", "*.safetensors", "*.tar", "*.beton", "manifest.json")
    files = [file for name in names for file in folder.rglob(name)]
    assert files
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in files}


def limited_to(old, new):
    """`new` without the keys that were added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: limited_to(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [limited_to(*pair) for pair in zip(old, new, strict=True)]
    return new


def assert_same(folder, release, reference):
    """Today's reading of `folder` is bit for bit the release's reading of `reference`."""
    old, new = release.call(probes.outcome, reference), probes.outcome(folder)
    assert old["results"]["status"] == "complete" and old["results"].keys() <= new["results"].keys()
    torch.testing.assert_close(new.pop("models"), old.pop("models"), rtol=0, atol=0)
    old["results"] = {key: value for key, value in old["results"].items() if key not in OF_THE_START}
    assert limited_to(old, new) == old


def assert_reused(folder, *command):
    before = record_of(folder)
    output = today(*command)
    assert record_of(folder) == before
    return output


@pytest.fixture(scope="module")
def finished(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    release.cil("demo", *THREE_TASKS, "--out", folder)
    return folder


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Class folders of noisy JPEGs, each class with a colour of its own."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for name in ("ant", "bee", "cat", "dog"):
        colour = random.integers(0, 128, 3)
        for split in ("train", "val"):
            (folder / split / name).mkdir(parents=True)
            for number in range(6):
                pixels = colour + random.integers(0, 128, (72, 80, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(folder / split / name / f"{number}.jpg")
    return folder


def test_a_finished_run_is_reused_and_another_experiment_is_refused(finished):
    for command in (["demo", *THREE_TASKS], ["run", finished / "config.yaml"]):
        assert f"{results_of(finished)['avg']:.2f}" in assert_reused(finished, *command, "--out", finished)
    before = record_of(finished)
    refused = cil("demo", *THREE_TASKS, "seed=5", "--out", finished)
    assert refused.returncode == 2 and "seed" in refused.stderr and record_of(finished) == before
    assert "complete" in today("status", finished)


def test_a_stored_config_gives_the_same_run_again(release, finished, tmp_path):
    today("run", finished / "config.yaml", "--out", tmp_path)
    assert_same(tmp_path, release, finished)
    assert results_of(tmp_path)["code_hash"] != results_of(finished)["code_hash"]


def test_a_finished_run_predicts_and_exports_the_same(release, finished, photos, tmp_path):
    command = ["predict", finished, *sorted(photos.glob("val/*/0.jpg")), "--top", 3, "--task", 1]
    assert today(*command) == release.cil(*command)

    release.cil("export", finished, "--out", tmp_path / "old.pt2")
    today("export", finished, "--out", tmp_path / "new.pt2")
    images = torch.randn(5, 3, 28, 28, generator=torch.Generator().manual_seed(0))
    old, new = (torch.export.load(tmp_path / f"{side}.pt2").module()(images) for side in ("old", "new"))
    torch.testing.assert_close(new, old)
    old, new = (json.loads((tmp_path / f"{side}.pt2.json").read_text()) for side in ("old", "new"))
    assert limited_to(old, new) == old


def test_a_finished_run_gets_the_same_analysis_and_a_stored_one_reaches_the_page(release, finished, tmp_path):
    old, new = (shutil.copytree(finished, tmp_path / side) for side in ("old", "new"))
    release.cil("analyze", old, "--epochs=1")
    today("analyze", new, "--epochs=1")
    expected, found = (json.loads((folder / "analysis.json").read_text()) for folder in (old, new))
    assert limited_to(expected, found) == expected
    today("report", old, "--out", tmp_path / "page.html")
    assert "t-SNE" in (tmp_path / "page.html").read_text() and "t-SNE" not in (finished / "report.html").read_text()


@pytest.mark.parametrize("stage", ["train", "balance"])
def test_a_run_that_was_stopped_inside_a_stage_ends_as_if_it_never_was(release, finished, tmp_path, stage):
    log = release.call(probes.outcome, finished)["log"]
    steps = [line["step"] for line in log if (line["task"], line["stage"]) == (1, stage)]
    command = ["demo", *THREE_TASKS, "--out", tmp_path]
    assert steps[0] < release.call(probes.stop_after, steps[1], command) < steps[-1]
    assert "stopped" in today("status", tmp_path)
    earlier = (tmp_path / "metrics.jsonl").read_text()

    today(*command)
    assert_same(tmp_path, release, finished)
    assert len(earlier.splitlines()) == steps[1]
    assert (tmp_path / "metrics.jsonl").read_text().startswith(earlier)  # with its timings, so it was not trained again


def test_the_second_releases_work_goes_on_without_int8_or_fixed_views(second_release, tmp_path):
    release, keys = second_release, [*THREE_TASKS, "train.min_steps=9", "stages.balance.epochs=5"]
    (tmp_path / "study.yaml").write_text("presets: [demo]\nrows:\n  Ours: {method: der-contrastive}\n")
    sweep = ["sweep", tmp_path / "study.yaml", *keys, "--out", tmp_path / "sweep"]
    release.cil(*sweep)
    [whole] = [file.parent for file in tmp_path.glob("sweep/*/results.json")]
    assert_reused(tmp_path / "sweep", *sweep)
    assert "| Ours |" in today("report", tmp_path / "sweep", "--study", "study", "--print", "summary")

    command = ["demo", *keys, "wandb.group=study", "--out", tmp_path / "stopped"]
    assert release.call(probes.stop_after, 9, command) == 9
    today(*command)
    assert_same(tmp_path / "stopped", release, whole)
    assert_reused(tmp_path / "stopped", *command, "train.frozen_precision=same", "train.classifier_views=0")
    assert "train.frozen_precision: same -> int8" in cil(*command, "train.frozen_precision=int8").stderr

    today("demo", *keys, "--from", whole, "--out", tmp_path / "built")
    built = results_of(tmp_path / "built")
    assert (built["reused_steps"], built["frozen_precision"]) == (results_of(whole)["steps"], "same")


def test_a_releases_wa_keeps_its_label_and_goes_on_as_it_began(second_release, tmp_path):
    (tmp_path / "study.yaml").write_text("presets: [demo]\nrows:\n  Aligned: {method: wa}\n")
    keys = [*TWO_TASKS, "stages.first.epochs=2"]
    sweep = ["sweep", tmp_path / "study.yaml", *keys, "--out", tmp_path / "sweep"]
    second_release.cil(*sweep)
    [whole] = [file.parent for file in tmp_path.glob("sweep/*/results.json")]
    assert "| Aligned |" in today("report", tmp_path / "sweep", "--study", "study", "--print", "summary")
    assert_reused(tmp_path / "sweep", *sweep)

    command = ["demo", "method=wa", *keys, "--out", tmp_path / "stopped"]
    assert second_release.call(probes.stop_after, 8, command) == 8
    today(*command)
    old, new = second_release.call(probes.outcome, whole), probes.outcome(tmp_path / "stopped")
    torch.testing.assert_close(new["models"], old["models"], rtol=0, atol=0)
    assert_reused(tmp_path / "stopped", *command)


def test_a_finished_run_of_every_method_opens_and_is_reused(release, tmp_path):
    for method in release.call(probes.shipped, "methods"):
        [keys] = release.call(probes.settings, [("demo", {"method": method})])
        short = [f"{key}=1" for key in keys if key.startswith("stages.") and key.endswith(".epochs")]
        size = [*TWO_TASKS, "data.train_per_class=6", "data.test_per_class=4", "train.epochs=1", "train.lr=0.002"]
        command = ["demo", f"method={method}", *size, *short, "--out", tmp_path / method]
        release.call(probes.run_without_page, command)
        assert_same(tmp_path / method, release, tmp_path / method)
        (tmp_path / method / "report.html").touch()  # drawing twenty pages would double this test's time
        assert_reused(tmp_path / method, *command)


@pytest.mark.parametrize(
    "words",
    [
        ["method={}/centre_loss.py:CentreLoss", "method.centre_weight=0.1"],
        ["method={}/anchored.py:Anchored", "model.backbone={}/anchored.py:small_net"],
    ],
    ids=["centre_loss", "anchored"],
)
def test_the_releases_examples_train_as_they_did(release, tmp_path, words):
    command = ["demo", *TWO_TASKS, *(word.format(release.root / "examples") for word in words)]
    release.cil(*command, "--out", tmp_path / "old")
    today(*command, *(DER_AS_RELEASED if "Centre" in words[0] else AS_RELEASED), "--out", tmp_path / "new")
    assert_same(tmp_path / "new", release, tmp_path / "old")
    assert_reused(tmp_path / "old", *command, "--out", tmp_path / "old")


def test_a_finished_sweep_is_reused_and_a_begun_one_is_continued(release, tmp_path):
    method = shutil.copy(Path(__file__).with_name("stopping.py"), tmp_path)
    (tmp_path / "sweep.yaml").write_text(
        "method: grid\nmetric: {name: avg, goal: maximize}\n"
        "parameters:\n  preset: {value: demo}\n  method.lambda1: {values: [0.5, 1.5]}\n"
    )
    whole, begun = tmp_path / "whole", tmp_path / "begun"
    command = ["sweep", tmp_path / "sweep.yaml", f"method={method}:Stopping", *TWO_TASKS, "--out"]
    release.cil(*command, whole)
    first, second = sorted(file.parent.name for file in whole.glob("*/results.json"))
    shutil.copytree(whole / first, begun / first)
    shutil.copytree(whole / first, tmp_path / "half" / first)
    (tmp_path / "stop").touch()
    release.cil(*command, begun, status=75)
    (tmp_path / "stop").unlink()
    earlier = (begun / second / "metrics.jsonl").read_text()
    assert json.loads(earlier.splitlines()[-1])["task"] == 1

    assert_reused(whole, *command, whole)
    assert_reused(begun / first, *command, begun)
    assert sorted(file.parent.name for file in begun.glob("*/results.json")) == [first, second]
    assert_same(begun / second, release, whole / second)
    assert (begun / second / "metrics.jsonl").read_text().startswith(earlier)
    today(*command, tmp_path / "half")  # a trial that had not begun gets its sweep's settings, not today's defaults
    assert_same(tmp_path / "half" / second, release, whole / second)
    # A trial is a process that the sweep starts, and it too must have run its own side's code.
    assert results_of(whole / second)["code_hash"] == release.call(probes.code_hash)
    assert results_of(begun / second)["code_hash"] != release.call(probes.code_hash)


def test_a_study_is_reused_and_reported_with_the_same_figures(release, finished, tmp_path):
    (tmp_path / "study.yaml").write_text(
        "presets: [demo]\nrows:\n  Contrastive: {method: der-contrastive}\n  Replay: {method: replay}\n"
    )
    out = tmp_path / "out"
    shutil.copytree(finished, out / "earlier")  # the first row
    command = ["sweep", tmp_path / "study.yaml", *THREE_TASKS, "--out", out]
    release.cil(*command)
    assert_reused(out, *command)

    release.cil("report", out, "--export", tmp_path / "old")
    today("report", out, "--export", tmp_path / "new")
    assert {file.name for file in (tmp_path / "old").iterdir()} <= {file.name for file in (tmp_path / "new").iterdir()}
    tables = {
        side: {
            file.name: list(csv.DictReader(file.read_text().splitlines())) for file in tmp_path.glob(f"{side}/*.csv")
        }
        for side in ("old", "new")
    }
    for row in tables["old"]["summary.csv"]:  # the changelog's step
        row["Mean parameters (M)"] = row.pop("Parameters (M)")
    assert [len(rows) for name, rows in tables["old"].items() if name == "summary.csv"] == [2]
    assert limited_to(tables["old"], tables["new"]) == tables["old"]


@pytest.mark.parametrize("kind", ["webdataset", "ffcv"])
def test_a_pack_is_reused_and_gives_the_same_run(release, photos, tmp_path, kind):
    if kind == "ffcv" and not importlib.util.find_spec("ffcv"):
        pytest.skip("needs FFCV")
    pack = ["pack", photos, "--format", kind, "--max-side", 70, "--out", tmp_path / "pack"]
    release.cil(*pack)
    assert_reused(tmp_path / "pack", *pack)

    run = ["run", "demo", f"data.path={tmp_path / 'pack'}", *TWO_TASKS, "augment.crop=random", "--out"]
    release.cil(*run, tmp_path / "old")
    today(*run, tmp_path / "new", *DER_AS_RELEASED)
    assert_same(tmp_path / "new", release, tmp_path / "old")
    assert results_of(tmp_path / "new")["dataset"]["format"] == kind
