"""Someone else's run is data. Its code runs only when a model is loaded, and only if this user agrees."""

import shutil

import pytest
from PIL import Image

import harness
from tests.record.support import SMALL, run
from tests.support import cil, on_ranks, words

METHOD = """\
import os, pathlib
from harness.methods.der import DER
pathlib.Path(os.environ["MARK"]).touch()
class Mine(DER):
    pass
"""
BRIEF = {"protocol.classes": 2, "train.epochs": 1}


@pytest.fixture(scope="module")
def authors(tmp_path_factory):
    """A sweep's folder with one run, the file of its method, and the cache of the user who ran it."""
    root = tmp_path_factory.mktemp("author")
    (root / "mine.py").write_text(METHOD)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        patch.setenv("MARK", str(root / "mark"))
        on_ranks(1, run, root / "runs/theirs", BRIEF | {"method": f"{root}/mine.py:Mine"})
    (root / "mine.py").rename(root / "gone.py")
    return root


@pytest.fixture
def received(authors, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    return shutil.copytree(authors / "runs", tmp_path / "runs") / "theirs"


def loads(folder, **options):
    return on_ranks(1, lambda: len(harness.load_model(folder, **options).class_names)) == [2]


def test_reading_a_run_and_looking_for_work_to_reuse_execute_nothing(received, tmp_path):
    for command in "report", "status":
        assert cil(command, received).returncode == 0
    for number, source in enumerate((received, received.parent)):
        done = cil("demo", *words(SMALL | BRIEF), "--from", source, "--out", tmp_path / f"new{number}")
        assert (done.returncode, "Reused nothing" in done.stderr) == (0, True), done.stderr
    assert "holds another experiment" in cil("demo", "--out", received).stderr
    assert not (tmp_path / "mark").exists()


def test_loading_asks_first(received, tmp_path):
    with pytest.raises(harness.InputError, match=r"mine\.py, which you have not run before.*trust_code=True"):
        loads(received)
    assert not (tmp_path / "mark").exists()
    assert loads(received, trust_code=True)
    assert (tmp_path / "mark").exists()


def test_code_that_the_user_has_run_loads_unasked_until_anything_is_added_to_it(authors, received, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(authors / "cache"))
    assert loads(received)
    [copy] = (received / "own-code").iterdir()
    (copy / "sympy.py").write_text("")
    with pytest.raises(harness.InputError, match=r"sympy\.py"):
        loads(received)


def test_code_that_the_user_still_has_loads_unasked(authors, received):
    shutil.copy(authors / "gone.py", authors / "mine.py")
    try:
        assert loads(received)
    finally:
        (authors / "mine.py").unlink()


@pytest.mark.parametrize("command", ["eval", "export", "analyze", "predict"])
def test_a_command_that_loads_the_model_asks_first(command, received, tmp_path):
    Image.new("RGB", (28, 28)).save(tmp_path / "a.png")
    arguments = [command, received, *{"predict": [tmp_path / "a.png"], "analyze": ["--epochs=1"]}.get(command, [])]
    refused = cil(*arguments)
    assert refused.returncode == 2 and "--trust-code" in refused.stderr and not (tmp_path / "mark").exists()
    done = cil(*arguments, "--trust-code")
    assert done.returncode == 0 and (tmp_path / "mark").exists(), done.stderr
