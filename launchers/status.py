"""Where a run, or each run of a sweep, has got to. It reads the folder and asks SLURM; it needs no torch."""

import os
from datetime import timedelta
from pathlib import Path

from harness.errors import RunError
from harness.storage.folder import read_metrics, read_results
from launchers.processes.exits import FAILED, REFUSED
from launchers.slurm.jobs import JobState, Queue, log_file, read_job, read_starts
from launchers.slurm.stops import CAUSE_OF_END
from sharding.errors import InputError
from sharding.files.lock import live_holder

COLUMNS = (
    *("state", "job", "task", "step", "speed", "time left", "restarts"),
    *("avg", "last", "split", "warnings", "last stop"),
)


def is_run(folder: Path) -> bool:
    return os.path.isfile(folder / "config.yaml") or os.path.isfile(folder / "slurm" / "job.json")  # noqa: PTH113


def runs_in(folder: Path) -> list[Path]:
    """The run itself, or the runs of a sweep."""
    if is_run(folder):
        return [folder]
    runs = sorted(filter(is_run, folder.iterdir())) if folder.is_dir() else []
    if not runs:
        raise InputError(f"{folder} holds no run. Give the --out of a `cil run`, `cil submit` or `cil sweep`.")
    return runs


def describe(folder: Path, queue: Queue) -> dict[str, str]:
    """What is known, by the names in COLUMNS and "log"."""
    results, job, facts = read_results(folder), read_job(folder), {}
    state, failed, cause = JobState("GONE"), False, None
    if job:
        try:
            state = queue.state(job)
            facts["job"] = f"{job} {state}"
        except RunError:
            facts["job"] = f"{job} unknown, as squeue does not answer"
        starts = read_starts(folder, job.id)
        if starts.status is None:
            failed = state.name in ("FAILED", "OUT_OF_MEMORY")
        else:
            failed = starts.status in (FAILED, REFUSED)
        cause = CAUSE_OF_END.get(state.name) or starts.cause or (starts.earlier_cause if state.live else None)
    if results and results["status"] == "complete":
        word = "complete"
    elif state.live:
        word = "queued" if state.name == "PENDING" else "running"
    elif live_holder(folder):
        word = "running"
    else:
        word = "failed" if failed else "stopped"
    facts = {"state": word} | facts
    if cause and word != "complete":
        facts["last stop"] = cause

    if results:
        lines, tasks = read_metrics(folder), results["tasks"]
        line, task = lines[-1] if lines else {}, min(len(results["step_accuracy"]), tasks - 1)
        stage = f" {line['stage']}" if line.get("task") == task and word != "complete" else ""
        facts |= {"task": f"{task + 1}/{tasks}{stage}", "step": f"{line.get('step', 0)}/{results.get('steps', '?')}"}
        if line and word != "complete":
            facts["speed"] = f"{line['images_per_second']:,.0f} images/s"
            facts["time left"] = str(timedelta(seconds=line["seconds_left"]))
        facts["restarts"] = str(results["restarts"])
        if results["step_accuracy"]:
            facts |= {name: f"{results[name]:.2f}" for name in ("avg", "last")} | {"split": results["evaluated_on"]}
        if results.get("warnings"):
            facts["warnings"] = str(len(results["warnings"]))
    return facts | ({"log": str(log_file(folder, job.id))} if job else {})
