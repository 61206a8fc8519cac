"""The test's side of `paced.py`."""

import shutil
from pathlib import Path

from tests.cluster.slurm import eventually

METHOD_FILE = Path(__file__).with_name("paced.py")


class Pace:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.file = Path(shutil.copy(METHOD_FILE, folder))
        self.method = f"{self.file}:Paced"

    def hold(self, lambda1=0.9):
        self.gate = self.folder / f"hold-{lambda1}"
        self.gate.touch()

    def wait_until_held(self):
        (self.folder / "held").unlink(missing_ok=True)
        eventually((self.folder / "held").exists)

    def release(self):
        self.gate.unlink()

    def steps(self, lambda1=0.9):
        return (self.folder / f"steps-{lambda1}").read_text().split()
