"""What the commands write, and what they leave alone."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from harness.storage.outputs import NotOurs, derived_files, write_output
from harness.terminal import command
from launchers.processes.ranks import cil_command
from tests.support import cil, run_tiny

LABELS = "file,species\n1.png,wren\n"
CLEAR_SCREEN = "\x1b[2J"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def run(colour_run, tmp_path):
    return shutil.copytree(colour_run, tmp_path / "run")


@pytest.fixture
def photo(images):
    return min(images.glob("val/*/*"))


@pytest.mark.parametrize(
    ("name", "file"),
    [("predict", "labels.csv"), ("eval", "labels.csv"), ("report", "a.html"), ("export", "a.pt2"), ("bench", "a.json")],
)
def test_a_users_file_is_replaced_only_when_told_to_and_our_own_always(name, file, run, photo, tmp_path):
    out = tmp_path / file
    arguments = [name, *{"predict": [run, photo], "bench": ["--shapes=none"]}.get(name, [run]), "--out", out]
    out.write_text(LABELS)
    refused = cil(*arguments)
    assert refused.returncode == 2 and str(out) in refused.stderr and "--overwrite" in refused.stderr
    assert out.read_text() == LABELS and not (run / "evaluations").exists()
    assert cil(*arguments, "--overwrite").returncode == 0 and out.read_bytes() != LABELS.encode()
    assert cil(*arguments).returncode == 0
    out.write_bytes(edited := out.read_bytes().replace(b"e", b"E", 1))
    assert cil(*arguments).returncode == 2 and out.read_bytes() == edited


def test_one_file_in_the_way_stops_a_whole_export_of_tables(run, tmp_path):
    (tmp_path / "paper").mkdir()
    (tmp_path / "paper" / "tasks.tex").write_text("mine")
    done = cil("report", run, "--out", tmp_path / "paper" / "a.html", "--export", tmp_path / "paper")
    assert done.returncode == 2 and "tasks.tex" in done.stderr
    assert {path.name: path.read_text() for path in (tmp_path / "paper").iterdir()} == {"tasks.tex": "mine"}


@pytest.mark.parametrize("words", [["eval"], ["analyze", "--epochs=1"]])
def test_a_users_page_in_a_run_is_kept_and_the_warning_does_not_say_overwrite(words, run):
    (run / "report.html").write_text("mine")
    done = cil(*words, run)
    assert done.returncode == 0 and (run / "report.html").read_text() == "mine"
    assert "report.html is kept" in done.stderr and "--overwrite" not in done.stderr


def test_links_and_pipes_are_never_replaced(run, photo, tmp_path):
    os.mkfifo(tmp_path / "pipe.csv")
    (tmp_path / "link.csv").symlink_to(run / "results.json")
    for name in "pipe.csv", "link.csv":
        assert cil("predict", run, photo, "--out", tmp_path / name, "--overwrite").returncode == 2
    assert (tmp_path / "pipe.csv").is_fifo() and (tmp_path / "link.csv").is_symlink()


def test_a_copied_runs_files_are_known_without_the_cache_and_the_users_are_told_apart(run, cache):
    assert cil("eval", run).returncode == cil("export", run).returncode == 0
    shutil.rmtree(cache)
    shutil.copy(run / "model.pt2", run / "model-kept.pt2")
    for name in "evaluations/notes.json", "evaluations/task0.csv", "model-task0.pt2":
        (run / name).write_text("{}")
    ours = ["evaluations/task2.csv", "evaluations/task2.json", "model.pt2", "model.pt2.json", "report.html"]
    assert derived_files(run) == [run / name for name in ours]
    again = cil("eval", run)
    assert again.returncode == 0 and "warning" not in again.stderr

    page = run / "report.html"
    page.write_text(page.read_text().partition("<!-- cil-harness")[0])  # as the releases wrote it
    assert page in derived_files(run)
    with pytest.raises(NotOurs):
        write_output(run / "results.json", b"")


def test_writers_of_one_file_do_not_disturb_each_other(tmp_path):
    contents = [bytes([number]) * 100_000 for number in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda content: write_output(tmp_path / "out" / "model.pt2", content), contents))
    assert [path.read_bytes() in contents for path in (tmp_path / "out").iterdir()] == [True]


def test_a_full_disk_behind_standard_output_is_an_error():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = subprocess.run(cil_command(["list"]), stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("error: Cannot write to standard output: No space") and done.stderr.count("\n") == 1


def test_ctrl_c_during_the_imports_prints_nothing(tmp_path):
    (tmp_path / "typer.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\n")
    program = "import runpy, signal; signal.signal(2, signal.default_int_handler); runpy.run_module('launchers', {}, '__main__')"  # noqa: E501
    done = subprocess.run([sys.executable, "-c", program, "list"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")


def test_control_characters_are_spelled_out_in_messages_and_kept_in_data(run, photo, tmp_path):
    odd = shutil.copy(photo, tmp_path / f"a{CLEAR_SCREEN}.png")
    written = cil("predict", run, odd, "--out", tmp_path / f"{CLEAR_SCREEN}.json")
    assert written.stdout == f"Wrote 1 predictions to {tmp_path}/\\x1b[2J.json\n"
    assert json.loads((tmp_path / f"{CLEAR_SCREEN}.json").read_text())["predictions"][0]["image"] == str(odd)
    assert cil("predict", run, odd, "--format=csv").stdout.splitlines()[1].startswith(f"{odd},")
    refused = cil("status", tmp_path / CLEAR_SCREEN)
    assert "\x1b" not in refused.stderr and "\\x1b[2J" in refused.stderr


def test_help_keeps_its_colours_on_a_terminal():
    screen, terminal = pty.openpty()
    with subprocess.Popen(cil_command(["list", "--help"]), stdout=terminal, env=os.environ | {"TERM": "xterm"}):
        shown = os.read(screen, 1000)
    os.close(screen), os.close(terminal)
    assert b"\x1b[" in shown and b"\\x1b" not in shown


@pytest.mark.parametrize("words", [[], ["list"], ["eval"], ["sweep"]], ids=str)
def test_help_gives_a_flag_no_value(words):
    shown = cil(*words, "--help").stdout
    assert "--help" in shown and "bool" not in shown.lower()


def test_a_printed_command_gives_the_shell_the_same_words():
    words = ["my run", f"it's\\{CLEAR_SCREEN}\n", "$(true)", "é\udcff"]
    printed = command("printf", "%s/", *words)
    assert printed.isprintable()
    assert subprocess.check_output(["bash", "-c", printed]) == os.fsencode("/".join(words) + "/")


def test_predict_takes_every_picture_in_a_folder_and_names_the_other_files(colour_run, photo, tmp_path):
    pictures = {"a.jfif": "JPEG", "b.JPG": "JPEG", "c.avif": "AVIF", "d.download": "PNG", "e": "WEBP"}
    (folder := tmp_path / "downloads").mkdir()
    for name, kind in pictures.items():
        Image.open(photo).save(folder / name, kind)
    for name in ".hidden.jpg", "film.mp4", "notes.txt":
        (folder / name).write_text("text")
    done = cil("predict", colour_run, folder)
    assert [line.split("\t")[0] for line in done.stdout.splitlines()] == [str(folder / name) for name in pictures]
    left_out = [line.split(": ")[1].removeprefix(f"Left out {folder}/") for line in done.stderr.splitlines()]
    assert left_out == [".hidden.jpg", "film.mp4", "notes.txt"]


def test_eval_scores_changed_data_only_if_it_is_named(images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    run_tiny(tmp_path / "run", {"data.path": data, "data.image_size": 16, "method": "finetune", "train.epochs": 1})
    min(data.glob("val/*/*")).unlink()
    refused = cil("eval", tmp_path / "run")
    assert refused.returncode == 2 and refused.stderr.endswith(f" data.path={data}.\n")
    assert cil("eval", tmp_path / "run", f"data.path={data}").returncode == 0
