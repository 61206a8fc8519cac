"""In CI, a test that does not run fails."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SKIPPING = {
    "test_in_the_call.py": "def test(): pytest.skip()",
    "test_by_a_mark.py": "@pytest.mark.skipif(True, reason='')\ndef test(): pass",
    "test_on_import.py": "pytest.importorskip('no_such_module')",
}


@pytest.mark.parametrize(("ci", "outcome"), [("", "3 skipped in"), ("true", "1 failed, 2 errors in")])
def test_each_kind_of_skip_is_a_failure_in_ci_alone(tmp_path, ci, outcome):
    for name, code in SKIPPING.items():
        (tmp_path / name).write_text(f"import pytest\n{code}\n")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest", "--continue-on-collection-errors"]
    variables = os.environ | {"CI": ci, "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith(outcome), done.stdout
