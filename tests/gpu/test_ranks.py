"""How ranks find their GPUs, what happens when one fails, and what `cil doctor` says of them."""

import atexit
import io
import os
import sys
import time
from contextlib import redirect_stdout
from unittest.mock import patch

import pytest
import torch

import harness
from harness.config import load_config
from harness.methods.replay import Replay
from launchers import doctor
from launchers.processes import ranks
from sharding.collectives import rank
from tests.gpu.support import ON_GPU, on_gpus, start_on_gpus

pytestmark = pytest.mark.cuda
BRIEF = ON_GPU | {"protocol.classes": 2, "train.epochs": 1, "data.train_per_class": 4, "data.test_per_class": 2}


def run_seeing(visible, out, overrides=None):
    from tests.simulated_gpu.state import gpu

    gpu.visible = visible[int(os.environ["RANK"])]
    return harness.run("demo", out, BRIEF | (overrides or {}))


def test_ranks_may_each_see_one_gpu_of_their_own(tmp_path):
    assert on_gpus(2, run_seeing, [(2,), (3,)], tmp_path, simulated=True)[1]["world_size"] == 2


def test_ranks_that_would_share_a_gpu_are_refused(tmp_path):
    for _, error in start_on_gpus(2, run_seeing, [(2,), (2,)], tmp_path, simulated=True).outcomes():
        assert isinstance(error, harness.InputError) and "2 processes need a GPU each" in str(error)


def test_a_run_restores_the_current_gpu_and_its_generators(tmp_path):
    def on_a_gpu():
        last = torch.cuda.device_count() - 1
        with torch.cuda.device(last):
            before = torch.cuda.get_rng_state_all()
            harness.run("demo", tmp_path, BRIEF)
            assert torch.cuda.current_device() == last
            assert all(map(torch.equal, torch.cuda.get_rng_state_all(), before))

    on_gpus(1, on_a_gpu)


class FailsOnRankOne(Replay):
    def losses(self, batch):
        if rank() == 1:
            raise KeyError("planted")
        return super().losses(batch)


def test_a_rank_that_fails_alone_does_not_wait_for_the_others_at_exit(tmp_path):
    def script():
        with pytest.raises(KeyError, match="planted"):
            harness.run("demo", tmp_path, BRIEF | {"method": f"{__file__}:FailsOnRankOne"})
        atexit._run_exitfuncs()

    started = start_on_gpus(2, script, simulated=True)
    assert started.pipes[1].poll(60), "it is still waiting"
    assert started.outcomes()[1] == (True, None)


def test_ranks_that_all_finish_shut_nccl_down_with_no_graph_left(tmp_path):
    def script():
        harness.run("demo", tmp_path, BRIEF | {"engine.capture_collectives": True})
        atexit._run_exitfuncs()
        return torch.distributed.is_initialized()

    assert on_gpus(2, script) == [False, False]


RANK_SCRIPT = """
import os, time
from harness.errors import RunError
from launchers.processes.exits import REPORTS_VARIABLE, exit_status

def fail():
    raise RunError("the real cause")

if os.environ["RANK"] == "1":
    exit_status(fail)
    time.sleep(60)  # as if it were waiting for NCCL
while not any(entry.stat().st_size for entry in os.scandir(os.environ[REPORTS_VARIABLE])):
    time.sleep(0.01)
os.abort()  # as NCCL's watchdog does
"""


def test_the_launcher_prints_the_cause_and_not_the_abort_that_follows_it(capfd):
    with patch.object(ranks, "cil_command", lambda arguments: [sys.executable, "-c", RANK_SCRIPT]):
        assert ranks.run_ranks([], 2) == 1
    assert capfd.readouterr().err == "error: the real cause\n"


def examined(report, hang=False):
    if hang:
        doctor.CAPTURE_SECONDS = 1
        doctor._captured_collectives = lambda *args: time.sleep(600)
    doctor.TRIAL = doctor.TRIAL | {"protocol.classes": 2, "model.width": 4}
    with report.open("w") if os.environ["RANK"] == "0" else io.StringIO() as file, redirect_stdout(file):
        doctor.examine(load_config("custom", {"engine.compile": False}))


def verdicts(report):
    return {line[8:21].strip(): (line[:8].strip(), line[21:]) for line in report.read_text().splitlines()}


@pytest.mark.system
def test_doctor_tries_captured_collectives_and_says_what_to_set(tmp_path):
    on_gpus(2, examined, tmp_path / "report")
    found = verdicts(tmp_path / "report")
    assert found["CUDA graphs"][0] == found["NCCL graphs"][0] == "ok"
    assert "Set engine.capture_collectives=true" in found["NCCL graphs"][1]


@pytest.mark.system
def test_doctor_gives_up_on_a_capture_that_hangs(tmp_path):
    started = start_on_gpus(2, examined, tmp_path / "report", hang=True)
    for process in started.processes:
        process.join(120)
    assert [process.exitcode for process in started.processes] == [0, 0]
    expected = "absent", "It hung for 1 s. Leave engine.capture_collectives=false."
    assert verdicts(tmp_path / "report")["NCCL graphs"] == expected
