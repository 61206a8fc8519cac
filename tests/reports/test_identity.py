"""Runs that are different experiments get rows of their own, which say what differs."""

import yaml

from harness.config.pretrained import own_inputs
from harness.config.schema import Model
from tests.reports.material import invent_run, parts, printed
from tests.support import cil

MINE = "from harness.methods.replay import Replay\nclass Mine(Replay):\n    pass\n"
OTHER_DATA = {"dataset": {"fingerprint": "abc", "content": "0ther"}}
OWN_DATA = {"dataset": {"fingerprint": "abc", "content": "f1rst"}}


def rows(folder, table="summary", **options):
    return {row[0]: row[1:] for row in parts(folder, metrics=["last"], **options)[table].texts()}


def run_of_mine(folder, accuracy, code, file, overrides=None):
    file.parent.mkdir(exist_ok=True)
    file.write_text(MINE)
    method = f"{file}:Mine"
    return invent_run(folder, [accuracy], {"method": method, **(overrides or {})}, plugin_hashes={method: code})


def test_versions_of_a_users_code_are_never_averaged_or_dropped_as_repeats_wherever_the_file_lay(tmp_path):
    run_of_mine(tmp_path / "runs/a", 40.0, "faulty", tmp_path / "mine.py", {"seed": 1})
    run_of_mine(tmp_path / "runs/b", 60.0, "mended", tmp_path / "mine.py", {"seed": 1})
    run_of_mine(tmp_path / "runs/c", 64.0, "mended", tmp_path / "moved/mine.py", {"seed": 2})
    invent_run(tmp_path / "runs/d", [50.0], {"method": "replay", "seed": 1})
    assert rows(tmp_path / "runs") == {
        "mine.py:Mine, code=mended": ["62.00 ± 2.83", "2"],
        "replay": ["50.00", "1"],
        "mine.py:Mine, code=faulty": ["40.00", "1"],
    }
    paired = rows(tmp_path / "runs", "differences", reference="replay")
    assert {name[-6:]: row[0] for name, row in paired.items()} == {"mended": "+10.00", "faulty": "-10.00"}


def test_other_code_is_named_even_if_the_settings_differ_too(tmp_path):
    run_of_mine(tmp_path / "runs/a", 40.0, "faulty", tmp_path / "mine.py", {"train.lr": 0.5})
    run_of_mine(tmp_path / "runs/b", 60.0, "mended", tmp_path / "mine.py", {"train.lr": 0.25})
    assert list(rows(tmp_path / "runs")) == [
        "mine.py:Mine, train.lr=0.25, code=mended",
        "mine.py:Mine, train.lr=0.5, code=faulty",
    ]


def test_methods_on_other_data_say_so_and_are_not_paired(tmp_path):
    invent_run(tmp_path / "a", [50.0], {"method": "der"}, **OWN_DATA)
    invent_run(tmp_path / "b", [53.0], {"method": "wa"}, **OWN_DATA)
    invent_run(tmp_path / "c", [90.0], {"method": "icarl"}, **OTHER_DATA)
    assert rows(tmp_path, "differences", reference="der") == {
        "icarl, data=0ther": ["–", "0", "other data"],
        "wa, data=f1rst": ["+3.00", "1", "too few pairs to tell"],
    }


def test_a_studys_labels_hide_no_difference_in_data(tmp_path):
    invent_run(tmp_path / "out/a", [50.0], {"method": "der"}, **OWN_DATA)
    invent_run(tmp_path / "out/b", [90.0], {"method": "wa"}, **OTHER_DATA)
    (tmp_path / "study.yaml").write_text("presets: [cifar100-mini]\nrows: {DER: {method: der}, WA: {method: wa}}")
    printed("sweep", tmp_path / "study.yaml", "--out", tmp_path / "out", "--no-check-data")
    assert list(rows(tmp_path / "out")) == ["WA (data=0ther)", "DER (data=f1rst)"]


def test_a_run_that_inherited_its_first_tasks_has_its_own_row(tmp_path):
    invent_run(tmp_path / "a", [50.0, 50.0], {"method": "der"})
    invent_run(tmp_path / "b", [70.0, 70.0], {"method": "der"}, kept_tasks=1)
    (built, figures), fresh = rows(tmp_path).items()
    assert built.startswith("der, inherited=") and figures == ["70.00", "1"] and fresh == ("der", ["50.00", "1"])


def test_other_weights_under_one_name_have_their_own_row(tmp_path):
    name = "timm/vit_base_patch16_224.augreg_in21k"
    for accuracy, sha256 in (50.0, "aaaa"), (70.0, "bbbb"):
        backbone = {"name": name, "sha256": sha256, "inputs": own_inputs(Model(backbone=name), {})}
        invent_run(tmp_path / sha256, [accuracy], {"method": "der", "model.backbone": name}, backbone=backbone)
    assert rows(tmp_path) == {"der, weights=bbbb": ["70.00", "1"], "der, weights=aaaa": ["50.00", "1"]}


def test_two_rows_never_have_one_name(tmp_path):
    for name, rate in ("a", 0.10000001), ("b", 0.10000002):
        invent_run(tmp_path / name, [50.0], {"method": "der", "train.lr": rate})
    assert set(rows(tmp_path)) == {"der, train.lr=0.10000001", "der, train.lr=0.10000002"}


def test_reports_and_status_execute_none_of_a_runs_code(tmp_path):
    file, run = tmp_path / "mine.py", tmp_path / "runs/a"
    run_of_mine(run, 40.0, "theirs", file)
    invent_run(tmp_path / "runs/b", [50.0], {"method": "replay"})
    settings = yaml.safe_load((run / "config.yaml").read_text())
    settings["model"]["backbone"], settings["train"]["optimizer"] = f"{file}:network", f"{file}:optimizer"
    (run / "config.yaml").write_text(yaml.safe_dump(settings))
    file.write_text(f"open({str(tmp_path / 'executed')!r}, 'w')\n{MINE}")
    for command in ("report", run, "--print=record"), ("report", run.parent, "--print=summary"), ("status", run.parent):
        done = cil(*command)
        assert done.returncode == 0 and not (tmp_path / "executed").exists(), done.stderr
        assert "mine.py:Mine" in done.stdout or command[0] == "status"
