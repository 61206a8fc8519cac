"""New classes that arrive later, `cil eval` and `cil predict`."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import harness
from harness.storage.checkpoints import Checkpoints
from harness.storage.entries import finals
from harness.storage.folder import read_results
from harness.storage.images import read_images
from sharding import open_dataset
from sharding.dataset import Reading
from sharding.packs.packing import Packing, pack
from tests.data.material import as_a_release_packed_it
from tests.record.support import contents, run
from tests.support import assert_same_run, cil, on_ranks, words

OLD, NEW = ["c", "d", "e", "f", "=g", "h"], ["0a", "0b"]
SETTINGS = {"data.test_fraction": 0.25, "data.image_size": 16, "protocol.memory_per_class": 3, "engine.device": "cpu"}
SETTINGS |= {"model.width": 4, "model.blocks": 1, "train.epochs": 3, "train.min_steps": 0, "train.lr": 0.02}


def add_classes(root, names, count=12, first=0):
    for name in names:
        (root / name).mkdir(parents=True, exist_ok=True)
        colour = np.random.RandomState(list(name.encode())).randint(40, 216, 3)
        for number in range(first, first + count):
            noise = np.random.RandomState([number, *name.encode()]).randint(-40, 40, (16, 16, 3))
            Image.fromarray((colour + noise).astype(np.uint8)).save(root / name / f"{number}.png")


def learn(out, data, source=None, overrides=None, ranks=1):
    return on_ranks(ranks, run, out, {"data.path": data} | (overrides or {}), source, "custom", SETTINGS)[0]


def files_of(folder, data):
    """The exemplars after each task, and each task's held-out images, by their paths in the data."""
    dataset, store = open_dataset(str(data), reading=Reading(test="unused")), Checkpoints(folder / "checkpoints")

    def named(ids):
        return [dataset.name("train", sample).removeprefix(str(data)) for sample in ids.tolist()]

    memories = [named(store.load(entry).extras["memory"]) for entry in finals(store.folder).values()]
    return memories, [named(task["held_out"].ids) for task in read_images(folder, read_results(folder))]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run on six class folders, to which two have been added since."""
    root = tmp_path_factory.mktemp("grown")
    add_classes(root / "data", OLD)
    learn(root / "old", root / "data")
    shutil.copytree(root / "data", root / "as-it-was")
    add_classes(root / "data", NEW)
    return root


@pytest.fixture(scope="module")
def second(first):
    before = contents(first / "old")
    learn(first / "new", first / "data", first / "old")
    assert contents(first / "old") == before
    return first / "new"


def evaluated(folder, *arguments):
    done = cil("eval", folder, *arguments)
    assert done.returncode == 0, done.stderr
    path = done.stdout.split("Every prediction is in ")[1].split(", and the")[0]
    with open(path, newline="") as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))
    newest = max(folder.glob("evaluations/*.json"), key=lambda file: file.stat().st_mtime_ns)
    return json.loads(newest.read_text()), rows, done


def test_a_run_goes_on_to_classes_whose_names_sort_first(first, second):
    old, new = read_results(first / "old"), read_results(second)
    assert new["class_names"] == sorted(OLD) + NEW
    assert (new["reused_steps"], new["accuracy_matrix"][:3]) == (old["steps"], old["accuracy_matrix"])
    (memories, held_out), (new_memories, new_held_out) = (
        files_of(first / "old", first / "as-it-was"),
        files_of(second, first / "data"),
    )
    assert (new_memories[:3], new_held_out[:3]) == (memories, held_out)
    assert new_memories[3][:18] == memories[2]
    extractors = [harness.load_model(folder).extractors[:3].state_dict() for folder in (first / "old", second)]
    torch.testing.assert_close(*extractors, rtol=0, atol=0)


def test_it_continues_without_the_old_run_and_can_grow_again(first, second, tmp_path):
    again = shutil.copytree(second, tmp_path / "again")
    finals(again / "checkpoints")[3].path.unlink()
    (again / "results.json").unlink()
    images = (again / "images.safetensors").rename(tmp_path / "aside")
    with pytest.raises(harness.InputError, match=r"images\.safetensors is missing"):
        learn(again, first / "data")
    images.rename(again / "images.safetensors")
    learn(again, first / "data")
    assert_same_run(again, second)

    add_classes(shutil.copytree(first / "data", tmp_path / "data"), ["00"])
    add_classes(tmp_path / "data", ["d"], count=2, first=12)
    results = learn(tmp_path / "third", tmp_path / "data", again, ranks=2)
    assert (results["classes_per_task"], results["class_names"][-1]) == ([2, 2, 2, 2, 1], "00")
    assert files_of(tmp_path / "third", tmp_path / "data")[1][:4] == files_of(second, first / "data")[1]
    assert any(warning.startswith("2 images were added") for warning in results["warnings"])


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        ("renamed", "It would reuse 3 of 4 tasks"),
        ("replaced", "It would reuse 1 of 4 tasks"),
        ("other pictures", "reuse nothing"),
    ],
)
def test_images_are_matched_by_their_content(first, tmp_path, change, outcome):
    data = shutil.copytree(first / "data", tmp_path / "data")
    if change == "renamed":
        (data / "d" / "0.png").rename(data / "d" / "z.png")
    else:
        Image.new("RGB", (16, 16)).save(data / ("d" if change == "replaced" else "c") / "0.png")
    done = cil("run", "custom", *words(SETTINGS), f"data.path={data}", "--from", first / "old", "--dry-run")
    assert outcome in done.stdout
    assert ("1 of its images are gone or changed" in done.stdout) == (change != "renamed")


def test_eval_reproduces_the_recorded_accuracy(first, second):
    recorded = read_results(second)
    found, rows, done = evaluated(second)
    assert found["accuracy"] == pytest.approx(recorded["last"], abs=1e-9)
    assert found["accuracy_top5"] == pytest.approx(recorded["last_top5"], abs=1e-9)
    assert np.reshape(found["class_accuracy"], (4, 2)).mean(1) == pytest.approx(recorded["accuracy_matrix"][-1])
    assert sorted(row["image"] for row in rows) == sorted(
        f"{first / 'data'}{name}" for task in files_of(second, first / "data")[1] for name in task
    )
    assert 100 * np.mean([row["class"] == row["predicted"] for row in rows]) == pytest.approx(found["accuracy"])
    assert "'=g" in {row["class"] for row in rows}
    assert "after task 4 of 4 (--task 3, counted from 0)" in done.stdout
    assert "Confusion matrix" in (second / "report.html").read_text()
    assert evaluated(second, "--task", 1)[0]["accuracy"] == pytest.approx(recorded["step_accuracy"][1], abs=1e-9)


def test_the_nearest_mean_is_that_of_the_exemplars_unit_features(first, second):
    model, mean, std = (
        harness.load_model(second),
        *(read_results(second)["settings"]["augment"][k] for k in ("mean", "std")),
    )

    def features(paths):
        pixels = (np.stack([np.array(Image.open(path)) for path in paths]) / 255 - mean) / std
        with torch.no_grad():
            return torch.nn.functional.normalize(model.features(torch.tensor(pixels).float().permute(0, 3, 1, 2)))

    exemplars = [f"{first / 'data'}{name}" for name in files_of(second, first / "data")[0][-1]]
    means = torch.nn.functional.normalize(features(exemplars).unflatten(0, (8, 3)).mean(1))
    found, rows, _ = evaluated(second)
    nearest = torch.cdist(features([row["image"] for row in rows]), means).argmin(1)
    assert [row["nearest_mean"].lstrip("'") for row in rows] == [model.class_names[k] for k in nearest]
    assert found["nearest_mean_accuracy"] == pytest.approx(
        100 * np.mean([r["class"] == r["nearest_mean"] for r in rows])
    )


def test_eval_on_other_data_matches_names_and_leaves_out_what_was_learned(first, second, tmp_path):
    old = shutil.copytree(first / "old", tmp_path / "old")
    found, _, done = evaluated(old, f"data.path={first / 'data'}")  # its folder has grown since
    assert (found["images"], found["accuracy"]) == (18, pytest.approx(read_results(old)["last"]))
    assert "Left out 54 images that the model has been trained on" in done.stderr

    add_classes(tmp_path / "other", ["h", "0a", "unknown"], count=5, first=50)
    found, rows, done = evaluated(second, f"data.path={tmp_path / 'other'}", "--out", tmp_path / "p.csv")
    assert found["class_images"] == [0, 0, 0, 0, 0, 5, 5, 0]
    assert "Left out 5 images of classes that the model has not learned: unknown" in done.stderr
    cil("predict", second, tmp_path / "other" / "h", tmp_path / "other" / "0a", "--out", tmp_path / "q.csv")
    with (tmp_path / "q.csv").open(newline="") as file:
        assert {(r["image"], r["predicted"]) for r in csv.DictReader(file)} == {
            (r["image"], r["predicted"]) for r in rows
        }

    shutil.rmtree(tmp_path / "other" / "h"), (tmp_path / "other" / "0a").rename(tmp_path / "other" / "zero")
    for more, message in (f"data.path={tmp_path / 'other'}", "matched by name"), ("model.width=8", "cannot change"):
        done = cil("eval", second, more)
        assert (done.returncode, message in done.stderr) == (2, True)


def test_predict_takes_folders_and_writes_json(first, second, tmp_path):
    add_classes(tmp_path / "deep" / "er", ["x\ty"], count=20)
    (tmp_path / "deep" / "notes.txt").write_text("no image")
    text = cil("predict", second, tmp_path / "deep", "--top", 2, "--task", 0)
    as_json = json.loads(cil("predict", second, tmp_path / "deep", "--top", 2, "--task", 0, "--format", "json").stdout)
    assert "after task 1 of 4 (--task 0)" in text.stderr
    assert (as_json["task_from_0"], len(as_json["predictions"])) == (0, 20)
    for line, row in zip(text.stdout.splitlines(), as_json["predictions"], strict=True):
        image, best, score, *_ = line.split("\t")
        assert (image, best) == (row["image"].replace("\t", "\\t"), row["classes"][0])
        assert float(score) == pytest.approx(row["scores"][0], abs=1e-3)
    (tmp_path / "empty").mkdir()
    assert "holds no image" in cil("predict", second, tmp_path / "empty").stderr


def test_eval_leaves_out_trained_images_that_were_packed_smaller_or_moved_into_a_test_split(first, tmp_path):
    old, data = shutil.copytree(first / "old", tmp_path / "run"), shutil.copytree(first / "as-it-was", tmp_path / "val")
    held_out = sorted(name for task in files_of(old, data)[1] for name in task)
    pack(str(data), tmp_path / "small", Packing("webdataset", max_side=12))
    found, _, done = evaluated(old, f"data.path={tmp_path / 'small'}")
    assert found["images"] == len(held_out) == 18 and "Left out 54 images" in done.stderr
    add_classes(tmp_path / "train", OLD, count=1, first=50)
    _, rows, _ = evaluated(old, f"data.path={tmp_path / 'train'}::{data}")
    assert sorted(row["image"].removeprefix(str(data)) for row in rows) == held_out

    as_a_release_packed_it(tmp_path / "small")
    done = cil("eval", old, f"data.path={tmp_path / 'small'}")
    assert done.returncode == 2 and "kept no checksums of the originals" in done.stderr


def test_reuse_stops_where_a_new_class_would_train_on_a_copy_of_a_kept_held_out_image(first, tmp_path):
    data = shutil.copytree(first / "data", tmp_path / "data")
    scored = files_of(first / "old", first / "as-it-was")[1][1][0]
    shutil.copy(data / scored.lstrip("/"), data / NEW[0] / "copy.png")
    results = learn(tmp_path / "new", data, first / "old")
    assert (results["kept_tasks"], results["copies"]["scored"]) == (1, 0)
