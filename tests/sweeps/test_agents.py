"""Sweeps and runs that W&B's server steers, under the real `wandb agent`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from harness.storage.folder import read_config, read_metrics, read_results
from launchers.slurm.jobs import read_job
from launchers.sweeps import agent
from launchers.sweeps.handouts import Handout
from tests.cluster.slurm import eventually, job_field, slurm, two_node_cluster
from tests.reports.material import printed
from tests.support import TINY, cil, on_ranks, run_tiny, start_cil, words
from tests.sweeps.checks import assert_mirrored, ended
from tests.sweeps.material import hand_out, rescore, sweep_file, trial
from tests.sweeps.steering import Sweep

pytestmark = pytest.mark.system


def test_a_sweep_replays_stops_and_retries_its_trials(tmp_path, server, pace):
    out = tmp_path / "out"
    run_tiny(out / "earlier", {"method": pace.method})  # the first trial, which is only replayed
    rescore(out / "earlier", [100, 100, 100])
    logged_earlier = read_metrics(out / "earlier")
    pace.hold(lambda1=0.5)  # the second stays in its second task, until Hyperband stops it
    (pace.folder / "steps-0.25").mkdir()  # the third cannot note its steps, and fails
    rule = {"type": "hyperband", "min_iter": 1}
    parameters = {"method.lambda1": [0.9, 0.5, 0.25], "method.lambda2": [0.7]}
    file = sweep_file(tmp_path, parameters, project="lambdas", early_terminate=rule)
    command = ["sweep", file, *words(TINY), f"method={pace.method}", "--out", out, "--agent"]

    done = cil(*command)
    assert [run.state for run in server.runs.values()] == ["finished", "killed", "failed"], done.stderr
    assert done.returncode == 1 and "1 trial(s) failed: lambda1=0.25." in done.stderr
    assert "stopped by W&B" in done.stdout and list(trial(out, 0.5).glob("checkpoints/*-task1-partial-*"))
    assert read_metrics(out / "earlier") == logged_earlier
    assert_mirrored(server.runs["trial1"], out / "earlier")

    (pace.folder / "steps-0.25").rmdir()
    steps = pace.steps(0.5)
    done = cil(*command)
    assert done.returncode == 0 and "Best by avg (maximize): lambda1=0.9" in done.stdout, done.stderr
    assert len(server.sweeps) == 1 and len(server.runs) == 3 and pace.steps(0.5) == steps
    run = server.runs["trial3"]
    assert (run.sweep, run.project, run.config["method.lambda1"]) == ("sweep1", "lambdas", 0.25)
    assert_mirrored(run, trial(out, 0.25))
    rows = [row for row in run.history if row.get("cfc")]
    weighted = [row["ce"] + 0.25 * row["cec"] + 0.7 * row["cfc"] for row in rows]
    assert rows and [row["loss"] for row in rows] == pytest.approx(weighted, rel=1e-5)
    assert (out / "report.html").exists()


def test_agents_end_with_cil_and_a_stopped_one_hands_its_trial_back(tmp_path, server, pace):
    out, file = tmp_path / "out", sweep_file(tmp_path, {"method.lambda1": [0.9, 0.5]})
    command = ["sweep", file, *words(TINY), f"method={pace.method}", f"--out={out}", "--agent"]
    server.new_sweeps_are = "PAUSED"
    process = start_cil(*command)
    try:
        eventually(lambda: server.sweeps and server.sweeps[0].agents)
        agents = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
    try:
        eventually(lambda: ended(agents), 30)
    finally:
        for child in agents:
            if not ended([child]):
                child.kill()

    server.sweeps[0].state = "RUNNING"
    pace.hold(lambda1=0.9)
    process = start_cil(*command)
    try:
        pace.wait_until_held()
        eventually(lambda: server.runs["trial1"].history)
    finally:
        process.terminate()
        process.join()
    assert process.exitcode == 75 and [run.state for run in server.runs.values()] == ["preempted"]
    assert list(trial(out, 0.9).glob("checkpoints/*-task1-partial-*"))


def test_agents_begin_a_new_sweep_once_their_trials_are_outdated(tmp_path, server, tiny_run):
    """W&B would go on searching by the old scores, and would never ask for those trials again."""
    out, file = tmp_path / "out", sweep_file(tmp_path, {"method.lambda1": [0.9]})
    run = shutil.copytree(tiny_run, out / "earlier")

    def sweep():
        with patch.object(agent, "_run_agents"), patch.object(agent, "write_page"):
            printed("sweep", file, *words(TINY), f"--out={out}", "--agent")

    on_ranks(1, sweep)
    handout, point = Handout(out, "sweep1", "trial1"), {"preset": "demo", "method.lambda1": 0.9}
    handout.file.parent.mkdir(parents=True)
    handout.file.touch()
    handout.note(state="complete", folder=run.name, point=point)
    on_ranks(1, sweep)
    assert len(server.sweeps) == 1
    results = read_results(run)
    (run / "results.json").write_text(json.dumps(results | {"dataset": results["dataset"] | {"content": "other"}}))
    on_ranks(1, lambda: (sweep(), sweep()))
    assert len(server.sweeps) == 2


def test_a_bayesian_search_sees_no_value_better_than_the_final_one(tmp_path, server, tiny_run, monkeypatch):
    """It scores a trial by the best value that was logged, and accuracy falls from task to task."""
    out, file = tmp_path / "out", sweep_file(tmp_path, {"method.lambda1": [0.9]}, method="bayes")
    shutil.copytree(tiny_run, out / "earlier")
    rescore(out / "earlier", [90, 60, 30])
    server.sweeps.append(Sweep(file.read_text(), server.runs))
    hand_out(server.sweeps[0].next_command(), tmp_path, monkeypatch)
    assert cil("sweep", file, *words(TINY), f"--out={out}").returncode == 0
    run = server.runs["trial1"]
    assert run.logged("avg") == [-110, -25, 60, 60] and run.summary["avg"] == 60
    assert run.logged("last") == [90, 60, 30, 30]


def test_a_cancelled_sweep_cancels_its_job_and_a_resumed_trial_gets_a_new_one(tmp_path, server, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    command = ["cil", "sweep", "sweep.yaml", "--out=out", "--gpus-per-node=0", *words(TINY), "${args}"]
    sweep_file(tmp_path, {"method.lambda1": [1e-5], "method.aux": [True]}, command=command, program="cil")
    subprocess.run(["wandb", "sweep", "--project=plain", "sweep.yaml"], check=True, timeout=120)
    [sweep] = server.sweeps
    with two_node_cluster():
        # "Cancel sweep", while the trial's job waits behind another
        other = slurm("sbatch", "--parsable", "-N2", "--exclusive", "-o", os.devnull, "--wrap=sleep 600")
        with subprocess.Popen(["wandb", "agent", "lab/plain/sweep1"]):
            try:
                run = eventually(lambda: server.runs.get("trial1"))
                [record] = eventually(lambda: "_wandb" in run.config and list(tmp_path.glob("out/*/slurm/job.json")))
            finally:
                sweep.state = "CANCELED"
        folder = record.parents[1]
        eventually(lambda: job_field(read_job(folder).id, "State") == "CANCELLED", 30)
        eventually(lambda: run.state != "running", 60)
        assert run.state == "killed"
        slurm("scancel", other)

        # The same trial as the server hands out a preempted one
        run.preempting = True
        resumed = sweep.next_command()
        passed = [f"--{key}={entry['value']}" for key, entry in resumed["args"].items()]
        with monkeypatch.context() as agent:
            hand_out(resumed, tmp_path, agent)
            done = cil(*command[1:-1], *passed)
        assert done.returncode == 0 and "_wandb" in resumed["args"], done.stderr
        assert (read_config(folder).method.lambda1, read_config(folder).method.aux) == (1e-5, True)
        assert_mirrored(run, folder)


def test_stop_run_ends_a_slurm_job_for_good(tmp_path, server, pace):
    out = tmp_path / "run"
    pace.hold()
    with two_node_cluster():
        tracked = [f"method={pace.method}", "wandb.mode=online", "--gpus-per-node=0", f"--out={out}"]
        assert cil("submit", "demo", *words(TINY), *tracked).returncode == 0
        pace.wait_until_held()
        [run] = eventually(lambda: [run for run in list(server.runs.values()) if run.history])
        run.stopped, job = True, read_job(out).id
        eventually(lambda: job_field(job, "State") not in ("RUNNING", "COMPLETING"), 45)
        assert job_field(job, "State") == "CANCELLED" and job_field(job, "RestartCnt") == "0"
    assert run.state == "killed" and list(out.glob("checkpoints/*-task1-partial-*"))
