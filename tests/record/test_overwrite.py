"""`--overwrite` deletes a run of ours, all of it and nothing else, and only for a start that goes ahead."""

import os

import pytest

import harness
from harness.storage.folder import read_results
from tests.record.support import contents, run, run_until
from tests.support import assert_same_run, cil, on_ranks

THEIRS = {"wandb/run-7/notes.txt": b"a", "evaluations/by-hand.csv": b"b", "model-best.pt2": b"c"}
OTHER = {"protocol.classes": 2}


def put_all(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def test_a_folder_with_no_run_loses_nothing(tmp_path):
    put_all(tmp_path, THEIRS)
    on_ranks(1, run, tmp_path, OTHER, overwrite=True)
    assert THEIRS.items() <= contents(tmp_path).items()


def test_all_that_came_from_the_old_run_goes_and_the_users_files_stay(finished):
    assert (cil("export", finished).returncode, cil("eval", finished).returncode) == (0, 0)
    old, theirs = set(contents(finished)), THEIRS | {"checkpoints/best.pt": b"d"}
    assert {"model.pt2", "model.pt2.json", "evaluations/task2.csv"} <= old
    put_all(finished, theirs)
    on_ranks(1, run, finished, OTHER | {"seed": 3}, overwrite=True)
    assert theirs.items() <= contents(finished).items()
    assert old & set(contents(finished)) == {"config.yaml", "results.json", "metrics.jsonl", "images.safetensors"}


def test_a_start_that_is_refused_keeps_the_old_run(finished, tmp_path):
    (file := tmp_path / "file").touch()
    before = contents(finished)

    def check():
        for keys in {"method.view_bank": 2, "engine.bank_dir": file / "bank"}, {"data.path": tmp_path / "none"}:
            with pytest.raises(harness.InputError):
                run(finished, keys, overwrite=True)
            assert contents(finished) == before

    on_ranks(1, check)


def test_the_same_command_continues_after_a_stop_or_a_requeue(originals, finished):
    def check():
        run_until(finished, 1, "train", {"seed": 5}, overwrite=True)
        results = run(finished, {"seed": 5}, overwrite=True)
        assert results["restarts"] == 1
        assert_same_run(finished, originals / "other-finished")
        os.environ["SLURM_RESTART_COUNT"] = "1"
        assert run(finished, {"seed": 5}, overwrite=True)["seconds"] == results["seconds"]
        del os.environ["SLURM_RESTART_COUNT"]
        run(finished, {"seed": 5}, overwrite=True)
        assert read_results(finished)["restarts"] == 0

    on_ranks(1, check)
