import json
import shutil

import pytest

from harness.storage.folder import read_metrics, read_results
from launchers.doctor import has_kernels
from tests.support import cil


def test_status_of_a_stopped_run_and_of_a_folder_of_runs(tiny_run, tmp_path):
    shutil.copytree(tiny_run, tmp_path / "done")
    stopped = shutil.copytree(tiny_run, tmp_path / "halfway")
    results, line = read_results(stopped), {"task": 1, "stage": "balance", "step": 17, "loss": 1.0}
    changes = {"status": "running", "step_accuracy": [50.0], "avg": 50.0, "last": 50.0, "restarts": 2}
    changes |= {"warnings": ["Look at task 1."]}
    (stopped / "results.json").write_text(json.dumps(results | changes))
    logged = json.dumps(line | {"images_per_second": 1234.4, "seconds_left": 3725})
    (stopped / "metrics.jsonl").write_text(logged + '\n{"task": 1, "sta')

    *facts, warning = cil("status", stopped).stdout.splitlines()
    shown = {row[:11].strip(): row[11:] for row in facts}
    assert warning == "  Look at task 1."
    steps = read_metrics(tiny_run)[-1]["step"]
    assert shown == {
        **{"state": "stopped", "task": "2/3 balance", "step": f"17/{steps}", "speed": "1,234 images/s"},
        **{"time left": "1:02:05", "restarts": "2", "avg": "50.00", "last": "50.00", "warnings": "1"},
        "split": "test",
    }
    rows = [row.split()[:2] for row in cil("status", tmp_path).stdout.splitlines()]
    assert rows == [["run", "state"], ["done", "complete"], ["halfway", "stopped"]]


def test_status_refuses_a_folder_with_no_run(tmp_path):
    done = cil("status", tmp_path)
    assert done.returncode == 2 and "holds no run" in done.stderr


def test_doctor_fails_on_missing_data_and_still_checks_the_rest(tmp_path):
    done = cil("doctor", f"data.path={tmp_path / 'absent'}", "engine.device=cpu", "engine.zero_stage=1")
    lines = {line[8:21].strip(): (line[:8].strip(), line[21:]) for line in done.stdout.splitlines()}
    assert done.returncode == 1 and "failed: data." in done.stderr
    assert {lines[name][0] for name in ("versions", "device", "collectives", "training", "W&B")} == {"ok"}
    assert "ZeRO stage 1" in lines["training"][1] and "absent does not exist" in lines["data"][1]


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [
        ((7, 0), ["sm_75", "sm_80", "sm_90a", "compute_120"], False),  # a V100 and a CUDA 13 build
        ((8, 9), ["sm_80", "sm_90"], True),
        ((10, 0), ["sm_80", "sm_90"], False),
        ((10, 0), ["sm_80", "compute_90"], True),
    ],
)
def test_doctor_knows_which_gpus_a_build_has_kernels_for(capability, built, runs):
    assert has_kernels(capability, built) == runs
