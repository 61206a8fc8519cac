"""`--from` gives the bits of a run from nothing."""

import shutil

import pytest

from harness.config import Schedule, load_config
from harness.config.files import shipped_names
from harness.config.recipes import method_class
from harness.reuse import prefix
from harness.storage.folder import read_metrics, read_results
from tests.pretrained.material import without_hub
from tests.record.support import SMALL, contents, run, run_until
from tests.support import assert_same_run, cil, on_ranks, on_shared_ranks, words


def steps_before(folder, task, stage=None):
    return sum(line["task"] < task or (line["task"], line["stage"]) == (task, stage) for line in read_metrics(folder))


def reused_and_same(old, root, overrides, base=SMALL):
    """The steps reused, once the run is known to equal one from nothing."""
    before = contents(old)
    starts = (root / "new", overrides, old), (root / "fresh", overrides, None)
    [(results, _)] = on_shared_ranks(1, lambda: [run(*start, base=base) for start in starts])
    assert contents(old) == before
    assert_same_run(root / "new", root / "fresh")
    assert (results["restarts"], read_results(root / "fresh")["reused_steps"]) == (0, 0)
    return results["reused_steps"]


OTHER_SCHEDULE = {
    **{"epochs": 2, "drop_last": True, "optimizer": "adamw", "lr": 0.003, "momentum": 0.5, "weight_decay": 0.01},
    **{"clip": 0.5, "warmup": 1, "warmup_from": 0.001, "decay": "milestones", "milestones": [1]},
    **{"milestone_factor": 0.5, "final_lr": 0.0001, "nesterov": True, "label_smoothing": 0.1},
    **{"muon_rest": "adam", "muon_factor": 2, "muon_momentum": 0.5, "muon_weight_decay": 0.1, "steps": 5},
}
OTHER_BALANCE = {f"stages.balance.{key}": value for key, value in (OTHER_SCHEDULE | {"batch_size": 5}).items()}
FLOOR = {"train.min_steps": 25, "train.short_lr": 0.05, "train.short_stages": ["balance"]}
# What is changed, and the task and the stage up to which the finished run's steps are reused.
CASES = {
    "more classes": ({"protocol.classes": 8}, 3, None),
    "fewer classes": ({"protocol.classes": 4}, 2, None),
    "sizes": ({"protocol.base": 2, "protocol.increment": 4}, 1, None),
    "listed sizes": ({"protocol.tasks": [2, 2, 1, 1]}, 2, None),
    "lambda2": ({"method.lambda2": 0.2}, 1, None),
    "auxiliary head": ({"method.aux": True}, 1, None),
    "delta": ({"method.delta": 2, "method.alpha_decay": True}, 1, None),
    "balanced stage": (OTHER_BALANCE, 1, None),
    "floor": (FLOOR, 1, None),
    "frozen path": ({"train.frozen_precision": "same", "train.classifier_views": 1}, 1, None),
    "memory": ({"protocol.memory": 8}, 0, "train"),
    "memory, later": ({"protocol.memory_per_class": 6}, 1, "both"),
    "another recipe": ({"method": "der-two-view", "method.lambda1": 0.9, "method.feature_adjustment": True}, 1, None),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.system
def test_a_harmless_key_changes_no_bit(originals, tmp_path, case):
    overrides, task, stage = CASES[case]
    old = originals / "finished"
    expected = steps_before(old, task + 1) if stage == "both" else steps_before(old, task, stage)
    assert reused_and_same(old, tmp_path, overrides) == expected > 0


def test_every_harmless_key_has_its_case():
    assert set(OTHER_SCHEDULE) | {"batch_size"} == set(Schedule.model_fields)
    tried = {key for overrides, *_ in CASES.values() for key in overrides} | {"protocol.order", "method.balance"}
    tried |= {*LATE, "protocol.budget_mb"}  # which only sets the size of the memory
    late = {key for method in RECIPES for key in method.late_keys}
    assert {*prefix.CLASS_KEYS, *prefix.MEMORY_KEYS, *prefix.FLOOR_KEYS, *late} <= tried


def test_the_order_and_the_later_tasks_schedule_leave_the_first_task(tmp_path):
    usual = load_config("demo", SMALL).schedule().model_dump()
    first = {f"stages.first.{key}": value for key, value in (usual | {"warmup_from": 0}).items()}
    plain = first | {"method": "der", "protocol.order": [3, 1, 4, 5], "protocol.classes": 4}
    on_ranks(1, run, tmp_path / "old", plain)
    later = {f"train.{key}": value for key, value in OTHER_SCHEDULE.items()}
    later |= {"protocol.order": [3, 1, 0, 2], "method.balance": False}
    assert reused_and_same(tmp_path / "old", tmp_path, plain | later) == steps_before(tmp_path / "old", 1)


def test_a_stopped_run_gives_the_phases_that_it_has_reached(tmp_path):
    on_ranks(1, run_until, tmp_path / "old", 1, "train", steps=3)
    assert reused_and_same(tmp_path / "old", tmp_path / "a", {"method.delta": 2}) == len(read_metrics(tmp_path / "old"))
    assert reused_and_same(tmp_path / "old", tmp_path / "b", {"method.lambda2": 2}) == steps_before(tmp_path / "old", 1)


# One shipped method of each class, with two views if there is one. Of those the last name stays.
RECIPES = {method_class(name): name for name in sorted(shipped_names("methods"), key=lambda n: "contrastive" in n)}
LATE = {"method.lambda2": 0.1, "method.aux": True, "method.delta": 3, "method.alpha_decay": True}
LATE |= {"method.aux_weight": 0.5, "train.frozen_precision": "same", "train.classifier_views": 1}
LATE |= {"method.kd_weight": 1, "method.penalty_weight": 9, "method.train_trunk": False, "method.interpolation": 0.5}


@pytest.mark.system
@pytest.mark.parametrize("name", [name for name in RECIPES.values() if name != "der-contrastive"])
def test_each_class_ignores_later_tasks_and_its_late_keys(tmp_path, monkeypatch, name):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    method = {"method": name, "protocol.classes": 4, "train.epochs": 1} | without_hub(name)
    method |= {"method.heads": 2, "method.patch": 4, "model.blocks": 1} if "dytox" in name else {}
    method |= {"method.lambda1": 0.5} if name in ("der-pycil", "memo") else {}
    changed = {key: value for key, value in LATE.items() if key in method_class(name).late_keys}
    changed |= {"method.aux": False} if name == "der-pycil" else {}
    changed |= {"train.frozen_precision": "auto"} if "mcg" in name else {}  # its first task's gate reads it
    changed |= {f"stages.{stage}.lr": 0.004 for stage in load_config("demo", method).stages.keys() - {"first", "gate"}}
    base = {key: value for key, value in SMALL.items() if not key.startswith("stages.")}
    on_ranks(1, run, tmp_path / "old", method, base=base)
    sizes = [2, 1, 1] if name == "rpsnet" else [2, 3]
    changed |= {"protocol.classes": sum(sizes), "protocol.tasks": sizes, "protocol.memory": 13}
    assert reused_and_same(tmp_path / "old", tmp_path, method | changed, base) == steps_before(tmp_path / "old", 1)
    assert read_results(tmp_path / "new")["reused_from"]


@pytest.mark.parametrize(
    ("name", "later", "memory", "reason"),
    [
        ("rpsnet", ["cde"], 12, "classes in the head differs (4 -> 5)"),
        ("coda-prompt", ["c", "d"], 12, "share the pool differs (2 -> 3)"),
        ("tpcil", ["cd"], 8, "vertices a class differs (6 -> 4)"),
    ],
)
def test_what_a_class_reads_ahead_counts_from_the_start(name, later, memory, reason):
    old, new = (load_config("demo", {"method": name, "protocol.memory": size}) for size in (12, memory))
    found = prefix.parting(old, ["ab", "cd"], new, ["ab", *later], [[prefix.Step("train", 9)]] * 3)
    assert found.at == prefix.START and reason in found.reason


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"seed": 5}, "seed differs (1993 -> 5)"),
        ({"method.temperature": 0.5}, "method.temperature differs"),
        ({"train.lr": 0.03}, "the stage's lr differs"),
        ({"protocol.order": [9, 8, 7, 6, 5, 4]}, "the list of its classes differs"),
    ],
)
def test_any_other_key_leaves_nothing_to_reuse(originals, overrides, reason):
    done = cil("run", "demo", *words(SMALL | overrides), "--from", originals / "finished", "--dry-run")
    assert f"It would reuse nothing from {originals / 'finished'}: in task 1, at stage train, {reason}" in done.stdout


def test_a_second_view_that_comes_with_lambda2_changes_the_first_task():
    one, two = (load_config("demo", {"method": "der", "method.lambda2": value}) for value in (0, 0.5))
    assert prefix.from_the_start(one) != prefix.from_the_start(two)


OWN = """
from harness.methods.der import DER

class Silent(DER):
    pass

class Declared(DER):
    unused_in_first_task = ("method.lambda2",)
"""


def test_a_users_class_is_trusted_only_as_far_as_it_says(tmp_path):
    (tmp_path / "own.py").write_text(OWN)

    def all_runs():
        found = []
        for name in ("Silent", "Declared"):
            own = {"method": f"{tmp_path / 'own.py'}:{name}", "protocol.classes": 2}
            run(tmp_path / name, own)
            changed = own | {"protocol.classes": 4, "method.lambda2": 0.1}
            found.append(run(tmp_path / f"{name}-new", changed, tmp_path / name)["reused_steps"])
        return found

    assert on_ranks(1, all_runs) == [[0, steps_before(tmp_path / "Declared", 1)]]
    (tmp_path / "own.py").write_text(OWN + "    # edited\n")
    own = {"method": f"{tmp_path / 'own.py'}:Declared", "protocol.classes": 2}
    assert on_ranks(1, run, tmp_path / "edited", own, tmp_path / "Declared")[0]["reused_steps"] == 0


def test_the_new_run_says_what_it_reused_and_stands_alone(finished, tmp_path):
    command = ["run", "demo", *words(SMALL), "method.lambda2=0.2", "--from", finished, "--out", tmp_path / "new"]
    done = cil(*command)
    old, new = read_results(finished), read_results(tmp_path / "new")
    assert f"Reused 1 of 3 tasks from {finished}, 4 of {new['steps']} steps: in task 2" in done.stderr
    assert "method.lambda2 differs (0.7 -> 0.2)" in done.stderr
    assert new["seconds"]["balance"] != old["seconds"]["balance"]
    assert cil(*command[:-1], finished).returncode == 2
    shutil.rmtree(finished)
    assert cil(*command).returncode == 0
    assert cil("export", tmp_path / "new", "--task", 0).returncode == 0
    refused = cil(*command[:-1], tmp_path / "newer")
    assert (refused.returncode, "holds no run" in refused.stderr, (tmp_path / "newer").exists()) == (2, True, False)


def test_a_damaged_run_gives_what_is_whole_and_its_times(finished, originals, tmp_path):
    next(finished.glob("checkpoints/*task2-final*")).write_bytes(b"cut")
    [results, _] = on_ranks(2, run, tmp_path / "two-ranks", None, finished)
    assert results["reused_steps"] == steps_before(finished, 2)
    [results] = on_ranks(1, run, tmp_path / "all", None, originals / "finished")
    assert results["reused_steps"] == results["steps"]
    assert results["seconds"]["train"] == read_results(finished)["seconds"]["train"]
