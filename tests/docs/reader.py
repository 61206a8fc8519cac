"""A reader who types a page's commands into a checkout. There is one method for each program that a page may call."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.cluster.slurm import two_node_cluster
from tests.docs import tiny
from tests.support import cil, free_port, on_ranks


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def split(line):
    """The words of one command, with quotes, variables and comments handled by bash itself."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    operators = [word for word in lexer if word and set(word) <= set(lexer.punctuation_chars)]
    assert not operators and "`" not in line, "write one plain command on each line"
    words = run("bash", "-uc", f"printf '%s\\0' {line}").split("\0")[:-1]
    for path in re.findall(r"(?:^|[ =])([/~]\S*)", " ".join(words)):
        assert Path(path).is_relative_to(Path.cwd()), f"{path} is outside the test's folder; use a relative path"
    return words


def _run_snippet(code):
    import harness

    whole = harness.run

    def small(config, out, overrides=None, **options):
        return whole(config, out, (overrides or {}) | tiny.SETTINGS, **options)

    harness.run = small
    exec(compile(code, "the snippet", "exec"), {"__name__": "__main__"})


class Reader:
    def __init__(self, monkeypatch, stack, server):
        self.monkeypatch, self.stack, self.server = monkeypatch, stack, server
        self.has_cluster = False

    def follow(self, language, text):
        if language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                if line.strip() and not line.lstrip().startswith("#"):
                    self.type(line)
        elif file := re.match(r"# ([\w./-]+\.(?:yaml|py))\n", text):
            Path(file[1]).write_text(tiny.shrunk_file(text))
        elif language == "python":
            on_ranks(1, _run_snippet, text)
        else:
            assert language == "text", f"this block is not sh, python, text or a named file:\n{text}"

    def type(self, line):
        print(f"$ {line}")  # shown if it fails
        words = split(line)
        with self.monkeypatch.context() as variables:
            while re.match(r"[A-Z_]+=", words[0]):
                variables.setenv(*words.pop(0).split("=", 1))
            program = "source" if words[0] == "." else words[0].removeprefix(".venv/bin/")
            assert hasattr(self, f"run_{program}"), f"tests/docs/reader.py does not know how to run {program}"
            getattr(self, f"run_{program}")(*words[1:])

    def start_cluster(self):
        if not self.has_cluster:
            self.stack.enter_context(two_node_cluster())
            self.has_cluster = True

    def run_cil(self, *arguments):
        arguments = tiny.shrunk(arguments)
        if "--wait" in arguments:
            self.start_cluster()
        done = cil(*arguments, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        if "--out" in arguments and "--dry-run" not in arguments:
            assert Path(arguments[arguments.index("--out") + 1]).exists()

    def run_torchrun(self, *arguments):
        start = arguments.index("launchers") + 1
        own = [*arguments[: start - 2], "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        run(sys.executable, "-m", "torch.distributed.run", *own, "-m", "launchers", *tiny.shrunk(arguments[start:]))

    def run_srun(self, *arguments):
        self.start_cluster()
        start = arguments.index("cil")
        run(
            "srun",
            *arguments[:start],
            *tiny.ON_THE_CLUSTER,
            "--ntasks-per-node=1",
            "--gpus-per-node=1",
            *arguments[start:],
        )

    def run_sbatch(self, *arguments):
        self.start_cluster()
        assert "--wrap" in arguments, "options after a script's name would not reach sbatch"
        run("sbatch", *arguments, *tiny.ON_THE_CLUSTER, "--wait")

    def run_wandb(self, command, *arguments):
        assert command in ("sweep", "agent"), f"tests/docs/reader.py does not know how to run wandb {command}"
        if command == "sweep":
            run(sys.executable, "-m", "wandb", "sweep", *arguments)
            return
        sweep, earlier = f"lab/project/sweep{len(self.server.sweeps)}", set(self.server.runs)
        arguments = [argument.replace("ENTITY/PROJECT/ID", sweep) for argument in arguments]
        run(sys.executable, "-m", "wandb", "agent", "--count=1", *arguments)
        # The agent exits with 0 even if its trial fails.
        assert ["avg" in self.server.runs[name].summary for name in self.server.runs.keys() - earlier] == [True]

    def run_make(self, target):
        """Runs a recipe's `cil` commands. The other recipes are tests and checks, so they only have to exist."""
        recipe = run("make", "--dry-run", "--no-print-directory", "--assume-old=.venv/installed", target).splitlines()
        assert recipe
        if target not in ("test", "test-system", "test-all", "lint", "gpu"):
            for line in recipe:
                self.type(line)

    def run_python3(self, *arguments):
        assert arguments[:2] == ("-m", "venv"), "tests/docs/reader.py runs python3 only to make an environment"
        run(sys.executable, *arguments, "--without-pip")

    def run_source(self, script):
        run("bash", "-ec", f". {shlex.quote(script)}")

    def run_pip(self, *arguments):
        """Installs into a folder, and leaves out the dependencies, which are gigabytes."""
        assert arguments == ("install", "."), "tests/docs/reader.py runs pip only to install the checkout"
        run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--target=installed")
        assert os.access("installed/bin/cil", os.X_OK)
