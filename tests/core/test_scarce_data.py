"""Few-shot and long-tailed protocols, and the further scores that are reported with them."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from harness.benchmark.data import checked_benchmark, planned_benchmark
from harness.benchmark.metrics import class_scores
from harness.config import load_config
from harness.config.views import augmentation, evaluation_crop
from harness.report.runs import find_runs
from harness.storage.checkpoints import Checkpoints
from harness.storage.entries import finals, header
from harness.storage.results import summarise
from harness.trained.loading import load_method
from tests.data.material import everything
from tests.record.support import SMALL, run
from tests.support import assert_same_run, on_ranks

SCARCE = {"data.train_per_class": 24, "protocol.imbalance": 0.25, "protocol.shots": 3, "protocol.memory": 24}
SCARCE |= {"train.frozen_precision": "same"}


def planned(preset, **overrides):
    benchmark = planned_benchmark(load_config(preset, overrides))
    ids = np.concatenate(benchmark.train)
    return benchmark, set(ids.tolist()), np.bincount(benchmark.labels["train"][ids]).tolist()


def test_the_long_tails_have_the_published_sizes_and_the_same_images_in_any_order():
    ordered, images, counts = planned("cifar100-tail-ordered")
    assert counts == [int(500 * 0.01 ** (label / 99)) for label in range(100)] and len(images) == 10_847
    assert ordered.tasks[-1].sizes == [50] + [5] * 10 and sum(map(len, ordered.held_out)) == 10_000
    shuffled, same_images, mixed = planned("cifar100-tail-shuffled", seed=7)
    assert shuffled.class_order[:3] == [68, 56, 78] and same_images == images
    assert mixed == [counts[label] for label in shuffled.class_order]


def test_shots_limit_each_class_after_the_first_task():
    benchmark, images, counts = planned("cifar100-few-shot")
    assert benchmark.tasks[-1].sizes == [60] + [5] * 8 and counts == [500] * 60 + [5] * 40
    assert planned("cifar100-few-shot", seed=7)[1] == images < planned("cifar100-few-shot", **{"protocol.shots": 6})[1]
    tuning, images, counts = planned("cifar100-few-shot", **{"data.validation_per_class": "auto"})
    assert counts == [450] * 60 + [5] * 40 and images.isdisjoint(np.concatenate(tuning.held_out).tolist())


def test_head_middle_and_tail_are_divided_at_100_and_20_training_images():
    right, scored = {"accuracy": np.array([10, 8, 3, 1])}, np.array([10, 10, 30, 10])
    assert class_scores(right, scored, np.array([101, 100, 20, 19])) == {"head": 100, "middle": 27.5, "tail": 10}
    assert class_scores(right, scored, None) == {}


@pytest.fixture(scope="module")
def scarce(tmp_path_factory):
    out = tmp_path_factory.mktemp("scarce")
    return out, on_ranks(2, run, out, SCARCE)[0], checked_benchmark(load_config("demo", SMALL | SCARCE))


def test_herding_sees_only_the_images_of_the_protocol(scarce):
    out, results, benchmark = scarce
    assert results["train_images_per_task"] == [24 + 18, 6, 6]
    memory = Checkpoints(out / "checkpoints").load(finals(out / "checkpoints")[2]).extras["memory"].tolist()
    assert set(memory[8:]) == set(np.concatenate(benchmark.train[1:]).tolist())
    assert set(memory[:8]) < set(benchmark.train[0].tolist())


@torch.no_grad()
def test_the_further_scores_are_those_of_the_saved_model(scarce):
    out, results, benchmark = scarce
    method, checkpoint = load_method(out)
    model, memory, ids = method.model.eval(), checkpoint.extras["memory"].numpy(), np.concatenate(benchmark.held_out)

    def images(split, wanted):
        pixels = everything(benchmark.dataset, split, evaluation_crop(method.config))[wanted]
        return augmentation(method.config)(pixels[None], None)

    test, labels = images("test", ids), benchmark.labels["test"][ids]
    logits, exemplars = model(test), F.normalize(model.features(images("train", memory)))
    means = torch.stack([exemplars[benchmark.labels["train"][memory] == label].mean(0) for label in range(6)])
    nearest = torch.cdist(F.normalize(model.features(test)), F.normalize(means)).argmin(1).numpy()
    told = logits.masked_fill(torch.arange(6) // 2 != torch.tensor(labels)[:, None] // 2, -torch.inf).argmax(1).numpy()
    right = logits.argmax(1).numpy() == labels
    parts = {"old": labels < 4, "new": labels >= 4, "base": labels < 2, "novel": labels >= 2}
    expected = {
        name: 100 * right[own].mean() for name, own in (parts | {"middle": labels < 1, "tail": labels > 0}).items()
    }
    expected |= {"nearest_mean": 100 * np.mean(nearest == labels), "task_aware": 100 * np.mean(told == labels)}
    for name, first, second in ("harmonic", "old", "new"), ("base_novel_harmonic", "base", "novel"):
        expected[name] = 2 * expected[first] * expected[second] / (expected[first] + expected[second])
    assert {name: steps[-1] for name, steps in results["step_scores"].items()} == pytest.approx(expected)
    assert (
        results["step_scores"]["old"][0] is None
        and results["step_scores"]["task_aware"][0] == results["step_accuracy"][0]
    )
    [metrics] = [own.metrics for own in find_runs([out])]
    assert metrics["last_nearest_mean"] == pytest.approx(expected["nearest_mean"])
    assert metrics["avg_old"] == pytest.approx(np.mean(results["step_scores"]["old"][1:]))


def test_tasks_that_a_release_evaluated_leave_the_measured_scores_without_a_mean(scarce):
    out, results, _ = scarce
    progress = header(finals(out / "checkpoints")[2].path)["progress"]
    del progress["evaluations"][0]["scores"]
    start = {key: results[key] for key in ("tasks", "test_images_per_task")}
    scores = summarise(start, progress)["scores"]
    assert "avg_task_aware" not in scores
    assert all(scores[name] == results["scores"][name] for name in ("last_task_aware", "avg_harmonic"))


def test_other_shots_reuse_the_first_task_and_another_tail_reuses_nothing(scarce, tmp_path):
    out, more = scarce[0], SCARCE | {"protocol.shots": 4}

    def runs():
        other_tail = SCARCE | {"protocol.imbalance": 0.5, "protocol.classes": 2}
        return (
            run(tmp_path / "plain", more),
            run(tmp_path / "reused", more, out),
            run(tmp_path / "tail", other_tail, out),
        )

    plain, reused, tail = on_ranks(2, runs)[0]
    first = header(finals(out / "checkpoints")[0].path)["progress"]["earlier_steps"]
    assert (reused["reused_steps"], tail["reused_steps"]) == (first, 0) and first > 0
    assert reused["step_scores"] == plain["step_scores"]
    assert_same_run(tmp_path / "reused", tmp_path / "plain")
