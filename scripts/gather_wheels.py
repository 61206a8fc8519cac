"""Gather what a PyTorch image lacks into wheels/, so that `make gpu` works on a machine with no network.

    python scripts/gather_wheels.py [--python-version 3.12] [--large]

Run it where there is a network, and copy the checkout with that folder.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
WITH_PYTORCH = {"torch", "torchvision", "numpy", "pillow", "jinja2"}
LARGE = {"opencv-python-headless", "matplotlib", "pyarrow", "scikit-learn", "scipy"}
FOR_TESTS = ("cloudpickle", "pytest", "pytest-xdist")
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux2014_x86_64")


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower()


def pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def write_stand_in(requirement: str, folder: Path) -> Path:
    """An empty wheel of the oldest version that we allow. pip takes it for the package, whichever other needs it."""
    name, version = requirement.split(">=")
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python-version", default="3.12", help="of the GPU machine (3.12)")
    parser.add_argument("--large", action="store_true", help=f"also {', '.join(sorted(LARGE))}")
    options = parser.parse_args()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    present = WITH_PYTORCH | (set() if options.large else LARGE)
    wanted = [line for line in project["dependencies"] if name_of(line) not in present | {"wandb"}]
    wanted += [line for line in project["optional-dependencies"]["dev"] if name_of(line) in FOR_TESTS]

    with tempfile.TemporaryDirectory() as scratch:
        local, gathered = Path(scratch), Path(scratch, "wheels")
        [deepspeed] = [line for line in wanted if name_of(line) == "deepspeed"]
        pip("wheel", "--no-deps", "--wheel-dir", local, deepspeed)  # it is pure Python, but published only as source
        stand_ins = [write_stand_in(line, local) for line in project["dependencies"] if name_of(line) in present]
        target = ["--python-version", options.python_version, *(f"--platform={platform}" for platform in PLATFORMS)]
        pip("download", "--only-binary=:all:", *target, "--dest", gathered, *local.glob("*.whl"), *wanted)
        for stand_in in stand_ins:
            (gathered / stand_in.name).unlink()
        (gathered / "requirements.txt").write_text("".join(f"{line}\n" for line in wanted))
        shutil.rmtree(ROOT / "wheels", ignore_errors=True)
        wheels = Path(shutil.move(gathered, ROOT))
    files = list(wheels.glob("*.whl"))
    print(f"{len(files)} wheels, {sum(file.stat().st_size for file in files) / 1e6:.1f} MB, in {wheels}")


if __name__ == "__main__":
    main()
