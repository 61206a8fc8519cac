"""Turn how a command ended into one message and an exit status."""

import logging
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from harness.config.plugins import failing_line
from harness.errors import Interrupted, RunError, explained_lack_of_memory
from sharding.errors import InputError

FAILED, REFUSED, STOPPED = 1, 2, 75
REPORTS_VARIABLE = "CIL_RANK_REPORTS"  # a folder where ranks leave their last words for the process that started them
LOST_CONTACT = "error: Lost contact with another rank."


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def exit_status(command: Callable[[], object]) -> int:
    logging.basicConfig(format="warning: %(message)s", level=logging.WARNING)
    try:
        with explained_lack_of_memory():
            command()
    except Interrupted as stop:
        return _report(STOPPED, str(stop), shared=True)
    except (InputError, RunError) as error:
        status = REFUSED if isinstance(error, InputError) else FAILED
        line = "" if failing_line(error) in str(error) else failing_line(error)
        return _report(status, f"error: {error}{line}", shared=getattr(error, "on_every_rank", False))
    except PermissionError as error:
        return _report(REFUSED, f"error: Cannot use {error.filename}: {error.strerror}.", shared=False)
    except Exception as error:
        if _lost_a_rank(error):
            remedy = "Its own output has the cause. Run the same command to continue from the last checkpoint."
            return _report(FAILED, f"{LOST_CONTACT} {remedy}\n{error}", shared=False)
        return _report(FAILED, traceback.format_exc().rstrip() + failing_line(error), shared=False)
    return 0


def _lost_a_rank(error: Exception) -> bool:
    """gloo raises plain RuntimeErrors, which name its transport's source file. NCCL names its kind of error."""
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in ("gloo/transport", "ncclRemoteError"))


def _report(status: int, message: str, shared: bool) -> int:
    if folder := os.environ.get(REPORTS_VARIABLE):
        Path(folder, f"{time.time_ns()}-{status}-{os.getpid()}").write_text(message, errors="backslashreplace")
    elif is_first_rank() or not shared:
        print(message, file=sys.stderr, flush=True)
    elif status != STOPPED:
        time.sleep(2)  # or a launcher might end rank 0 before it has spoken
    return status
