"""The real W&B client, against the loopback server."""

import json
import os
import shutil
import signal
import time

import psutil
import pytest

from harness.errors import Interrupted
from harness.storage.folder import read_metrics, read_results
from harness.tracking.history import History, wandb_files
from tests.support import TINY, Ranks, assert_same_run, cil, run_tiny, start_tiny, wait_until
from tests.sweeps.checks import assert_mirrored, assert_scored_after_each_task, ended

ONLINE = {"wandb.mode": "online", "wandb.project": "tracked"}


def rows(server):
    return sum(len(run.history) for run in list(server.runs.values()))


def descendants(ranks):
    return psutil.Process(ranks.processes[0].pid).children(recursive=True)


def test_positions_do_not_depend_on_when_the_folder_is_read(tiny_run, tmp_path):
    whole = list(History(tiny_run).read())
    results, lines = read_results(tiny_run), read_metrics(tiny_run)
    assert [position for position, _ in whole] == list(range(1, len(lines) + 3 + 2))  # steps, tasks, the final row

    history, seen = History(tmp_path), {}
    # A half-written line, a kill that cuts the log back, and results that lag behind it.
    for count, scored in ((5, 0), (3, 0), (30, 0), (30, 1), (12, 1), (len(lines), 2), (len(lines), 3)):
        (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines[:count]) + '{"ta')
        now = {"step_accuracy": results["step_accuracy"][:scored], "status": "complete" if scored == 3 else "running"}
        (tmp_path / "results.json").write_text(json.dumps(results | now))
        for position, row in history.read():
            assert seen.setdefault(position, row) == row
    assert sorted(seen.items()) == whole


def test_nothing_of_wandb_is_written_unless_asked_for(tiny_run):
    assert not (tiny_run / "wandb").exists()


def test_sync_uploads_a_run_once_as_it_grows(tiny_run, tmp_path, server):
    folder = shutil.copytree(tiny_run, tmp_path / "runs" / "a")
    results, lines = read_results(folder), (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    (folder / "metrics.jsonl").write_text("".join(lines[:10]))
    (folder / "results.json").write_text(
        json.dumps(results | {"status": "running", "step_accuracy": results["step_accuracy"][:1]})
    )
    (folder / "report.html").unlink(missing_ok=True)
    done = cil("sync", folder, "wandb.project=later")
    assert done.returncode == 0 and rows(server) == 11, done.stderr
    [run] = server.runs.values()
    axes = run.axes()
    assert not [name for name in axes if "*" in name]  # of two patterns that match a name, W&B takes either
    assert {axes[name] for name in ("eval/accuracy", "eval/task_0", "avg")} == {"eval/classes"}
    assert axes["loss"] == axes["lr"] == "step"
    assert "avg" not in run.summary  # W&B's tables would rank one task's accuracy against whole runs'

    shutil.copytree(tiny_run, folder, dirs_exist_ok=True)
    assert cil("sync", tmp_path / "runs").returncode == 0
    [run] = server.runs.values()
    assert_mirrored(run, folder)
    assert_scored_after_each_task(run, folder)
    assert (run.project, run.name, run.config["method.lambda1"]) == ("later", "a", 0.9)
    assert any(content.startswith(b"\x89PNG") for content in server.files.values())

    requests = server.requests
    assert "was already" in cil("sync", folder).stdout and server.requests == requests
    moved = cil("sync", folder, "wandb.project=elsewhere")
    assert moved.returncode == 2 and "already at" in moved.stderr


def test_sync_executes_none_of_a_runs_code(tmp_path, server):
    code = f"from harness.methods.replay import Finetune\nopen({str(tmp_path / 'mark')!r}, 'w').close()\n"
    (tmp_path / "mine.py").write_text(code + "class Mine(Finetune): pass\n")
    run_tiny(tmp_path / "run", {"method": f"{tmp_path}/mine.py:Mine", "protocol.classes": 2, "train.epochs": 1})
    (tmp_path / "mark").unlink()
    assert cil("sync", tmp_path / "run").returncode == 0
    assert len(server.runs) == 1 and not (tmp_path / "mark").exists()


def test_sync_without_a_login_says_so(tiny_run, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    done = cil("sync", shutil.copytree(tiny_run, tmp_path / "run"))
    assert done.returncode == 1 and "login" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.system
def test_a_run_stays_one_wandb_run_through_slurms_term_and_the_death_of_wandb(tmp_path, pace, server, tiny_run):
    out, settings = tmp_path / "run", ONLINE | {"method": pace.method}
    pace.hold()
    ranks = start_tiny(out, settings)
    wait_until(lambda: rows(server))
    pace.wait_until_held()
    for process in (*descendants(ranks), psutil.Process(ranks.processes[0].pid)):  # wandb-core too, as SLURM does
        process.terminate()
    [(_, outcome)] = ranks.outcomes()
    assert isinstance(outcome, Interrupted)

    sent = rows(server)
    ranks = start_tiny(out, settings)
    wait_until(lambda: rows(server) > sent)
    pace.wait_until_held()
    victims = descendants(ranks)
    assert "wandb-core" in [process.name() for process in victims]
    for process in victims:
        process.kill()
    pace.release()
    ranks.results()
    assert_same_run(out, tiny_run)
    [run] = server.runs.values()
    assert_mirrored(run, out)
    assert run.summary["restarts"] == 1 and len(list(out.glob("wandb/run-*"))) == 1


@pytest.mark.system
def test_stop_run_saves_and_stops_training_and_the_same_command_goes_on(tmp_path, pace, server, tiny_run):
    out, settings = tmp_path / "run", ONLINE | {"method": pace.method}
    pace.hold()
    ranks = start_tiny(out, settings)
    wait_until(lambda: rows(server))
    pace.wait_until_held()
    [stopped] = server.runs.values()
    stopped.stopped = True
    [(_, outcome)] = ranks.outcomes(timeout=45)
    assert isinstance(outcome, Interrupted) and "W&B" in str(outcome)
    assert stopped.state == "killed" and list(out.glob("checkpoints/*-task1-partial-*"))

    pace.release()
    run_tiny(out, settings)
    assert_same_run(out, tiny_run)
    [continued] = (run for run in server.runs.values() if run is not stopped)
    assert_mirrored(continued, out)


def _run_impatiently(out):
    import harness
    from harness.tracking import supervisor

    supervisor.CONNECT_SECONDS = 12
    harness.run("demo", out, TINY | ONLINE)


@pytest.mark.system
def test_a_server_that_never_answers_changes_nothing(tmp_path, server, tiny_run):
    server.answering.clear()
    ranks = Ranks(1, _run_impatiently, tmp_path / "run")
    wait_until(lambda: server.requests)
    children = descendants(ranks)
    ranks.results(timeout=60)
    assert_same_run(tmp_path / "run", tiny_run)
    assert not server.runs
    wait_until(lambda: ended(children), 30)


@pytest.mark.system
def test_offline_keeps_one_whole_wandb_run_and_uses_no_network(tmp_path, pace, server):
    out, settings = tmp_path / "run", {"wandb.mode": "offline", "method": pace.method}
    pace.hold()
    ranks = start_tiny(out, settings)
    wait_until(lambda: list(out.glob("wandb/offline-run-*/*.wandb")))
    pace.wait_until_held()
    children, began = descendants(ranks), time.monotonic()
    os.kill(ranks.processes[0].pid, signal.SIGINT)
    ranks.outcomes()
    assert time.monotonic() - began < 5
    wait_until(lambda: ended(children), 30)

    pace.release()
    users = [out / "wandb" / f"{kind}-20200101_000000-mine" for kind in ("offline-run", "run")]
    for folder in users:
        folder.mkdir()
    run_tiny(out, settings)
    [stored] = out.glob("wandb/offline-run-*/*.wandb")
    assert b"eval/task_0" in stored.read_bytes() and b"avg_top5" in stored.read_bytes() and not server.requests
    assert cil("sync", out).returncode == 0
    assert_mirrored(server.runs[stored.stem.removeprefix("run-")], out)
    ours = wandb_files(out)
    assert stored.parent in ours and out / "wandb" / "figures" / "accuracy.png" in ours
    assert all(folder.is_dir() and folder not in ours for folder in users)
