"""`train.min_steps`, and the warnings about stages that have learned nothing."""

import numpy as np
import pytest
import torch

import harness
from harness.benchmark.data import planned_benchmark
from harness.config import Schedule, differences, load_config
from harness.config.advice import stranded_milestones
from harness.config.files import shipped_names
from harness.config.short_stages import lengthened
from harness.experiment.forecast import forecast
from harness.methods import Batch
from harness.methods.dytox import DyTox
from harness.storage.folder import read_results
from harness.training.monitors import ChanceCheck
from tests.pretrained.material import without_hub
from tests.support import TINY, cil, words

DEFAULT_FLOOR = {key: value for key, value in TINY.items() if key != "train.min_steps"}
SHORT_STAGES = {"balance", "correct", "finetune", "fuse", "gate"}


def steps(overrides, preset="demo"):
    config = load_config(preset, overrides)
    return {(stage.task, stage.name): stage.steps for stage in forecast(config, planned_benchmark(config)).stages}


@pytest.mark.parametrize("method", shipped_names("methods"))
def test_each_short_stage_gets_the_floor_and_no_other_stage_changes(method):
    own = {"method": method} | without_hub(method)
    plain, floored = steps(TINY | own), steps(DEFAULT_FLOOR | own)
    for (task, stage), count in floored.items():
        assert 200 <= count < 210 if stage in SHORT_STAGES else count == plain[task, stage]


def test_batches_shrink_before_epochs_are_added_and_the_milestones_move():
    config, recipe = load_config("custom"), Schedule(epochs=4, batch_size=128, warmup=1, milestones=[2])

    def shape(images, stage="balance"):
        schedule = lengthened(config, stage, recipe, images)
        return schedule.epochs, schedule.batch_size, schedule.warmup, schedule.milestones

    assert shape(2000) == (4, 40, 1, [2])  # 200 steps for the same work
    assert shape(120) == (50, 30, 12.5, [25])
    assert shape(6400) == shape(120, "train") == (4, 128, 1, [2])


def test_dytoxs_tiny_rate_rises_with_the_lengthening_unless_the_user_has_set_it():
    def rate(images, **overrides):
        config = load_config("custom", {"method": "dytox", **overrides})
        return lengthened(config, "finetune", config.schedule("finetune"), images).lr

    assert [rate(images) for images in (2560, 2048, 100)] == pytest.approx([2.5e-5, 2.5e-5 * 200 / 160, 2.5e-4])
    assert rate(100, **{"train.epochs": 20}) == 5e-4
    assert rate(100, **{"stages.finetune.lr": 1e-5}) == 1e-5


def test_a_length_that_the_user_sets_wins(tmp_path):
    (tmp_path / "own.yaml").write_text("preset: demo\nmethod: mcg\nstages: {balance: {epochs: 3}}\n")
    found = steps({"data.train_per_class": 8, "protocol.memory": 40}, tmp_path / "own.yaml")
    assert found[1, "balance"] == 3 and found[1, "gate"] >= 200


@pytest.mark.parametrize("preset", ["cifar100-b0-10", "cifar100-b50-5", "imagenet100-b50-10", "cifar100-mini", "demo"])
def test_a_preset_at_full_length_keeps_its_recipe_and_a_shortened_one_gets_the_floor(preset):
    for method in ("der", "bic", "podnet", "dytox", "beef", "mcg"):
        config = load_config(preset, {"method": method})
        assert not differences(config, load_config(preset, {"method": method, "train.min_steps": 0}))
        assert load_config(preset, {"method": method, "train.epochs": 5}).train.min_steps == 200


def test_a_runs_config_keeps_its_floor_and_gives_it_to_another_method(tmp_path):
    config = load_config("custom", {"method": "der", "train.epochs": 20, "train.min_steps": 70})
    (tmp_path / "config.yaml").write_text(config.as_yaml())
    assert load_config(tmp_path / "config.yaml") == config
    other = load_config(tmp_path / "config.yaml", {"method": "bic"}).train
    assert (other.min_steps, other.short_stages) == (70, ["correct"])
    with pytest.raises(harness.InputError, match="'balanse'"):
        load_config("custom", {"train.short_stages": ["balanse"]})


def test_a_run_without_the_floor_is_not_passed_off_as_one_with_it(tiny_run):
    refused = cil("demo", *words(DEFAULT_FLOOR), "--out", tiny_run)
    assert refused.returncode == 2 and "train.min_steps" in refused.stderr


def test_milestones_that_a_stages_length_leaves_behind_are_pointed_out():
    def advice(**overrides):
        return stranded_milestones(load_config("custom", {"method": "der", **overrides}))

    [longer], [shorter] = advice(**{"stages.balance.epochs": 200}), advice(**{"stages.balance.epochs": 10})
    assert "stages.balance.milestones=[100]" in longer and "stages.balance.milestones=[5]" in shorter
    assert not advice(**{"stages.balance.epochs": 200, "stages.balance.milestones": [150]})
    assert not advice(**{"stages.balance.epochs": 35}) + advice(**{"train.epochs": 20})


def findings(labels, chance=None, **losses):
    check = ChanceCheck(np.array(labels), steps=1, method=DyTox)
    batch = Batch(torch.zeros(2), 1, 0, [np.zeros(2)], np.zeros(2), 0, chance=chance or {})
    check.record(0, batch, {name: torch.tensor(value) for name, value in losses.items()})
    return len(check.findings())


def test_chance_is_what_knowing_the_class_frequencies_gives():
    assert (findings([0, 1, 2, 3], ce=1.38), findings([0, 1, 2, 3], ce=1.2)) == (1, 0)
    assert findings([0] * 9 + [1], ce=0.32) == 1  # far below ln 2, and yet the entropy of a tenth is 0.325
    assert (findings([0, 1, 2, 3], bce=0.56), findings([0, 1, 2, 3], bce=0.45)) == (1, 0)
    assert findings([0, 0], ce=0.0) == 0
    assert (findings([0, 1], {"ce": 10}, ce=9.9), findings([0, 1], {"ce": 10}, ce=8)) == (1, 0)  # a loss's own level
    # A two-class task that reached 79 % had fallen this little.
    assert (findings([0, 1], {"cec": 5.5413}, cec=5.5398), findings([0, 1], {"cec": 5.5413}, cec=5.5412)) == (0, 1)


def test_a_stage_at_chance_is_named_in_the_output_the_results_the_status_and_the_report(tmp_path):
    settings = DEFAULT_FLOOR | {"method": "der", "protocol.classes": 4, "train.epochs": 10, "method.delta": 20}
    done = cil("demo", *words(settings), "stages.balance.epochs=1", "--out", tmp_path / "short")
    [warning] = read_results(tmp_path / "short")["warnings"]
    assert warning.startswith("Stage balance of task 2 ended with ce at 1.3") and "guessing gives 1.386" in warning
    assert f"warning: {warning}" in done.stderr and "1 warning(s)" in done.stdout
    assert warning in cil("status", tmp_path / "short").stdout
    assert warning in (tmp_path / "short" / "report.html").read_text()

    cil("demo", *words(settings), "method.delta=1", "--out", tmp_path / "floored")
    assert read_results(tmp_path / "floored")["warnings"] == []
    assert read_results(tmp_path / "floored")["last"] > read_results(tmp_path / "short")["last"] + 10
