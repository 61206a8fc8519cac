"""A user's files: their neighbours, their errors, the run's copy of them, and classes that are passed from Python."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch

import harness
from harness.config import differences, load_config
from harness.config.own_code import snapshot_name
from harness.config.stored import as_started
from harness.methods.der import DER
from harness.methods.replay import Replay
from harness.storage.folder import read_config
from launchers.slurm.submission import take_snapshot
from tests.record.support import contents, run
from tests.support import TINY, cil, logged, on_ranks, words

ONE_TASK = TINY | {"protocol.classes": 2, "train.epochs": 1, "data.test_per_class": 2}
FILES = {
    "mine.py": (
        "from harness.methods.replay import Replay\n"
        "from parts.nets import Scaled\n"
        "class Mine(Replay):\n"
        "    def network(self):\n"
        "        return Scaled(super().network().newest)\n"
        "    def measurements(self):\n"
        "        import late\n"
        "        return {'late': late.VALUE}\n"
    ),
    "parts/__init__.py": "",
    "parts/nets.py": (
        "from harness.models.expandable import ExpandableNetwork\n"
        "from .scale import SCALE\n"
        "class Scaled(ExpandableNetwork):\n"
        "    def classify(self, features):\n"
        "        return SCALE * super().classify(features)\n"
    ),
    "parts/scale.py": "SCALE = 2\n",
    "late.py": "VALUE = 7\n",
}


def project(folder, changes=None):
    for name, text in (FILES | {"unused.py": "1 / 0\n"} | (changes or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return {"method": f"{folder}/mine.py:Mine"}


def scale_of(folder):
    model, features = harness.load_model(folder), torch.ones(1, 32)
    return round((model.classify(features) / model.classifier(features))[0, 0].item())


@pytest.mark.system
def test_a_run_keeps_the_code_that_trained_it(tmp_path):
    own, first, second = project(tmp_path / "code"), tmp_path / "runs/first", tmp_path / "runs/second"
    assert on_ranks(1, run, first, own, base=ONE_TASK)[0]["measurements"] == [{"late": 7}]
    [copy] = (first / "own-code").iterdir()
    assert contents(copy) == {name: text.encode() for name, text in FILES.items()}

    project(tmp_path / "code", {"parts/scale.py": "SCALE = 3\n"})
    on_ranks(1, run, second, own, base=ONE_TASK)
    assert on_ranks(1, lambda: [scale_of(folder) for folder in (second, first, second)]) == [[3, 2, 3]]
    assert "mine.py has changed since" in cil("run", first / "config.yaml", "--out", first).stderr

    shutil.rmtree(tmp_path / "code")
    assert on_ranks(1, lambda: [scale_of(folder) for folder in (first, second, first)]) == [[2, 3, 2]]
    assert contents(copy).keys() == FILES.keys()
    before = logged(first)
    done = cil("run", first / "config.yaml", "--out", first, "--overwrite")
    assert (done.returncode, logged(first)) == (0, before), done.stderr
    assert on_ranks(1, scale_of, first) == [2]


def test_a_queued_job_gets_the_modules_beside_the_file(tmp_path):
    own = project(tmp_path / "code")
    [files] = on_ranks(1, lambda: take_snapshot(tmp_path, [load_config("demo", own)]).files)
    folder = Path("plugins", snapshot_name(tmp_path / "code/mine.py")).parent
    assert {str(name.relative_to(folder)) for name in files if name.parts[0] == "plugins"} == FILES.keys()


def test_a_folder_of_that_name_is_not_taken_over(tmp_path):
    (tmp_path / "own-code").mkdir()
    done = cil("demo", "--out", tmp_path, "--overwrite")
    assert (done.returncode, "already holds own-code" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "text", "status", "place"),
    [
        ("parts/scale.py", "\nSCALE = two\n", 2, "parts/scale.py, line 2:\n    SCALE = two"),
        ("mine.py", "\n\nclass Mine(:\n", 2, "(mine.py, line 3)"),
        ("parts/scale.py", "SCALE = None\n", 1, "nets.py, line 5:\n    return SCALE * super().classify(features)"),
    ],
    ids=["import", "syntax", "training"],
)
def test_an_error_ends_with_its_line(name, text, status, place, tmp_path):
    done = cil("demo", "--smoke", *words(ONE_TASK | project(tmp_path, {name: text})))
    assert (done.returncode, done.stderr.rstrip()[-len(place) :]) == (status, place)


SCRIPT = """\
import harness
from harness.methods.replay import Replay
class Mine(Replay):
    pass
if {condition}:
    harness.run("demo", {out!r}, {settings!r} | dict(method=Mine))
"""


def test_a_scripts_own_class_runs_and_loads_elsewhere_unless_loading_would_run_the_script(tmp_path):
    def start(condition):
        (tmp_path / "train.py").write_text(SCRIPT.format(condition=condition, out=str(out), settings=ONE_TASK))
        on_ranks(1, lambda: runpy.run_path(str(tmp_path / "train.py"), run_name="__main__") and None)

    out = tmp_path / "run"
    with pytest.raises(harness.InputError, match="run line 6 again"):
        start("True")
    assert not out.exists()
    start("__name__ == '__main__'")
    (tmp_path / "train.py").unlink()
    loaded = on_ranks(1, lambda: (read_config(out).method.name, len(harness.load_model(out).class_names)))
    assert loaded == [(f"{tmp_path}/train.py:Mine", 2)]


def test_a_class_with_no_file_runs_with_a_warning_and_an_instance_is_refused(caplog, tmp_path):
    def in_a_notebook():
        class Mine(Replay):
            def measurements(self):
                return {"mine": True}

        Mine.__module__ = "__main__"
        return run(tmp_path, {"method": Mine}, base=ONE_TASK)["measurements"], harness.load_model(tmp_path).dim

    assert on_ranks(1, in_a_notebook) == [([{"mine": True}], 32)]
    load_config("demo", {"model.backbone": lambda: torch.nn.Flatten()})
    assert "only this process can open the run" in caplog.text
    assert load_config("demo", {"method": DER}).method.name == "harness.methods.der:DER"
    with pytest.raises(harness.InputError, match="Pass its class"):
        load_config("demo", {"model.backbone": torch.nn.Flatten()})


SHORTER = """\
from harness.methods.der import DER
class Plain(DER):
    pass
class Shorter(DER):
    defaults = {"train.epochs": 17, "stages.balance.warmup": 2}
"""


def test_epochs_in_defaults_act_as_on_the_command_line_but_not_on_a_run_of_the_first_release(tmp_path):
    (tmp_path / "own.py").write_text(SHORTER)
    plain, shorter = ({"method": f"{tmp_path}/own.py:{name}"} for name in ("Plain", "Shorter"))
    config = load_config("cifar100-b0-10", shorter)
    typed = load_config("cifar100-b0-10", plain | {"train.epochs": 17, "stages.balance.warmup": 2})
    assert list(differences(config, typed)) == ["method.name"]
    assert (config.train.milestones, config.train.warmup, config.schedule("balance").epochs) == ([11, 13], 1, 3)

    usual = load_config("cifar100-b0-10", plain | {"stages.balance.warmup": 2})
    stored = usual.changed("train", epochs=17, min_steps=0).changed("method", name=shorter["method"])
    stored = stored.model_copy(update={"kept_rules": ["first-release"]})
    assert differences(stored, as_started(config, stored)) == {}
    other = load_config("cifar100-b0-10", shorter | {"train.warmup": 3})
    assert differences(stored, as_started(other, stored)) == {"train.warmup": (10, 3)}
