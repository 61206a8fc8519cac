"""The package as users get it, away from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import TINY, cil, free_port, words

ROOT = Path(__file__).parents[2]


@pytest.mark.system
def test_a_wheel_built_from_git_runs_the_demo(tmp_path):
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, f"git+{ROOT.as_uri()}"], check=True)
    [wheel] = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", wheel], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    (tmp_path / "configs").mkdir()  # a user's own package of that name must not get in the way
    (tmp_path / "configs" / "__init__.py").touch()

    where = [sys.executable, "-c", "import harness; print(harness.__file__)"]
    assert str(tmp_path / "site") in subprocess.check_output(where, cwd=tmp_path, env=environment, text=True)
    subprocess.run([tmp_path / "site" / "bin" / "cil", "demo", *words(TINY)], cwd=tmp_path, env=environment, check=True)
    assert json.loads((tmp_path / "runs" / "demo" / "results.json").read_text())["status"] == "complete"
    assert (tmp_path / "runs" / "demo" / "report.html").exists()


@pytest.mark.system
def test_torchrun_trains_on_real_cifar100(real_data, tmp_path):
    settings = [f"data.path={real_data / 'cifar100'}", *words(TINY), "protocol.classes=8", "train.epochs=1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", "-m", "launchers", "run", "cifar100-mini", *settings]
    output = subprocess.check_output([*command, "--out", tmp_path], cwd=ROOT, text=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["world_size"], results["class_names"][:2]) == (2, ["television", "apple"])
    assert output.count("Results are in") == 1


def test_list_names_the_presets_and_methods():
    assert {"cifar100-b0-10", "imagenet1000-b0-10", "der-contrastive", "dytox"} <= set(cil("list").stdout.split())
