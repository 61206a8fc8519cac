"""`python -m launchers` is `cil`. So is running this file, which then uses the packages beside it."""

import signal
import sys
from pathlib import Path


def main() -> None:
    """Until a command begins there is nothing to save, so Ctrl-C ends the process at once, with no traceback."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})  # a sweep starts its trials with it blocked
    from launchers import cli

    cli.main()


if __name__ == "__main__":
    root = str(Path(__file__).resolve().parents[1])
    if root not in sys.path:
        sys.path.insert(0, root)
    main()
