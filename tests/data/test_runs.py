"""Whole experiments through each loader, on real processes."""

import os
import signal

import pytest

from benchmarks.imagenet_standin import make_standin
from harness.storage.folder import read_results
from tests.data.material import FORMATS, class_folders
from tests.support import assert_same_run, logged, on_ranks, run_tiny, start_tiny, wait_until

PHOTOGRAPHS = {
    "data.image_size": 32,
    "data.workers": 2,
    "augment.crop": "random",
    "augment.test_crop": "squash",
    "model.stem": "imagenet",
    "protocol.classes": 4,
    "protocol.order": "natural",
    "protocol.increment": 2,
    "protocol.memory": 8,
    "train.epochs": 4,
}


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("images"), train=11, val=3)


@pytest.mark.system
@pytest.mark.parametrize("kind", ["folder", *FORMATS])
def test_a_run_stopped_by_a_signal_resumes_bit_identically(kind, images, packed, tmp_path):
    settings = PHOTOGRAPHS | {"data.path": str(packed(images, kind)), "data.cache_dir": str(tmp_path / "cache")}
    run_tiny(tmp_path / "straight", settings | {"data.workers": 1, "data.cache_dir": None})
    out = tmp_path / "stopped"
    ranks = start_tiny(out, settings)
    wait_until(lambda: (out / "metrics.jsonl").exists() and any(line["task"] == 1 for line in logged(out)))
    os.kill(ranks.processes[0].pid, signal.SIGTERM)
    [(finished, _)] = ranks.outcomes()
    assert not finished and read_results(out)["status"] == "running"
    results = run_tiny(out, settings)
    assert (results["restarts"], results["dataset"]["format"]) == (1, kind)
    assert_same_run(out, tmp_path / "straight")


@pytest.mark.system
def test_a_run_over_dropping_connections_equals_the_run_on_class_folders(images, packed, serve, tmp_path):
    server = serve(packed(images, "webdataset"))
    server.drops.update({shard.name: 1 for shard in server.folder.glob("*-000002.tar")})
    run_tiny(tmp_path / "folders", PHOTOGRAPHS | {"data.path": str(images)}, ranks=2)
    run_tiny(tmp_path / "http", PHOTOGRAPHS | {"data.path": server.url, "data.cache_dir": str(tmp_path)}, ranks=2)
    assert_same_run(tmp_path / "http", tmp_path / "folders")
    shards = {name: count for name, count in server.requests.items() if name.endswith(".tar")}
    assert shards == {f"{split}-{n:06d}.tar": 1 + (n == 2) for split in ("train", "test") for n in range(4)}


def run_preset(preset, out, overrides):
    import harness

    return harness.run(preset, out, {"engine.device": "cpu", "train.epochs": 1, "train.min_steps": 0} | overrides)


@pytest.fixture(scope="session")
def standin(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("standin")
    make_standin(photos, folder, train=1, side=32)
    return folder


@pytest.mark.system
@pytest.mark.parametrize("kind", FORMATS)
def test_imagenet_1000_runs_all_ten_tasks_on_two_ranks(kind, standin, packed, tmp_path):
    settings = {"data.path": str(packed(standin, kind)), "data.image_size": 32, "model.width": 4}
    results, _ = on_ranks(2, run_preset, "imagenet1000-b0-10", tmp_path, settings)
    assert (results["status"], results["world_size"], results["dataset"]["format"]) == ("complete", 2, kind)
    assert results["test_images_per_task"] == [100] * 10 and len(results["accuracy_matrix"][-1]) == 10
