"""Sweeps from start to end: here, and on real SLURM daemons."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

from harness.config import load_config
from harness.storage.folder import read_results
from launchers.sweeps import runner
from launchers.sweeps.trials import Trial
from tests.cluster.slurm import eventually, preempt, slurm, two_node_cluster
from tests.support import TINY, assert_same_run, cil, start_cil, words
from tests.sweeps.material import rescore, sweep_file, trial

pytestmark = pytest.mark.system
MINE = """\
from harness.methods.replay import Replay

class Mine(Replay):
    def losses(self, batch):
        return {name: loss * 0.0 for name, loss in super().losses(batch).items()}
"""


def assert_done_once(pace, out, lambda1):
    results, steps = read_results(trial(out, lambda1)), pace.steps(lambda1)
    assert results["status"] == "complete" and len(steps) == len(set(steps)) == results["steps"]


def test_a_local_sweep_that_is_killed_repeats_no_trial_and_survives_a_failed_one(tmp_path, pace, tiny_run):
    out, file = tmp_path / "out", sweep_file(tmp_path, {"method.lambda1": [0.5, 0.9, 1e30]})
    arguments = [
        "sweep",
        str(file),
        *words(TINY),
        f"method={pace.method}",
        "checkpoint.every_seconds=0",
        f"--out={out}",
    ]
    pace.hold(lambda1=0.9)
    sweep = start_cil(*arguments)
    try:
        pace.wait_until_held()
    finally:
        sweep.kill()  # alone: its trial has to notice
    eventually(lambda: "running" not in cil("status", out).stdout)
    finished_at = (trial(out, 0.5) / "results.json").stat().st_mtime_ns

    pace.release()
    sweep_file(tmp_path, {"method.lambda1": [0.5, 1e30, 0.9]})  # the one that diverges now comes first
    done = cil(*arguments)
    assert done.returncode == 1 and "1 trial(s) failed: lambda1=1.0e+30" in done.stderr
    assert (
        "3 trials, 2 to run" in done.stdout and "Best by avg" in done.stdout and "tuned on the test set" in done.stderr
    )
    assert (trial(out, 0.5) / "results.json").stat().st_mtime_ns == finished_at
    assert_done_once(pace, out, 0.5)
    assert len(pace.steps()) == read_results(tiny_run)["steps"] + 1  # the step that the kill fell in
    assert_same_run(trial(out, 0.9), tiny_run)
    assert "lambda1" in (out / "report.html").read_text()


def test_a_sweep_tunes_on_held_out_images_and_runs_again_only_the_trials_whose_code_changed(tmp_path):
    out, mine = tmp_path / "out", tmp_path / "mine.py"
    mine.write_text(MINE)
    (tmp_path / "sweep.yaml").write_text(
        "method: grid\nmetric: {name: avg}\n"
        f"parameters:\n  preset: {{value: demo}}\n  method: {{values: ['{mine}:Mine', replay]}}\n"
    )
    command = ["sweep", tmp_path / "sweep.yaml", *words(TINY | {"protocol.classes": 2}), "--out", out]
    done = cil(*command)
    assert done.returncode == 0 and "on the validation images" in done.stdout, done.stderr
    faulty, replay = sorted((file.parent for file in out.glob("*/results.json")), key=lambda run: "replay" in run.name)
    assert read_results(faulty)["evaluated_on"] == read_results(replay)["evaluated_on"] == "validation"
    rescore(faulty, [101.0])  # it would be the best, if it counted
    before = {run: (run / "results.json").read_bytes() for run in (faulty, replay)}

    mine.write_text(MINE.replace(" * 0.0", ""))
    done = cil(*command)
    assert done.returncode == 0 and "2 trials, 1 to run" in done.stdout, done.stderr
    assert before == {run: (run / "results.json").read_bytes() for run in before}
    mended = read_results(faulty.with_name(f"{faulty.name}-2"))
    assert mended["avg"] == read_results(replay)["avg"] and f"with {mended['avg']:.4g} on the" in done.stdout
    assert len(set(re.findall(r"<td>mine.py:Mine, code=(\w+)", (out / "report.html").read_text()))) == 2

    mine.write_text(MINE)
    assert "2 trials, 0 to run" in cil(*command, "--dry-run").stdout


def test_ctrl_c_as_a_trial_starts_stops_it_quietly(tmp_path, monkeypatch, capfd):
    start = runner._start

    def interrupted(*arguments):
        process = start(*arguments)
        while "site-packages" not in Path(f"/proc/{process.pid}/maps").read_text():  # it has begun its imports
            assert process.poll() is None
            time.sleep(0.002)
        os.kill(process.pid, signal.SIGINT)
        return process

    monkeypatch.setattr(runner, "_start", interrupted)
    one = Trial("one", load_config("demo", TINY), tmp_path / "one")
    assert runner.run_here([one], 1, 1) == {one.folder: "stopped"} and "Traceback" not in capfd.readouterr().err


def test_a_slurm_sweep_with_a_preempted_trial_does_each_once(tmp_path, pace):
    out, file = tmp_path / "out", sweep_file(tmp_path, {"method.lambda1": [0.9, 0.5]})
    arguments = ["sweep", file, *words(TINY), f"method={pace.method}", f"--out={out}"]
    arguments += ["--nodes=2", "--gpus-per-node=0", "--partition=patient", "--parallel=1"]
    with two_node_cluster():
        pace.hold(lambda1=0.9)
        done = cil(*arguments)
        assert done.returncode == 0 and "Submitted 2 trial(s)" in done.stdout, done.stderr
        pace.wait_until_held()
        states = slurm("squeue", "-h", "--array", "--format=%T %r").splitlines()
        assert sorted(states) == ["PENDING JobArrayTaskLimit", "RUNNING None"]
        assert "Submitted" not in cil(*arguments).stdout

        preempt()
        eventually(lambda: "Requeueing" in next(trial(out, 0.9).glob("slurm/*.log")).read_text())
        pace.release()
        eventually(lambda: not slurm("squeue", "-h"), 300)  # with no process of ours left on the login node
        assert (out / "report.html").exists()
        done = cil(*arguments, "--wait")
    assert done.returncode == 0 and "2 trials, 0 to run" in done.stdout
    for lambda1, restarts in ((0.9, 1), (0.5, 0)):
        assert_done_once(pace, out, lambda1)
        results = read_results(trial(out, lambda1))
        assert (results["restarts"], results["world_size"]) == (restarts, 2)
