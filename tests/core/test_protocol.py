"""Tasks, orders and sizes, and that a run sees only what its protocol allows."""

from collections import Counter
from statistics import fmean

import numpy as np
import pytest
import torch

import harness
from harness.benchmark.data import checked_benchmark, planned_benchmark
from harness.benchmark.orders import class_order, imagenet100_labels
from harness.config import load_config
from harness.experiment.forecast import forecast
from harness.models.backbones import build_extractor
from harness.models.network import parameter_count
from harness.trained.loading import load_method
from tests.support import TINY, cil, logged, on_ranks


@pytest.mark.parametrize(
    ("preset", "overrides", "sizes", "start"),
    [
        ("cifar100-b0-5", {}, [20] * 5, [87, 0, 52]),
        ("cifar100-b0-10", {"protocol.order": "der-2"}, [10] * 10, [58, 30, 93]),
        ("cifar100-b0-20", {"protocol.order": "der-3"}, [5] * 20, [71, 54, 45]),
        ("cifar100-b50-2", {"protocol.order": "pycil"}, [50, 25, 25], [68, 56, 78]),
        ("cifar100-b50-5", {"protocol.order": 1993}, [50] + [10] * 5, [68, 56, 78]),
        ("cifar100-mini", {}, [4] * 5, [87, 0, 52]),
        ("imagenet100-b0-10", {}, [10] * 10, [68, 56, 78]),
        ("imagenet100-b50-10", {}, [50] + [5] * 10, [68, 56, 78]),
        ("imagenet1000-b0-10", {}, [100] * 10, [54, 7, 894]),
        ("demo", {"protocol.order": ["bag", "coat", "dress", "trouser"]}, [2, 2], [8, 4, 3]),
    ],
)
def test_presets_have_their_published_tasks_and_orders(preset, overrides, sizes, start):
    benchmark = planned_benchmark(load_config(preset, overrides))
    assert benchmark.tasks[-1].sizes == sizes
    assert benchmark.class_order[:3] == start
    assert len(set(benchmark.class_order)) == sum(sizes)


def test_the_two_imagenet_100s_are_told_apart():
    assert len(set(imagenet100_labels("der")) & set(imagenet100_labels("pycil"))) == 9
    protocol = load_config("imagenet100-b0-10").protocol
    with pytest.raises(harness.InputError, match="not der's ImageNet-100"):
        class_order(protocol, [f"n{number:08d}" for number in range(100)])


@pytest.mark.parametrize(
    ("preset", "overrides", "count"),
    [
        ("cifar100-b0-10", {}, 11_168_832),
        ("imagenet100-b0-10", {}, 11_176_512),
        ("imagenet100-b50-10", {}, 11_168_832),
        ("cifar100-b0-10", {"model.backbone": "resnet32"}, 463_504),
        ("imagenet100-b0-10", {"model.backbone": "resnet50", "data.image_size": 32}, 23_508_032),
    ],
)
def test_extractors_have_their_published_sizes(preset, overrides, count):
    assert parameter_count(build_extractor(load_config(preset, overrides))) == count


def test_ten_cifar_tasks_have_the_published_parameter_counts():
    def parameters(method):
        config = load_config("cifar100-b0-10", {"method": method})
        return forecast(config, planned_benchmark(config)).parameters

    assert round(fmean(parameters("der-contrastive")) / 1e6, 1) == 61.6
    assert parameters("dytox")[-1] == 10_733_584
    assert fmean(parameters("mcg")) / 1e6 == pytest.approx(72.8, abs=0.3)


def test_a_dry_run_counts_the_steps_that_the_run_takes(tiny_run):
    done = cil("run", tiny_run / "config.yaml", "--dry-run")
    assert f"3 tasks, {logged(tiny_run)[-1]['step']} steps" in done.stdout


@pytest.mark.parametrize(
    ("overrides", "quotas"),
    [({}, [9, 4, 3]), ({"protocol.memory_per_class": 20, "data.validation_per_class": 5}, [11, 11, 11])],
)
def test_training_and_memory_hold_no_held_out_image_or_future_class(tmp_path, overrides, quotas):
    config = load_config("demo", TINY | overrides)

    def spied():
        from harness.training.executor import Executor
        from harness.training.feed import Feed

        inputs, stage, fetched = Feed.inputs, Executor.prefetch, []

        def spy(feed, plan, *rest):
            fetched[-1].update(("train", int(sample)) for step in range(plan.steps) for sample in plan.draw(step).ids)
            return inputs(feed, plan, *rest)

        Feed.inputs, Executor.prefetch = spy, lambda *args: (fetched.append(set()), stage(*args))
        harness.run(config, tmp_path)
        return fetched

    [fetched] = on_ranks(1, spied)
    benchmark, memory = checked_benchmark(config), np.empty(0, dtype=int)
    labels = benchmark.dataset.labels["train"]
    held_out = {(benchmark.held_out_split, sample) for sample in np.concatenate(benchmark.held_out).tolist()}
    for task, trained in enumerate(fetched):
        assert not trained & held_out
        own = {sample for split, sample in trained if split == "train"}
        assert len(own) == len(trained)
        assert Counter(labels[list(own - set(memory))]) == {2 * task: 11, 2 * task + 1: 11}
        assert set(memory) <= own

        previous, memory = memory, load_method(tmp_path, task)[1].extras["memory"].numpy()
        assert set(memory) <= own
        assert Counter(labels[np.unique(memory)]) == dict.fromkeys(range(2 * task + 2), quotas[task])
        for label in range(2 * task):
            assert list(memory[labels[memory] == label]) == list(previous[labels[previous] == label][: quotas[task]])


def test_old_extractors_never_change_in_the_live_model(tmp_path):
    def spied():
        from harness.training.inference import Inference

        evaluate, states = Inference.evaluation, []

        def spy(inference, method, memory):
            states.append([{k: v.clone() for k, v in part.state_dict().items()} for part in method.model.extractors])
            return evaluate(inference, method, memory)

        Inference.evaluation = spy
        harness.run("demo", tmp_path, TINY | {"engine.zero_stage": 1})
        return states

    [(first, second, third)] = on_ranks(1, spied)
    torch.testing.assert_close(third[:2], second, rtol=0, atol=0)
    torch.testing.assert_close(second[:1], first, rtol=0, atol=0)
    for key in ("stem.0.0.weight", "stem.0.1.running_mean"):
        assert not torch.equal(third[2][key], third[1][key])
