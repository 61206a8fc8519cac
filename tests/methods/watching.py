"""A check of frozen modules that does not rely on the harness's own."""

import copy
from unittest.mock import patch

import torch

import harness
from harness.experiment.audit import Audit
from harness.experiment.state import RunState
from harness.models.network import frozen_parts
from harness.storage.checkpoints import Checkpoints
from harness.trained.loading import load_method
from tests.float64 import assert_same_losses, run_in_float64
from tests.support import logged, without_pages


def assert_same_losses_on_two_ranks(folder, overrides):
    """And the same last state, since a method that hardly trains has few losses to show."""
    overrides = overrides | {"data.feature_cache_gb": 0}  # which holds float32
    states = []
    for ranks in (1, 2):
        results = run_in_float64(folder / f"on {ranks}", overrides, ranks)
        assert len(logged(folder / f"on {ranks}")) == results["steps"]
        store = Checkpoints(folder / f"on {ranks}" / "checkpoints")
        states.append(store.load(store.entries()[-1]).weights)
    assert_same_losses(folder / "on 2", folder / "on 1")
    torch.testing.assert_close(*states)


def assert_same_state(found, expected, what):
    assert found.keys() == expected.keys(), what
    assert all(torch.equal(found[key], expected[key]) for key in found), what


def run_checking_frozen_parts(config, out):
    """Each frozen module stays, in the live method, as it was first seen. Each task's saved state is the live one."""
    finish_task, finish_phase, first_seen, live = RunState.finish_task, RunState.finish_phase, {}, []

    def look(state):
        for name, part in frozen_parts(state.method).items():
            now = copy.deepcopy(part.state_dict())
            assert_same_state(now, first_seen.setdefault(part, now), f"{name} is frozen and has changed")

    def after_phase(state):
        look(state)
        finish_phase(state)

    def after_task(state, evaluation):
        look(state)
        live.append(copy.deepcopy(state.method.state_dict()))
        finish_task(state, evaluation)

    with (
        patch.multiple(RunState, finish_task=after_task, finish_phase=after_phase),
        patch.object(Audit, "check_frozen"),
    ):
        results = without_pages(harness.run, config, out)
    assert len(live) == results["tasks"]
    for task, state in enumerate(live):
        assert_same_state(load_method(out, task)[0].state_dict(), state, f"task {task} was saved otherwise")
    return results
