"""Our own method, and its network."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from harness.benchmark.data import planned_benchmark
from harness.benchmark.notices import doubts
from harness.config import load_config
from harness.experiment.forecast import forecast
from harness.methods import Batch
from harness.methods.lifecycle import expand, new_method, phases
from harness.models.convnet import Whitening, max_pool
from tests.support import TINY, cil, on_ranks

FAST = {"method": "der-fast"}


def second_task():
    config = load_config("demo", TINY | FAST)
    benchmark = planned_benchmark(config)
    method = new_method(config, benchmark.tasks[:1])
    first = torch.nn.init.normal_(method.model.classifier.weight).detach().clone()
    expand(method, benchmark.tasks[1])
    memory = np.concatenate([benchmark.train[0][:3], benchmark.train[0][-3:]])
    return method, phases(method, benchmark.data(method.task, memory)), first


def test_the_new_extractor_trains_alone_with_each_classs_share_added_to_its_logits():
    method, steps, _ = second_task()
    stage, labels, images = next(steps), np.array([0, 3, 1, 2]), torch.randn(4, 3, 28, 28)
    losses = stage.losses(Batch(images, 1, 2, [labels], np.zeros(4, np.uint64), 0))
    features = method.model.extractors[1](images)
    weights = (features @ method.head.weight.T).exp() * torch.tensor([3, 3, 11, 11])
    torch.testing.assert_close(losses["ce"], -(weights[range(4), labels] / weights.sum(1)).log())
    torch.testing.assert_close(losses["aux"], -method.aux(features).log_softmax(1)[range(4), [0, 2, 0, 1]])
    assert not stage.frozen and stage.teacher is None and not stage.view_bank


def test_the_classifier_starts_from_the_last_one_and_the_new_heads_rows():
    method, steps, first = second_task()
    assert [next(steps).name, next(steps).name] == ["train", "balance"]
    head = method.head.weight
    expected = torch.block_diag(first, head[2:] - (head[0] + head[1]) / 2)
    torch.testing.assert_close(method.model.classifier.weight, expected)


def test_a_step_costs_the_same_in_every_task_and_only_imagenets_recipes_are_flagged():
    for preset, is_flagged in (("cifar100-small", False), ("imagenet1000-b0-10", True)):
        config = load_config(preset, FAST | {"model.width": 2})
        benchmark = planned_benchmark(config)
        stages = [stage for stage in forecast(config, benchmark).stages if stage.name == "train"]
        assert [(stage.trained, stage.frozen, stage.bank_views) for stage in stages] == [(1, 0, 0)] * 10
        assert any("never been trained" in doubt for doubt in doubts(config, benchmark)) == is_flagged


def test_a_small_dataset_gets_enough_steps_unless_the_user_sets_the_epochs():
    def steps(keys):
        config = load_config("custom", FAST | {"data.path": "demo", "data.train_per_class": 10} | keys)
        return forecast(config, planned_benchmark(config)).stages[0].steps

    assert (steps({}), steps({"train.epochs": 3})) == (200, 3)


@pytest.mark.parametrize("shape", [(3, 5, 8, 6), (3, 5, 7, 7), (0, 5, 4, 4)])
def test_our_pooling_gives_pytorchs_values_and_sends_each_gradient_to_one_maximum(shape):
    torch.manual_seed(0)
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    x[:, 0] = 1  # ties
    found, expected = max_pool(x.requires_grad_()), F.max_pool2d(x, 2, ceil_mode=True)
    assert torch.equal(found, expected) and torch.equal(max_pool(x.detach()), expected)
    incoming = torch.randn_like(expected)
    assert torch.equal(*(torch.autograd.grad(output, x, incoming)[0] for output in (found, expected)))


@pytest.mark.system
def test_the_stem_takes_most_of_the_correlation_out_of_real_images(real_data):
    def correlations():
        from tests.core.test_world_size import new_executor

        executor = new_executor(load_config("cifar100-mini", {"data.path": real_data / "cifar100"}))
        images = torch.cat([executor.inference.few_images(task) for task in executor.benchmark.tasks])
        both_signs = Whitening(2)(images)
        for patches in F.pixel_unshuffle(images, 2), both_signs[:, :12] - both_signs[:, 12:]:
            yield float(torch.corrcoef(patches.transpose(0, 1).flatten(1)).fill_diagonal_(0).abs().mean())

    [(before, after)] = on_ranks(1, lambda: list(correlations()))
    assert before > 0.7 and after < 0.1


def test_a_loss_weight_of_the_second_task_leaves_the_first_to_reuse(tmp_path):
    keys = [f"{key}={value}" for key, value in (TINY | FAST | {"protocol.classes": 4}).items()]
    assert cil("demo", *keys, "--out", tmp_path).returncode == 0
    assert "reuse 1 of 2 tasks" in cil("demo", *keys, "method.aux_weight=0.5", "--from", tmp_path, "--dry-run").stdout
