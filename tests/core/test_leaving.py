"""A gloo thread that still holds tensors when Python shuts down aborts its rank, now and then, after a good run."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import TINY, free_port

PROGRAM = f"""
import atexit, os, sys
from pathlib import Path

def note_threads():
    names = [file.read_text() for file in Path("/proc/self/task").glob("*/comm")]
    with open(Path(sys.argv[1], os.environ["RANK"]), "a") as file:
        print(names.count("pt_gloo_runloop\\n"), file=file)

atexit.register(note_threads)  # first, so it runs last
import harness

harness.run("demo", Path(sys.argv[1], "run"), {TINY | {"protocol.classes": 4}})
note_threads()
"""


@pytest.mark.system
def test_the_threads_of_a_runs_last_collectives_end_before_python_does(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    program = ["--no-python", sys.executable, "-c", PROGRAM, tmp_path]
    subprocess.run([*torchrun, f"--master-port={free_port()}", *program], cwd=Path(__file__).parents[2], check=True)
    for rank in "01":
        after_the_run, at_exit = map(int, (tmp_path / rank).read_text().split())
        assert after_the_run > 0
        assert at_exit <= after_the_run / 2  # of the two groups only the world may stay, and it is idle by then
