"""Why a job is being stopped, and queueing it again. Both ask SLURM from inside the job."""

import os
import time
from dataclasses import dataclass

from harness.errors import RunError
from launchers.slurm.jobs import slurm_output
from launchers.slurm.resources import limit_seconds

TIME_LIMIT, PREEMPTION, CANCEL, NODE_FAILURE = "the time limit", "preemption", "a cancel", "a node's failure"
REQUEUE, SIGNAL = "a requeue", "a signal"
CAUSE_OF_END = {"TIMEOUT": TIME_LIMIT, "DEADLINE": TIME_LIMIT, "PREEMPTED": PREEMPTION, "CANCELLED": CANCEL}
CAUSE_OF_END |= {"NODE_FAIL": NODE_FAILURE}
CAUSE_OF_REASON = {"TimeLimit": TIME_LIMIT, "DeadLine": TIME_LIMIT, "NodeDown": NODE_FAILURE}
EARLY_SECONDS = 60  # SLURM may warn of the time limit this much sooner than it was asked to
REQUEUE_ATTEMPTS = 3


@dataclass(frozen=True)
class OwnJob:
    """In squeue's words."""

    state: str
    preempted_at: str
    restarts: str
    time_left: str
    reason: str

    @classmethod
    def ask(cls, job_id: str) -> "OwnJob":
        fields = "--Format=State:40,PreemptTime:40,RestartCnt:40,TimeLeft:40,Reason:80"
        # --local, or a federation answers with the REVOKED record of the cluster that was first given the job.
        answer = slurm_output("squeue", "-h", "--local", "--states=all", f"--jobs={job_id}", fields).split(maxsplit=4)
        if len(answer) < 5:
            raise RunError(f"squeue does not list job {job_id}.")
        return cls(*answer)

    @property
    def running(self) -> bool:
        return self.state in ("RUNNING", "SIGNALING")

    def has_under(self, seconds: int) -> bool:
        if self.time_left in ("UNLIMITED", "NOT_SET"):
            return False
        overdue = self.time_left == "INVALID"
        return overdue or (limit_seconds(self.time_left) or 0) < seconds + 60  # it rounds up to minutes


def cause_of_stop(job_id: str, warning_seconds: int) -> str | None:
    """Why the job is being stopped, in words, or None if SLURM does not answer.

    The signal does not tell: TERM serves every cause, and a site may announce preemption with the time limit's USR2.
    Nor does the state, which is COMPLETING for as long as a job that SLURM ends has a process left.
    """
    try:
        job = OwnJob.ask(job_id)
    except RunError:
        return None
    if job.preempted_at[0].isdecimal():
        return PREEMPTION
    if job.running:
        return TIME_LIMIT if job.has_under(warning_seconds + EARLY_SECONDS) else SIGNAL
    if job.reason in CAUSE_OF_REASON:
        return CAUSE_OF_REASON[job.reason]
    if job.state.startswith("REQUEUE") or job.restarts != os.environ.get("SLURM_RESTART_COUNT", "0"):
        return REQUEUE
    return CAUSE_OF_END.get(job.state, CANCEL)


def requeue_unless_ending(job_id: str) -> None:
    """Queue the job again if it is still running: it was only warned, and would end for good when it exits.

    Any other is already being requeued by SLURM, or was cancelled, and `scontrol requeue` would bring it back.
    """
    for attempt in range(REQUEUE_ATTEMPTS):
        try:
            if OwnJob.ask(job_id).running:
                print("Requeueing the job.")
                slurm_output("scontrol", "requeue", job_id)
            return
        except RunError as error:
            print(f"warning: {error}")
            time.sleep(2**attempt)
    print("The job could not requeue itself. Run the same command to continue.")
