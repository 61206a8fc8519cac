"""Work that is done while the gradients travel changes no result, and a run says what it waits for."""

import logging
import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import harness
from harness.config import load_config
from harness.errors import RunError
from harness.experiment import progress
from harness.storage.folder import read_metrics
from harness.training import gradients
from harness.training.distributed import start_runtime
from harness.training.executor import Executor
from sharding.collectives import rank
from tests.core.test_world_size import new_executor, third_task
from tests.support import TINY, assert_same_run, on_ranks, run_interrupted, run_tiny

# The second task's epoch is 17 + 1 images, so a rank has no rows in its last step. The reset comes after that.
BRIEF = {"protocol.classes": 4, "data.train_per_class": 5, "data.test_per_class": 2, "protocol.memory": 8}
BRIEF |= {"train.batch_size": 17, "train.warmup": 1, "stages.balance.epochs": 2, "train.clip": 1, "model.blocks": 1}


def in_small_buckets(function, *args):
    gradients.EARLY_BUCKET_BYTES = 4096
    return function(*args)


@pytest.mark.parametrize(("ranks", "views"), [(1, 0), (2, 0), (2, 3)])
@pytest.mark.system
def test_overlap_changes_no_bit_of_a_run_even_one_that_is_stopped(tmp_path, ranks, views):
    settings = BRIEF | {"method.view_bank": views}
    run_tiny(tmp_path / "off", settings | {"engine.overlap": False}, ranks)

    def in_both_stages(place):
        return (place.task, place.stage_steps) == (1, 1) and place.activity != "view_bank"

    config = load_config("demo", TINY | settings | {"checkpoint.every_seconds": 0})
    [stops, *_] = on_ranks(ranks, in_small_buckets, run_interrupted, config, tmp_path / "on", in_both_stages)
    assert [place.activity for place in stops] == ["train", "balance"]
    assert_same_run(tmp_path / "on", tmp_path / "off")


def test_gradients_leave_during_the_backward_pass_and_the_next_features_come_before_the_wait():
    def order(overlap):
        trainer, seen = third_task(new_executor(load_config("demo", TINY | {"engine.overlap": overlap}))), []
        all_reduce, extract, wait = dist.all_reduce, trainer.extract, dist.Work.wait

        def note(event):
            seen.extend([event] if event not in seen else [])

        def sending(*args, group=None, **options):
            if group is trainer.runtime.host_group and options.get("async_op"):
                note("sent")
            return all_reduce(*args, group=group, **options)

        def waiting(work, *args):
            if any(work is own for own in trainer.engine.exchange.sent):
                note("waited")
            return wait(work, *args)

        trainer.extract = lambda *args: note("frozen") or extract(*args)
        with trainer.session() as remaining:
            trainer.step(next(remaining), 0.1)
            trainer.method.model.newest.stem[0][0].weight.register_hook(lambda _: note("backward ends"))
            seen.clear()
            with patch.object(dist, "all_reduce", sending), patch.object(dist.Work, "wait", waiting):
                trainer.step(next(remaining), 0.1)
        return seen

    for on, off in on_ranks(2, in_small_buckets, lambda: (order(True), order(False))):
        assert on == ["sent", "backward ends", "frozen", "waited"]
        assert off == ["frozen", "backward ends", "waited"]


def test_a_parameter_that_one_rank_does_not_reach_gets_the_mean_and_one_reached_twice_is_refused():
    def exchange():
        runtime = start_runtime(load_config("demo", TINY))
        first, second = (nn.Parameter(torch.ones(2048)) for _ in range(2))
        exchange = gradients.GradientExchange([first, second], runtime, early=True)
        with exchange.sending():
            (first * 3 + second * 5 if rank() else first).sum().backward()
        exchange.finish()
        assert (first.grad.unique().item(), second.grad.unique().item()) == (2, 2.5)

        with pytest.raises(RunError, match=r"engine\.overlap=false"), exchange.sending():
            (checkpoint(lambda x: x * second, first, use_reentrant=True) * second).sum().backward()

    on_ranks(2, in_small_buckets, exchange)


def run_with_slow_loader(out, overrides, seconds):
    """The loader of the last rank takes so long for each batch. Returns the warnings shown, and those stored."""
    begin = Executor.__init__

    def slowed(executor, *args):
        begin(executor, *args)
        fetch, delay = executor._loader.fetch, seconds if rank() == dist.get_world_size() - 1 else 0
        executor._loader.fetch = lambda *args: (time.sleep(delay) or pixels for pixels in fetch(*args))

    progress.JUDGED_SECONDS = 0
    with (
        patch.object(Executor, "__init__", slowed),
        patch.object(logging.getLogger(progress.__name__), "warning") as warning,
    ):
        results = harness.run("demo", out, TINY | overrides)
    return [call.args[0] for call in warning.call_args_list], results["warnings"]


def test_a_rank_that_waits_for_data_is_logged_and_warned_of_once_but_not_in_a_short_stage(tmp_path):
    settings = {"method": "finetune", "stages.first.epochs": 2, "train.epochs": 7, "train.log_every": 1000}
    ([warning], stored), (silence, _) = on_ranks(2, run_with_slow_loader, tmp_path, settings, 0.1)
    shares = [line["data_wait"] for line in read_metrics(tmp_path)]
    assert len(shares) == 3 and all(0.1 < share <= 1 for share in shares)
    assert f"task 2 has spent {shares[1]:.0%}" in warning and "data.workers" in warning
    assert not silence and not any("waiting" in text for text in stored)
