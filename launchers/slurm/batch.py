"""What a job does on its first node: start the ranks, wait for them, and requeue if a signal stopped them."""

import logging
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness import signals
from harness.config.files import CONFIGS
from harness.config.own_code import SNAPSHOT_VARIABLE
from harness.errors import RunError
from harness.storage.entries import digest
from harness.storage.folder import finished_results, read_metrics, read_results
from harness.storage.results import RESULTS
from launchers.processes.exits import FAILED, REFUSED, STOPPED
from launchers.processes.ranks import cil_command
from launchers.slurm.jobs import Queue, Starts, log_file, read_starts
from launchers.slurm.meeting import meeting_file
from launchers.slurm.resources import Resources
from launchers.slurm.stops import SIGNAL, cause_of_stop, requeue_unless_ending


@dataclass(frozen=True)
class Batch:
    """The function that submitit pickles. It runs once at every start of the job, from the code's snapshot."""

    out: Path
    directory: Path  # where the command was typed
    resources: Resources
    sweep: Path | None = None  # whose page the last of its trials writes
    source: Path | None = None  # for --from
    # For --overwrite, the `results_mark` of the old run. The job deletes it, once it has passed its own checks.
    replaces: str | None = None

    @property
    def old_run_stands(self) -> bool:
        return self.replaces is not None and self.replaces == results_mark(self.out)

    def __call__(self) -> None:
        # In place of submitit's handlers, which ignore TERM, and on USR2 requeue before anything is saved.
        signals.catch_until_exit()
        logging.getLogger("submitit").setLevel(logging.WARNING)
        os.environ.pop("SLURM_CLUSTERS", None)  # srun would look for this job on the first cluster that it lists
        job_id = os.environ["SLURM_JOB_ID"]
        if "SLURM_ARRAY_TASK_ID" in os.environ:
            job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        with log_file(self.out, job_id).open("a") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())

        starts = count_start(self.out, job_id, self.old_run_stands)
        if starts.stalls >= self.resources.max_stalls:
            print(
                f"error: {starts.stalls} starts in a row made no progress, so the job gives up. Raise --time or "
                "--max-stalls, or choose a partition with less preemption, and run the same command."
            )
            starts.status = FAILED
        else:
            print(f"Start {starts.count} of job {job_id}, on {os.environ['SLURM_JOB_NODELIST']}.")
            starts.status = self._train(starts)
            if starts.status == STOPPED or (starts.status == FAILED and signals.stop_requested()):
                self._note_cause(starts)
        with suppress(RunError):  # a full disk must not cost the requeue
            starts.record(self.out)
        if starts.status == STOPPED:
            requeue_unless_ending(job_id)
        elif self.sweep and not _has_work_left(self.sweep):
            subprocess.run(cil_command(["report", str(self.sweep), f"--out={self.sweep / 'report.html'}"]), check=False)
        sys.exit(starts.status)  # returning would make submitit record a result for a job that is only requeued

    def _note_cause(self, starts: Starts) -> None:
        cause = cause_of_stop(starts.job, self.resources.warning_seconds) or starts.cause or SIGNAL
        if cause != starts.cause:
            starts.cause = cause
            with suppress(RunError):
                starts.record(self.out)
            print(f"Job {starts.job} is stopped by {cause}.")

    def _wait(self, srun: subprocess.Popen[bytes], starts: Starts) -> int:
        while srun.poll() is None:
            if signals.stop_requested():  # note why at once: SLURM kills this process too if saving takes too long
                self._note_cause(starts)
                break
            time.sleep(0.1)
        return srun.wait()

    def _train(self, starts: Starts) -> int:
        resources = self.resources
        options = [
            *("unbuffered", "export=ALL", "kill-on-bad-exit=1", "distribution=block", f"chdir={self.directory}"),
            f"ntasks={resources.nodes * resources.ranks_per_node}",
            f"ntasks-per-node={resources.ranks_per_node}",
            "cpu-bind=none",  # the ranks of a node divide its cores among themselves
        ]
        if resources.cpus_per_task:  # since SLURM 22.05, srun does not take it from the job
            options.append(f"cpus-per-task={resources.cpus_per_task}")
        if signals.stop_requested():
            return STOPPED
        command = ["srun", *(f"--{option}" for option in options + resources.srun)]
        flags = [f"--from={self.source}"] if self.source else []
        command += cil_command(["slurm-rank", str(self.out), *flags, *(["--overwrite"] if self.old_run_stands else [])])
        with meeting_file(self.out) as meeting:
            environment = {**os.environ, **meeting, SNAPSHOT_VARIABLE: str(CONFIGS.parent / "plugins")}
            status = self._wait(subprocess.Popen(command, env=environment), starts)
        if finished_results(self.out) and status != REFUSED and not self.old_run_stands:
            return 0
        if status == 0 or status - 128 in signals.STOP_SIGNALS:  # the latter: before a rank had begun to catch them
            return STOPPED
        return REFUSED if status == REFUSED else FAILED


def _has_work_left(sweep: Path) -> bool:
    """Whether a trial's job will still train. Each records its end first, so of two that end together one hears no."""
    queue, folders = Queue(), (path.parents[1] for path in sweep.glob("*/slurm/job.json"))
    with suppress(RunError):
        jobs = {folder: job for folder in folders if (job := queue.live_job(folder))}
        return any(read_starts(folder, job.id).status in (None, STOPPED) for folder, job in jobs.items())
    return False


def results_mark(out: Path) -> str:
    """A checksum of the results, which changes as soon as a start has taken up the folder."""
    path = out / RESULTS.name
    return digest(path.read_bytes() if path.is_file() else b"")


def count_start(out: Path, job_id: str, old_run_stands: bool = False) -> Starts:
    starts, reached = read_starts(out, job_id), (0, 0)
    if not old_run_stands:
        lines = read_metrics(out)
        reached = len((read_results(out) or {}).get("step_accuracy", [])), lines[-1]["step"] if lines else 0
    if starts.furthest is None or reached > tuple(starts.furthest):
        starts.furthest, starts.stalls = reached, 0
    else:
        starts.stalls += 1
    starts.count, starts.status = starts.count + 1, None
    starts.earlier_cause, starts.cause = starts.cause, None
    starts.record(out)
    return starts
