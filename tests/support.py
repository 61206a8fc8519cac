"""Real processes at little cost: each is forked from a server that has already imported torch and DeepSpeed."""

import atexit
import contextlib
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from subprocess import CompletedProcess
from unittest.mock import patch

import cloudpickle

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.preload"])

# Three tasks of two classes, a second or two in all. Overrides for the preset "demo".
TINY = {
    "protocol.classes": 6,
    "protocol.memory": 18,
    "data.train_per_class": 11,
    "data.test_per_class": 20,
    "model.width": 4,
    "train.epochs": 2,
    "train.min_steps": 0,
    "train.batch_size": 8,
    "train.lr": 0.02,
    "train.log_every": 1,
    "engine.device": "cpu",
}


def words(overrides):
    return [f"{key}={value}" for key, value in overrides.items()]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _enter(environment, directory):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)


def _serve(pipe, stays):
    with contextlib.suppress(EOFError):
        while True:
            call, environment, directory = pipe.recv()
            _enter(environment, directory)
            try:
                outcome = True, without_pages(cloudpickle.loads(call))
            except Exception as error:
                error.add_note(traceback.format_exc())
                outcome = False, error
            pipe.send_bytes(cloudpickle.dumps(outcome))
            if not stays:
                return


class Ranks:
    """`function(*args)` running as `count` ranks, with the variables that torchrun would set.

    A run on them writes no page. One that `cil` starts does.
    """

    stays = False  # for another function, which `send` brings

    def __init__(self, count, function, *args, **kwargs):
        self.variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
        self.variables |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        self.pipes, self.processes = [], []
        for _ in range(count):
            ours, theirs = FORKS.Pipe()
            self.processes.append(FORKS.Process(target=_serve, args=(theirs, self.stays)))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()
        self.send(function, *args, **kwargs)

    def send(self, function, *args, **kwargs):
        call = cloudpickle.dumps(lambda: function(*args, **kwargs))
        for rank, pipe in enumerate(self.pipes):
            pipe.send((call, os.environ | self.variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, Path.cwd()))

    def receive(self, timeout=300):
        """Each rank's (True, result) or (False, exception). A killed rank's exception is EOFError."""
        found, deadline = {}, time.monotonic() + timeout
        while waiting := [pipe for pipe in self.pipes if pipe not in found]:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, f"the ranks did not end within {timeout} s"
            for pipe in ready:
                try:
                    found[pipe] = cloudpickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionResetError):
                    found[pipe] = False, EOFError()
        return [found[pipe] for pipe in self.pipes]

    def outcomes(self, timeout=300):
        """What `receive` gives. The ranks then end."""
        try:
            return self.receive(timeout)
        finally:
            self.kill()

    def results(self, timeout=300):
        return _results(self.outcomes(timeout))

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def _results(outcomes):
    for succeeded, value in outcomes:
        if not succeeded:
            raise value
    return [value for _, value in outcomes]


class _StayingRanks(Ranks):
    stays = True


class SharedRanks:
    """Ranks that stay for later tests, which saves each rank a third of a second of first uses, or more.

    Only for functions that leave their process as they found it. After a failure, the next call gets new ranks.
    """

    def __init__(self):
        self.idle = {}

    def __call__(self, count, function, *args, **kwargs):
        if ranks := self.idle.pop(count, None):
            ranks.send(function, *args, **kwargs)
        else:
            ranks = _StayingRanks(count, function, *args, **kwargs)
            atexit.register(ranks.kill)
        try:
            results = _results(ranks.receive())
        except BaseException:
            ranks.kill()
            raise
        self.idle[count] = ranks
        return results


on_shared_ranks = SharedRanks()


def on_ranks(count, function, *args, **kwargs):
    """Each rank's result. Lambdas and local functions are fine."""
    return Ranks(count, function, *args, **kwargs).results()


def without_pages(function, *args):
    """A tiny run spends a fifth of its time on its report."""
    with patch("harness.api._refresh_page"):
        return function(*args)


def unobserved(function, *args):
    """The same without the audit too, for a method that another run audits."""
    from harness.experiment.audit import Audit

    with patch.object(Audit, "check_frozen"), patch.object(Audit, "check_saved", return_value=[]):
        return without_pages(function, *args)


def _run(preset, out, overrides, page):
    import harness.api

    results = harness.run(preset, out, overrides)
    if page and os.environ["RANK"] == "0":
        harness.api.write_page(Path(out))
    return results


def start_tiny(out, overrides=None, ranks=1, preset="demo", page=False):
    return Ranks(ranks, _run, preset, out, TINY | (overrides or {}), page)


def run_tiny(out, overrides=None, ranks=1, preset="demo", page=False):
    """The results of a tiny experiment. Its `page` would take a fifth of the time."""
    return start_tiny(out, overrides, ranks, preset, page).results()[0]


def _become_cil(arguments, environment, directory):
    from launchers.cli import main

    _enter(environment, directory)
    sys.argv = ["cil", *arguments]
    main()


def _main(arguments, environment, directory, folder=None):
    from tests.spares import keep_spares

    for number, name in (1, "stdout"), (2, "stderr"):
        if folder:
            os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT), number)
    keep_spares(arguments, _become_cil)
    _become_cil(arguments, environment, directory)


def start_cil(*arguments):
    """`cil` in the background: a `multiprocessing.Process`."""
    process = FORKS.Process(target=_main, args=(list(map(str, arguments)), dict(os.environ), Path.cwd()))
    process.start()
    return process


def cil(*arguments, timeout=300):
    """The `cil` command's real `main`, in a process of its own."""
    arguments = [str(argument) for argument in arguments]
    with tempfile.TemporaryDirectory() as folder:
        process = FORKS.Process(target=_main, args=(arguments, dict(os.environ), Path.cwd(), folder))
        process.start()
        process.join(timeout)
        process.kill()
        process.join()
        return CompletedProcess(
            arguments, process.exitcode, *(Path(folder, n).read_text() for n in ("stdout", "stderr"))
        )


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.005)
    return value


def logged(folder):
    """The log without its timings."""
    from harness.storage.folder import read_metrics

    timings = ("images_per_second", "seconds_left", "data_wait")
    return [{key: value for key, value in line.items() if key not in timings} for line in read_metrics(Path(folder))]


def assert_same_run(folder, reference):
    """Bit-identical weights and memory after every task, logged losses, and results."""
    import torch

    from harness.storage.checkpoints import Checkpoints
    from harness.storage.folder import read_results

    def outcome(run):
        results = read_results(Path(run))
        assert results["status"] == "complete"
        kept = ("accuracy_matrix", "step_accuracy_top5", "other_step_accuracy", "measurements", "avg", "last")
        store = Checkpoints(Path(run, "checkpoints"))
        finals = [store.load(entry) for entry in {e.task: e for e in store.entries() if e.final}.values()]
        return {key: results[key] for key in kept}, [final.weights | final.extras for final in finals]

    assert logged(folder) == logged(reference)
    (results, states), (expected_results, expected_states) = outcome(folder), outcome(reference)
    assert results == expected_results
    torch.testing.assert_close(states, expected_states, rtol=0, atol=0)


def run_interrupted(config, out, wanted):
    """Run to the end, sending this process a real TERM at the first vote of each place that `wanted` picks.

    A place has `task`, `phase`, `activity` and `stage_steps`. Returns those where the run stopped. Call it on a rank.
    """
    import signal
    from collections import namedtuple

    import harness
    from harness.training.distributed import Control

    place_type = namedtuple("Place", "task phase activity stage_steps")
    vote, places = Control._vote, []

    def signalling_vote(control, *args, **kwargs):
        if experiment := getattr(control.save, "__self__", None):
            progress, trainer = experiment.state.progress, experiment.state.trainer
            steps = trainer.done if trainer else 0
            place = place_type(progress.task, progress.phase, experiment.activity, steps)
            if place not in places and place.activity != "staging" and wanted(place):
                places.append(place)
                signal.raise_signal(signal.SIGTERM)
        return vote(control, *args, **kwargs)

    Control._vote = signalling_vote
    try:
        while True:
            with contextlib.suppress(harness.Interrupted):
                harness.run(config, out)
                return places
    finally:
        Control._vote = vote
