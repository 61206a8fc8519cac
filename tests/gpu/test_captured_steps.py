"""A whole step as one CUDA graph: what it launches, and that it equals the plain step."""

import pytest
import torch

import harness
from harness.config import load_config
from harness.methods.der import DER
from harness.storage.folder import read_results
from harness.trained.loading import load_method
from tests.core.test_world_size import new_executor, third_task
from tests.gpu.steps import steady_steps
from tests.gpu.support import EXACT, ON_GPU, PLAIN, WITH_COLLECTIVES, on_gpus
from tests.support import logged, run_interrupted, run_tiny

pytestmark = pytest.mark.cuda
MOST_LAUNCHES = 25
BANKED = {"method.view_bank": 2}
FEW_STEPS = {"data.train_per_class": 8, "protocol.memory": 8, "stages.balance.epochs": 3}


class UsersOwn(DER):
    pass


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, {}),
        (1, BANKED | {"train.clip": 1}),
        (1, {"method": "der-fast", "stages.balance.batch_size": 8}),
        pytest.param(2, WITH_COLLECTIVES, marks=pytest.mark.system),
        pytest.param(2, WITH_COLLECTIVES | BANKED, marks=pytest.mark.system),
    ],
)
def test_a_steady_step_is_one_replay_and_a_few_copies(ranks, overrides, record_property):
    for results, launches in on_gpus(ranks, steady_steps, FEW_STEPS | overrides):
        assert results["dropped_fast_paths"] == {}
        assert list(launches) == [(0, "train"), (1, "train"), (1, "balance")]
        for step in launches.values():
            assert step["replay"] == 1 and step.total() <= MOST_LAUNCHES, step
    record_property("launches", launches[1, "train"].total())


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, {"method": f"{__file__}:UsersOwn"}),
        (1, {"model.backbone": "tests.gpu.test_batch_norm:with_subclasses"}),
        (1, {"train.optimizer": "torch.optim:RMSprop"}),
        (1, {"train.precision": "fp16"}),
        (1, {"engine.zero_stage": 1}),
        (2, {}),
    ],
)
def test_other_steps_are_not_captured_whole(ranks, overrides):
    settings = FEW_STEPS | {"protocol.classes": 2} | overrides
    may_wait = ["train"] if {"train.precision", "engine.zero_stage"} & set(overrides) else []
    for results, launches in on_gpus(ranks, steady_steps, settings, may_wait=may_wait):
        assert results["dropped_fast_paths"] == {}
        assert launches[0, "train"]["convolution_backward"] > 0


def single_steps(overrides):
    """Each step's losses and updates, from the same weights, so that rounding cannot build up."""
    trainer, seen = third_task(new_executor(load_config("demo", ON_GPU | EXACT | overrides))), []
    start = {name: parameter.detach().clone() for name, parameter in trainer.parameters.items()}
    with trainer.session() as remaining:
        for number, inputs in enumerate(remaining):
            outcome = trainer.step(inputs, lr=0.1 / (1 + number))
            updates = torch.cat([(trainer.parameters[name] - start[name]).detach().flatten() for name in start])
            losses = {name: float(value) for name, value in outcome.losses.items()}
            memory_rows = sum(int((labels < 4).sum()) for labels in inputs.rank_labels)
            seen.append((losses | {"chance": float(outcome.batch.chance["cfc"])}, updates.cpu(), memory_rows))
            for name, parameter in trainer.parameters.items():
                parameter.data.copy_(start[name])
        return seen, list(trainer.graphs)


@pytest.mark.parametrize(
    ("ranks", "overrides", "graphs"),
    [
        (1, {"train.batch_size": 16, "augment.supcon": True, "augment.cutout": 8, "train.clip": 1}, [(32,), (24,)]),
        (1, {"train.batch_size": 16, "augment.randaugment": True, "train.optimizer": "adamw"}, [(32,), (24,)]),
        (1, {"train.batch_size": 16, "train.optimizer": "muon", "train.nesterov": True}, [(32,), (24,)]),
        (1, {"train.batch_size": 16, "train.optimizer": "muon", "train.muon_rest": "adam"}, [(32,), (24,)]),
        (2, {"train.batch_size": 43}, [(44, 42, 2, 0), (2, 0, 44, 42)]),
    ],
)
def test_captured_steps_equal_plain_ones_as_the_memory_rows_and_the_rate_change(ranks, overrides, graphs):
    captured = on_gpus(ranks, single_steps, overrides | WITH_COLLECTIVES)
    plain = on_gpus(ranks, single_steps, overrides | PLAIN)
    for (steps, recorded), (expected, unrecorded) in zip(captured, plain, strict=True):
        assert (recorded, unrecorded) == (graphs, [])
        assert len({memory_rows for *_, memory_rows in steps}) > 1
        for (losses, updates, _), (plain_losses, plain_updates, _) in zip(steps, expected, strict=True):
            assert losses == pytest.approx(plain_losses, abs=1e-5)
            assert (updates - plain_updates).norm() < 1e-3 * plain_updates.norm()


def test_a_bank_moves_to_the_gpu_only_if_it_fits_and_gives_the_same_features_from_there():
    def lookups(spare_banks):
        from tests.simulated_gpu.state import gpu

        trainer = third_task(new_executor(load_config("demo", ON_GPU | {"method.view_bank": 3})))
        trainer.fill_bank()
        bank, draw = trainer.bank, trainer.plan.draw(1)
        gpu.total_memory = gpu.peak + int(spare_banks * bank.features.nbytes)
        bank.move_to_gpu_if_it_fits()
        found, expected = bank.lookup(draw), bank.features[bank.ids.searchsorted(draw.ids), draw.slots]
        assert found.cpu().tolist() == expected.reshape(len(found), -1).tolist()
        return "device" if found.is_cuda else "pinned" if found.is_pinned() else "pageable"

    assert on_gpus(1, lambda: [lookups(1.5), lookups(2.5)], simulated=True) == [["pinned", "device"]]


WITH_RESET = ON_GPU | EXACT | FEW_STEPS | {"protocol.classes": 4, "train.batch_size": 7, "train.warmup": 1}
WITH_RESET |= {"data.train_per_class": 6, "stages.balance.epochs": 1, "data.test_per_class": 4, "train.lr": 0.002}


def assert_close_runs(folder, reference):
    assert read_results(folder)["dropped_fast_paths"] == {}
    assert logged(folder) == [pytest.approx(line, abs=1e-3) for line in logged(reference)]
    weights, expected = (load_method(run)[0].state_dict() for run in (folder, reference))
    torch.testing.assert_close(weights, expected, atol=1e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    run_tiny(folder, WITH_RESET | {"engine.device": "cpu", "engine.tuned": False})
    return folder


def around_the_reset(place):
    """The second task's reset comes at its step 3."""
    return (place.task, place.activity) == (1, "train") and place.stage_steps in (2, 4)


@pytest.mark.parametrize(("ranks", "overrides"), [(1, {}), (2, WITH_COLLECTIVES), (2, {"engine.zero_stage": 2})])
@pytest.mark.system
def test_a_run_with_the_warm_ups_reset_and_with_stops_equals_the_plain_one(on_the_cpu, tmp_path, ranks, overrides):
    config = load_config("demo", WITH_RESET | overrides)
    [stops, *_] = on_gpus(ranks, run_interrupted, config, tmp_path, around_the_reset)
    assert len(stops) == 2
    assert_close_runs(tmp_path, on_the_cpu)


@pytest.mark.system
def test_the_main_job_runs_all_ten_tasks_on_real_images(real_data, tmp_path):
    capped = {"data.train_per_class": 2, "data.test_per_class": 1, "protocol.memory": 100, "train.epochs": 2}
    capped |= {"model.width": 4, "model.blocks": 1, "model.stem": "cifar-strided", "train.warmup": 0}
    capped |= {"train.min_steps": 0}
    settings = capped | {"data.path": real_data / "cifar100", "engine.device": "cuda", "engine.compile": False}
    [results] = on_gpus(1, harness.run, "cifar100-b0-10", tmp_path, settings)
    assert (len(results["step_accuracy"]), results["precision"], results["dropped_fast_paths"]) == (10, "bf16", {})


def test_the_next_steps_frozen_work_starts_first_on_its_own_stream_and_all_traffic_shares_one_communicator():
    def step():
        from tests.simulated_gpu.state import gpu

        trainer, seen = third_task(new_executor(load_config("demo", ON_GPU | PLAIN))), []
        extract, all_reduce = trainer.extract, torch.distributed.all_reduce

        def note(event):
            seen.append((event, "main" if gpu.stream is None else "side"))

        trainer.extract = lambda *args: note("frozen") or extract(*args)
        trainer.method.model.newest.register_forward_pre_hook(lambda *_: note("forward"))
        trainer.method.model.newest.stem[0][0].weight.register_hook(lambda _: note("backward ends"))
        torch.distributed.all_reduce = lambda values, **options: (
            (options.get("async_op") and note("gradients sent")) or all_reduce(values, **options)
        )
        with trainer.session() as remaining:
            trainer.step(next(remaining), 0.1)
            seen.clear()
            trainer.step(next(remaining), 0.1)
        return seen, len(gpu.nccl_connected)

    order = [("frozen", "side"), ("forward", "main"), ("backward ends", "main"), ("gradients sent", "main")]
    assert on_gpus(2, step, simulated=True) == [(order, 1)] * 2
