"""The bundle that takes `make gpu` to a machine with no network."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MOST_BYTES = 25e6


@pytest.mark.system
def test_the_bundle_is_small_and_has_all_that_a_pytorch_image_lacks(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([sys.executable, tmp_path / "scripts/gather_wheels.py"], check=True)
    wheels = list((tmp_path / "wheels").glob("*.whl"))
    names = {wheel.name.partition("-")[0].lower() for wheel in wheels}
    assert names >= {"deepspeed", "hjson", "timm", "pydantic_core", "webdataset", "braceexpand", "pytest_xdist"}
    assert not [name for name in names if name.startswith(("torch", "nvidia", "triton", "numpy"))]
    assert sum(wheel.stat().st_size for wheel in wheels) < MOST_BYTES
