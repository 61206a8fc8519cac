"""A study that tunes each row before it runs it."""

import numpy as np
import pytest

from harness.errors import Interrupted, RunError
from harness.storage.folder import read_config, read_results
from launchers.sweeps import runner
from sharding import open_dataset
from sharding.errors import InputError
from tests.cluster.slurm import two_node_cluster
from tests.reports.material import Page, markdown_tables, printed
from tests.support import TINY, cil, words
from tests.sweeps.material import stand_in

STUDY = """\
presets: [demo]
seeds: [1, 2]
tune:
  trials: 3
  search:
    train.momentum: {values: [0.1, 0.5, 0.9]}
rows:
  Replay: {method: replay}
  WA: {method: wa, search: {train.weight_decay: {min: 0.0, max: 0.001}}}
  Fixed: {method: replay, train.momentum: 0.3}
"""
# By method and momentum. The test images would choose otherwise.
VALIDATION = {"replay": {0.1: 10, 0.5: 30, 0.9: 20}, "wa": {0.1: 45, 0.5: 40, 0.9: 50}}


class Trainer:
    """Stands in for training, and keeps the configs that it was asked for."""

    def __init__(self, run):
        self.run, self.configs, self.fails, self.stops_after = run, [], lambda config: False, None

    def __call__(self, trials, *_):
        states = {}
        for trial in trials[: self.stops_after]:
            config = trial.config
            self.configs.append(config)
            if self.fails(config):
                states[trial.folder] = "failed"
            elif config.data.validation_per_class:
                score = VALIDATION[config.method.name][config.train.momentum] + config.seed % 2
                stand_in(self.run, trial, [score] * 3, evaluated_on="validation")
            else:
                stand_in(self.run, trial, [100 - 100 * config.train.momentum] * 3)
        return states

    def trained(self, on_validation):
        return [config for config in self.configs if bool(config.data.validation_per_class) == on_validation]


@pytest.fixture
def trainer(tiny_run, monkeypatch):
    monkeypatch.setattr(runner, "write_page", lambda *_: None)
    monkeypatch.setattr(runner, "run_here", Trainer(tiny_run))
    return runner.run_here


@pytest.fixture
def sweep(tmp_path):
    def swept(text, *more):
        (tmp_path / "study.yaml").write_text(text)
        return printed("sweep", tmp_path / "study.yaml", *words(TINY), *more, "--out", tmp_path / "out")

    return swept


def finals(trainer):
    return [(config.method.name, config.train.momentum, config.seed) for config in trainer.trained(False)]


def test_each_row_gets_as_many_trials_and_its_winner_on_validation_runs_every_seed(sweep, trainer, tmp_path):
    assert "6 trials, 6 to run" in sweep(STUDY, "--dry-run") and not (tmp_path / "out").exists()
    trainer.stops_after = 4
    with pytest.raises(Interrupted):
        sweep(STUDY)
    assert not finals(trainer)
    trainer.stops_after = None
    sweep(STUDY)
    tuned = trainer.trained(True)
    assert [(config.method.name, config.seed) for config in tuned] == [("replay", 1)] * 3 + [("wa", 1)] * 3
    best = max(tuned[3:], key=lambda config: VALIDATION["wa"][config.train.momentum]).train
    chosen = [("replay", 0.5), ("wa", best.momentum), ("replay", 0.3)]
    assert finals(trainer) == [(*pair, seed) for pair in chosen for seed in (1, 2)]
    assert trainer.trained(False)[2].train.weight_decay == best.weight_decay

    output = printed("report", tmp_path / "out", "--study=study", "--metrics=avg", "--print=summary,winners")
    summary, winners = markdown_tables(output)
    assert summary[1] == ["Replay", "50.00 ± 0.00", "2"] and [row[0] for row in summary[2:]] == ["WA", "Fixed"]
    assert winners[1] == ["Replay", "train.momentum=0.5", "Avg", "31.00", "3"] and len(winners) == 3
    assert "Accuracy (%) on the validation images." in output
    assert "6 trials, 0 to run" in sweep(STUDY, "--dry-run")


def test_a_setting_is_scored_by_its_mean_and_loses_if_a_trial_fails(sweep, trainer, tmp_path):
    trainer.fails = lambda config: (config.train.momentum, config.seed) == (0.5, 8)
    with pytest.raises(RunError, match=r"1 trial\(s\) failed: Replay train.momentum=0.5 seed=8"):
        sweep(STUDY.partition("  WA")[0].replace("trials: 3", "trials: 9\n  seeds: [7, 8]"))
    assert len(trainer.trained(True)) == 6 and finals(trainer) == [("replay", 0.9, 1), ("replay", 0.9, 2)]
    [winners] = markdown_tables(printed("report", tmp_path / "out", "--print=winners"))
    assert winners[1][1:] == ["train.momentum=0.9", "Avg", "20.50", "3", "1"]


def test_the_final_runs_never_see_the_classes_that_were_tuned_on(sweep, trainer):
    text = STUDY.partition("  WA")[0].replace("seeds: [1, 2]", "orders: [natural, 5]")
    sweep(text.replace("trials: 3", "trials: 1\n  classes: 4"), "protocol.classes=null")
    [tuned], (natural, shuffled) = ([one.protocol.order for one in trainer.trained(held)] for held in (True, False))
    names = open_dataset("demo").class_names
    assert (tuned, natural) == (names[:4], names[4:])
    assert shuffled == [names[label] for label in np.random.RandomState(5).permutation(10) if label >= 4]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("train.momentum: {values", "train.momentun: {values", "Did you mean train.momentum"),
        ("train.momentum: {values: [0.1, 0.5, 0.9]}", "seed: {values: [1, 2]}", "has seed"),
        ("  trials: 3\n", "", "trials"),
        ("trials: 3", "trials: 1000", "takes 2,000"),
        ("trials: 3", "trials: 3\n  classes: 10", "Both sides need some"),
        (STUDY[STUDY.index("tune:") : STUDY.index("rows:")], "", "Add `tune"),
        ("train.momentum: 0.3", "protocol.memory: 1, train.momentum: 0.3", "needs exemplars"),  # only a final run's
    ],
)
def test_a_bad_study_is_refused_before_any_trial(sweep, trainer, tmp_path, old, new, message):
    (tmp_path / "study.yaml").write_text(STUDY.replace(old, new))
    with pytest.raises(InputError, match=message):
        printed("sweep", tmp_path / "study.yaml", "--out", tmp_path / "out")
    assert not trainer.configs and not (tmp_path / "out").exists()


@pytest.mark.system
def test_one_command_tunes_on_a_cluster_and_then_runs_the_winner(tmp_path):
    out, file = tmp_path / "out", tmp_path / "study.yaml"
    file.write_text(
        "presets: [demo]\ntune: {trials: 2, search: {train.lr: {values: [1e-9, 0.02]}}}\nrows: {R: {method: replay}}"
    )
    size = {key: value for key, value in TINY.items() if key != "train.lr"} | {"protocol.classes": 2, "train.epochs": 8}
    with two_node_cluster():
        done = cil(
            "sweep", file, *words(size), "data.validation_per_class=0", f"--out={out}", "--gpus-per-node=0", "--wait"
        )
    assert done.returncode == 0, done.stderr
    tuned = {read_config(run.parent).train.lr: read_results(run.parent) for run in out.glob("tuning/*/results.json")}
    assert [results["evaluated_on"] for results in tuned.values()] == ["validation"] * 2
    [final] = [run.parent for run in out.glob("*/results.json")]
    assert tuned[0.02]["avg"] > tuned[1e-9]["avg"] and read_config(final).train.lr == 0.02
    assert read_results(final)["evaluated_on"] == "test"
    assert Page(out / "report.html").tables["Tuning"][0][1][1] == "train.lr=0.02"
