"""The phases that do not train, on one rank and on several."""

from contextlib import closing

import numpy as np
import torch
from torch.nn import functional as F

from harness.benchmark.data import checked_benchmark
from harness.config import load_config
from harness.methods import Statistics
from harness.methods.lifecycle import new_method
from harness.training.distributed import Control, start_runtime
from harness.training.executor import Executor
from sharding.plan import Draw
from tests.support import TINY, on_ranks


def measured():
    """Statistics by the phase, and the same worked out directly."""
    config = load_config("demo", TINY | {"method": "replay"})
    benchmark = checked_benchmark(config)
    method, ids, found = new_method(config, benchmark.tasks[:1]), benchmark.train[0], {}
    head = method.model.classifier

    def measure(chunk):
        features = method.model.features(chunk.images)
        losses = F.cross_entropy(head(features), chunk.labels, reduction="none")
        fisher = sum(chunk.gradients(loss)["model.classifier.bias"].square() for loss in losses)
        return {"gram": features.double().T @ features.double(), "fisher": fisher, "count": len(losses)}

    with closing(Executor(config, benchmark, Control(start_runtime(config)))) as executor:
        inference = executor.inference
        for name, options in {
            "three chunks": {"chunk_size": 8},
            "one chunk": {},
            "augmented": {"chunk_size": 8, "augmented": True},
        }.items():
            found[name] = {}
            inference.statistics(method, Statistics(name, ids, measure, found[name].update, [head], **options), 5)
        [(_, images)] = inference.feed.images("train", [Draw(ids)], False)
    with torch.no_grad():
        features = method.model.features(images)
        errors = head(features).softmax(1) - F.one_hot(torch.tensor(benchmark.labels["train"][ids].astype(np.int64)))
    direct = {"gram": features.T @ features, "fisher": errors.square().sum(0), "count": torch.tensor(22)}
    return found, {name: value.double() for name, value in direct.items()}


def test_statistics_are_float64_sums_over_all_images_at_any_number_of_ranks():
    [(alone, direct)] = on_ranks(1, measured)
    for name in "three chunks", "one chunk":
        torch.testing.assert_close(alone[name], direct, rtol=1e-4, atol=1e-6)
    assert not torch.allclose(alone["augmented"]["gram"], direct["gram"], rtol=1e-3)
    for shared, _ in on_ranks(2, measured):  # the second rank has no part in "one chunk"
        torch.testing.assert_close(shared, alone, rtol=1e-13, atol=0)
