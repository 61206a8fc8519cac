"""What every registered method must do. A new file in configs/methods is tested here with no further code."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import harness
from harness.benchmark.data import checked_benchmark
from harness.config import load_config
from harness.config.files import shipped_names
from harness.config.views import augmentation, evaluation_crop
from harness.trained.export import export_model
from harness.trained.loading import load_method
from harness.trained.prediction import predict
from sharding.dataset import Crop, LoaderOptions
from sharding.plan import Draw
from tests.float64 import OWN_RATE
from tests.methods.watching import assert_same_losses_on_two_ranks, run_checking_frozen_parts
from tests.pretrained.material import without_hub
from tests.support import assert_same_run, logged, on_shared_ranks, run_interrupted, unobserved

# Two tasks would not show a second old extractor, nor SEED choosing between experts.
SMALL = OWN_RATE | {"data.train_per_class": 6, "protocol.memory": 12, "train.epochs": 1, "train.batch_size": 7}
SMALL |= {"train.drop_last": False}
# The others are left to `make test-system`.
QUICK = ("der-contrastive", "icarl", "CentreLoss")
EXAMPLES = Path(__file__).parents[2] / "examples"
GIVE_SIMILARITIES = ("icarl", "fecam", "acil", "simplecil", "ranpac", "aper", "fecam-pilot", "ease", "ease-contrastive")
USERS_OWN = {
    f"{EXAMPLES}/centre_loss.py:CentreLoss": {"method.centre_weight": 0.5},
    f"{EXAMPLES}/anchored.py:Anchored": {"model.backbone": f"{EXAMPLES}/anchored.py:small_net"},
    f"{EXAMPLES}/dark_replay.py:DarkReplay": {},
    f"{EXAMPLES}/cutmix.py:CutMix": {},
    f"{EXAMPLES}/narrow.py:Narrow": {"method.later_width": 3, "method.feature_adjustment": True},
}


def settings(method):
    stages = load_config("demo", {"method": method}).stages
    short = {f"stages.{stage}.{key}": value for stage in stages for key, value in [("epochs", 1), ("batch_size", 5)]}
    return SMALL | short | {"method": method} | without_hub(method)


def check_saved_model(folder, config, results, scratch):
    """Accuracy, `predict` and `export`, all from the folder alone."""
    benchmark, model = checked_benchmark(config), harness.load_model(folder)
    ids = np.concatenate(benchmark.held_out)
    loader = benchmark.dataset.loader(LoaderOptions())
    [pixels] = loader.fetch("test", evaluation_crop(config), [Draw(ids)])
    [whole] = loader.fetch("test", Crop("whole", 28), [Draw(ids)])
    images = augmentation(config)(pixels, None)
    with torch.no_grad():
        logits = model(images)
    assert 100 * (logits.argmax(1).numpy() == benchmark.labels["test"][ids]).mean() == pytest.approx(results["last"])

    Image.fromarray(whole[0, 3].numpy()).save(scratch / "one.png")
    [[(name, score)]] = predict(load_method(folder)[0], [scratch / "one.png"], 1, None)
    assert name == results["class_names"][logits[3].argmax()]
    shown = logits[3] if config.method.name in GIVE_SIMILARITIES else logits[3].softmax(0)
    assert score == pytest.approx(shown.max().item(), rel=1e-4, abs=1e-4)

    exported = torch.export.load(export_model(folder, scratch / "model.pt2")).module()
    torch.testing.assert_close(exported(images[:5].contiguous()), logits[:5], rtol=1e-3, atol=1e-3)


def case(method):
    name = method.split(":")[-1]
    return pytest.param(method, id=name, marks=[] if name in QUICK else [pytest.mark.system])


@pytest.mark.parametrize("method", [case(method) for method in (*shipped_names("methods"), *USERS_OWN)])
def test_contract(method, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    overrides = settings(method) | USERS_OWN.get(method, {})

    def on_one_rank():
        config = load_config("demo", overrides)
        results = run_checking_frozen_parts(config, tmp_path / "whole")
        assert not [warning for warning in results["warnings"] if "state_dict" in warning]
        check_saved_model(tmp_path / "whole", config, results, tmp_path)

        # Stop after the first step of each stage of the last task, and wherever else that task can be stopped.
        shutil.copytree(tmp_path / "whole", tmp_path / "stopped")
        next((tmp_path / "stopped" / "checkpoints").glob("*task2-final*")).unlink()
        (tmp_path / "stopped" / "results.json").unlink()
        places = unobserved(run_interrupted, config, tmp_path / "stopped", lambda place: place.stage_steps <= 1)
        stages = {line["stage"] for line in logged(tmp_path / "whole") if line["task"] == 2}
        assert {place.activity for place in places} >= stages | {"evaluation"}
        assert_same_run(tmp_path / "stopped", tmp_path / "whole")

    on_shared_ranks(1, on_one_rank)
    assert_same_losses_on_two_ranks(tmp_path, overrides)
