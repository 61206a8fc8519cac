"""`cil submit` on real SLURM daemons."""

import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from harness.config.files import CONFIGS
from harness.storage.folder import read_results
from harness.version import PACKAGES, code_hash
from launchers.processes.ranks import cil_command
from launchers.slurm.jobs import log_file, read_job, read_starts
from tests.cluster.pace import METHOD_FILE
from tests.cluster.slurm import NODES, empty_queue, eventually, job_field, preempt, slurm, two_node_cluster
from tests.support import TINY, assert_same_run, cil, logged, words

pytestmark = pytest.mark.system
TWO_NODES = ("--nodes=2", "--gpus-per-node=0")


@pytest.fixture(scope="module")
def cluster():
    with two_node_cluster():
        yield


@pytest.fixture(autouse=True)
def idle_cluster(cluster):
    yield
    empty_queue()


def arguments(out, pace, *options):
    return ["submit", "demo", *words(TINY), f"method={pace.method}", f"--out={out}", *TWO_NODES, *options]


def status(out):
    return {line[:11].strip(): line[11:] for line in cil("status", out).stdout.splitlines()}


def causes(out, job):
    return re.findall(rf"Job {job} is stopped by (.*)\.", log_file(out, job).read_text())


def change_once_requeued(job, restarts, *changes):
    eventually(lambda: job_field(job, "RestartCnt") == str(restarts) and job_field(job, "State") == "PENDING")
    slurm("scontrol", "update", f"JobId={job}", *changes)


def test_preempted_with_grace_time_and_without_and_untouched_by_later_edits(tmp_path, pace, uninterrupted):
    out, checkout = tmp_path / """it's a "run" $HOME; #1: 10% é""", tmp_path / "checkout"
    for package in PACKAGES:
        shutil.copytree(CONFIGS.parent / package, checkout / package)
    # The batch script runs on the first node, and rank 0 on the second, as it may from SLURM 26.05.
    options = ["--partition=patient", "--srun=distribution=arbitrary", f"--srun=nodelist={NODES[1]},{NODES[0]}"]
    pace.hold()
    subprocess.run([sys.executable, "-m", "launchers", *arguments(out, pace, *options)], cwd=checkout, check=True)
    job, method = read_job(out).id, pace.file.read_text()
    second = cil(*arguments(out, pace))
    assert second.returncode == 2 and f"in use by job {job}" in second.stderr
    for file in (pace.file, checkout / "harness" / "losses.py", checkout / "launchers" / "slurm" / "batch.py"):
        file.write_text("raise SystemExit('edited after submission')")

    pace.wait_until_held()
    shown = status(out)
    assert (shown["state"], shown["job"], shown["task"]) == ("running", f"{job} RUNNING", "2/3 train")
    assert shown["speed"].endswith("images/s") and shown["time left"] and shown["restarts"] == "0"
    assert "last stop" not in shown and job_field(job, "BatchHost") == NODES[0]
    assert (pace.folder / "first-rank").read_text().split() == [NODES[1], NODES[1]]
    preempt()
    change_once_requeued(job, 1, "Partition=scavenger")

    pace.wait_until_held()
    assert status(out)["last stop"] == "preemption"
    preempt()
    eventually(lambda: job_field(job, "RestartCnt") == "2")
    pace.release()
    eventually(lambda: job_field(job, "State") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"))
    log = log_file(out, job).read_text()
    assert job_field(job, "State") == "COMPLETED", log
    assert causes(out, job) == ["preemption", "preemption"]
    assert log.count("Requeueing") == 1  # it did not wait for the grace time to run out; SLURM did the second

    assert_same_run(out, uninterrupted)
    results = read_results(out)
    assert len(pace.steps()) == len(set(pace.steps())) == results["steps"]
    assert (results["world_size"], results["restarts"], results["code_hash"]) == (2, 2, code_hash())
    assert status(out)["state"] == "complete"
    pace.file.write_text(method)
    again = cil(*arguments(out, pace))
    assert "Results are in" in again.stdout and not slurm("squeue", "-h")


def test_requeued_at_the_time_limit_then_cancelled_for_good_and_continued_elsewhere(tmp_path, pace, uninterrupted):
    out = tmp_path / "run"
    options = ("--wait", "--time=60", "--signal-seconds=600", "--nodes=1", "--gpus-per-node=h100:2")
    pace.hold()
    with ThreadPoolExecutor() as pool, ExitStack() as on_failure:
        on_failure.callback(empty_queue)  # or the pool would wait for the held job
        waiting = pool.submit(cil, *arguments(out, pace, *options))
        pace.wait_until_held()
        job = read_job(out).id
        ranks = [
            process
            for process in psutil.process_iter(["cmdline"])
            if (process.info["cmdline"] or [])[-2:] == ["slurm-rank", str(out)]
        ]
        assert [rank.environ()["CUDA_VISIBLE_DEVICES"] for rank in ranks if rank.name() != "srun"] == ["0,1", "0,1"]
        slurm("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # the warning is now due; SLURM looks every 30 s
        change_once_requeued(job, 1, "TimeLimit=60")
        pace.wait_until_held()
        slurm("scancel", job)
        done = waiting.result()
    assert done.returncode == 75 and "CANCELLED" in done.stderr and "Stopped with a checkpoint" in done.stdout
    assert (job_field(job, "State"), job_field(job, "RestartCnt")) == ("CANCELLED", "1")
    assert causes(out, job) == ["the time limit", "a cancel"]
    shown = status(out)
    assert (shown["state"], shown["last stop"]) == ("stopped", "a cancel")
    assert logged(out) == logged(uninterrupted)[: len(pace.steps())]

    pace.release()
    done = cil(*arguments(out, pace, "--wait", "--nodes=1"))
    assert done.returncode == 0 and "Continuing" in done.stdout and "Results are in" in done.stdout
    assert len(pace.steps()) == len(set(pace.steps())) == read_results(uninterrupted)["steps"]
    assert read_results(out)["world_size"] == 1


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        (["--gpus=h100:4"], ["0,1", "0,1", "0,1", "0,1"]),
        (["--gpus-per-task=1", "--gpus-per-node=2"], ["0", "1", "0", "1"]),
    ],
)
def test_each_way_of_asking_gives_every_rank_a_gpu(tmp_path, pace, options, seen):
    # Each task notes its GPUs, waits for the others, and fails before Python starts.
    prolog = tmp_path / "prolog"
    lines = ["#!/bin/sh", f"cd {tmp_path}", 'printf %s "$CUDA_VISIBLE_DEVICES" > "gpus-$SLURM_PROCID"']
    lines += ["for _ in $(seq 100); do [ $(find . -name 'gpus-*' -size +0 | wc -l) = 4 ] && break; sleep 0.1; done"]
    prolog.write_text("\n".join([*lines, 'kill -KILL "$SLURM_TASK_PID"\n']))
    prolog.chmod(0o755)
    command = [word for word in arguments(tmp_path / "run", pace) if word != "--gpus-per-node=0"]
    done = cil(*command, *options, "--wait", f"--srun=task-prolog={prolog}")
    assert [file.read_text() for file in sorted(tmp_path.glob("gpus-*"))] == seen, done.stdout + done.stderr


def test_a_job_discards_its_folders_run_and_builds_on_another(tmp_path, pace, uninterrupted):
    out = shutil.copytree(uninterrupted, tmp_path / "run")
    options = ("--wait", "--nodes=1", "--overwrite", f"--from={uninterrupted}", f"method={METHOD_FILE}:Paced")
    (tmp_path / "file").touch()
    refused = cil(*arguments(out, pace, *options, "method.view_bank=2", f"engine.bank_dir={tmp_path}/file/bank"))
    assert (refused.returncode, "Submitted job" in refused.stdout) == (2, True), refused.stdout + refused.stderr
    assert (read_results(out), logged(out)) == (read_results(uninterrupted), logged(uninterrupted))
    done = cil(*arguments(out, pace, *options))
    assert done.returncode == 0, done.stdout + done.stderr
    assert_same_run(out, uninterrupted)
    assert read_results(out)["reused_steps"] == read_results(uninterrupted)["steps"]


def test_restarts_without_progress_are_capped(tmp_path, pace):
    # Each task is stopped before it can begin, as when the time limit is too short to load the data.
    out, prolog = tmp_path / "run", tmp_path / "prolog"
    prolog.write_text('#!/bin/sh\nkill -TERM "$SLURM_TASK_PID"\n')
    prolog.chmod(0o755)
    done = cil(*arguments(out, pace, "--wait", "--max-stalls=1", f"--srun=task-prolog={prolog}"))
    assert done.returncode == 1 and "made no progress" in done.stdout
    job = read_job(out).id
    assert (job_field(job, "State"), read_starts(out, job).count) == ("FAILED", 2)
    assert status(out)["state"] == "failed"


def test_wait_ends_when_a_setup_line_fails(tmp_path, pace):
    done = cil(*arguments(tmp_path / "run", pace, "--wait", "--setup=echo no such module; exit 3"))
    assert done.returncode == 1 and "no such module" in done.stdout and "FAILED" in done.stderr


def test_a_job_that_slurm_refuses_leaves_nothing(tmp_path, pace):
    done = cil(*arguments(tmp_path / "new" / "run", pace, "--partition=absent"))
    assert done.returncode == 2 and "nvalid partition" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "new").exists()


def test_options_reach_slurm_whatever_the_environment_says(tmp_path, pace, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "urgent")
    monkeypatch.setenv("SBATCH_ACCOUNT", "site-default")
    out, comment = tmp_path / "run", """it's "text" #1 $(true)"""
    options = ("--partition=patient", "--mem=1G", "--cpus-per-task=2", "--directive=hold")
    assert cil(*arguments(out, pace, *options, f"--directive=comment={comment}")).returncode == 0
    expected = {"Partition": "patient", "Account": "site-default", "Comment": comment, "MinMemory": "1G"}
    expected |= {"NumCPUs": "4", "NumNodes": "2", "TimeLimit": "UNLIMITED"}
    assert {field: job_field(read_job(out).id, field) for field in expected} == expected
    monkeypatch.setenv("SQUEUE_PARTITION", "urgent")
    assert status(out)["state"] == "queued"


def test_doctor_joins_the_tasks_of_srun():
    shown = slurm("srun", "--nodes=2", *cil_command(["doctor", "demo"]))
    assert shown.count("gloo, 2 ranks") == 1 and "10 classes" in shown
