"""Spare processes, for a `cil` that starts others: a sweep's trials, and the ranks of `--nproc`.

A new Python takes seven seconds to import what a run needs. A spare is forked as the command begins, and has it all.
It is the command's own child, so signals and exit statuses are real. Tests that start `cil_command` themselves, and
those with SLURM or W&B's agent, use no spares.
"""

import inspect
import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import launchers

SPARES = 6  # any further process is a new Python


def _wait_for_a_command(connection, main):
    status = 1
    try:
        request, streams, _, _ = socket.recv_fds(connection, 1 << 20, 3)
        if request:
            arguments, environment, directory, new_session, blocked = pickle.loads(request)
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
                os.close(stream)
            if new_session:
                os.setsid()
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            connection.close()
            main(arguments, environment, directory)
    except SystemExit as ending:
        status = ending.code or 0
    except Exception:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)


def keep_spares(arguments, main):
    """Where the command with these `arguments` would start `cil`, a spare calls `main(its arguments, env, cwd)`."""
    words = {argument.partition("=")[0] for argument in arguments}
    if not words & {"sweep", "--nproc"} or "--dry-run" in words:
        return
    spares, execute = [], subprocess.Popen._execute_child
    start = [sys.executable, "-P", str(Path(launchers.__file__).with_name("__main__.py"))]
    for _ in range(SPARES):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        spares.append((os.fork(), ours))
        if not spares[-1][0]:
            for _, connection in spares:
                connection.close()
            _wait_for_a_command(theirs, main)
        theirs.close()

    def execute_on_a_spare(process, command, *args):
        if not spares or command[: len(start)] != start:
            return execute(process, command, *args)
        given = inspect.signature(execute).bind(process, command, *args).arguments
        pipes = [given[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")]
        streams = [number if pipes[end] < 0 else pipes[end] for number, end in enumerate((0, 3, 5))]
        request = command[len(start) :], dict(given["env"] or os.environ), given["cwd"] or Path.cwd()
        request += given["start_new_session"], signal.pthread_sigmask(signal.SIG_BLOCK, [])
        (process.pid, connection), process._child_created = spares.pop(), True
        with connection:
            socket.send_fds(connection, [pickle.dumps(request)], streams)
            connection.recv(1)  # it closes its end when it is ready for signals
        process._close_pipe_fds(*pipes)

    subprocess.Popen._execute_child = execute_on_a_spare
