"""End a process when its parent is gone. A parent that gets a SIGKILL cannot pass it on.

Run as a file, with the parent's process id and then W&B's own arguments, this is a `wandb` command that ends so.
"""

import os
import runpy
import signal
import sys
import threading
import time


def end_with_parent(parent: int, ending: signal.Signals) -> None:
    """Send this process the signal `ending` when `parent` is gone. TERM lets it save first."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os.kill(os.getpid(), ending)

    threading.Thread(target=watch, daemon=True).start()


def wandb_command(*arguments: str) -> list[str]:
    """A `wandb` command that stops with this process."""
    return [sys.executable, "-P", __file__, str(os.getpid()), *arguments]


if __name__ == "__main__":
    end_with_parent(int(sys.argv.pop(1)), signal.SIGTERM)
    runpy.run_module("wandb", run_name="__main__")
