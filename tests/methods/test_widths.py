"""Extractors that differ in width. The contract runs `examples/narrow.py` too, for resuming, ranks and export."""

from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from harness.analysis.command import analyze
from harness.benchmark.data import checked_benchmark
from harness.config import load_config
from harness.config.views import augmentation, evaluation_crop
from harness.methods import Task
from harness.methods.lifecycle import new_method
from sharding.dataset import LoaderOptions
from sharding.errors import InputError
from sharding.plan import Draw
from tests.support import TINY, unobserved

NARROW = {"method": f"{Path(__file__).parents[2]}/examples/narrow.py:Narrow", "model.width": 4}
NARROW |= {"method.later_width": 2, "method.feature_adjustment": True}
TASKS = [Task(index, (0, 2, 4, 6)) for index in range(3)]


def test_each_extractor_has_its_own_columns_and_scale_whatever_is_known_already():
    model, images = new_method(load_config("demo", NARROW), TASKS).model, torch.randn(2, 3, 28, 28)
    assert (model.widths, model.dim, model.total_dim) == ([32, 16, 16], 16, 64)
    model.alpha.data = torch.tensor([2.0, 3.0, 5.0])
    blocks = [extractor(images) for extractor in model.extractors]
    expected = model.classifier(torch.cat([2 * blocks[0], 3 * blocks[1], 5 * blocks[2]], dim=1))
    for known in range(4):
        torch.testing.assert_close(model(images, torch.cat(blocks[:known], dim=1) if known else None), expected)


def test_cfc_is_refused_since_its_projector_would_take_one_extractor_for_two():
    with pytest.raises(InputError, match=r"differ in width: \[32, 16\]. Set method.lambda2=0"):
        new_method(load_config("demo", NARROW | {"method.lambda2": 0.7}), TASKS)


def test_a_run_with_grouped_extractors_is_analysed_module_by_module(tmp_path):
    short = {"protocol.classes": 4, "stages.balance.epochs": 1, "engine.frozen": "grouped"}
    config = load_config("demo", TINY | NARROW | short)
    unobserved(harness.run, config, tmp_path)
    found = analyze(tmp_path, {}, reference=False, epochs=1)
    assert set(found["skipped"]) == {"fwt"} and len(found["plasticity"]) == 2

    benchmark, model = checked_benchmark(config), harness.load_model(tmp_path).requires_grad_(False)
    draws = [Draw(ids) for ids in benchmark.held_out]
    fetched = benchmark.dataset.loader(LoaderOptions()).fetch("test", evaluation_crop(config), draws)
    tasks = [augmentation(config)(pixels, None) for pixels in fetched]
    norms = [[part(images).norm(dim=1).mean() for images in tasks] for part in model.extractors]
    np.testing.assert_allclose(found["feature_norms"]["before"], norms, rtol=1e-4)
