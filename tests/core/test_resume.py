"""Signals, kills and resizing."""

import os
import random
import shutil
import signal
import subprocess
import time

import pytest

import harness
from harness.config import load_config
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import read_metrics, read_results
from launchers.processes.ranks import cil_command
from tests.float64 import assert_same_losses, in_float64, run_in_float64
from tests.support import (
    TINY,
    Ranks,
    assert_same_run,
    logged,
    on_ranks,
    run_interrupted,
    run_tiny,
    wait_until,
    words,
)

SETTINGS = TINY | {"train.warmup": 1, "method.view_bank": 3, "data.train_per_class": 7, "protocol.memory": 12}
KILLS = int(os.environ.get("CIL_TEST_KILLS", 7))
# Each name's function is where a kill is armed. It lands a random part of a few milliseconds later.
MOMENTS = {
    "train": "harness.methods.der.DER.train_losses",
    "balance": "harness.methods.der.DER.balance_losses",
    "herding": "harness.training.inference.herd",
    "evaluation": "harness.methods.base.Method.scores",
    "bank": "harness.training.bank.gather",
    "between stages": "harness.training.optimizer.Engine.close",
    "saving": "os.fsync",
}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folders = {}

    def folder(ranks):
        if ranks not in folders:
            folders[ranks] = tmp_path_factory.mktemp("whole")
            run_tiny(folders[ranks], SETTINGS, ranks)
        return folders[ranks]

    return folder


def run_until_killed(out, moment, calls, delay, rank):
    """One rank sends itself SIGKILL. In a save, that is with half of the new checkpoint written."""
    import pkgutil
    import threading

    owner, _, name = MOMENTS[moment].rpartition(".")
    original, seen = pkgutil.resolve_name(MOMENTS[moment]), []

    def armed(*args, **kwargs):
        partial = list((out / "checkpoints").glob(".*.partial")) if moment == "saving" else [None]
        seen.extend(partial[:1])
        if partial and len(seen) == calls and os.environ["RANK"] == str(rank):
            if moment == "saving":
                os.truncate(partial[-1], partial[-1].stat().st_size // 2)
                signal.raise_signal(signal.SIGKILL)
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return original(*args, **kwargs)

    setattr(pkgutil.resolve_name(owner), name, armed)
    return harness.run("demo", out, SETTINGS | {"checkpoint.every_seconds": 0.02})


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.system
def test_sigkill_in_every_phase_changes_no_bit(uninterrupted, tmp_path, ranks):
    """CIL_TEST_KILLS=20 is the long version."""
    draw, landed, out = random.Random(ranks), [], tmp_path / "0"
    while len(landed) < KILLS:
        moment = list(MOMENTS)[len(landed) % len(MOMENTS)]
        calls = draw.randint(1, 4 if moment in ("train", "balance", "saving") else 1)
        victim = 0 if moment == "saving" else draw.randrange(ranks)
        outcomes = Ranks(ranks, run_until_killed, out, moment, calls, draw.random() * 0.003, victim).outcomes()
        if isinstance(outcomes[victim][1], EOFError):
            landed.append(moment)
        else:  # the run ended before that moment came again
            assert all(succeeded for succeeded, _ in outcomes), outcomes
            assert_same_run(out, uninterrupted(ranks))
            out = tmp_path / str(int(out.name) + 1)
    assert run_tiny(out, SETTINGS, ranks)["restarts"] > 0
    assert_same_run(out, uninterrupted(ranks))
    assert len(list(out.rglob("*"))) == len(list(uninterrupted(ranks).rglob("*")))


WITH_ZERO = {"engine.zero_stage": 2}, {"train.precision": "fp16", "engine.zero_stage": 1}


@pytest.mark.parametrize("extra", [{}, *(pytest.param(extra, marks=pytest.mark.system) for extra in WITH_ZERO)])
def test_a_stop_at_every_step_and_phase_changes_no_bit(tmp_path, extra):
    config = load_config("demo", SETTINGS | {"protocol.classes": 4, "stages.balance.epochs": 2} | extra)

    def both():
        harness.run(config, tmp_path / "whole")
        return [place.activity for place in run_interrupted(config, tmp_path / "stopped", lambda place: True)]

    [stops] = on_ranks(1, both)
    assert set(stops) == {"train", "view_bank", "balance", "herding", "evaluation"}
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")
    assert read_results(tmp_path / "stopped")["restarts"] == len(stops)
    assert [line["step"] for line in logged(tmp_path / "stopped")] == list(
        range(1, len(logged(tmp_path / "whole")) + 1)
    )


def stop_in_second_task(out, overrides):
    from harness.experiment.progress import Meter

    complete = Meter.complete

    def signalling(meter, line, done):
        if meter.stage.task == 1:
            signal.raise_signal(signal.SIGUSR2)  # on rank 0 alone, which is the one that logs
        return complete(meter, line, done)

    Meter.complete = signalling
    harness.run("demo", out, SETTINGS | overrides | {"checkpoint.every_seconds": 0})


@pytest.fixture(scope="module")
def whole_in_float64(tmp_path_factory):
    folder = tmp_path_factory.mktemp("float64")
    run_in_float64(folder, SETTINGS)
    return folder


@pytest.mark.parametrize(("saved_at", "ranks", "zero_stage"), [(0, 1, 2), (0, 3, 0), (2, 1, 0), (2, 3, 1)])
@pytest.mark.system
def test_a_run_saved_on_two_ranks_continues_on_others(whole_in_float64, tmp_path, saved_at, ranks, zero_stage):
    outcomes = Ranks(2, in_float64, stop_in_second_task, tmp_path, {"engine.zero_stage": saved_at}).outcomes()
    assert [type(error) for _, error in outcomes] == [harness.Interrupted] * 2
    before = read_metrics(tmp_path)
    assert before[-1]["task"] == 1
    results = run_in_float64(tmp_path, SETTINGS | {"engine.zero_stage": zero_stage, "data.workers": 3}, ranks)
    assert (results["world_size"], results["zero_stage"], results["restarts"]) == (ranks, zero_stage, 1)
    assert read_metrics(tmp_path)[: len(before)] == before
    assert_same_losses(tmp_path, whole_in_float64)


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(uninterrupted, tmp_path, damage):
    from tests.support import cil

    Ranks(1, stop_in_second_task, tmp_path, {}).outcomes()
    path = Checkpoints(tmp_path / "checkpoints").entries()[-1].path
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content[:-200] if damage == "truncated" else content)
    done = cil("demo", "--out", tmp_path, *words(SETTINGS))
    assert done.returncode == 0
    assert f"warning: {path} is damaged" in done.stderr
    assert "Continuing" in done.stderr
    assert_same_run(tmp_path, uninterrupted(1))


def test_a_quota_loses_no_earlier_state(uninterrupted, tmp_path):
    import resource

    def with_small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        harness.run("demo", tmp_path, SETTINGS)

    Ranks(1, stop_in_second_task, tmp_path, {}).outcomes()
    saved = {path: path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()}
    with pytest.raises(harness.RunError, match=r"Cannot write .*checkpoints"):
        on_ranks(1, with_small_files)
    assert saved.items() <= {path: path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()}.items()
    run_tiny(tmp_path, SETTINGS)
    assert_same_run(tmp_path, uninterrupted(1))


@pytest.mark.system
def test_a_full_disk_loses_no_earlier_state(uninterrupted, tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        out = tmp_path / "run"
        Ranks(1, stop_in_second_task, out, {}).outcomes()
        (tmp_path / "filler").write_bytes(bytes(shutil.disk_usage(tmp_path).free - 40_000))
        with pytest.raises(harness.RunError, match="No space left"):
            run_tiny(out, SETTINGS)
        (tmp_path / "filler").unlink()
        run_tiny(out, SETTINGS)
        assert_same_run(out, uninterrupted(1))
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_a_periodic_save_leaves_out_the_frozen_extractors(uninterrupted):
    folder = uninterrupted(1) / "checkpoints"
    frozen = [path.stat().st_size for path in folder.glob("frozen-*")]
    finals = [entry.path.stat().st_size for entry in Checkpoints(folder).entries()]
    assert len(frozen) == len(finals) == 3
    assert finals[2] - finals[0] < frozen[0] / 4


def start_nproc(out):
    command = cil_command(["demo", "--out", str(out), "--nproc", "2", *words(SETTINGS | {"train.epochs": 500})])
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    wait_until(lambda: read_metrics(out) or process.poll() is not None)
    return process


@pytest.mark.system
def test_nproc_stops_on_ctrl_c_and_leaves_no_rank_when_anything_is_killed(tmp_path):
    import psutil

    process = start_nproc(tmp_path / "ctrl-c")
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=60)[1].count("Run the same command") == 1
    assert process.returncode == 75
    assert Checkpoints(tmp_path / "ctrl-c" / "checkpoints").entries()

    for victim in ("rank", "starter"):
        process = start_nproc(tmp_path / victim)
        ranks = psutil.Process(process.pid).children()
        (ranks[1] if victim == "rank" else process).kill()
        started = time.monotonic()
        message = process.communicate(timeout=60)[1]  # the ranks share the pipe, so this waits for them too
        assert time.monotonic() - started < 15
        if victim == "rank":
            assert process.returncode == 1
            assert "was killed by signal 9" in message
            assert "Traceback" not in message
