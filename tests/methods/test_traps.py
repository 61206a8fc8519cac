"""Users' methods get the right result, or an error that names their mistake. Never a wrong result."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import harness
from harness.benchmark.data import checked_benchmark
from harness.config import load_config
from harness.config.views import augmentation, evaluation_crop
from harness.experiment import audit
from harness.methods import Task
from harness.methods.lifecycle import expand, new_method
from harness.methods.simplecil import SimpleCIL
from harness.storage.folder import read_results
from harness.trained.loading import load_method
from sharding.dataset import LoaderOptions
from sharding.plan import Draw
from tests.methods.watching import assert_same_losses_on_two_ranks, run_checking_frozen_parts, without_pages
from tests.pretrained.material import tiny_vit
from tests.support import TINY, assert_same_run, cil, logged, on_ranks, run_interrupted, words

USERS = Path(__file__).with_name("users.py")
SHORT = {"train.epochs": 1, "train.batch_size": 16, "data.test_per_class": 6}


def own(name):
    return SHORT | {"method": f"{USERS}:{name}"}


def config_of(name, **overrides):
    return load_config("demo", TINY | own(name) | overrides)


def quickly(function, *args, ranks=1):
    return on_ranks(ranks, without_pages, function, *args)[0]


def run_tiny(out, overrides, ranks=1):
    return quickly(harness.run, "demo", out, TINY | overrides, ranks=ranks)


def whole_and_stopped(name, folder, wanted):
    """The results, after checking that a run that stops at every `wanted` place is the same."""

    def both():
        results = run_checking_frozen_parts(config_of(name), folder / "whole")
        assert run_interrupted(config_of(name), folder / "stopped", wanted)
        assert_same_run(folder / "stopped", folder / "whole")
        assert read_results(folder / "stopped")["steps"] == results["steps"]
        return results

    return quickly(both)


def test_a_method_with_no_stage_runs(tmp_path):
    results = whole_and_stopped("NeverTrains", tmp_path, lambda place: place.task == 1)
    assert (results["steps"], logged(tmp_path / "whole")) == (0, [])
    model, benchmark = harness.load_model(tmp_path / "whole"), checked_benchmark(config := config_of("NeverTrains"))
    draw = Draw(np.concatenate(benchmark.train))
    [pixels] = benchmark.dataset.loader(LoaderOptions()).fetch("train", evaluation_crop(config), [draw])
    features = model.features(augmentation(config)(pixels, None))
    torch.testing.assert_close(model.centres, features.view(6, 11, -1).mean(1))
    assert cil("report", tmp_path / "whole").returncode == 0
    assert run_tiny(tmp_path / "two", own("NeverTrains"), ranks=2)["accuracy_matrix"] == results["accuracy_matrix"]
    done = cil("demo", "--dry-run", *words(own("NeverTrains")))
    assert (done.returncode, "5 tasks, 0 steps" in done.stdout) == (0, True)


def test_every_loss_counts_whatever_its_name(tmp_path):
    quickly(lambda: [harness.run(config_of(name), tmp_path / name) for name in ("ClashingNames", "PlainNames")])
    clashing, plain = logged(tmp_path / "ClashingNames"), logged(tmp_path / "PlainNames")
    assert [(line["task"], line["loss"], line["loss_term"], line["task_term"]) for line in clashing] == [
        (line["task"], line["loss"], line["first"], line["second"]) for line in plain
    ]


@pytest.mark.system
def test_stages_follow_earlier_results_also_after_a_stop(tmp_path):
    results = whole_and_stopped("Rounds", tmp_path, lambda place: place.task == 1 and place.stage_steps <= 1)
    lines = logged(tmp_path / "whole")
    assert [line["stage"] for line in lines if line["task"] == 1] == ["round"] * 6 + ["reward"] * 2
    assert results["steps"] == len(lines)


def test_a_decision_that_cannot_be_restored_is_refused(tmp_path):
    with pytest.raises(harness.RunError, match=r"Stage informed.*Stage blind"):
        on_ranks(1, lambda: run_interrupted(config_of("DecidesByAnAttribute"), tmp_path, lambda at: at.stage_steps))


def test_a_part_of_a_frozen_module_trains_and_the_rest_is_saved_once(tmp_path):
    whole_and_stopped("Adapts", tmp_path, lambda place: place.stage_steps == 1)
    first, second, third = (harness.load_model(tmp_path / "whole", task).newest.state_dict() for task in range(3))
    changed = {key for key in third if not torch.equal(third[key], second[key])}
    assert changed == {key for key in third if key.startswith("stages.2.")}
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert len(load_method(tmp_path / "whole")[1].frozen) == 4  # the stem and three stages


@pytest.mark.parametrize(
    ("name", "message", "tasks_done"),
    [
        ("ShiftsAnOldExtractor", r"frozen module model\.extractors\.0 has changed in task 2", 1),
        ("CentresInAnAttribute", r"After task 1, .* gives other scores .* Not saved: model\.centres\.", 0),
        ("LateBuffer", r'(?s)After task 1, .* cannot be loaded again.*"late"', 0),
        ("ChoosesOneTwice", "should give 9 different rows from 0 to 10", 0),
    ],
)
def test_a_broken_rule_ends_the_run_before_the_task_counts_as_done(name, message, tasks_done, tmp_path):
    with pytest.raises(harness.RunError, match=message):
        run_tiny(tmp_path, own(name))
    assert len(read_results(tmp_path)["step_accuracy"]) == tasks_done


def test_the_contract_fails_on_an_edited_frozen_module(tmp_path):
    with pytest.raises(AssertionError, match=r"model\.extractors\.0 is frozen and has changed"):
        on_ranks(1, lambda: run_checking_frozen_parts(config_of("ShiftsAnOldExtractor"), tmp_path))


def test_training_a_part_of_what_is_cached_is_refused_before_the_run(tmp_path):
    with pytest.raises(harness.InputError, match="trains a part of one of its `frozen` extractors"):
        run_tiny(tmp_path / "run", own("AdaptsWhatItCaches"))
    assert not (tmp_path / "run").exists()


def test_state_that_only_training_needs_gets_a_warning_if_it_is_not_saved(tmp_path):
    warnings = run_tiny(tmp_path, own("AnchorInAnAttribute"))["warnings"]
    assert sum("anchor is not in its state_dict" in warning for warning in warnings) == 1


@pytest.mark.system
def test_a_subclass_of_batch_norm_spans_the_ranks(tmp_path):
    settings = SHORT | {"method": "replay", "model.backbone": f"{USERS}:gated_net", "protocol.classes": 4}
    assert_same_losses_on_two_ranks(tmp_path, settings)


@pytest.mark.system
def test_a_method_chooses_its_exemplars_and_keeps_values_with_them(tmp_path):
    run_tiny(tmp_path, own("KeepsTheLast"), ranks=2)
    extras = load_method(tmp_path)[1].extras
    classes = np.concatenate(checked_benchmark(config_of("KeepsTheLast")).train).reshape(6, 11)
    assert extras["memory"].tolist() == extras["stored/id"].tolist() == classes[:, :-4:-1].ravel().tolist()
    assert extras["stored/ones"].sum(1).tolist() == [1] * 6 + [2] * 6 + [3] * 6
    assert {line["wrong"] for line in logged(tmp_path) if line["task"]} == {0}


@pytest.mark.system
def test_random_exemplars_depend_on_the_seed_and_not_on_the_network(tmp_path):
    def memory(name, **overrides):
        settings = {"protocol.exemplars": "random", "protocol.classes": 4} | overrides
        harness.run(config_of("KeepsTheLast", **settings), tmp_path / name)
        return load_method(tmp_path / name)[1].extras["memory"].tolist()

    first, wider, other = quickly(lambda: (memory("a"), memory("b", **{"model.width": 6}), memory("c", seed=2)))
    assert first == wider != other
    labels = checked_benchmark(config_of("KeepsTheLast")).labels["train"]
    assert (len(set(first)), labels[first].tolist()) == (16, np.repeat(range(4), 4).tolist())


@pytest.mark.parametrize(("overrides", "tasks"), [({}, 2), ({"protocol.memory_per_class": 9}, 1)])
@pytest.mark.system
def test_stored_values_and_scores_carry_into_a_run_that_starts_from_another(overrides, tasks, tmp_path):
    def three_runs():
        harness.run(config_of("KeepsAndScores", **{"protocol.classes": 4}), tmp_path / "old")
        harness.run(config_of("KeepsAndScores", **overrides), tmp_path / "fresh")
        return harness.run(config_of("KeepsAndScores", **overrides), tmp_path / "new", start_from=tmp_path / "old")

    results = quickly(three_runs)
    assert results["reused_steps"] == sum(line["task"] < tasks for line in logged(tmp_path / "old"))
    assert_same_run(tmp_path / "new", tmp_path / "fresh")


def refused_before_the_run(folder, settings, message, ranks=1):
    with pytest.raises(harness.InputError, match=message):
        run_tiny(folder / "run", settings, ranks)
    assert not (folder / "run").exists()


@pytest.mark.parametrize("how", ["in place", "assign", "replace", "and put back"])
def test_changing_the_images_beside_their_frozen_features_is_refused(how, tmp_path):
    refused_before_the_run(tmp_path, own("EditsItsImages") | {"method.how": how}, r"Stage\(transform=")


def test_a_transform_comes_before_the_frozen_extractors_and_equals_replacing_both(tmp_path):
    keys = {
        "protocol.classes": 4,
        "stages.balance.epochs": 5,
        "augment.brightness": 0,
        "train.frozen_precision": "auto",
    }
    run_tiny(tmp_path / "transform", own("Negates") | keys, ranks=2)
    lines = logged(tmp_path / "transform")
    assert {line["stage"] for line in lines} == {"train", "balance"}
    assert max(line["error"] for line in lines) < 1e-4
    assert max(line["darkest"] for line in lines) < -1  # black is above that, and white far above 1

    run_tiny(tmp_path / "both", own("EditsItsImages") | keys | {"method.how": "with its features"}, ranks=2)
    main = [[line["ce"] for line in run if line["stage"] == "train"] for run in (lines, logged(tmp_path / "both"))]
    assert main[0] == pytest.approx(main[1], abs=1e-3)
    refused_before_the_run(tmp_path, own("Negates") | {"method.view_bank": 2}, "method.view_bank=0")


def test_cutmix_is_the_same_on_two_ranks_and_after_a_stop(tmp_path):
    settings = SHORT | {"method": f"{USERS.parents[2]}/examples/cutmix.py:CutMix", "protocol.classes": 4}
    settings |= {"method.ce_views": 2, "train.batch_size": 7, "stages.balance.epochs": 1}
    assert_same_losses_on_two_ranks(tmp_path, settings)
    run_tiny(tmp_path / "whole", settings)
    config = load_config("demo", TINY | settings)
    assert quickly(run_interrupted, config, tmp_path / "stopped", lambda place: place.stage_steps == 2)
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


def test_a_weight_must_be_that_of_a_loss_in_some_task(tmp_path):
    refused_before_the_run(
        tmp_path, own("Weighs") | {"method.weighed": "drfit"}, "'drfit'.*Did you mean drift", ranks=2
    )
    refused_before_the_run(tmp_path, own("Weighs") | {"method.weighed": "kd"}, "no task's losses have that name")
    run_tiny(tmp_path, own("Weighs"))
    last = logged(tmp_path)[-1]
    assert last["loss"] - last["ce"] == pytest.approx(3)


def test_label_smoothing_that_no_loss_would_use_is_refused_before_the_run(tmp_path):
    refused_before_the_run(tmp_path, {"method": "podnet", "train.label_smoothing": 0.1}, "would change nothing")


def test_every_event_runs_once_in_order_also_after_a_stop(tmp_path):
    results = whole_and_stopped("CountsEvents", tmp_path, lambda place: place.task == 1)
    assert [line["digits"] for line in logged(tmp_path / "whole")] == [0, 123] * 3
    assert results["measurements"] == [{"digits": 1234}] * 3


def test_a_teacher_that_changes_during_its_stage_is_an_error(tmp_path):
    with pytest.raises(harness.RunError, match="teacher of stage 'train' has changed"):
        run_tiny(tmp_path, own("AveragesItsTeacher"))


def test_features_follow_an_extractor_that_has_trained_since(tmp_path):
    results = run_tiny(tmp_path, own("MeasuresWhatItTrains"))
    assert max(found["gap"] for found in results["measurements"]) < 1e-5


class EditsItsBackbone(SimpleCIL):
    class Settings(SimpleCIL.Settings):
        edit: str = "nothing"

    def __init__(self, config):
        super().__init__(config)
        vit, edit = self.model.backbone.module, self.settings.edit
        if edit == "weights":
            vit.norm.bias.data += 1
        elif edit == "pooling":
            vit.global_pool = "avg"
        elif edit == "hook":
            vit.register_forward_hook(lambda *call: call[2].relu())


def test_an_edited_backbone_does_not_get_the_cached_features_of_the_published_one(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    settings = TINY | {"method": f"{__file__}:EditsItsBackbone", "model.backbone": tiny_vit(), "protocol.classes": 2}

    def prototypes(edit, gigabytes):
        out = tmp_path / f"{edit}-{gigabytes}"
        harness.run("demo", out, settings | {"method.edit": edit, "data.feature_cache_gb": gigabytes})
        return harness.load_model(out).classifier.state_dict()

    def compare():
        prototypes("nothing", 1)
        for edit in ("weights", "pooling", "hook"):
            torch.testing.assert_close(prototypes(edit, 1), prototypes(edit, 0), msg=edit)

    quickly(compare)


def test_the_audit_of_many_tasks_grows_in_proportion_and_still_finds_an_edit():
    def audited(count, edited_in=None):
        tasks = [Task(index, tuple(range(count + 1))) for index in range(count)]
        method = new_method(load_config("demo", {"method": "der", "model.backbone": f"{__file__}:one_layer"}))
        watcher, passes = audit.Audit(method, tasks), []
        with patch.object(audit, "weights_checksum", wraps=audit.weights_checksum) as checksums:
            for task in tasks:
                expand(method, task)
                if task.index == edited_in:
                    next(method.model.extractors[3].parameters()).data += 1
                with method.model.newest.register_forward_hook(lambda *_: passes.append(len(method.model.extractors))):
                    watcher.check_frozen()
                    watcher.check_saved(torch.zeros(1, 3, 4, 4))
        return checksums.call_count, sum(passes)

    def counts():
        with pytest.raises(harness.RunError, match=r"extractors\.3 has changed in task 2[1-3]\."):
            audited(40, edited_in=20)
        return audited(20), audited(80)

    [(few, many)] = on_ranks(1, counts)
    assert many[0] < 6 * few[0] and many[1] < 4 * few[1]  # with the square, both would be 16 times as many


def one_layer():
    return torch.nn.Conv2d(3, 2, 1)
