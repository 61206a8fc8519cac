"""What low precision must not spoil."""

import numpy as np
import pytest
import torch

import harness
from harness.config import load_config
from harness.methods import Batch
from harness.methods.lifecycle import new_method
from harness.methods.replay import Replay
from sharding.randomness import derive
from tests.core.test_world_size import new_executor, third_task
from tests.gpu.support import EXACT, ON_GPU, PLAIN, counted_launches, on_gpus, waits_refused
from tests.support import TINY, Ranks, on_ranks


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_low_precision_is_active_inside_the_engine(precision, dtype):
    def dtypes():
        trainer, seen = third_task(new_executor(load_config("demo", ON_GPU | {"train.precision": precision}))), set()
        trainer.method.model.newest.stem[0][0].register_forward_hook(lambda *call: seen.add(call[2].dtype))
        with trainer.session() as remaining:
            return seen, trainer.step(next(remaining), 0.01).losses["cec"].dtype

    assert on_gpus(1, dtypes) == [({dtype}, torch.float32)]


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_way_to_run_frozen_extractors_gives_their_features(precision):
    def errors():
        found = {}
        for strategy in ("loop", "streams", "grouped", "cudnn"):
            settings = ON_GPU | {"train.precision": precision, "engine.frozen": strategy}
            trainer = third_task(new_executor(load_config("demo", settings)))
            for seed in range(2):  # recorded, then replayed
                images = torch.randn(4, 3, 28, 28, generator=torch.Generator().manual_seed(seed)).cuda()
                exact = torch.cat([extractor(images) for extractor in trainer.stage.frozen], dim=1)
                fast = trainer.extract(images, trainer.runtime.fast_paths.open)
                found[strategy, seed] = float((fast - exact).norm() / exact.norm())
        return found

    [found] = on_gpus(1, errors)
    assert max(found.values()) < {"fp32": 1e-4, "bf16": 0.03, "fp16": 0.004}[precision], found


@pytest.mark.cuda
def test_one_rank_sends_nothing_and_clips_in_a_few_launches():
    def launches(clip):
        trainer = third_task(new_executor(load_config("demo", ON_GPU | EXACT | PLAIN | {"train.clip": clip})))
        with trainer.session() as remaining:
            trainer.step(next(remaining), 0.01)
            with waits_refused(), counted_launches() as counted:
                trainer.step(next(remaining), 0.01)
        return counted

    [(plain, clipped)] = on_gpus(1, lambda: (launches(0), launches(1)))
    assert "allreduce_" not in plain | clipped
    assert 0 < clipped.total() - plain.total() <= 12


@pytest.mark.parametrize("zero_stage", [0, 2])
def test_clipping_scales_the_gradient_to_its_norm(zero_stage):
    def first_momentum(clip):
        settings = {"train.clip": clip, "train.weight_decay": 0, "engine.zero_stage": zero_stage}
        trainer = third_task(new_executor(load_config("demo", TINY | settings)))
        with trainer.session() as remaining:
            trainer.step(next(remaining), 0.01)
            return torch.cat([value.flatten() for name, value in trainer.optimizer_state().items() if "/" in name])

    [(gradient, clipped)] = on_ranks(1, lambda: (first_momentum(0), first_momentum(0.5)))
    assert gradient.norm() > 1
    torch.testing.assert_close(clipped, 0.5 * gradient / gradient.norm(), atol=1e-6, rtol=1e-4)


def test_beefs_sampler_moves_images_in_fp16_as_it_does_in_float32():
    """With little mass on the forward prototypes, as late in training, an unscaled gradient underflows to nothing."""

    def moves():
        executor = new_executor(load_config("demo", TINY | {"method": "beef"}))
        method = new_method(executor.config, executor.benchmark.tasks[:2])
        method.head.bias.data[method.own_outputs :] = -16
        images = torch.randn(4, 3, 28, 28)
        batch = Batch(images, 1, 2, [np.array([0, 1, 2, 3])], derive(0, np.arange(4)), 0)
        batch.uniform = lambda purpose, count: torch.full((4, count), 0.5)  # no noise
        exact = method.sample(batch) - images.flip(2, 3)
        with torch.autocast("cpu", torch.float16):
            return exact, method.sample(batch) - images.flip(2, 3)

    [(exact, half)] = on_ranks(1, moves)
    assert (half - exact).norm() < 0.2 * exact.norm()


class CloseScores(Replay):
    """The last class wins every image, by less than bf16 can tell."""

    def scores(self, images, frozen):
        ones = torch.ones(len(images), 1, device=images.device)
        return {
            "accuracy": ones @ ones.new_tensor([[100.0, 100.1]]),
            "reversed": ones @ ones.new_tensor([[100.1, 100.0]]),
        }


class OneScoreIsNaN(Replay):
    def scores(self, images, frozen):
        scores = self.model(images, frozen)
        scores[0, 1] = torch.nan
        return {"accuracy": scores}


def test_evaluation_tells_apart_scores_that_tie_in_bf16():
    def right():
        settings = {"method": f"{__file__}:CloseScores", "train.precision": "bf16"}
        executor = new_executor(load_config("demo", TINY | settings))
        labels, ids = executor.benchmark.labels["test"], executor.benchmark.held_out[0]
        executor.benchmark.held_out[0] = ids[labels[ids] == 1]
        return executor.inference.evaluate(new_method(executor.config, executor.benchmark.tasks[:1]))

    assert on_ranks(1, right) == [{"accuracy": [[20, 20]], "reversed": [[0, 20]]}]


def test_a_score_that_is_not_a_number_is_an_error_on_every_rank(tmp_path):
    settings = TINY | {"method": f"{__file__}:OneScoreIsNaN", "data.test_per_class": 2, "train.epochs": 1}
    for succeeded, error in Ranks(2, harness.run, "demo", tmp_path, settings).outcomes():  # rank 1 scores no image
        assert not succeeded and isinstance(error, harness.RunError)
        assert "scores after task 1 of 3 are not finite" in str(error)
