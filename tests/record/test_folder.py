"""A run folder is never reset unasked, and never shows its results under other settings or data."""

import json
import logging
import random
import shutil

import numpy as np
import pytest
from PIL import Image

import harness
from harness.storage.entries import finals, frozen_files
from harness.storage.folder import read_config, read_results
from tests.record.support import SMALL, contents, run
from tests.support import assert_same_run, cil, on_ranks, words


def again(folder, *more):
    return cil("run", "demo", *words(SMALL), *more, "--out", folder)


def assert_refused(done, *phrases):
    assert done.returncode == 2, done.stderr
    assert "Traceback" not in done.stderr
    for phrase in phrases:
        assert str(phrase) in done.stderr


def first_frozen(folder):
    [path] = frozen_files(finals(folder / "checkpoints")[0]).values()
    return path


@pytest.mark.parametrize("harm", ["missing", "cut"])
def test_a_lost_frozen_file_is_named_and_nothing_is_touched(stopped, originals, harm):
    path = first_frozen(stopped)
    content = path.read_bytes()
    path.unlink() if harm == "missing" else path.write_bytes(content[:-9])
    before = contents(stopped)
    assert_refused(again(stopped), path, "--overwrite")
    assert contents(stopped) == before
    path.write_bytes(content)
    assert again(stopped).returncode == 0
    assert_same_run(stopped, originals / "finished")


def test_results_are_not_reset_when_their_checkpoints_are_gone_unless_asked(stopped):
    shutil.rmtree(stopped / "checkpoints")
    (stopped / "notes.txt").write_text("mine")
    before = contents(stopped)
    assert_refused(again(stopped), "task1-final")
    assert_refused(again(stopped, "--overwrite", "protocol.memory=1"), "needs exemplars")
    assert contents(stopped) == before
    assert again(stopped, "--overwrite", "protocol.classes=2").returncode == 0
    assert (read_results(stopped)["tasks"], read_results(stopped)["restarts"]) == (1, 0)
    assert (stopped / "notes.txt").read_text() == "mine"


def test_overwrite_leaves_another_programs_files(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "best.pt").write_text("theirs")
    assert_refused(again(tmp_path, "--overwrite"), "checkpoints")
    (tmp_path / "config.yaml").write_text("lr: 0.1\n")
    assert_refused(again(tmp_path, "--overwrite"), "not written by cil")
    assert (tmp_path / "checkpoints" / "best.pt").read_text() == "theirs"


@pytest.mark.parametrize("state", ["stopped", "finished"])
@pytest.mark.parametrize("kept", ["results.json", "checkpoints"])
def test_an_edited_config_is_refused_with_the_difference(request, state, kept):
    folder = request.getfixturevalue(state)
    shutil.rmtree(folder / "checkpoints") if kept == "results.json" else (folder / "results.json").unlink()
    file = folder / "config.yaml"
    file.write_text(file.read_text().replace("lambda2: 0.7", "lambda2: 0.2"))
    before = contents(folder)
    assert_refused(cil("run", file, "--out", folder), "method.lambda2: 0.7 -> 0.2")
    with pytest.raises(harness.InputError, match=r"0\.7 -> 0\.2"):
        harness.load_model(folder)
    assert contents(folder) == before
    file.unlink()
    assert read_config(folder).method.lambda2 == 0.7


def test_a_free_key_may_be_edited(stopped, originals):
    file = stopped / "config.yaml"
    file.write_text(file.read_text().replace("every_seconds: 300.0", "every_seconds: 7"))
    assert cil("run", file, "--out", stopped).returncode == 0
    assert read_config(stopped).checkpoint.every_seconds == 7
    assert_same_run(stopped, originals / "finished")


def test_lost_results_are_rebuilt_from_the_same_data_only(finished, tmp_path):
    expected = read_results(finished)
    (finished / "results.json").unlink()
    pixels, labels = np.random.RandomState(0).randint(0, 200, (160, 8, 8), np.uint8), np.arange(160) % 10
    np.savez(tmp_path / "other.npz", x_train=pixels, y_train=labels, x_test=pixels + 1, y_test=labels)
    before = contents(finished)
    assert_refused(again(finished, f"data.path={tmp_path / 'other.npz'}"), "The data differs")
    assert contents(finished) == before
    assert again(finished).returncode == 0
    rebuilt = read_results(finished)
    assert {key for key in expected if rebuilt[key] != expected[key]} <= {"seconds", "cpu_seconds"}
    assert rebuilt["seconds"]["train"] == expected["seconds"]["train"]


def test_no_earlier_model_stands_in_for_a_missing_one(finished, tmp_path):
    finals(finished / "checkpoints")[2].path.unlink()
    Image.new("L", (16, 16)).save(tmp_path / "a.png")
    assert_refused(cil("predict", finished, tmp_path / "a.png"), "task 2, counted from 0", "--task")
    assert_refused(cil("export", finished), "task 2, counted from 0")
    assert cil("predict", finished, tmp_path / "a.png", "--task", 1, "--top", 9).stdout.count("\t") == 2 * 4
    done = again(finished)
    assert (done.returncode, "the model cannot be loaded" in done.stderr) == (0, True)


def test_a_finished_run_is_no_answer_for_data_that_cannot_be_opened(finished):
    assert_refused(again(finished, "data.path=/no/such/place"), "/no/such/place")


def test_a_cut_line_costs_a_warning_and_a_blank_one_nothing(finished):
    log = finished / "metrics.jsonl"
    lines = log.read_text().splitlines()
    log.write_text("\n".join([*lines[:3], "", *lines[3:]]) + "\n\n")
    assert (cil("report", finished).stderr, cil("status", finished).stderr) == ("", "")
    log.write_text("\n".join([lines[0], lines[1][:20], *lines[2:]])[:-5])
    done = cil("report", finished)
    assert done.returncode == 0
    assert f"is cut or damaged at line 2, {len(lines)}" in done.stderr
    assert "Losses" in (finished / "report.html").read_text()


@pytest.mark.parametrize("command", ["status", "report", "export"])
def test_a_missing_field_or_an_unreadable_file_gets_one_message(finished, command):
    results = json.loads((finished / "results.json").read_text())
    del results["classes_per_task"]
    (finished / "results.json").write_text(json.dumps(results))
    assert_refused(cil(command, finished), "classes_per_task is missing", "rebuilds it")
    (finished / "results.json").unlink()
    (finished / "results.json").mkdir()  # which not even root can read
    assert_refused(cil(command, finished), "results.json")


def test_a_class_name_that_is_not_utf8(tmp_path):
    for split in ("train", "test"):
        for name in ("caf\udce9", "tea"):
            (folder := tmp_path / "data" / split / name).mkdir(parents=True)
            for number in range(4):
                Image.new("RGB", (16, 16), (number, len(name) * 50, len(split))).save(folder / f"{number}\udcff.png")
    done = again(tmp_path / "run", f"data.path={tmp_path / 'data'}", "protocol.classes=2")
    assert (done.returncode, (tmp_path / "run" / "report.html").exists()) == (0, True), done.stderr
    for command in ("predict", tmp_path / "run", folder, "--top", 2), ("eval", tmp_path / "run"):
        done = cil(*command)
        assert done.returncode == 0, done.stderr
        assert "caf\\udce9" in done.stdout


def harm(folder, other, draw):
    """Removes, cuts or swaps one file. Returns what it did, and the files that it changed."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    path, kind = draw.choice(files), draw.choice(["remove", "cut", "exchange", "foreign"])
    if kind == "remove":
        path.unlink()
    elif kind == "cut":
        path.write_bytes(path.read_bytes()[: draw.randrange(path.stat().st_size)])
    elif kind == "exchange":
        partner = draw.choice(files)
        ours, theirs = path.read_bytes(), partner.read_bytes()
        path.write_bytes(theirs), partner.write_bytes(ours)
    else:  # the file that has its place in another run, under its own name or under this one's
        start = path.name.rpartition("-")[0] or path.name
        foreign = draw.choice(sorted((other / path.parent.relative_to(folder)).glob(f"{start}*")))
        path.unlink()
        shutil.copy(foreign, path.with_name(draw.choice([path.name, foreign.name])))
    return f"{kind} {path.name}"


@pytest.mark.system
def test_any_one_file_may_be_removed_cut_or_swapped(originals, tmp_path):
    def all_trials():
        logging.disable(logging.WARNING)
        draw, refused, expected = random.Random(15), 0, read_results(originals / "finished")
        for number in range(200):
            state = draw.choice(["stopped", "finished"])
            folder = shutil.copytree(originals / state, tmp_path / str(number))
            done, before = harm(folder, originals / f"other-{state}", draw), contents(folder)
            try:
                results = run(folder)
            except harness.InputError:
                refused += 1
                assert contents(folder) == before, done
            else:
                for key in ("status", "accuracy_matrix", "measurements", "class_names", "settings"):
                    assert results[key] == expected[key], done
                lasting = {name: data for name, data in before.items() if "final" in name or "frozen" in name}
                assert lasting.items() <= contents(folder).items(), done
        return refused

    [refused] = on_ranks(1, all_trials)
    assert 20 < refused < 150
