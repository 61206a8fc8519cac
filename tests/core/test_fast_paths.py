"""Each saving against the plain computation that it replaces."""

import itertools
import json
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.config import load_config
from harness.models.backbones import build_extractor
from harness.process import borrowed_process
from harness.speed.meters import alternated
from harness.speed.suite import run_suite
from harness.storage.folder import read_results
from harness.training.distributed import choose_precision
from harness.training.frozen import _in_pieces, folded
from launchers.commands.bench import print_figures
from tests.core.test_world_size import new_executor, third_task
from tests.float64 import assert_same_losses, run_in_float64
from tests.support import TINY, cil, on_ranks


class Branching(nn.Module):
    """The convolution's output is also used without its BatchNorm, so that pair must not be folded."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, x):
        x = self.conv(x)
        return x + self.norm(x)


@pytest.mark.parametrize(
    ("backbone", "left"),
    [("resnet", 0), ("resnet32", 0), ("resnet18", 0), ("convnet", 1), (f"{__file__}:Branching", 1)],
)
def test_folding_batch_norm_keeps_the_features(backbone, left):
    extractor = build_extractor(load_config("demo", {"model.backbone": backbone, "model.zero_init": False}))
    images = torch.randn(4, 3, 28, 28)
    with torch.no_grad():
        extractor.train()(images * 2 + 1)
        fast = folded(extractor)
        torch.testing.assert_close(fast(images), extractor.eval()(images), atol=1e-4, rtol=1e-4)
    assert sum(isinstance(layer, nn.BatchNorm2d) for layer in fast.modules()) == left


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    run_in_float64(folder, {"engine.tuned": False})
    return folder


def test_a_whole_run_agrees_with_its_plain_twin(plain_run, tmp_path):
    assert run_in_float64(tmp_path)["accuracy_matrix"] == read_results(plain_run)["accuracy_matrix"]
    assert_same_losses(tmp_path, plain_run)


def test_a_large_batch_in_pieces_gives_the_same_features():
    extractor, images = build_extractor(load_config("demo")).eval(), torch.randn(40, 3, 256, 256)
    with torch.no_grad():
        torch.testing.assert_close(_in_pieces(extractor, extractor)(images), extractor(images))


def test_outside_training_an_extractor_sees_an_image_once(tmp_path):
    def counted():
        from harness.models.resnet import ResNet
        from harness.training.distributed import Control

        forward, vote, passes, state = ResNet.forward, Control.each, Counter(), {}

        def each(control, items):
            state["activity"] = getattr(getattr(control.save, "__self__", None), "activity", None)
            yield from vote(control, items)
            state.clear()

        def counting(extractor, images):
            if isinstance(images, torch.Tensor):
                passes[state.get("activity")] += len(images)
            return forward(extractor, images)

        ResNet.forward, Control.each = counting, each
        harness.run("demo", tmp_path, TINY)
        return passes

    [passes] = on_ranks(1, counted)
    assert passes["evaluation"] == 3 * 120 + (18 + 2 * 16 + 3 * 18)  # not 40 + 2 * 80 + 3 * 120; and the exemplars
    assert passes["herding"] == (1 + 2 + 3) * 22


def bank_and_fresh_features(ranks_folder):
    executor = new_executor(load_config("demo", TINY | {"method.view_bank": 40, "engine.bank_dir": ranks_folder}))
    trainer = third_task(executor)
    trainer.fill_bank()
    assert not list(ranks_folder.iterdir())
    with trainer.session() as remaining:
        for batch in map(trainer.batch, remaining):
            torch.testing.assert_close(batch.frozen, trainer.extract(batch.images), rtol=1e-3, atol=1e-4)
    return trainer.bank.features.tobytes()


def test_bank_features_equal_fresh_ones_and_have_the_same_bits_on_any_number_of_ranks(tmp_path):
    [alone] = on_ranks(1, bank_and_fresh_features, tmp_path)
    assert len(alone) == 44 * 40 * 64 * 2
    assert on_ranks(3, bank_and_fresh_features, tmp_path) == [alone] * 3


def test_a_bank_that_does_not_fit_is_refused_before_training(tmp_path):
    from harness.training.bank import check_room

    with pytest.raises(harness.InputError, match="bank_dir"):
        check_room(tmp_path, 10**17)
    assert "43.62 GB" in cil("run", "imagenet1000-b0-10", "method.view_bank=32", "--dry-run").stdout


def test_precision_follows_the_hardware():
    assert [choose_precision("auto", gpu) for gpu in (None, (7, 0), (8, 0), (9, 0))] == ["fp32", "fp16", "bf16", "bf16"]
    with pytest.raises(harness.InputError, match="no native bf16"):
        choose_precision("bf16", (7, 5))


@pytest.mark.parametrize("zero_stage", [0, 2])
def test_fp16_lowers_its_loss_scale_until_steps_succeed(zero_stage):
    def steps(precision):
        settings = {"train.precision": precision, "engine.zero_stage": zero_stage, "train.epochs": 9}
        trainer, kinds = third_task(new_executor(load_config("demo", TINY | settings)), "nmnn"), set()
        trainer.method.model.classifier.register_forward_hook(lambda *call: kinds.add(call[2].dtype))
        with trainer.session() as batches:
            engine = trainer.open_engine()
            engine.loss_scale.value = 2.0**20 if engine.scaled else 1.0
            while not engine.updates:
                assert trainer.step(next(batches), 0.1).finite
            return kinds, engine.loss_scale.value, engine.state()["model.classifier.weight/momentum_buffer"]

    [(kinds, scale, momentum)], [(_, _, exact)] = on_ranks(1, steps, "fp16"), on_ranks(1, steps, "fp32")
    assert kinds == {torch.float16}
    assert 1 < scale < 2**20
    torch.testing.assert_close(momentum, exact, atol=0.01, rtol=0.02)


@pytest.mark.system
def test_the_benchmark_runs_on_two_ranks_and_counts_their_collectives(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # it keeps its speeds there
    small = ["model.width=2", "train.batch_size=8", "engine.device=cpu"]
    done = cil("bench", "--json", "--nproc", 2, "--shapes", "cifar", *small)
    figures = json.loads(done.stdout)
    tasks = figures["shapes"]["cifar"]["tasks"]
    assert [task["task"] for task in tasks] == [1, 5, 10]
    # Twenty BatchNorms each way, a gather each way for the views and for the old features, and the gradients.
    assert [task["exact"]["split"]["collectives"] for task in tasks] == [43, 45, 45]
    assert len(figures["projections"]) == 8
    ratios = sorted(np.divide(tasks[2]["baseline"]["rounds"], tasks[2]["exact"]["rounds"]))
    assert figures["shapes"]["cifar"]["ratio_spreads"]["exact"] == {
        "least": ratios[0],
        "median": ratios[2],
        "most": ratios[4],
    }
    print_figures(figures)
    assert f"{ratios[2]:.2f} ({ratios[0]:.2f} to {ratios[4]:.2f})" in capsys.readouterr().out


def test_the_benchmark_records_a_fast_path_that_it_had_to_drop():
    small = {"model.width": 2, "model.blocks": 1, "train.batch_size": 8, "data.workers": 0, "engine.device": "cpu"}
    no_compiler = patch("harness.training.fast_paths.try_compiler", side_effect=OSError("no Python.h"))
    with borrowed_process(), no_compiler:
        _, figures = itertools.islice(run_suite(["cifar"], small | {"engine.compile": True}, None, print), 2)
    assert figures["shapes"]["cifar"]["dropped_fast_paths"] == {"compile": "OSError: no Python.h"}


def test_the_sides_of_a_benchmark_take_turns_in_both_directions():
    clock = itertools.count()
    assert alternated(dict.fromkeys("ab", clock.__next__), 3) == {"a": [0, 3, 4], "b": [1, 2, 5]}


def test_narrow_networks_train_channels_last_without_corrupting_memory():
    def gradients():
        torch.manual_seed(0)
        for width in (2, 4, 8, 12, 20):
            extractor = build_extractor(load_config("demo", {"model.width": width, "model.stem": "cifar"}))
            images, weights = torch.randn(8, 3, 56, 56), extractor.stages[1][0].shortcut[0].weight
            layouts = images, images.contiguous(memory_format=torch.channels_last)
            plain, fast = (torch.autograd.grad(extractor(x).square().sum(), weights) for x in layouts)
            assert (fast[0] - plain[0]).norm() < 0.02 * plain[0].norm()  # rounding can flip a single ReLU

    on_ranks(1, gradients)
