"""Which job a run folder was given to, and what has become of it.

Many sites have no accounting, so this asks `squeue` and the folder, never `sacct`. In the folder's `slurm/`:

config.yaml   what the job runs
job.json      the latest job, written when it is queued
starts.json   that job's progress and how it last ended, written by the job
<job>.log     the output of all its ranks and starts
"""

import functools
import os
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

from harness.errors import RunError
from sharding.files.records import Record

REMEDY = "Make sure that no job is queued, and delete it."
JOB, STARTS = Record("slurm/job.json", 1, REMEDY), Record("slurm/starts.json", 1, REMEDY)
ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
ENDED |= {"TIMEOUT"}
REVOKED = "REVOKED"  # in a federation: another cluster has taken the job, whether or not it has finished it
# A user's variables that would filter or reshape an answer, or send the question to another cluster.
MISLEADING = ("SQUEUE_", "SCANCEL_", "SCONTROL_", "SLURM_CLUSTERS", "SLURM_TIME_FORMAT")


def slurm_output(*command: str) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(MISLEADING)}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"Cannot run {command[0]}: {error}") from None
    if done.returncode:
        raise RunError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()


@dataclass(frozen=True)
class Job:
    id: str  # "12", or "12_3" in an array
    name: str
    user: int
    cluster: str | None = None  # as sbatch named it; None for the one that the login node belongs to

    def __str__(self) -> str:
        return f"{self.id} on cluster {self.cluster}" if self.cluster else self.id


def read_job(folder: Path) -> Job | None:
    record = JOB.read(folder)
    if not record:
        return None
    # A record from before clusters were noted went where the environment sends jobs.
    record.setdefault("cluster", os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS"))
    return Job(**record)


def cancel(job: Job) -> None:
    """Cancel the job, which saves first. Its id alone could name another job, on the login node's own cluster."""
    slurm_output("scancel", *([f"--clusters={job.cluster}"] if job.cluster else []), job.id)


def log_file(folder: Path, job_id: str) -> Path:
    return folder / "slurm" / f"{job_id}.log"


@dataclass
class Starts:
    job: str
    count: int = 0
    furthest: tuple[int, int] | None = None  # tasks done and step logged, when a start began
    stalls: int = 0  # starts in a row that got no further
    status: int | None = None  # as `cil run` would exit; None while it runs, or if it was killed
    cause: str | None = None  # what stopped the latest start
    earlier_cause: str | None = None  # and the one before it

    def record(self, folder: Path) -> None:
        STARTS.write(folder, asdict(self))


def read_starts(folder: Path, job_id: str) -> Starts:
    record = STARTS.read(folder)
    return Starts(**record) if record and record["job"] == job_id else Starts(job_id)


@dataclass(frozen=True)
class JobState:
    name: str  # SLURM's word, or GONE once SLURM has forgotten the job
    reason: str = ""

    @property
    def live(self) -> bool:
        return self.name not in ENDED and self.name != "GONE"

    def __str__(self) -> str:
        return "no longer in the queue" if self.name == "GONE" else f"{self.name} {self.reason}".strip()


Records = dict[tuple[str, str], list[JobState]]  # by id and name: two clusters may each have a job of the same id


def _ask_queue(user: int, cluster: str | None) -> Records:
    """One cluster's records, or else those of the login node's whole federation, where each sibling may have one."""
    options = ["-h", "--all", "--array", "--states=all", f"--user={user}", "--format=%i\t%T\t%r\t%j"]
    text = slurm_output("squeue", *options, f"--clusters={cluster}" if cluster else "--sibling")
    records: Records = {}
    for job_id, state, reason, name in (row for line in text.splitlines() if len(row := line.split("\t", 3)) == 4):
        shown = f"({reason})" if state == "PENDING" and reason != "None" else ""
        records.setdefault((job_id, name), []).append(JobState(state, shown))
    return records


class Queue:
    """The queue at one moment. It asks once for each user and cluster, however many jobs are looked up."""

    def __init__(self) -> None:
        self.ask = functools.cache(_ask_queue)

    def _records(self, job: Job, cluster: str | None) -> list[JobState]:
        return self.ask(job.user, cluster).get((job.id, job.name), [])

    def state(self, job: Job) -> JobState:
        records = self._records(job, job.cluster)
        if any(record.name == REVOKED for record in records):
            records = [record for record in self._records(job, None) if record.name != REVOKED] or records
        return max(records, key=lambda record: (record.live, record.name != "PENDING"), default=JobState("GONE"))

    def live_job(self, folder: Path) -> Job | None:
        job = read_job(folder)
        return job if job and self.state(job).live else None
