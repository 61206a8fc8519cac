"""Frozen extractors in int8, and the fixed views of a stage that trains only a classifier."""

import os
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import harness
from harness.benchmark.data import planned_benchmark
from harness.config import load_config
from harness.experiment.forecast import forecast
from harness.methods.der import DER
from harness.models.backbones import build_extractor
from harness.training import int8
from harness.training.frozen import FrozenPath, folded
from tests.core.test_world_size import new_executor, third_task
from tests.methods.watching import without_pages
from tests.support import TINY, cil, logged, on_ranks, run_tiny, words

pytestmark = pytest.mark.skipif(not int8.is_available(), reason="needs oneDNN on x86")
SHORT = {"protocol.classes": 4, "data.test_per_class": 4}


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"model.stem": "imagenet"}, 66),
        ({"model.width": 8, "model.blocks": 2, "model.stem": "cifar"}, 32),
        ({"model.backbone": "resnet32", "model.width": 32, "model.stem": "imagenet-3x3"}, 16),
        ({"model.backbone": "resnet32-conv", "model.width": 64}, 16),
        ({"model.backbone": "convnet", "model.stem": "cifar"}, 28),
    ],
)
@torch.no_grad()
def test_features_are_near_the_exact_ones_and_do_not_depend_on_the_batch(settings, size):
    torch.manual_seed(0)
    extractor = build_extractor(load_config("demo", {"model.zero_init": False} | settings))
    sample, images = torch.randn(2, 32, size, size, 3).permute(0, 1, 4, 2, 3) * torch.rand(2, 32, 1, 1, 1)
    for _ in range(20):
        extractor.train()(sample)
    assert int8.can_quantise(extractor)
    quantised = int8.Int8Extractor(folded(extractor), sample)
    whole = quantised(images)
    assert 0 < relative_error(whole, extractor.eval()(images)) < 0.08
    for rows in (0, 1, 5):
        assert torch.equal(quantised(images[:rows]), whole[:rows])


@torch.no_grad()
def test_an_extractor_that_int8_would_spoil_stays_in_floating_point(caplog):
    torch.manual_seed(0)
    sound, spoiled = (build_extractor(load_config("demo", {"model.zero_init": False})).eval() for _ in range(2))
    spoiled.stem[0][1].bias[0] = 1e4  # a channel that takes all of the grid, and that nothing reads
    spoiled.stages[0][0].first[0].weight[:, 0], spoiled.stages[0][0].second[1].bias[0] = 0, -1e5
    images = torch.randn(8, 3, 28, 28)
    runtime = SimpleNamespace(device=torch.device("cpu"), precision="fp32", dtype=torch.float32, rank=0, tuned=False)
    first, second = FrozenPath(runtime).int8_features([sound, spoiled], images)(images).chunk(2, dim=1)
    assert relative_error(second, spoiled(images)) < 1e-4 < relative_error(first, sound(images)) < 0.08
    assert "Frozen extractor 2 stays in floating point" in caplog.text


@pytest.mark.system
def test_the_largest_products_do_not_overflow_without_vnni():
    program = (
        "import torch; from harness.training.int8 import Grid, Int8Conv\n"
        "conv = torch.nn.Conv2d(64, 16, 1).requires_grad_(False); conv.weight.fill_(1); conv.bias.zero_()\n"
        "x = torch.full((2, 64, 4, 4), 255, dtype=torch.uint8)\n"
        "print(Int8Conv(conv, Grid(1 / 255, 0), Grid(0.5, 0))(x).unique().tolist())"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip() == "[128]"


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "activation", nn.Identity()),
        lambda block: block.register_forward_hook(lambda module, inputs, output: output - 1),
        lambda block: block.first.append(nn.Tanh()),
    ],
)
def test_a_network_that_a_method_has_changed_stays_in_floating_point(change):
    extractor = build_extractor(load_config("demo"))
    change(extractor.stages[-1][-1])
    assert not int8.can_quantise(extractor)


def features_by_view(precision):
    trainer = third_task(new_executor(load_config("demo", TINY | {"train.frozen_precision": precision})))
    found = {}
    with trainer.session() as remaining:
        for batch in map(trainer.batch, remaining):
            found |= dict(zip(batch.keys.tolist(), trainer.extract(batch.images).tolist(), strict=True))
    return found


def test_features_have_the_same_bits_on_any_number_of_ranks():
    [(alone, exact)] = on_ranks(1, lambda: (features_by_view("auto"), features_by_view("same")))
    first, second = on_ranks(2, features_by_view, "int8")
    assert first | second == alone and first.keys().isdisjoint(second)
    assert 0 < relative_error(*(torch.tensor(list(found.values())) for found in (alone, exact))) < 0.08


def test_only_training_stages_run_in_int8_and_the_results_say_so(tmp_path):
    def watched():
        from harness.experiment.runner import Experiment

        forward, switch, now, used = int8.Int8Extractor.forward, Experiment._switch, [], set()
        Experiment._switch = lambda experiment, activity: now.append(activity) or switch(experiment, activity)
        int8.Int8Extractor.forward = lambda extractor, images: used.add(now[-1]) or forward(extractor, images)
        others = {"a": {"train.frozen_precision": "same"}, "b": {"method": "icarl"}, "c": {}}
        runs = [harness.run("demo", tmp_path / name, TINY | SHORT | keys) for name, keys in others.items()]
        return used, [results["frozen_precision"] for results in runs]

    assert on_ranks(1, without_pages, watched) == [({"setup", "train", "view_bank"}, ["same", "same", "int8"])]
    exact, rounded = ([line["loss"] for line in logged(tmp_path / name) if line["task"]] for name in "ac")
    assert rounded[0] != exact[0] and rounded[0] == pytest.approx(exact[0], rel=0.01)


def test_int8_is_refused_for_another_network_and_auto_leaves_it_as_it_is(tmp_path):
    keys = TINY | SHORT | {"model.backbone": "examples/anchored.py:small_net"}
    done = cil("demo", *words(keys), "train.frozen_precision=int8", "--out", tmp_path / "run")
    assert done.returncode == 2 and "the harness's own networks" in done.stderr and not (tmp_path / "run").exists()
    assert run_tiny(tmp_path / "run", keys)["frozen_precision"] == "same"
    with pytest.raises(harness.InputError, match="needs an x86 CPU"):
        int8.device_takes_int8(load_config("demo", {"train.frozen_precision": "int8"}), torch.device("cuda"))


class ReadsImages(DER):
    def balance_losses(self, batch):
        return {"ce": batch.cross_entropy(self.model(batch.images) / self.settings.delta, batch.labels)}


@pytest.mark.parametrize(
    ("preset", "keys", "views"),
    [
        ("cifar100-b0-10", {}, 0),
        ("cifar100-b0-10", {"train.epochs": 100}, 4),
        ("cifar100-b0-10", {"train.classifier_views": 6}, 6),
        ("cifar100-mini", {"method": "beef"}, 4),
        ("cifar100-mini", {"method": "mcg"}, 4),
        ("cifar100-mini", {"train.classifier_views": 0}, 0),
        ("cifar100-mini", {"stages.balance.epochs": 4}, 0),  # a bank would save nothing
        ("cifar100-mini", {"method": ReadsImages}, 4),
        ("custom", {"data.path": "demo"}, 4),
    ],
)
def test_a_classifier_gets_fixed_views_except_in_a_published_recipe_at_full_length(preset, keys, views):
    config = load_config(preset, keys | {"model.width": 2, "model.blocks": 1})
    stages = forecast(config, planned_benchmark(config)).stages
    assert {stage.bank_views / stage.images for stage in stages if stage.name in ("balance", "fuse")} == {views}
    assert not any(stage.bank_views for stage in stages if stage.name in ("train", "gate"))


def test_a_subclass_that_reads_the_images_gets_the_views_that_its_parent_looks_up(tmp_path):
    keys = SHORT | {"train.frozen_precision": "same"}
    run_tiny(tmp_path / "parent", keys)
    run_tiny(tmp_path / "child", keys | {"method": f"{__file__}:ReadsImages"})
    parent, child = ([line["loss"] for line in logged(tmp_path / name)] for name in ("parent", "child"))
    assert child == pytest.approx(parent, abs=1e-3)


def test_a_classifier_with_fixed_views_reads_each_image_once_however_long_it_trains(tmp_path):
    def counted():
        from harness.training.feed import Feed

        pixels, reads = Feed._pixels, Counter()

        def counting(feed, split, crop, draws):
            for draw, fetched in pixels(feed, split, crop, draws):
                reads[0 if draw.slots is None else len(draw.slots)] += len(draw.ids)
                yield draw, fetched

        Feed._pixels = counting
        results = harness.run("demo", tmp_path, TINY | SHORT | {"stages.balance.epochs": 9})
        return results["classifier_views"], {views: count for views, count in reads.items() if views}

    assert on_ranks(1, without_pages, counted) == [(4, {4: 4 * 9})]
