"""From a sweep file or study to its trials. Nothing is trained."""

import math
import re
import shutil
from collections import defaultdict
from random import Random
from statistics import fmean, median, stdev

import pytest
import yaml

from harness.config import flatten, load_config
from harness.config.files import shipped_names
from harness.report.figures import lambda_maps
from harness.report.groups import group_runs
from harness.report.runs import find_runs
from harness.storage.folder import read_results
from harness.studies.study import load_study
from launchers.commands.sweep import _trial_arguments
from launchers.preflight import Preflight
from launchers.sweeps.agent import asked_trial, server_sweep
from launchers.sweeps.runner import slot_variables
from launchers.sweeps.summary import print_outcome
from launchers.sweeps.sweep_file import Parameter, load_sweep
from launchers.sweeps.trials import study_trials, sweep_trials
from sharding.errors import InputError
from tests.support import TINY, cil, words
from tests.sweeps.material import FIRST_RELEASE_LACKS, SECOND_RELEASE_LACKS, hand_out, stand_in
from tests.sweeps.server import StoredRun
from tests.sweeps.steering import Sweep

GRID = """\
method: grid
metric: {name: avg, goal: maximize}
parameters:
  preset: {value: demo}
  data.validation_per_class: {value: 0}
  method.lambda1: {values: [0.9, 1e-1]}
  method.lambda2: {values: [0.7, 0]}
"""
TUNING = GRID.replace("  data.validation_per_class: {value: 0}\n", "")


@pytest.fixture
def write(tmp_path):
    def written(text):
        (tmp_path / "sweep.yaml").write_text(text)
        return str(tmp_path / "sweep.yaml")

    return written


def trials(source, out, overrides=None, count=None):
    return sweep_trials(load_sweep(source), overrides or {}, out, Preflight(), count)


def lambdas(found):
    return [(trial.config.method.lambda1, trial.config.method.lambda2) for trial in found]


def test_a_grid_visits_each_point_once_however_its_keys_are_nested(write, tmp_path):
    flat = trials(write(GRID), tmp_path)
    assert lambdas(flat) == [(0.9, 0.7), (0.9, 0), (0.1, 0.7), (0.1, 0)]
    assert flat[0].folder.name.startswith("lambda1-0.9_lambda2-0.7-") and flat[0].folder.parent == tmp_path
    nested = GRID.partition("  method.lambda1")[0] + "  method:\n    parameters:\n"
    nested += "      lambda1: {values: [0.9, 1e-1, 0.90]}\n      lambda2: {values: [0.7, 0]}\n"
    assert [trial.folder for trial in trials(write(nested), tmp_path)] == [trial.folder for trial in flat]


def test_a_file_saved_on_windows_gives_the_same_trials(write, tmp_path):
    (tmp_path / "windows.yml").write_bytes(GRID.replace("\n", "\r\n").encode("utf-16"))
    assert lambdas(trials(str(tmp_path / "windows.yml"), tmp_path)) == lambdas(trials(write(GRID), tmp_path))


def test_the_command_line_fixes_a_parameter(write, tmp_path):
    assert lambdas(trials(write(GRID), tmp_path, {"method.lambda1": "2"})) == [(2, 0.7), (2, 0)]


def test_ranges_have_grids(write, tmp_path):
    text = "method: grid\nparameters:\n  preset: {value: demo}\n  seed: {min: 1, max: 2}\n"
    text += "  method.lambda1: {distribution: q_uniform, min: 0.1, max: 0.3, q: 0.1}\n"
    found = [(trial.config.seed, trial.config.method.lambda1) for trial in trials(write(text), tmp_path)]
    assert found == [(seed, weight) for seed in (1, 2) for weight in (0.1, 0.2)]


def stepped(low, high, step):
    return GRID.replace("values: [0.7, 0]", f"distribution: q_uniform, min: {low}, max: {high}, q: {step}")


@pytest.mark.parametrize("bounds", [(0, 1, 0.25), (0.1, 0.3, 0.1), (0.1, 0.4, 0.1), (0.1, 1, 0.2), (1, 5, 2)])
def test_a_grid_has_the_same_trials_with_and_without_the_agent(write, tmp_path, monkeypatch, bounds):
    source = write(stepped(*bounds))
    steered = Sweep(yaml.safe_dump(server_sweep(load_sweep(source), {}, [])), defaultdict(StoredRun))
    asked = []
    while command := steered.next_command():
        hand_out(command, tmp_path, monkeypatch)
        asked.append(asked_trial(load_sweep(source), [], tmp_path, Preflight()).config)
    assert asked == [trial.config for trial in trials(source, tmp_path)]


def test_a_sweep_that_began_with_the_end_of_a_range_keeps_it(write, tmp_path, tiny_run):
    source, old, new = write(stepped(0, 1, 0.5)), tmp_path / "old", tmp_path / "new"
    for listed in trials(source, old, TINY)[:1]:
        stand_in(tiny_run, listed, [3, 2, 1], lacking=FIRST_RELEASE_LACKS)
    assert {two for _, two in lambdas(trials(source, old, TINY))} == {0, 0.5, 1}

    (old / "grids.json").write_text('{"format": 1, "as_in_wandb": ["sweep"]}')  # as the second release left it
    assert {two for _, two in lambdas(trials(source, old, TINY))} == {0, 0.5}

    for listed in trials(source, new, TINY)[:1]:
        stand_in(tiny_run, listed, [3, 2, 1])
    assert {two for _, two in lambdas(trials(source, new, TINY))} == {0, 0.5}


def test_a_count_takes_the_start_of_a_huge_grid(write, tmp_path):
    source = write(GRID.replace("values: [0.7, 0]", "min: 1, max: 1000000000000"))
    assert lambdas(trials(source, tmp_path, count=3)) == [(0.9, 1), (0.9, 2), (0.9, 3)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("name: avg", "name: val_accuracy", "val_accuracy"),
        (
            "values: [0.7, 0]",
            "distribution: log_uniform, min: 1e-5, max: 1e-1",
            "1 and 1.11.*log_uniform_values",
        ),
        ("values: [0.7, 0]", "distribution: log_uniform, min: -9, max: 0", None),
        ("name: avg", "name: eval/task_0", None),
    ],
)
def test_doubtful_files_are_pointed_out_before_any_trial(write, tmp_path, old, new, message):
    source = write(GRID.replace("grid", "random\nrun_cap: 1").replace(old, new))
    done = cil("sweep", source, *words(TINY), "--dry-run")
    assert done.returncode == 0 and "1 trials" in done.stdout
    assert re.search(f"warning: .*{message}", done.stderr) if message else "warning" not in done.stderr


def test_settings_are_ranked_by_their_mean_over_seeds_and_orders(write, tmp_path, tiny_run, capsys):
    text = GRID.replace("1e-1]", "0.1, 2]").replace("[0.7, 0]", "[0.7]")
    source = write(text + "  seed: {values: [1, 2]}\n  protocol.order: {values: [1, 2]}\n")
    listed, scores = trials(source, tmp_path, TINY), [90, 10, 10, 10, 40, 50, 50, 60, 99]  # the rest are unfinished
    for one, score in zip(listed, scores, strict=False):
        stand_in(tiny_run, one, [score] * 3)
    print_outcome(listed, {}, load_sweep(source).header.metric)
    printed = capsys.readouterr().out
    assert "Best by avg (maximize): lambda1=0.1, with 50" in printed
    ranked = re.findall(r"^lambda1=(\S+) +(\d of 4) +(\S+(?: ± \S+)?)", printed, re.MULTILINE)
    assert ranked == [("0.1", "4 of 4", "50.00 ± 8.16"), ("0.9", "4 of 4", "30.00 ± 40.00"), ("2", "1 of 4", "99.00")]
    [heat] = lambda_maps(group_runs(find_runs([tmp_path]), []), "avg")
    assert heat.values == [[99], [30], [50]]


def test_a_sweep_over_several_methods_names_a_best_setting_for_each(write, tmp_path, tiny_run, capsys):
    text = (
        GRID.partition("  method.lambda1")[0]
        + "  method: {values: [der, wa]}\n  train.momentum: {values: [0.5, 0.9]}\n"
    )
    listed = trials(write(text), tmp_path, TINY)
    for one, score in zip(listed, [70, 60, 40, 50], strict=True):
        stand_in(tiny_run, one, [score] * 3)
    print_outcome(listed, {}, load_sweep(write(text)).header.metric)
    found = re.findall(r"Best for (\w+): .*momentum=(\S+), with (\d+)", capsys.readouterr().out)
    assert found == [("der", "0.5", "70"), ("wa", "0.9", "50")]


def test_a_study_takes_config_files_as_presets(write, tmp_path):
    for name, memory in ("small", 20), ("large", 40):
        (tmp_path / f"{name}.yaml").write_text(f"preset: demo\nprotocol.memory: {memory}\n")
    study = load_study(write(f"presets: [{tmp_path}/small.yaml, {tmp_path}/large.yaml]\nrows: {{WA: {{method: wa}}}}"))
    listed = study_trials(study, {}, tmp_path / "out", Preflight(), None)
    assert [(one.label, one.config.method.name, one.config.protocol.memory) for one in listed] == [
        ("WA preset=small.yaml", "wa", 20),
        ("WA preset=large.yaml", "wa", 40),
    ]


def test_a_key_that_one_run_may_change_still_tells_trials_apart(write, tmp_path):
    text = "method: grid\nparameters:\n  data.path: {values: [/a, /b]}\n"
    assert len({trial.folder for trial in trials(write(text), tmp_path)}) == 2


def test_a_longer_random_search_extends_a_shorter_one(write, tmp_path):
    source = write(GRID.replace("grid", "random\nrun_cap: 3").replace("values: [0.9, 1e-1]", "min: 0.0, max: 2"))
    short, long = trials(source, tmp_path), trials(source, tmp_path, count=6)
    assert short == long[:3] and len({weight for weight, _ in lambdas(long)}) == 6


@pytest.mark.parametrize(
    ("given", "statistic", "expected"),
    [
        ({"min": "1.0", "max": "3"}, fmean, 2),
        ({"min": "1", "max": "3"}, lambda draws: sum(set(draws)), 6),
        ({"values": [0, 1], "probabilities": [0.2, 0.8]}, fmean, 0.8),
        ({"distribution": "q_uniform", "min": 0, "max": 1, "q": 0.5}, lambda draws: sum(set(draws)), 1.5),
        ({"distribution": "log_uniform_values", "min": "1e-2", "max": "1"}, median, 0.1),
        ({"distribution": "inv_log_uniform_values", "min": "1e-2", "max": "1"}, median, 0.1),
        ({"distribution": "log_uniform", "min": 1, "max": 3}, median, math.e**2),
        ({"distribution": "inv_log_uniform", "min": 1, "max": 3}, median, math.e**-2),
        ({"distribution": "normal", "mu": 5, "sigma": 2}, stdev, 2),
        ({"distribution": "log_normal", "mu": 1, "sigma": 0.5}, median, math.e),
        ({"distribution": "beta", "a": 2, "b": 6}, fmean, 0.25),
    ],
)
def test_draws_follow_their_distribution(given, statistic, expected):
    parameter, random = Parameter.model_validate(given), Random(0)
    assert statistic([parameter.draw(random) for _ in range(4000)]) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("method.lambda1", "method.lamda1", "Did you mean method.lambda1"),
        ("[0.7, 0]", "[0.7, -1]", "Trial lambda1=0.9 lambda2=-1: method.lambda2"),
        ("{values: [0.7, 0]}", "[0.7, 0]", "should hold `value: X`"),
        ("values: [0.7, 0]", "valeus: [0.7, 0]", "Did you mean values"),
        ("values: [0.7, 0]", "values: []", "at least 1"),
        ("values: [0.7, 0]", "min: 0.1, max: 1.0", "continuous"),
        ("values: [0.7, 0]", "distribution: q_uniform, min: 1, max: 1", "no values"),
        ("values: [0.7, 0]", "min: 2, max: 1", "min is greater"),
        ("values: [0.7, 0]", "min: 1, max: 1000000000000", "takes 2,000"),
        ("method: grid", "method: bayes", "Add --agent"),
        ("method: grid", "method: random", "--count"),
        ("method: grid", "method: der", "'grid', 'random' or 'bayes'"),
        ("parameters:", "params:", "needs `parameters`"),
    ],
)
def test_bad_files_are_refused(write, tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        trials(write(GRID.replace(old, new)), tmp_path)


def test_settings_in_an_unused_command_are_pointed_out(write, tmp_path, caplog):
    trials(write(GRID + "command: [cil, run, demo, --out=x, train.epochs=3, '${args}']\n"), tmp_path)
    assert caplog.messages[0].endswith("not applied: train.epochs=3")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("table8-validation", [(0.9, 0), (0.95, 0), (1, 0)]),
        ("table9-validation", [(0.9, 0.5), (0.9, 0.7), (0.9, 0.9), (0.9, 1.2)]),
    ],
)
def test_shipped_sweeps_have_the_papers_values(tmp_path, name, expected):
    found = trials(name, tmp_path)
    assert lambdas(found) == expected and not any(trial.config.method.feature_adjustment for trial in found)


@pytest.mark.parametrize("name", shipped_names("sweeps"))
def test_shipped_sweeps_select_on_validation(tmp_path, name, caplog):
    assert all(trial.config.data.validation_per_class for trial in trials(name, tmp_path)) and not caplog.messages
    assert load_sweep(name).header.command[:3] == ["cil", "sweep", name] and name not in shipped_names("studies")


def test_sweeps_and_studies_find_a_finished_run_under_any_name(write, tmp_path, tiny_run):
    mine = shutil.copytree(tiny_run, tmp_path / "out" / "my run")
    (tmp_path / "out" / "foreign").mkdir()
    (tmp_path / "out" / "foreign" / "config.yaml").write_text("lr: 3")
    swept = trials(write(GRID), tmp_path / "out", TINY)
    assert [trial.folder == mine for trial in swept] == [True, False, False, False]
    study = write("presets: [demo]\nrows:\n  Ours: {}\n  <b>/..: {method.lambda2: 0}\n")
    ours, other = study_trials(load_study(study), TINY, tmp_path / "out", Preflight(), None)
    assert ours.folder == mine and other.folder.parent == mine.parent
    assert other.folder.name == f"b-{swept[1].folder.name[-10:]}"


def test_dry_run_lists_the_trials_and_their_cost(write, tmp_path, tiny_run):
    shutil.copytree(tiny_run, tmp_path / "out" / "mine")
    done = cil("sweep", write(GRID), *words(TINY), "--out", tmp_path / "out", "--dry-run", "--nodes=2", "--parallel=2")
    assert f"4 trials, 3 to run: {3 * read_results(tiny_run)['steps']} steps" in done.stdout, done.stderr
    assert "hours" in done.stdout and "#SBATCH --array=0-2%2" in done.stdout
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["mine"]


def test_dry_run_of_a_bayesian_search_costs_one_trial(write, tiny_run):
    done = cil("sweep", write(GRID.replace("grid", "bayes")), *words(TINY), "--agent", "--dry-run")
    assert f"1 to run: {read_results(tiny_run)['steps']} steps" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--partion=gpu"], "Did you mean --partition"),
        (["protocol.memory=1"], "needs exemplars"),
        (["--nodes=2", "--nproc=2"], "--nproc is for this machine"),
    ],
)
def test_nothing_starts_if_a_trial_would_be_refused(write, tmp_path, arguments, message):
    done = cil("sweep", write(GRID), *words(TINY), "--out", tmp_path / "out", *arguments)
    assert done.returncode == 2 and message in done.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("text", [GRID, "presets: [demo]\nrows: {Ours: {}}"], ids=["sweep", "study"])
@pytest.mark.system
def test_a_refused_submission_leaves_nothing_behind(write, tmp_path, text, monkeypatch):
    (tmp_path / "slurm.conf").touch()  # names no cluster, so sbatch refuses every job
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    done = cil("sweep", write(text), *words(TINY), "--out", tmp_path / "out", "--slurm")
    assert done.returncode == 2 and "SLURM refused" in done.stderr and not (tmp_path / "out").exists(), done.stderr


@pytest.mark.parametrize(
    ("text", "overrides", "held_out"),
    [
        (TUNING, {}, "auto"),
        (TUNING, {"data.test_fraction": 0.2}, "auto"),
        (TUNING, {"data.validation_per_class": "0"}, 0),
        (TUNING, {"data.test_split": "test"}, 0),
        (GRID, {}, 0),
        (TUNING + "  seed: {values: [1, 2]}\n", {"method.lambda1": 1, "method.lambda2": 1}, 0),  # it chooses nothing
    ],
)
def test_a_sweep_that_chooses_holds_images_out_unless_it_names_its_split(write, tmp_path, text, overrides, held_out):
    assert {trial.config.data.validation_per_class for trial in trials(write(text), tmp_path, overrides)} == {held_out}


def test_a_sweep_that_a_release_began_ends_on_the_test_set_and_another_beside_it_does_not(write, tmp_path, tiny_run):
    begun = trials(write(GRID), tmp_path / "out", TINY | {"method.delta": 5})[0]  # the release's recipe
    stand_in(tiny_run, begun, [3, 2, 1], lacking=SECOND_RELEASE_LACKS)
    listed = trials(write(TUNING), tmp_path / "out", TINY)
    assert listed[0].folder == begun.folder
    assert {(one.config.data.validation_per_class, one.config.train.frozen_precision) for one in listed} == {
        (0, "same")
    }
    other = trials(write(TUNING + "name: other\n"), tmp_path / "out", TINY)
    assert {(one.config.data.validation_per_class, *one.config.kept_rules) for one in other} == {("auto",)}


@pytest.mark.parametrize(("name", "goal"), [("last", "maximize"), ("eval/task_0", "maximize"), ("loss", "minimize")])
def test_an_accuracy_without_a_goal_is_maximised(write, name, goal):
    sweep = load_sweep(write(GRID.replace("avg, goal: maximize", name)))
    assert sweep.header.metric.goal == server_sweep(sweep, {}, [])["metric"].get("goal", "minimize") == goal


def test_a_trial_whose_data_has_changed_gets_a_new_folder(write, tmp_path, tiny_run):
    first, second, *_ = trials(write(GRID), tmp_path / "out", TINY)
    stand_in(tiny_run, first, [3, 2, 1], dataset={"fingerprint": "other", "content": "other"})
    stand_in(tiny_run, second, [3, 2, 1])
    done = cil("sweep", write(GRID), *words(TINY), "--out", tmp_path / "out", "--dry-run")
    assert re.search(f"lambda2=0.7 +data changed .* {first.folder.name}-2\n", done.stdout), done.stderr
    assert re.search("lambda2=0 +complete", done.stdout) and "4 trials, 3 to run" in done.stdout


def test_trials_on_unseen_data_that_differs_are_not_ranked(write, tmp_path, tiny_run):
    first, second = trials(write(GRID), tmp_path / "out", TINY, count=2)
    stand_in(tiny_run, first, [3, 2, 1], dataset={"fingerprint": "other", "content": "other"})
    stand_in(tiny_run, second, [3, 2, 1])
    done = cil("sweep", write(GRID), *words(TINY), "--out", tmp_path / "out", "--count=2", "--no-check-data")
    assert "0 to run" in done.stdout and "Best" not in done.stdout and "not ranked" in done.stderr


def test_slots_get_gpus_of_their_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [slot_variables(slot, 2, 2, 4)["CUDA_VISIBLE_DEVICES"] for slot in (0, 1)] == ["4,5", "6,7"]


def test_the_server_gets_numbers_and_no_parameter_that_the_command_line_fixes(write, tmp_path):
    source = write(TUNING.replace("grid", "bayes").replace("values: [0.7, 0]", "min: 1e-5, max: 1.0"))
    arguments = _trial_arguments(source, ["preset=custom"], tmp_path, 1, True, {"setup": ["a b", "c"], "nodes": 2})
    sent = server_sweep(load_sweep(source), {"preset": "custom"}, arguments)
    assert sent["parameters"] == {"method.lambda1": {"values": [0.9, 0.1]}, "method.lambda2": {"min": 1e-5, "max": 1.0}}
    assert sent["command"][-4:] == ["--slurm", "--setup=a b", "--setup=c", "--nodes=2"]


def test_a_bayesian_search_that_would_tune_the_first_task_alone_is_refused(write):
    with pytest.raises(InputError, match="Use avg or last"):
        server_sweep(load_sweep(write(GRID.replace("grid", "bayes").replace("avg", "eval/accuracy"))), {}, [])


def test_a_trial_reads_what_the_agent_passes(write, tmp_path, monkeypatch):
    asked = "wandb_version: 1\npreset: {value: demo}\nmethod.aux: {value: true}\ntrain: {value: {lr: 1.0e-05}}\n"
    (tmp_path / "asked.yaml").write_text(asked)
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", str(tmp_path / "asked.yaml"))
    sweep, repeated = load_sweep(write(GRID)), ["preset=demo", "method.aux=True", "train={'lr': 1e-05}"]
    expected = load_config("demo", {"method.aux": True, "train.lr": 1e-5, "seed": 3, "wandb.group": "sweep"})
    expected = expected.changed("data", validation_per_class="auto")
    for passed in ([], repeated, [f"--{word}" for word in repeated]):
        assert asked_trial(sweep, ["seed=3", *passed], tmp_path, Preflight()).config == expected
    with pytest.raises(InputError, match=r"changes train\.lr"):
        asked_trial(sweep, ["train.lr=0.5"], tmp_path, Preflight())


@pytest.mark.parametrize("prefix", [None, "--", ""])
def test_a_resumed_trial_is_the_same_trial(write, tmp_path, monkeypatch, prefix):
    """W&B then passes the run's whole config, with its own notes."""
    sweep, point = load_sweep(write(GRID)), {"preset": "demo", "method.lambda1": 1e-5}
    own, run = ["method.lambda2=0.5", "seed=3", "train.epochs=7"], {"run_id": "trial1"}
    hand_out(run | {"args": {key: {"value": value} for key, value in point.items()}}, tmp_path, monkeypatch)
    first = asked_trial(sweep, own, tmp_path, Preflight())
    whole = {"_wandb": {"cli_version": "0.32.0", "m": [{"1": "step"}]}} | flatten(first.config.as_dict())
    hand_out(run | {"args": {key: {"value": value} for key, value in whole.items()}}, tmp_path, monkeypatch)
    passed = [] if prefix is None else [f"{prefix}{key}={value}" for key, value in whole.items()]
    assert asked_trial(sweep, [*own, *passed], tmp_path, Preflight()) == first


def test_a_dry_run_gives_each_rows_own_arithmetic(tmp_path):
    rows = "rows:\n  Narrow:\n  Wide: {model.width: 8}\n  Held: {over: {protocol.budget_tflop: [0.02, 0.04]}}\n"
    (tmp_path / "study.yaml").write_text("presets: [demo]\nsettings: {method: replay, model.width: 4}\n" + rows)
    listed = cil("sweep", tmp_path / "study.yaml", "protocol.classes=4", "--dry-run").stdout.splitlines()
    narrow, wide, *held = (float(line.split(" new ")[1].split()[1]) for line in listed[1:5])
    assert 3 < wide / narrow < 4
    assert held == pytest.approx([0.02, 0.04], rel=0.05)
