"""A sweep's trials start from one another."""

import signal
from contextlib import suppress

import psutil
import pytest

from harness.benchmark.data import StandIn, configured_dataset
from harness.config import load_config
from harness.experiment.reusing import comparable
from harness.reuse.earlier import runs_under
from harness.storage.folder import read_config, read_metrics, read_results
from tests.record.support import SMALL, run
from tests.support import assert_same_run, cil, on_ranks, start_cil, wait_until, words

B50 = SMALL | {"protocol.classes": 8, "protocol.base": 4, "protocol.increment": 2, "protocol.memory_per_class": 1}
B50 |= {"protocol.memory": None, "data.validation_per_class": 0}
GRID = "method: grid\nparameters:\n  method.lambda2: {values: [0.1, 0.4, 0.7, 1.0]}\n"


@pytest.fixture
def command(tmp_path):
    (tmp_path / "grid.yaml").write_text(GRID)
    return ["sweep", str(tmp_path / "grid.yaml"), "preset=demo", *words(B50), "--out", str(tmp_path / "sweep")]


def test_a_dry_run_shows_the_saving(command):
    listed = cil(*command, "--dry-run").stdout
    assert "they reuse 18 of those steps" in listed  # three times two epochs of three steps
    assert int(listed.split("and save ")[1].split("%")[0]) >= 20


@pytest.mark.system
def test_a_sweep_reuses_its_first_task_with_the_same_results_after_a_kill(command, tmp_path):
    process = start_cil(*command)
    wait_until(lambda: len(list(tmp_path.glob("sweep/*/checkpoints"))) == 2 or not process.is_alive(), 300)
    trials = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for child in trials:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert cil(*command).returncode == 0
    trials = sorted(path.parent for path in tmp_path.glob("sweep/*/results.json"))
    first_task = sum(line["task"] == 0 for line in read_metrics(trials[0]))
    assert [read_results(trial)["reused_steps"] for trial in trials] == [0, *[first_task] * 3]
    for trial in trials[1:]:
        on_ranks(1, run, tmp_path / trial.name, {"method.lambda2": read_config(trial).method.lambda2}, base=B50)
        assert_same_run(trial, tmp_path / trial.name)
        assert read_results(trial)["seconds"]["train"] > 0


def test_a_trial_starts_only_from_a_run_with_the_same_machinery_data_and_code(originals):
    runs = runs_under(originals)
    own = configured_dataset(runs[0].config)

    def names(overrides, data=own):
        return [old.folder.name for old in comparable(runs, load_config("demo", SMALL | overrides), data)]

    assert names({"method.lambda2": 0.1, "wandb.group": "other"}) == ["finished", "stopped"]
    assert names({"engine.zero_stage": 2}) == names({}, StandIn(10, 100, 100)) == []
    runs[0].results["code_hash"] = "earlier"
    assert names({}) == ["stopped"]


def test_the_run_that_has_got_furthest_is_chosen(originals, tmp_path):
    [results] = on_ranks(1, run, tmp_path / "new", {"protocol.classes": 8}, originals)
    assert results["reused_from"] == str(originals / "finished")
    assert results["reused_steps"] == read_results(originals / "finished")["steps"]
