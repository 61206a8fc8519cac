"""What the local SLURM cannot show, or only after minutes: several clusters, a federation, and the rarer stops."""

import json
import os

import pytest

from harness.config import load_config
from launchers.slurm.follow import wait_for_jobs
from launchers.slurm.jobs import Queue, cancel, log_file, read_job
from launchers.slurm.meeting import adopt_slurm_ranks, meeting_file
from launchers.slurm.resources import load_resources
from launchers.slurm.stops import cause_of_stop
from launchers.slurm.submission import Submission, occupant, submitting
from launchers.status import describe
from tests.cluster.stubs import NEW_JOB, Site
from tests.support import TINY, cil, words


@pytest.fixture
def site(tmp_path, monkeypatch):
    return Site(tmp_path / "site", monkeypatch)


def queue(out, runs=None, **options):
    submission = Submission(out, dict.fromkeys(runs or [out], load_config("demo")), load_resources(options))
    with submitting(out):
        return submission.queue()


def shown(out):
    return describe(out, Queue())


@pytest.mark.system
def test_a_job_on_another_cluster_is_not_queued_twice(tmp_path, site, monkeypatch):
    command = ["submit", "demo", *words(TINY), f"--out={tmp_path / 'run'}", "--no-check-data"]
    monkeypatch.setenv("SBATCH_CLUSTERS", "near,far")
    first = cil(*command)
    monkeypatch.delenv("SBATCH_CLUSTERS")
    second = cil(*command)
    assert len(site.jobs) == 1 and "Submitted job 1 on cluster far." in first.stdout
    assert second.returncode == 2 and "in use by job 1 on cluster far, which is PENDING" in second.stderr


@pytest.mark.parametrize("variable", ["SBATCH_CLUSTERS", "SLURM_CLUSTERS"])
def test_an_array_is_followed_and_cancelled_on_the_cluster_that_was_asked_for(tmp_path, site, monkeypatch, variable):
    out = tmp_path / "sweep"
    runs = [out / "a", out / "b"]
    queue(tmp_path / "other", [tmp_path / "other" / name for name in "ab"])  # the same ids, at home
    monkeypatch.setenv(variable, "near")
    queue(out, runs, clusters="far")
    cancel(read_job(runs[1]))
    states = [(job["cluster"], job["State"]) for job in site.jobs]
    assert states == [("home", "PENDING"), ("home", "PENDING"), ("far", "PENDING"), ("far", "CANCELLED")]
    assert [shown(run)["state"] for run in (*runs, tmp_path / "other" / "b")] == ["queued", "stopped", "queued"]


def test_a_record_that_names_no_cluster_is_looked_for_where_the_environment_sends_jobs(tmp_path, site, monkeypatch):
    out = tmp_path / "run"
    monkeypatch.setenv("SBATCH_CLUSTERS", "far")
    queue(out)
    (out / "slurm" / "job.json").write_text(json.dumps({"format": 1, "id": "1", "name": "cil-run", "user": 0}))
    assert shown(out)["state"] == "queued"


@pytest.mark.parametrize("variables", [{}, {"SBATCH_CLUSTERS": "near"}])
def test_a_revoked_job_lives_and_ends_with_its_sibling(tmp_path, site, monkeypatch, variables):
    out = tmp_path / "run"
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    [job] = queue(out)
    site.start_on_sibling("far")
    assert "which is RUNNING" in (occupant(out, Queue()) or "free")
    site.change(1, State="COMPLETED")
    assert not occupant(out, Queue()) and wait_for_jobs({out: job})[out].name == "COMPLETED"
    site.change(1, id="2")  # the sibling does not answer for it
    assert "which is REVOKED" in (occupant(out, Queue()) or "free")


@pytest.mark.parametrize("variables", [{}, {"SLURM_CLUSTERS": "home,near"}])
def test_a_job_that_a_sibling_runs_requeues_itself(tmp_path, site, monkeypatch, variables):
    out = tmp_path / "run"
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    queue(out, time="60")
    site.start_on_sibling("far")
    site.change(1, TimeLeft="1:50")
    site.run_script(1)
    assert site.jobs[1]["State"] == "PENDING", log_file(out, "1").read_text()
    assert (shown(out)["state"], shown(out)["last stop"]) == ("queued", "the time limit")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"State": "RUNNING", "TimeLeft": "2:55"}, "the time limit"),  # SLURM warns up to a minute early
        ({"State": "RUNNING", "TimeLeft": "0:00"}, "the time limit"),
        ({"State": "RUNNING", "TimeLeft": "INVALID"}, "the time limit"),  # past it, at a site that allows that
        ({"State": "RUNNING", "TimeLeft": "1-00:00:30"}, "a signal"),
        ({"State": "RUNNING", "TimeLeft": "1:00", "PreemptTime": "2026-01-01T10:00:00"}, "preemption"),
        ({"State": "COMPLETING", "TimeLeft": "1:00"}, "a cancel"),
        ({"State": "COMPLETING", "RestartCnt": "1"}, "a requeue"),
        ({"State": "COMPLETING", "Reason": "NodeDown"}, "a node's failure"),
        ({"id": "forgotten"}, None),
    ],
)
def test_a_job_reads_the_cause_of_its_stop_from_its_record(site, record, cause):
    site.file.write_text(json.dumps([NEW_JOB | {"id": "1", "cluster": "home"} | record]))
    assert cause_of_stop("1", warning_seconds=120) == cause


def test_the_cause_is_kept_when_the_job_is_killed_before_it_has_saved(tmp_path, site):
    out = tmp_path / "run"
    queue(out)
    site.change(0, State="COMPLETING", Reason="TimeLimit")
    noted = f"grep -q 'time limit' {log_file(out, '1')}"
    wait = f"for _ in $(seq 100); do {noted} && break; sleep 0.1; done"
    assert site.run_script(0, f"kill -TERM $PPID; {wait}; kill -KILL $PPID").returncode == -9
    site.change(0, id="forgotten")
    assert (shown(out)["state"], shown(out).get("last stop")) == ("stopped", "the time limit")


@pytest.mark.parametrize(
    ("state", "cause"),
    [("CANCELLED", "a cancel"), ("TIMEOUT", "the time limit"), ("PREEMPTED", "preemption"), ("FAILED", None)],
)
def test_status_has_the_cause_from_slurm_if_the_job_left_no_word(tmp_path, site, state, cause):
    queue(tmp_path / "run")
    site.change(0, State=state)
    assert shown(tmp_path / "run").get("last stop") == cause


def test_rank_0_is_on_the_node_that_the_others_call_in_whatever_order_srun_numbers_them(site, monkeypatch):
    # As for `srun cil doctor`. SLURM 26.05 numbers tasks in the network's order, and lists the nodes in their own.
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "a,b,c", "SLURM_STEP_TASKS_PER_NODE": "2(x2),1"}
    step |= {"SLURM_STEP_NUM_NODES": "3", "SLURM_STEP_NUM_TASKS": "5", "PATH": os.environ["PATH"]}
    found = {}
    for number, (node, local) in enumerate([("c", 0), ("a", 0), ("a", 1), ("b", 0), ("b", 1)]):
        own = {"SLURM_PROCID": str(number), "SLURM_LOCALID": str(local), "SLURM_NODEID": str("abc".index(node))}
        with monkeypatch.context() as task:
            task.setattr(os, "environ", variables := step | own | {"SLURMD_NODENAME": node})
            adopt_slurm_ranks()
        found[variables["RANK"]] = node, variables["LOCAL_WORLD_SIZE"], variables["MASTER_ADDR"]
    assert found == {str(rank): (node, "1" if node == "c" else "2", "a") for rank, node in enumerate("aabbc")}


def test_the_ranks_take_their_port_from_rank_0_and_an_address_from_a_setup_line(tmp_path, monkeypatch):
    (tmp_path / "slurm").mkdir()
    found = []
    with meeting_file(tmp_path) as meeting:
        step = meeting | {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_LOCALID": "0", "MASTER_ADDR": "a-ib"}
        for node, number in (0, 1), (1, 0):  # the line names the first node, and task 0 is on the second
            own = {"SLURM_NODEID": str(node), "SLURM_PROCID": str(number), "SLURMD_NODENAME": "ab"[node]}
            with monkeypatch.context() as task:
                task.setattr("launchers.slurm.meeting.PATIENCE_SECONDS", 0)
                task.setattr(os, "environ", variables := step | own)
                adopt_slurm_ranks()
            found.append((variables["RANK"], variables["MASTER_ADDR"], variables["MASTER_PORT"]))
    port = found[0][2]
    assert found == [("0", "a-ib", port), ("1", "a-ib", port)] and not list((tmp_path / "slurm").iterdir())
