"""The package as users get it, away from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import TINY, cil, free_port, words

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the committed package, installed from its wheel."""
    folder, pip = tmp_path_factory.mktemp("wheel"), [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", folder, f"git+{ROOT.as_uri()}"], check=True)
    [wheel] = folder.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", folder / "site", wheel], check=True)
    return folder / "site"


@pytest.mark.system
@pytest.mark.parametrize("files", [["mine.py"], ["mine.py", "__init__.py"]], ids=["folder", "package"])
def test_the_wheel_runs_in_a_project_that_has_its_own_configs(files, site, tmp_path):
    (tmp_path / "configs").mkdir()
    for name in files:
        (tmp_path / "configs" / name).write_text("PRESET = 'demo'\n")
    # Without the site's .pth files, which would offer an editable checkout's `configs` too.
    libraries = [str(site), *(path for path in sys.path if path.endswith("-packages"))]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": os.pathsep.join(libraries)}, "text": True}
    program = (
        "import harness.config as c; from configs import mine; print(c.__file__, c.load_config(mine.PRESET).preset)"
    )
    found = subprocess.check_output([sys.executable, "-S", "-c", program], **options)
    assert found.split() == [str(site / "harness" / "config" / "__init__.py"), "demo"]

    subprocess.run([site / "bin" / "cil", "demo", *words(TINY)], check=True, **options)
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
