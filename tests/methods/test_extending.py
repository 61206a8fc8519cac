"""A user's own method, from the command line. `test_contract` covers its ranks, resuming and export."""

import re
from pathlib import Path

import pytest
import torch

import harness
from harness.methods import Batch
from harness.report import figures
from harness.report.runs import find_runs
from sharding.randomness import derive
from tests.methods.test_formulas import LABELS, ROWS, ThirdTask, array, ce
from tests.support import TINY, cil, logged, on_ranks, unobserved, words

ROOT = Path(__file__).parents[2]
METHOD = f"method={ROOT}/examples/centre_loss.py:CentreLoss"


def test_the_docs_show_the_examples_as_they_are():
    for name in ("centre_loss.py", "anchored.py", "narrow.py"):
        assert (ROOT / "examples" / name).read_text() in (ROOT / "docs/guides/own-method.md").read_text()


def test_dark_replay_compares_only_the_logits_that_an_exemplar_had():
    task, stored = ThirdTask(f"{ROOT}/examples/dark_replay.py:DarkReplay"), torch.randn(6, 4)
    known = torch.tensor([[1.0, 1, label > 1, label > 1] for label in LABELS])
    values = {"logits": stored * known, "known": known}
    batch = Batch(task.images, 1, 4, [LABELS], derive(0, ROWS), 0, stored_with=lambda name, ids: values[name])
    logits, old = task.of(task.model), LABELS < 4
    errors = [((logits[row, :n] - array(stored)[row, :n]) ** 2).mean() for row, n in [(0, 2), (2, 4), (5, 2)]]
    expected = {"ce": ce(logits[~old], LABELS[~old]), "replay": ce(logits[old], LABELS[old]), "logits": sum(errors) / 3}
    assert {name: loss.item() for name, loss in task.method.losses(batch).items()} == pytest.approx(expected, rel=1e-5)


@pytest.mark.system
def test_its_key_can_be_swept_and_weighs_its_loss(tmp_path):
    (tmp_path / "sweep.yaml").write_text(
        "method: grid\nparameters:\n  preset: {value: demo}\n  method.centre_weight: {values: [0.25, 2]}\n"
    )
    done = cil("sweep", tmp_path / "sweep.yaml", METHOD, *words(TINY), "protocol.classes=2", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    lines = [logged(log.parent)[0] for log in (tmp_path / "out").glob("*/metrics.jsonl")]
    weights = [(line["loss"] - line["ce"] - 0.9 * line["cec"]) / line["centre"] for line in lines]
    assert sorted(weights) == pytest.approx([0.25, 2], abs=1e-4)


def test_a_logged_value_is_no_loss_whatever_its_name(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from harness.methods.replay import Replay\n"
        "class Mine(Replay):\n"
        "    def losses(self, batch):\n"
        "        batch.logged |= {name: batch.images.new_tensor(7) for name in ('ce', 'step', 'spread')}\n"
        "        return super().losses(batch)\n"
    )
    settings = TINY | {"method": f"{tmp_path}/mine.py:Mine", "protocol.classes": 2}
    on_ranks(1, unobserved, harness.run, "demo", tmp_path / "run", settings)
    line = logged(tmp_path / "run")[0]
    assert (line["logged/ce"], line["logged/spread"], line["step"], line["ce"]) == (7, 7, 1, line["loss"])
    [chart] = figures.losses(*find_runs([tmp_path / "run"]))
    assert [series.label for series in chart.series] == ["weighted total", "ce"]


def test_an_edit_to_its_file_is_refused_when_the_run_is_started_again(tmp_path):
    file, out = tmp_path / "mine.py", tmp_path / "out"
    file.write_text((ROOT / "examples" / "centre_loss.py").read_text())
    settings = [f"method={file}:CentreLoss", *words(TINY), "protocol.classes=2"]
    run = ["demo", *settings, "--out", out / "run"]
    assert [(done.returncode, "has changed" in done.stderr) for done in (cil(*run), cil(*run))] == [(0, False)] * 2

    file.write_text(file.read_text().replace(".square()", ".abs()"))
    done = cil(*run)
    assert (done.returncode, "mine.py has changed since" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("method.centre_wieght=1", "Did you mean method.centre_weight?"),
        ("method=nowhere.py:Mine", "nowhere.py does not exist"),
        ("method=json:loads", "is not a method"),
        ("method=json:Mine", "defines no Mine"),
        ("model.backbone=resnet19", "Did you mean resnet18?"),
    ],
)
def test_mistakes_are_named(word, message):
    done = cil("demo", "--dry-run", METHOD, word)
    assert (done.returncode, message in done.stderr) == (2, True)


def test_no_method_has_rank_device_or_checkpoint_code():
    forbidden = re.compile(
        r"torch\.distributed|collectives|deepspeed|\.cuda|\.cpu\(|\.to\(|\.backward\(|torch\.save|torch\.optim"
    )
    interface = {"base.py", "batch.py", "lifecycle.py", "phases.py"}
    methods = [path for path in (ROOT / "harness" / "methods").glob("*.py") if path.name not in interface]
    assert len(methods) > 10
    assert [path.name for path in methods if forbidden.search(path.read_text())] == []
