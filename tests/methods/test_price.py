"""What a result says that it has cost, and runs that are fitted to a budget."""

from contextlib import ExitStack, nullcontext
from unittest.mock import patch

import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import flop_counter

import harness
from harness.benchmark.data import checked_benchmark
from harness.config import load_config
from harness.config.files import shipped_names
from harness.experiment.forecast import forecast
from harness.methods import Task
from harness.methods.memory_size import fitted_protocol
from harness.training.inference import Inference
from harness.training.trainer import StageTrainer
from tests.pretrained.material import without_hub
from tests.support import TINY, assert_same_run, cil, logged, on_ranks, run_interrupted, unobserved, words

BRIEF = TINY | {"protocol.classes": 4, "protocol.memory": 8, "data.train_per_class": 5, "data.test_per_class": 2}
BRIEF |= {"model.blocks": 1, "train.frozen_precision": "same", "data.feature_cache_gb": 0}


def counted_run(out, settings):
    """The results, and the TFLOP that PyTorch counts in the stages and the `Features` phases. Call it on a rank."""
    totals = []

    def counting(function):
        def call(*args):
            counter = flop_counter.FlopCounterMode(display=False)
            counter.mod_tracker = type("Whole", (nullcontext,), {"parents": {"Global"}})()  # its hooks refuse BEEF
            with sdpa_kernel(SDPBackend.MATH), counter:
                function(*args)
            totals.append(counter.get_total_flops())

        return call

    with ExitStack() as stack:
        for owner, name in (StageTrainer, "run"), (StageTrainer, "fill_bank"), (Inference, "features"):
            stack.enter_context(patch.object(owner, name, counting(getattr(owner, name))))
        return unobserved(harness.run, "demo", out, settings), sum(totals) / 1e12


def counted_and_stated(method, out):
    stages = load_config("demo", {"method": method}).stages
    short = {f"stages.{stage}.{key}": value for stage in stages for key, value in [("epochs", 1), ("batch_size", 8)]}
    settings = BRIEF | short | {"method": method, "train.epochs": 1} | without_hub(method)
    settings |= {"rpsnet": {"method.candidates": 2, "protocol.classes": 6}, "seed": {"method.experts": 1}}.get(
        method, {}
    )
    settings |= {"method.edges": 3} if method == "tpcil" else {}  # as in a real run, fewer than the graph has
    results, counted = counted_run(out, settings)
    return counted, results["tflop"]


@pytest.mark.system
def test_the_arithmetic_is_what_pytorch_counts(tmp_path):
    """One method for each kind of work: frozen extractors, Muon, a sampler, images on hand, attention, features."""
    methods = ("der-contrastive", "der-fast", "beef", "tpcil", "dytox", "ease")
    assert set(methods) <= set(shipped_names("methods"))
    [found] = on_ranks(1, lambda: {name: counted_and_stated(name, tmp_path / name) for name in methods})
    for name, (counted, stated) in found.items():
        assert stated == pytest.approx(counted, rel=0.03) and counted > 0, name


def test_memory_counts_what_is_kept_and_not_the_teacher(tmp_path):
    [results] = on_ranks(1, unobserved, harness.run, "demo", tmp_path, BRIEF | {"method": "icarl"})
    model, images = harness.load_model(tmp_path), 8 * 3 * 28 * 28
    assert results["exemplars"] == 8
    assert results["memory_mb"] * 2**20 == sum(own.nbytes for own in model.state_dict().values()) + images
    assert results["memory_mb_backbones"] * 2**20 == sum(own.nbytes for own in model.newest.parameters()) + images


@pytest.mark.parametrize("method", ["foster", "beef-compress"])
def test_memory_counts_the_scored_model_beside_a_compressed_one(method, tmp_path):
    [results] = on_ranks(1, unobserved, harness.run, "demo", tmp_path, BRIEF | {"method": method})
    model, images = harness.load_model(tmp_path), 8 * 3 * 28 * 28
    scored, extractor = (sum(own.nbytes for own in part.state_dict().values()) for part in (model, model.newest))
    student = extractor + 4 * (model.dim + 1) * len(model.class_names)
    assert results["memory_mb"] * 2**20 == scored + student + images
    assert results["memory_mb_backbones"] * 2**20 == sum(own.nbytes for own in model.newest.parameters()) + images


def test_ders_budget_buys_the_published_numbers_of_exemplars():
    budget = (10 * 463_504 * 4 + 2000 * 3072) / 2**20
    keys = {"model.backbone": "resnet32", "protocol.budget_mb": budget}
    found = [
        fitted_protocol(
            load_config("cifar100-b0-10", keys | {"method": name}), Task(0, tuple(range(0, 101, 10)))
        ).memory
        for name in ("der-pycil", "memo", "icarl", "foster")
    ]
    assert found == [2000, 3312, 7431, 7431]


def test_a_run_stays_within_its_memory_and_a_budget_too_small_or_too_large_says_so(tmp_path):
    settings = {key: value for key, value in BRIEF.items() if key != "protocol.memory"} | {"method": "tpcil"}
    settings |= {"method.edges": 2, "train.epochs": 1}
    [results] = on_ranks(1, unobserved, harness.run, "demo", tmp_path, settings | {"protocol.budget_mb": 0.11})
    assert 0.11 - 4 * 3 * 28 * 28 / 2**20 < results["memory_mb_backbones"] <= 0.11  # one more for each class is over
    assert harness.load_model(tmp_path).class_names == results["class_names"]
    small, large = (cil("demo", *words(settings), f"protocol.budget_mb={size}", "--dry-run") for size in (0.05, 9))
    assert (small.returncode, "too small for tpcil" in small.stderr) == (2, True)
    assert "room for all 20 training images" in large.stdout


def test_a_length_in_steps_stretches_the_schedule_and_leaves_other_stages(tmp_path):
    settings = {"train.steps": 10, "train.warmup": 0, "train.decay": "milestones", "train.milestones": [1]}
    settings |= {"stages.balance.epochs": 2, "stages.balance.batch_size": 16}
    on_ranks(1, unobserved, harness.run, "demo", tmp_path, BRIEF | settings)
    lines = logged(tmp_path)
    assert [line["lr"] for line in lines if line["stage"] == "train"] == pytest.approx(([0.02] * 5 + [0.002] * 5) * 2)
    assert sum(line["stage"] == "balance" for line in lines) == 2


def test_each_task_spends_its_share_of_the_arithmetic_also_after_a_stop(tmp_path):
    budget = 5e-4
    settings = BRIEF | {"protocol.budget_tflop": budget, "stages.balance.epochs": 2, "train.warmup": 1}

    def runs():
        config = load_config("demo", settings)
        results, counted = counted_run(tmp_path / "whole", settings)
        unobserved(harness.run, config, tmp_path / "plain")
        assert unobserved(run_interrupted, config, tmp_path / "stopped", lambda place: place.stage_steps == 2)
        expected = forecast(config, checked_benchmark(config))
        return results, counted, expected, harness.run(config, tmp_path / "stopped")["tflop"]

    [(results, counted, expected, after_stops)] = on_ranks(1, runs)
    assert_same_run(tmp_path / "stopped", tmp_path / "plain")
    assert results["tflop"] == after_stops == pytest.approx(expected.tflop)
    assert results["tflop"] == pytest.approx(counted, rel=0.03)
    for task in range(2):
        stages = [found for at, found in expected.prices.items() if at[0] == task]
        spent = sum(price.flops(stage) for stage, price in stages)
        largest_step = max(price.flops(stage.in_steps(1)) for stage, price in stages)
        assert 0 <= budget * 1e12 / 2 - spent < largest_step
    done = cil("demo", *words(settings | {"protocol.budget_tflop": 1e-6}), "--dry-run")
    assert (done.returncode, "even with the fewest steps" in done.stderr) == (2, True)


@pytest.mark.parametrize(("views", "keeps_length"), [(2, True), (0, False)])
def test_a_budget_shortens_a_classifiers_stage_only_if_its_steps_run_the_extractors(views, keeps_length):
    config = load_config("demo", BRIEF | {"train.epochs": 40, "train.min_steps": 60, "train.classifier_views": views})
    benchmark = checked_benchmark(config)
    usual = forecast(config, benchmark)
    halved = forecast(config.changed("protocol", budget_tflop=usual.tflop / 2), benchmark)
    (*_, train, balance), (*_, short_train, short_balance) = usual.stages, halved.stages
    assert (balance.name, short_balance.steps == balance.steps) == ("balance", keeps_length)
    assert short_train.steps < train.steps / 2
    assert halved.tflop == pytest.approx(usual.tflop / 2, rel=0.05) and halved.tflop <= usual.tflop / 2


def test_a_run_warns_if_its_budget_leaves_a_stage_less_than_an_epoch(tmp_path):
    settings = BRIEF | {"method": "replay", "train.epochs": 1, "train.batch_size": 2}
    config = load_config("demo", settings)
    benchmark = checked_benchmark(config)
    usual = forecast(config, benchmark)
    assert (
        usual.starved() == forecast(config.changed("protocol", budget_tflop=2 * usual.tflop), benchmark).starved() == []
    )

    settings["protocol.budget_tflop"] = usual.tflop / 2
    [results] = on_ranks(1, unobserved, harness.run, "demo", tmp_path, settings)
    steps = sum(line["task"] == 1 for line in logged(tmp_path))
    assert f"of task 2 only {steps} of the {usual.stages[-1].steps} steps" in results["warnings"][0]
    assert results["warnings"][0] in cil("demo", *words(settings), "--dry-run").stdout
