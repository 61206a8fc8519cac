import os
import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path

import cloudpickle
import pytest

from tests.promises import probes

HERE = Path(__file__).parent
cloudpickle.register_pickle_by_value(probes)  # the release has no such module


class Release:
    """The released code, in `root`. Each call is a process of its own, forked from the release's fork server."""

    def __init__(self, root, connection):
        self.root, self.connection = root, connection

    def _ask(self, name, *arguments):
        self.connection.send_bytes(cloudpickle.dumps((name, arguments)))
        succeeded, value = cloudpickle.loads(self.connection.recv_bytes())
        assert succeeded, value
        return value

    def cil(self, *arguments, status=0):
        done = self._ask("cil", *arguments)
        assert done.returncode == status, done.stderr
        return done.stdout

    def call(self, probe, *arguments):
        return self._ask("on_ranks", 1, probe, *arguments)[0]


def served(commit, tmp_path_factory):
    root = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", commit], cwd=HERE.parents[1], capture_output=True)
    assert archive.returncode == 0, f"these tests need commit {commit} in git's history: {archive.stderr.decode()}"
    subprocess.run(["tar", "-x", "-C", root], input=archive.stdout, check=True)
    ours, theirs = Pipe()
    environment = os.environ | {"PYTHONPATH": str(root), "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}
    command = [sys.executable, "-P", HERE / "serve.py", str(theirs.fileno())]
    with subprocess.Popen(command, cwd=root, env=environment, pass_fds=[theirs.fileno()]):
        theirs.close()
        try:
            yield Release(root, ours)
        finally:
            ours.send_bytes(b"")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    yield from served("edea02a", tmp_path_factory)


@pytest.fixture(scope="session")
def second_release(tmp_path_factory):
    yield from served("c29d008", tmp_path_factory)
