"""A fast path that fails or disagrees is dropped on all ranks, and the run is the plain one."""

import functools
import logging
import os
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import harness
from harness.config import load_config
from harness.config.files import shipped_names
from harness.methods.der import DER
from harness.storage.folder import read_results
from harness.training import fast_paths
from harness.training.executor import Executor
from sharding.collectives import rank
from tests.core.test_world_size import new_executor, third_task
from tests.gpu.support import EXACT, ON_GPU, PLAIN, WITH_COLLECTIVES, on_gpus, start_on_gpus
from tests.pretrained.material import needs_weights
from tests.support import TINY, Ranks, assert_same_run, logged, on_ranks, run_interrupted, run_tiny

BRIEF = {"protocol.classes": 4, "data.train_per_class": 4, "data.test_per_class": 2, "protocol.memory": 8}
BRIEF |= {"train.frozen_precision": "same", "train.classifier_views": 0}  # so that every stage has frozen work
BRIEF |= {"stages.balance.epochs": 1, "model.blocks": 1}
COMPILED = TINY | BRIEF | {"engine.compile": True}


def run_with_warnings(out, overrides):
    with patch.object(logging.getLogger("harness.training.fast_paths"), "warning") as warning:
        results = harness.run("demo", out, overrides)
    return results["dropped_fast_paths"], [call.args[0] for call in warning.call_args_list]


def compile_with(backend):
    """Traced as on a GPU, but built by `backend`."""
    compile_ = torch.compile
    torch.compile = lambda function, options=None, **others: compile_(function, backend=backend, **others)


@pytest.fixture(scope="module")
def plain_on_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    run_tiny(folder, BRIEF, ranks=2)
    return folder


def without_a_compiler():
    torch._inductor.config.cpp.cxx = ("/no/such/compiler",)


def with_wrong_gradients():
    def backend(graph, inputs):
        return lambda *args: [2 * out - out.detach() if out.requires_grad else out for out in graph(*args)]

    compile_with(backend)


@pytest.mark.parametrize(
    ("fault", "reason"), [(without_a_compiler, "No working C++ compiler"), (with_wrong_gradients, "gradients differ")]
)
@pytest.mark.system
def test_a_fault_on_one_rank_drops_compilation_on_both(plain_on_two_ranks, tmp_path, fault, reason):
    def run():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "cache")
        if os.environ["RANK"] == "1":
            fault()
        else:
            compile_with("eager")
        return run_with_warnings(tmp_path / "run", COMPILED)

    (dropped, [warning]), (dropped_too, silence) = on_ranks(2, run)
    assert list(dropped) == ["compile"] and reason in dropped["compile"]
    assert (dropped_too, silence) == (dropped, [])
    assert reason in warning and "engine.compile=false" in warning
    assert_same_run(tmp_path / "run", plain_on_two_ranks)


def fails_on_the_extractor(graph, inputs):
    if len(inputs) > 1:  # and not on the compiler's own small trial
        raise OSError("planted: no space left for kernels")
    return graph.forward


@pytest.mark.system
def test_a_rank_that_leaves_the_others_in_batch_norm_says_why_and_ends_the_run(tmp_path):
    def run():
        fast_paths.PATIENCE_SECONDS = 1
        compile_with(fails_on_the_extractor if os.environ["RANK"] == "1" else "eager")
        with patch.object(fast_paths.log, "warning") as warning, pytest.raises(RuntimeError) as raised:
            harness.run("demo", tmp_path, COMPILED)
        return [call.args[0] for call in warning.call_args_list], raised.value

    (silence, lost), ([warning], error) = Ranks(2, run).results(timeout=300)  # the collectives would wait for 600 s
    assert "On rank 1" in warning and "no space left" in warning and not silence
    assert isinstance(error, harness.RunError) and "engine.compile=false" in str(error)
    assert "gloo/transport" in str(lost)


@pytest.mark.system
def test_compilation_that_fails_on_every_rank_in_the_middle_of_a_step_is_dropped(plain_on_two_ranks, tmp_path):
    def run():
        compile_with(fails_on_the_extractor)
        return run_with_warnings(tmp_path, COMPILED)[0]

    assert all("no space left" in dropped["compile"] for dropped in on_ranks(2, run))
    assert_same_run(tmp_path, plain_on_two_ranks)


def test_in_bf16_the_check_notices_any_one_gradient_that_is_zero_and_allows_other_rounding():
    def unnoticed():
        settings = {"train.precision": "bf16", "train.frozen_precision": "same", "train.batch_size": 32}
        trainer = third_task(new_executor(load_config("demo", TINY | settings)))
        with trainer.session() as remaining:
            inputs, effects = next(remaining), functools.partial(trainer._effects_of_backward, paths=fast_paths.PLAIN)
            reference = fast_paths.Reference(effects, inputs, "bf16")
            trainer.runtime = replace(trainer.runtime, precision="fp32")  # as fused kernels round less
            found = effects(inputs)
        reference.check(found)
        missed = []
        for name, gradient in found["gradients"].items():
            with suppress(fast_paths.Disagreement):
                reference.check(found | {"gradients": found["gradients"] | {name: gradient * 0}})
                missed.append(name)
        return missed, len(found["gradients"])

    [(missed, tensors)] = on_ranks(1, unnoticed)
    assert missed == [] and tensors > 30


@pytest.mark.parametrize("zero_stage", [0, 2])
def test_a_check_that_passes_changes_no_bit_of_the_run(tmp_path, zero_stage):
    settings = {"engine.zero_stage": zero_stage, "method.view_bank": 2, "train.warmup": 1}

    def run():
        compile_with("eager")
        return run_with_warnings(tmp_path / "checked", COMPILED | settings)

    assert on_ranks(1, run) == [({}, [])]
    run_tiny(tmp_path / "plain", BRIEF | settings)
    assert_same_run(tmp_path / "checked", tmp_path / "plain")


@pytest.mark.system
def test_traced_global_batch_norm_equals_the_plain_one(plain_on_two_ranks, tmp_path):
    def run():
        graphs = []
        compile_with(lambda graph, inputs: graphs.append(graph) or graph.forward)
        return run_with_warnings(tmp_path, COMPILED), len(graphs)

    # The compiler's own trial, the trained extractor in one piece, and the frozen one for two views and for one.
    assert on_ranks(2, run) == [(({}, []), 4)] * 2
    assert logged(tmp_path) == [pytest.approx(line, abs=1e-4) for line in logged(plain_on_two_ranks)]


def test_the_mark_outlives_a_restart_on_a_machine_where_the_path_holds(tmp_path):
    def run():
        config = load_config("demo", COMPILED)
        with patch("harness.training.fast_paths.try_compiler", side_effect=[OSError("no Python.h"), *[None] * 9]):
            compile_with("eager")
            assert run_interrupted(config, tmp_path, lambda place: place[:2] == (1, 1) and place.stage_steps == 1)

    on_ranks(1, run)
    assert read_results(tmp_path)["dropped_fast_paths"] == {"compile": "OSError: no Python.h"}


@pytest.mark.system
def test_no_method_is_compiled_again_after_its_third_task(tmp_path):
    """One process, so that the methods share graphs. SEED has two experts, so its second kind of stage is in task 3."""

    def graphs_and_calls():
        graphs, calls, prefetch = {}, {}, Executor.prefetch

        def backend(graph, inputs):
            graphs[name][-1] += 1
            return lambda *args: calls[name].add(torch.is_grad_enabled()) or graph(*args)

        compile_with(backend)
        patch("torch._dynamo.config.recompile_limit", 100).start()
        Executor.prefetch = lambda *args: (graphs[name].append(0), prefetch(*args))
        for name in (name for name in shipped_names("methods") if not needs_weights(name)):
            graphs[name], calls[name] = [], set()
            stages = load_config("demo", {"method": name}).stages
            settings = {f"stages.{stage}.epochs": 1 for stage in stages} | {"train.epochs": 1}
            settings |= {f"stages.{stage}.batch_size": 4 for stage in stages} | {"train.batch_size": 4}
            settings |= {"method": name, "protocol.classes": 10, "data.train_per_class": 2, "protocol.memory": 10}
            settings |= {"data.test_per_class": 1, "model.blocks": 1, "train.frozen_precision": "same"}
            settings |= {"seed": {"method.experts": 2}, "tpcil": {"method.edges": 2}}.get(name, {})
            assert run_with_warnings(tmp_path / name, TINY | {"engine.compile": True} | settings) == ({}, [])
        return graphs, calls

    [(graphs, calls)] = Ranks(1, graphs_and_calls).results(timeout=900)
    assert graphs.pop("rpsnet")[3:] == [1, 1]  # the teacher, and then the network, gain a path
    assert {name: counts[3:] for name, counts in graphs.items()} == {name: [0, 0] for name in graphs}
    assert [name for name in calls if True not in calls[name]] == []  # each trains through a compiled extractor
    # Their stages run nothing frozen, but for MEMO, whose frozen branches pass gradients.
    unfrozen = ["acil", "ewc", "fecam", "fetril", "finetune", "joint", "memo", "replay", "tpcil"]
    assert [name for name in calls if False not in calls[name]] == unfrozen


class ReadsTheHostsLabels(DER):
    capturable = True  # wrongly: a replay would keep the weight of the step that was recorded

    def train_losses(self, batch):
        losses = super().train_losses(batch)
        return losses | {"ce": losses["ce"] * (1 + batch.key % 97)}


class UsesHostRandomness(DER):
    capturable = True

    def train_losses(self, batch):
        return super().train_losses(batch) | {"noise": batch.uniform("noise", 1)[:, 0]}


class CannotBeRecordedOnRankOne(DER):
    capturable = True

    def train_losses(self, batch):
        if rank() == 1 and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("planted")
        return super().train_losses(batch)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("ranks", "method", "reason"),
    [
        (1, "ReadsTheHostsLabels", "losses differ"),
        (1, "UsesHostRandomness", "values from the host"),
        (2, "CannotBeRecordedOnRankOne", "planted"),
    ],
)
@pytest.mark.system
def test_a_capture_that_fails_or_disagrees_leaves_the_plain_run(tmp_path, ranks, method, reason):
    settings = ON_GPU | BRIEF | EXACT | {"method": f"{__file__}:{method}", "protocol.classes": 2, "train.lr": 1e-4}
    run = functools.partial(on_gpus, ranks, run_with_warnings, simulated=True)  # which computes the same bits twice
    found = run(tmp_path / "captured", settings | WITH_COLLECTIVES)
    assert all(reason in dropped["cuda_graphs"] for dropped, _ in found)
    assert [len(warnings) for _, warnings in found] == [1, 0][:ranks]
    run(tmp_path / "plain", settings | PLAIN)
    assert_same_run(tmp_path / "captured", tmp_path / "plain")


class InvalidatesItsCapture(DER):
    capturable = True

    def train_losses(self, batch):
        if rank() == 1 and torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        return super().train_losses(batch)


@pytest.mark.cuda
@pytest.mark.system
def test_a_capture_that_the_driver_gives_up_stops_every_rank_and_the_remedy_works(tmp_path):
    settings = (
        ON_GPU | BRIEF | WITH_COLLECTIVES | {"method": f"{__file__}:InvalidatesItsCapture", "protocol.classes": 2}
    )
    for _, error in start_on_gpus(2, harness.run, "demo", tmp_path, settings, simulated=True).outcomes():
        assert isinstance(error, harness.RunError)
        assert "not permitted when stream is capturing" in str(error) and "engine.cuda_graphs=false" in str(error)
    assert on_gpus(2, harness.run, "demo", tmp_path, settings | PLAIN, simulated=True)[0]["status"] == "complete"


@pytest.mark.cuda
@pytest.mark.real_gpu("compiled kernels")
@pytest.mark.parametrize("method", ["der-contrastive", "icarl"])
def test_compiled_kernels_hold_inside_a_captured_step_and_beside_replayed_parts(tmp_path, method):
    settings = ON_GPU | BRIEF | {"method": method, "engine.compile": True}
    assert on_gpus(1, run_with_warnings, tmp_path, settings) == [({}, [])]
