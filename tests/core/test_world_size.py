"""The number of ranks and the ZeRO stage change nothing beyond rounding."""

import copy
from itertools import cycle

import numpy as np
import pytest
import torch

import harness
from harness.benchmark.data import checked_benchmark
from harness.config import load_config
from harness.methods import Herd
from harness.methods.lifecycle import expand, new_method, phases
from harness.speed.baseline import PlainDER
from harness.trained.loading import load_method
from harness.training.distributed import Control, start_runtime
from harness.training.executor import Executor
from harness.training.fast_paths import PLAIN
from sharding.plan import Draw
from sharding.randomness import derive
from tests.float64 import assert_same_losses, run_in_float64
from tests.support import TINY, assert_same_run, logged, on_ranks, run_tiny

# "m" is a memory image and "n" a new one. Ranks take consecutive runs.
BATCHES = {
    "mixed": "nmnnmn",
    "the last rank has no memory sample": "mmnnnn",
    "no new sample": "mmmm",
    "no memory sample": "nnnn",
    "does not divide": "nmnnmnm",
    "a rank has no rows": "nm",
    "one image": "n",
}


def new_executor(config):
    return Executor(config, checked_benchmark(config), Control(start_runtime(config), float("inf")))


def third_task(executor, pattern=None):
    """The real trainer, with two old extractors that differ. With a `pattern`, every step has that one batch."""
    method, benchmark = new_method(executor.config), executor.benchmark
    for task in benchmark.tasks:
        expand(method, task)
        for parameter in method.model.newest.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
    method.to(executor.runtime.device)
    stage = next(phases(method, benchmark.data(method.task, benchmark.train[0])))
    trainer = executor.trainer(method, stage, key=0)
    if pattern is None:
        return trainer
    pools = {"m": cycle(benchmark.train[0][::5]), "n": cycle(benchmark.train[2][::5])}
    ids = np.array([next(pools[kind]) for kind in pattern])
    trainer.plan.draw = lambda step: Draw(ids, derive(derive(7, ids), np.arange(2)[:, None]))
    return trainer


def one_step(executor, pattern):
    trainer = third_task(executor, pattern)
    with trainer.session() as remaining:
        engine = trainer.open_engine()
        losses = engine.forward(lambda: trainer.losses(trainer.batch(next(remaining)), PLAIN))
        engine.backward(losses["loss"])
        gradients = {name: engine.gradient(name).clone() for name in trainer.parameters}
        statistics = {name: buffer.clone() for name, buffer in trainer.method.named_buffers()}
        return trainer.watch.read(1, losses), gradients, statistics


def every_batch(zero_stage, **overrides):
    executor = new_executor(load_config("demo", TINY | {"engine.zero_stage": zero_stage} | overrides))
    return {name: one_step(executor, pattern) for name, pattern in BATCHES.items()}


@pytest.fixture(scope="module")
def single_process():
    return on_ranks(1, every_batch, 0)[0]


@pytest.mark.parametrize(
    ("ranks", "zero_stage"),
    [(3, 0), (2, 2), *(pytest.param(*case, marks=pytest.mark.system) for case in [(2, 0), (3, 1), (3, 2)])],
)
def test_losses_gradients_and_statistics_equal_the_single_process_ones(single_process, ranks, zero_stage):
    for found in on_ranks(ranks, every_batch, zero_stage):
        torch.testing.assert_close(found, single_process, atol=1e-5, rtol=1e-5)
    losses, gradients, _ = single_process["mixed"]
    assert set(losses) == {"loss", "ce", "cec", "cfc"}
    assert gradients["heads.projector.0.weight"].abs().sum() > 0
    assert single_process["no new sample"][0]["cfc"] == 0


@pytest.mark.parametrize("twin", [{"engine.tuned": False}, {"engine.recompute": True}, {"engine.frozen": "grouped"}])
def test_each_way_to_compute_a_step_gives_the_same_one(single_process, twin):
    torch.testing.assert_close(on_ranks(1, every_batch, 0, **twin)[0], single_process, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("zero_stage", [0, 1, 2])
def test_steps_through_deepspeed_equal_plain_pytorch(zero_stage):
    """Gradients here are far above the norm of 1 that DeepSpeed clips to unless told not to."""

    def both():
        keys = {"engine.zero_stage": zero_stage, "train.frozen_precision": "same"}
        executor = new_executor(load_config("demo", TINY | keys))
        trainer = third_task(executor, BATCHES["mixed"])
        method, plain = trainer.method, PlainDER(executor.config)
        parts = method.model.extractors, method.model.classifier, method.heads["projector"]
        plain.extractors, plain.classifier, plain.projector = copy.deepcopy(parts)
        plain.old_classes = method.task.old_classes
        plain.extractors[-1].train()
        optimizer = torch.optim.SGD([p for p in plain.parameters() if p.requires_grad], 0.01, 0.9, weight_decay=5e-4)
        with trainer.session() as remaining:
            for _ in range(3):
                outcome = trainer.step(next(remaining), 0.01)
                ours, theirs = outcome.losses["loss"], plain(outcome.batch.images, outcome.batch.labels)
                optimizer.zero_grad()
                theirs.backward()
                assert torch.nn.utils.get_total_norm([p.grad for p in optimizer.param_groups[0]["params"]]) > 2
                optimizer.step()
                torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
        torch.testing.assert_close(parts[0].state_dict(), plain.extractors.state_dict(), atol=1e-5, rtol=1e-4)

    on_ranks(1, both)


WITH_RESET = {"train.warmup": 1, "method.aux": True, "data.train_per_class": 7, "protocol.memory": 12}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    run_in_float64(folder, WITH_RESET)
    return folder


@pytest.mark.parametrize(("ranks", "zero_stage"), [(1, 1), (1, 2), (2, 0), (2, 1), (2, 2), (3, 0), (3, 1), (3, 2)])
@pytest.mark.system
def test_a_run_logs_the_same_losses(reference, tmp_path, ranks, zero_stage):
    results = run_in_float64(tmp_path, WITH_RESET | {"engine.zero_stage": zero_stage}, ranks)
    assert (results["world_size"], results["zero_stage"]) == (ranks, zero_stage)
    assert_same_losses(tmp_path, reference)


@pytest.mark.parametrize(("ranks", "zero_stage"), [(1, 0), pytest.param(2, 2, marks=pytest.mark.system)])
def test_wa_keeps_its_classifier_non_negative_at_any_zero_stage(tmp_path, ranks, zero_stage):
    keys = {"method": "wa", "protocol.classes": 4}
    run_in_float64(tmp_path / "run", keys | {"engine.zero_stage": zero_stage}, ranks)
    classifier = harness.load_model(tmp_path / "run").classifier
    assert classifier.bias is None and classifier.weight.min() == 0
    norms = classifier.weight.norm(dim=1)
    assert norms[:2].mean().item() == pytest.approx(norms[2:].mean().item())
    if zero_stage:  # whose own copy of the weights must be clamped too
        run_in_float64(tmp_path / "plain", keys)
        assert_same_losses(tmp_path / "run", tmp_path / "plain")


def test_the_same_command_twice_gives_identical_results(tiny_run, tmp_path):
    run_tiny(tmp_path / "again")
    assert_same_run(tmp_path / "again", tiny_run)
    run_tiny(tmp_path / "other", {"seed": 1})
    assert logged(tmp_path / "other")[0]["loss"] != logged(tiny_run)[0]["loss"]


def test_a_fixed_model_gets_the_same_counts_and_exemplars(tiny_run):
    def infer():
        method, _ = load_method(tiny_run)
        executor = new_executor(method.config)
        exemplars = executor.inference.exemplars(method, executor.benchmark.train[2], 3, 0, Herd())
        return executor.inference.evaluate(method), exemplars.tolist()

    [expected] = on_ranks(1, infer)
    assert len(expected[1]) == 6
    assert on_ranks(2, infer) + on_ranks(3, infer) == [expected] * 5


def test_per_rank_batch_norm_is_another_experiment_and_is_recorded(reference, tmp_path):
    settings = WITH_RESET | {"model.batch_norm": "per-rank", "protocol.classes": 2}
    assert run_in_float64(tmp_path, settings, ranks=2)["batch_norm"] == "per-rank"
    assert logged(tmp_path)[0]["loss"] != pytest.approx(logged(reference)[0]["loss"], abs=1e-3)
