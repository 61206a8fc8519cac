"""Every command in the README and in docs/guides/ is run, at a tiny size. A new guide is covered with no further code.

To make a guide runnable:

- Its blocks run from top to bottom in a fresh copy of the checkout, so a page must itself make the runs that it uses.
- Mark each block `sh`, `python` or `text`. A `text` block is not run. A block whose first line is a comment such as
  `# my.yaml` or `# mine.py` is saved under that name. Each `python` block is a program of its own.
- Write one plain command on each line, without pipes or `&&`. Use relative paths, `$SCRATCH` or `$TMPDIR`.
- These exist already: `data/cifar100`, `data/imagenet`, `my-images` (with the classes in `ANIMALS`), `photo.jpg`,
  `survey/labels.csv`, `scans` (12-bit) and PyCIL's `exps/der.json`. Add any other input to the fixture `inputs`.
- `tiny.py` adds settings to each `cil` command and to `harness.run`, so that every run has three tasks of two classes,
  28-pixel images and at most two ranks, and a sweep has one trial. A new `cil` command needs an entry there.
- Any other program needs a method in `reader.py`. SLURM is real and local, and W&B's client talks to a local server.
"""

import json
import os
import shlex
import shutil
import sys
from contextlib import ExitStack
from multiprocessing import forkserver

import numpy as np
import pytest
from PIL import Image

from tests.data.material import put
from tests.docs import tiny
from tests.docs.pages import GUIDES, ROOT, blocks, name
from tests.docs.reader import Reader, run
from tests.sweeps.conftest import server as server

ANIMALS = ("ant", "bee", "cat", "dog", "eel", "fox")


def class_folders(folder, classes, train, random, deep=False):
    """No image is a copy of another."""
    for class_name in classes:
        for split, count in (("train", train), ("val", 1)):
            (folder / split / class_name).mkdir(parents=True)
            for number in range(count):
                shape, end, kind = ((32, 32), 4096, np.uint16) if deep else ((32, 32, 3), 256, np.uint8)
                file = folder / split / class_name / f"{number}.{'png' if deep else 'jpg'}"
                Image.fromarray(random.integers(0, end, shape, dtype=kind)).save(file)


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """Stand-ins for the datasets, with the real numbers of classes."""
    folder, random = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    class_folders(folder / "data/cifar100", [f"class{label:02d}" for label in range(100)], 53, random)
    class_folders(folder / "data/imagenet", [f"n{label:08d}" for label in range(1000)], 2, random)
    class_folders(folder / "my-images", ANIMALS, 8, random)
    class_folders(folder / "scans", ANIMALS, 3, random, deep=True)
    shutil.copy(folder / "my-images/val/ant/0.jpg", folder / "photo.jpg")

    rows = [(file.relative_to(folder), file.parent.name, file.parts[-3]) for file in folder.glob("my-images/*/*/*")]
    table = "".join(f"../{file};{species};meadow;{split}\n" for file, species, split in rows)
    put(folder / "survey/labels.csv", f"file;species;site;split\n{table}".encode())
    settings = {"model_name": "der", "dataset": "cifar100", "convnet_type": "resnet32", "seed": [1993], "shuffle": True}
    put(
        folder / "exps/der.json", json.dumps(settings | {"init_cls": 10, "increment": 10, "memory_size": 2000}).encode()
    )
    return folder


@pytest.fixture
def reader(tmp_path, monkeypatch, server):
    forkserver.ensure_running()  # or it would import the copy below, for all later tests too
    checkout = tmp_path / "checkout"
    for file in run("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / file).is_file():
            (checkout / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / file, checkout / file)
    run(sys.executable, "-m", "venv", "--without-pip", checkout / ".venv")

    programs = {"cil": f'exec {shlex.join([sys.executable, "-P", tiny.__file__])} "$@"', "module": "true"}
    for program, line in programs.items():  # `module` is a site's, for the setup lines of a job
        (checkout / ".venv/bin" / program).write_text(f"#!/bin/sh\n{line}\n")
        (checkout / ".venv/bin" / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(checkout / ".venv/bin"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for variable in ("SCRATCH", "TMPDIR", "XDG_CACHE_HOME"):
        (checkout / variable.lower()).mkdir()
        monkeypatch.setenv(variable, str(checkout / variable.lower()))
    monkeypatch.chdir(checkout)
    with ExitStack() as stack:
        yield Reader(monkeypatch, stack, server)


@pytest.mark.system
@pytest.mark.hub
@pytest.mark.parametrize("page", GUIDES, ids=name)
def test_every_command_of_the_page_runs(page, reader, inputs, tmp_path):
    (tmp_path / "checkout/data").mkdir()
    for source in [*inputs.glob("data/*"), *(path for path in inputs.iterdir() if path.name != "data")]:
        (tmp_path / "checkout" / source.relative_to(inputs)).symlink_to(source)
    for language, text in blocks(page):
        reader.follow(language, text)


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("sh", "frobnicate runs/a", "does not know how to run frobnicate"),
        ("sh", "cil frobnicate", "does not know how to make `cil frobnicate` tiny"),
        ("sh", "cil list | head", "one plain command"),
        ("sh", "cil list --no-such-flag", "No such option"),
        ("console", "cil list", "is not sh, python, text or a named file"),
    ],
)
def test_a_command_that_cannot_be_run_is_a_failure(reader, language, text, complaint):
    with pytest.raises(AssertionError, match=complaint):
        reader.follow(language, text)
