"""Several ranks on this machine: `--nproc`."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from harness import signals
from harness.config.files import CONFIGS
from launchers.processes.exits import FAILED, LOST_CONTACT, REPORTS_VARIABLE, STOPPED

PARENT_VARIABLE = "CIL_PARENT_PID"  # a `cil` that is given it dies with that process
GRACE_SECONDS = 2


def cil_command(arguments: Sequence[str]) -> list[str]:
    """A command line that runs this very code, whatever is in the working directory."""
    return [sys.executable, "-P", str(CONFIGS.parent / "launchers" / "__main__.py"), *arguments]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class SignalRelay:
    """Passes each stop signal that this process catches on to its children, once: as it is, or else as `instead`."""

    def __init__(self, instead: int | None = None) -> None:
        self.instead, self.passed_on = instead, 0

    def pause(self, children: Collection[subprocess.Popen[bytes]]) -> None:
        """Sleep briefly, and pass on what has come. Call it in a loop that waits for the children."""
        time.sleep(0.02)
        for number in signals.received[self.passed_on :]:
            self.passed_on += 1
            for child in children:
                child.send_signal(self.instead or number)


def run_ranks(arguments: Sequence[str], ranks: int) -> int:
    """Run `cil <arguments>` as `ranks` processes. Signals are passed on, and one rank's failure ends the others."""
    with tempfile.TemporaryDirectory(prefix="cil-") as reports, signals.catching():
        shared = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        shared |= os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        shared |= {REPORTS_VARIABLE: reports, PARENT_VARIABLE: str(os.getpid())}
        processes = [
            subprocess.Popen(cil_command(arguments), env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
            for rank in range(ranks)
        ]
        first_ended = _supervise(processes)
        if first_ended is None:
            return 0
        status = processes[first_ended].returncode
        if status < 0 and -status in signals.STOP_SIGNALS:  # it had not got as far as catching signals
            print("Stopped before training began. Run the same command to continue.", file=sys.stderr)
            return STOPPED
        written = [(path.read_text(), int(path.name.split("-")[1])) for path in sorted(Path(reports).iterdir())]
        # The earliest report is the cause. The other ranks only miss that one: gloo's say so, and NCCL's abort.
        if status < 0:
            written = [report for report in written if not report[0].startswith(LOST_CONTACT)]
            cause = f"rank {first_ended} was killed by signal {-status}"
            if -status == signal.SIGKILL:
                cause += ", as happens when the machine runs out of memory"
            written.append((f"error: {cause}. Run the same command to continue.", FAILED))
        if written:
            message, status = written[0]
            print(message, file=sys.stderr)
        return status


def _supervise(processes: list[subprocess.Popen[bytes]]) -> int | None:
    """Wait for all, and return the rank that failed first, if any did."""
    failed, deadline, relay = None, float("inf"), SignalRelay()
    while True:
        statuses = [process.poll() for process in processes]
        if failed is None and any(statuses):
            failed = min((status, rank) for rank, status in enumerate(statuses) if status)[1]
            deadline = time.monotonic() + GRACE_SECONDS
        if None not in statuses:
            return failed
        if time.monotonic() > deadline:
            for process in processes:
                process.kill()
        relay.pause(processes)
