"""Start the mirror's process, start it again if it dies, and never wait long for it."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness import signals
from harness.config import Config, flatten, load_config
from harness.errors import Interrupted, RunError
from harness.storage.folder import finished_results, read_config, read_results
from harness.storage.outputs import write_output
from harness.terminal import command
from harness.tracking.history import read_link
from sharding.errors import InputError

log = logging.getLogger(__name__)
CONNECT_SECONDS = 30  # from a mirror's start; one that is not connected by then is not waited for
CLOSING_SECONDS, STOPPING_SECONDS = 60, 2  # for the last rows, after the run has ended or a signal has stopped it
STOPPING_SECONDS_IF_STEERED = 20  # for a sweep's trial, or after "Stop run": the server must hear how it ended
UPLOAD_SECONDS = 1800
FIRST_PAUSE, LONGEST_PAUSE = 30, 900  # before a mirror that died is replaced


class StoppedByWandb(Interrupted):
    """By "Stop run", or by a sweep's early termination. Nothing should start the run again unasked."""


class Mirror:
    """One process that follows the folder."""

    def __init__(
        self, config: Config, folder: Path, rising: str | None, on_stop: Callable[[], None] | None = None
    ) -> None:
        """With `on_stop` it follows a run that is training, and without it only uploads. `rising`: see `History`."""
        self.on_stop = on_stop
        (folder / "wandb").mkdir(parents=True, exist_ok=True)
        self.log_file = folder / "wandb" / f"{config.wandb.mode}.log"
        self.started, self.connected, self.gave_up = time.monotonic(), False, False
        self.stopping_seconds = STOPPING_SECONDS_IF_STEERED if "WANDB_SWEEP_ID" in os.environ else STOPPING_SECONDS
        # Its own wandb-core: one inherited from an agent would not end with it.
        environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
        with self.log_file.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("__main__.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the trainer
            )
        settings = flatten(config.as_dict())
        request = {"folder": str(folder.absolute()), "settings": settings, "live": bool(on_stop), "rising": rising}
        self.reader = threading.Thread(target=self._converse, args=(json.dumps(request),), daemon=True)
        self.asked = threading.Event()
        self.reader.start()

    def _tell(self, line: str) -> None:
        assert self.process.stdin
        with suppress(OSError, ValueError):  # it has died, or was closed before
            self.process.stdin.write(f"{line}\n".encode())

    def _converse(self, request: str) -> None:
        assert self.process.stdout
        self._tell(request)
        self.asked.set()
        for line in self.process.stdout:
            self.connected = True
            if line == b"stopped\n" and self.on_stop:
                self.stopping_seconds = STOPPING_SECONDS_IF_STEERED
                self.on_stop()

    def close(self, seconds: float, interrupted: bool = False) -> bool:
        """End the process, and return whether it sent everything in time."""
        deadline = time.monotonic() + seconds
        if self.asked.wait(STOPPING_SECONDS):
            self._tell("interrupted" if interrupted else "done")
        while self.process.poll() is None:
            now = time.monotonic()
            if signals.stop_requested():
                deadline = min(deadline, now + self.stopping_seconds)
            if now > deadline or (not self.connected and now > self.started + CONNECT_SECONDS):
                self.gave_up = True
                self.process.kill()
            time.sleep(0.02)
        self.reader.join(STOPPING_SECONDS)
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            pipe.close()
        return self.process.returncode == 0

    def trouble(self) -> str:
        if self.gave_up:
            return "it did not answer in time"
        if self.process.returncode < 0:
            return "its process was killed"
        return self.log_file.read_text(errors="replace").strip().rpartition("\n")[2].rstrip(".")


def _draw_figures(folder: Path) -> None:
    """Save a finished run's figures for the mirror. This process has already paid for the report's imports."""
    try:
        if finished_results(folder):
            from harness.report import figure_images

            for name, image in figure_images(folder).items():
                write_output(folder / "wandb" / "figures" / f"{name}.png", image)
    except Exception as error:
        log.warning(f"W&B gets no figures of {folder}: {error}")


class Supervisor:
    def __init__(self, config: Config, folder: Path, rising: str | None) -> None:
        self.config, self.folder, self.rising, self.stopped = config, folder, rising, False
        self.mirror = Mirror(config, folder, rising, self._stop)
        self.ever_connected, self.ending = False, threading.Event()
        self.thread = threading.Thread(target=self._keep_alive, daemon=True)
        self.thread.start()

    def _stop(self) -> None:
        """Raise the flag that a TERM would. A real one would kill a program that trains off its main thread."""
        if not self.stopped:
            self.stopped = True
            signals.received.append(signal.SIGTERM)

    def _keep_alive(self) -> None:
        pause = FIRST_PAUSE
        while not self.ending.wait(1):
            if self.mirror.process.poll() is None:
                continue
            with suppress(OSError):
                self.mirror.close(0)
                self.ever_connected |= self.mirror.connected
                log.warning(f"W&B has stopped ({self.mirror.trouble()}). Training goes on; next try in {pause} s.")
            if self.ending.wait(pause):
                return
            pause = min(2 * pause, LONGEST_PAUSE)
            with suppress(OSError):
                self.mirror = Mirror(self.config, self.folder, self.rising, self._stop)

    def close(self, interrupted: bool) -> None:
        self.ending.set()
        self.thread.join()
        if interrupted:  # the next start sends what is missing
            self.mirror.close(self.mirror.stopping_seconds, interrupted=True)
            return
        _draw_figures(self.folder)
        sent = self.mirror.close(CLOSING_SECONDS)
        if not sent and not self.mirror.gave_up and (self.ever_connected or self.mirror.connected):
            self.mirror = Mirror(self.config, self.folder, self.rising)  # the server answers, but our side died
            sent = self.mirror.close(CLOSING_SECONDS)
        if not sent:
            remedy = command("cil", "sync", self.folder)
            log.warning(f"W&B lacks part of this run ({self.mirror.trouble()}). To upload it: {remedy}")


@contextmanager
def mirror(config: Config, out: Path, rising: str | None = None) -> Iterator[None]:
    """While this is open, W&B follows the run folder `out`, and may stop the run. W&B's own troubles raise nothing."""
    supervisor, interrupted = None, False
    try:
        supervisor = None if config.wandb.mode == "off" else Supervisor(config, out, rising)
    except OSError as error:
        log.warning(f"W&B cannot start ({error}). To upload the run later: {command('cil', 'sync', out)}")
    try:
        yield
    except (Interrupted, KeyboardInterrupt):
        interrupted = True
        raise
    finally:
        if supervisor:
            with suppress(OSError):
                supervisor.close(interrupted)
            if supervisor.stopped:
                with suppress(ValueError):
                    signals.received.remove(signal.SIGTERM)  # it was meant for this run alone
                if interrupted:
                    raise StoppedByWandb("Stopped from W&B, with a checkpoint saved. Run the same command to continue.")


def upload(config: Config, folder: Path, rising: str | None = None) -> None:
    """Send the server whatever it lacks of this run."""
    sender = Mirror(config.changed("wandb", mode="online"), folder, rising)
    _draw_figures(folder)
    if not sender.close(UPLOAD_SECONDS):
        raise RunError(f"{folder} was not uploaded: {sender.trouble()}.")


def sync_run(folder: Path, overrides: Mapping[str, Any]) -> str:
    """Upload a run unless the server has all of it, and say where it stands. `overrides` are wandb keys."""
    if not read_results(folder):
        return "has not started."
    link = read_link(folder)
    for key, place in (("wandb.project", link.project), ("wandb.entity", link.entity)):
        if place and overrides.get(key, place) != place:
            raise InputError(f"{folder} is already at {link.url}. To upload it anew, delete its wandb/run.json.")
    if link.complete:
        return f"was already at {link.url}"
    config = read_config(folder)
    chosen = load_config("custom", {"wandb": config.wandb.model_dump(), **overrides}).wandb
    upload(config.changed("wandb", **chosen.model_dump()), folder)
    return f"is now at {read_link(folder).url}"
