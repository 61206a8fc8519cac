"""A folder's run is continued, returned or reused only for the same images and the same code."""

import json
import shutil

import pytest

import harness
from harness.config import load_config
from harness.storage.folder import read_results
from tests.data.material import class_folders, file_of, picture
from tests.record.support import SMALL, contents, run, run_until
from tests.support import assert_same_run, on_ranks

METHOD = """\
from harness.methods.der import DER
from factor import FACTOR
class Mine(DER):
    def measurements(self):
        return {"factor": FACTOR}
"""
BRIEF = {"protocol.classes": 4, "train.epochs": 1}


def own_method(folder, factor=1):
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(METHOD)
    (folder / "factor.py").write_text(f"FACTOR = {factor}\n")
    return BRIEF | {"method": f"{folder}/mine.py:Mine"}


def as_a_release_recorded_it(folder):
    results = json.loads((folder / "results.json").read_text())
    del results["dataset"]["content"]
    (folder / "results.json").write_text(json.dumps(results))


def test_any_one_replaced_image_makes_another_experiment(tmp_path):
    """Even of the same size, among more files than a sample reads, and in a run that recorded only checksums."""
    data = tmp_path / "data"
    for split, count in ("train", 300), ("val", 2):
        for label in range(4):
            (data / split / str(label)).mkdir(parents=True)
            for number in range(count):
                seed = 10_000 * label + number + 5000 * (split == "val")
                picture(seed, 8, 8).save(data / split / str(label) / f"{number:03d}.bmp")
    keys = BRIEF | {"data.path": data}

    def check():
        run_until(tmp_path / "stopped", 1, "train", keys)
        run(shutil.copytree(tmp_path / "stopped", tmp_path / "finished"), keys)
        as_a_release_recorded_it(shutil.copytree(tmp_path / "finished", tmp_path / "released"))
        assert run(tmp_path / "released", keys)["restarts"] == 1
        (data / "train/0/002.bmp").write_bytes(file_of(picture(99_999, 8, 8), "BMP"))
        for name in "stopped", "finished", "released":
            before = contents(tmp_path / name)
            with pytest.raises(harness.InputError, match="The data differs"):
                run(tmp_path / name, keys)
            assert contents(tmp_path / name) == before
        assert run(tmp_path / "from", keys, tmp_path / "released")["reused_steps"] == 0

    on_ranks(1, check)


def test_a_finished_run_outlives_its_data_and_knows_it_in_another_place(tmp_path):
    keys = BRIEF | {"data.path": class_folders(tmp_path / "data")}

    def check():
        first = run(tmp_path / "run", keys)
        (tmp_path / "data").rename(tmp_path / "moved")
        assert run(tmp_path / "run", keys) == run(tmp_path / "run", keys | {"data.path": tmp_path / "moved"})
        assert run(tmp_path / "run", keys)["seconds"] == first["seconds"]

    on_ranks(1, check)


def test_edited_code_is_another_experiment_and_moved_code_is_not(tmp_path):
    keys, stopped, finished = own_method(tmp_path / "code"), tmp_path / "stopped", tmp_path / "finished"
    on_ranks(1, run_until, stopped, 1, "train", keys)
    on_ranks(1, run, shutil.copytree(stopped, finished), own_method(tmp_path / "moved"))
    assert read_results(finished)["restarts"] == 1
    own_method(tmp_path / "code", factor=2)

    def check():
        accepting = keys | {"checkpoint.accept_edits": True}
        for folder, given in (stopped, keys), (finished, keys), (finished, accepting):
            before = contents(folder)
            with pytest.raises(harness.InputError, match=r"mine\.py has changed since"):
                run(folder, given)
            assert contents(folder) == before
        assert run(tmp_path / "from", keys, finished)["reused_steps"] == 0
        mended = run(stopped, accepting)
        assert mended["measurements"] == [{"factor": 1}, {"factor": 2}]
        assert [edit["plugin_hashes"] != mended["plugin_hashes"] for edit in mended["earlier_code"]] == [True]
        assert run(tmp_path / "from-mixed", keys, stopped)["reused_steps"] == 0

    on_ranks(1, check)


def test_one_process_sees_an_edit_between_two_runs(tmp_path):
    def factors():
        keys = [SMALL | {"protocol.classes": 2}] * 2
        for factor, own in enumerate(keys, start=1):
            own = own | {"method": own_method(tmp_path / "code", factor * 11)["method"]}
            yield harness.run("demo", tmp_path / str(factor), own)["measurements"][0]["factor"]

    assert on_ranks(1, lambda: list(factors())) == [[11, 22]]


def test_a_module_of_a_users_package_counts_with_what_it_imports(tmp_path):
    (package := tmp_path / "lab").mkdir()
    own_method(package)
    (package / "__init__.py").touch()
    (package / "mine.py").write_text(METHOD.replace("from factor", "from lab.factor"))

    def start():
        import sys

        sys.path.insert(0, str(tmp_path))
        return run(tmp_path / "run", {"method": "lab.mine:Mine", "protocol.classes": 2})

    on_ranks(1, start)
    (package / "factor.py").write_text("FACTOR = 222\n")
    with pytest.raises(harness.InputError, match="has changed since"):
        on_ranks(1, start)


def test_no_floor_is_not_the_mark_of_an_old_run():
    assert load_config("demo", {"train.min_steps": None}) == load_config("demo", {"train.min_steps": 0})


def test_a_killed_copy_blocks_no_later_start(originals, tmp_path):
    for name, source in ("from", originals / "finished"), ("plain", None):
        (left := tmp_path / name / ".checkpoints.partial").mkdir(parents=True)
        (left / "000007-task1-final-0123456789abcdef.safetensors").write_text("cut")
        on_ranks(1, run, tmp_path / name, source=source)
        assert not left.exists()
        assert_same_run(tmp_path / name, originals / "finished")
