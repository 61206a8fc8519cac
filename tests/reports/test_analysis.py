import json
import shutil

import numpy as np
import pytest
import torch

import harness
from sharding.files.lock import FolderLock
from tests.reports.material import Page, held_out_images
from tests.support import cil, on_ranks, run_tiny

TASKS = range(3)


def read(folder, name="analysis.json"):
    return json.loads((folder / name).read_text())


def test_task_identity_and_confusion_follow_from_the_saved_models(analysed_run, images):
    pixels, labels = held_out_images(images)
    identity, old_as_new = [], []
    for step in TASKS:
        true = labels[labels // 2 <= step] // 2
        predicted = harness.load_model(analysed_run, step)(pixels[labels // 2 <= step]).argmax(1) // 2
        identity.append(100 * (predicted == true).double().mean().item())
        old_as_new.append(100 * (predicted[true < step] == step).double().mean().item() if step else None)
    confusion = [[100 * (predicted[true == i] == j).double().mean().item() for j in TASKS] for i in TASKS]
    analysis = read(analysed_run)
    assert analysis["task_identity"] == pytest.approx(identity)
    assert analysis["old_as_new"] == pytest.approx(old_as_new)
    np.testing.assert_allclose(analysis["task_confusion"], confusion)


def test_feature_norms_are_each_extractors_on_each_task(analysed_run, images):
    (pixels, labels), model = held_out_images(images), harness.load_model(analysed_run).requires_grad_(False)
    before = np.array([[part(pixels[labels // 2 == j]).norm(dim=1).mean() for j in TASKS] for part in model.extractors])
    norms = read(analysed_run)["feature_norms"]
    np.testing.assert_allclose(norms["before"], before, rtol=1e-4)
    np.testing.assert_allclose(norms["after"], before * model.alpha.abs().numpy()[:, None], rtol=1e-4)
    assert not np.allclose(norms["before"], norms["after"], rtol=1e-3)


def test_probes_learn_classes_that_differ_in_colour(analysed_run):
    analysis = read(analysed_run)
    assert min(analysis["plasticity"]) >= 90  # chance is 50
    assert min(analysis["representation"]["accuracy_matrix"][-1]) >= 90  # chance is 17
    assert [(own["class"], own["task"], len(own["x"])) for own in analysis["tsne"]] == [
        (c, c // 2, 6 + c) for c in range(6)
    ]
    assert {"t-SNE", "Plasticity of each module", "FWT"} <= set(Page(analysed_run / "report.html").texts)


def test_the_reference_fills_fwt_and_nothing_else(analysed_run, colour_run):
    analysis, results = read(analysed_run), read(analysed_run, "results.json")
    (_, second, third), matrix = analysis["reference"], results["accuracy_matrix"]
    assert results["fwt"] == pytest.approx((matrix[1][1] - second + matrix[2][2] - third) / 2)
    assert results | {"fwt": None} == read(colour_run, "results.json")
    refitted = analysis["representation"]["accuracy_matrix"]
    assert analysis["representation"]["fwt"] == pytest.approx((refitted[1][1] - second + refitted[2][2] - third) / 2)


def _analyze(folder):
    from harness.analysis.command import analyze

    return analyze(folder, {}, reference=False, epochs=3)


def test_two_ranks_find_the_same_and_reuse_what_is_trained(analysed_run, tmp_path):
    folder, expected = shutil.copytree(analysed_run, tmp_path / "run"), read(analysed_run)
    trained = {name: value for name, value in expected["trained"].items() if not name.startswith("refit, task 2")}
    (folder / "analysis.json").write_text(json.dumps({"format": 1, "trained": trained}))  # as a stop leaves it
    found, _ = on_ranks(2, _analyze, folder)
    for key in "task_identity", "task_confusion", "feature_norms", "plasticity", "representation", "fwt", "tsne":
        torch.testing.assert_close(found[key], expected[key])


def test_a_single_network_says_what_does_not_apply(tmp_path):
    run_tiny(tmp_path, {"method": "finetune", "protocol.classes": 4, "data.test_per_class": 5})
    done = cil("analyze", tmp_path, "--epochs", 1)
    assert done.returncode == 0, done.stderr
    assert "plasticity. This method does not keep one module for each task" in done.stdout
    assert set(read(tmp_path)["skipped"]) == {"feature_norms", "plasticity", "fwt"}
    assert read(tmp_path, "results.json")["fwt"] is None


def test_bad_requests_are_refused(colour_run, tmp_path):
    folder = shutil.copytree(colour_run, tmp_path / "run")
    requests = {
        "is not a run folder": [tmp_path],
        "cannot change train.lr": [folder, "train.lr=1"],
        "The data differs": [folder, "data.path=demo"],
    }
    refusals = {message: cil("analyze", *arguments) for message, arguments in requests.items()}
    lock = FolderLock(folder)
    refusals["is in use"] = cil("analyze", folder)
    lock.release()
    assert [(done.returncode, message in done.stderr) for message, done in refusals.items()] == [(2, True)] * 4
    assert not (folder / "analysis.json").exists()


@pytest.mark.system
def test_nproc_starts_the_ranks(analysed_run, tmp_path):
    folder = shutil.copytree(analysed_run, tmp_path / "run")
    done = cil("analyze", folder, "--nproc", 2, "--epochs", 3)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("For representation") == 1
    assert read(folder)["task_confusion"] == read(analysed_run)["task_confusion"]
