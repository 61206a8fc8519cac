"""The other commands, and the other methods, on a pretrained backbone."""

import json

import pytest
import safetensors.torch
import torch
from PIL import Image

import harness
from tests.gpu.steps import steady_steps
from tests.gpu.support import on_gpus
from tests.pretrained.material import save_model, without_hub
from tests.support import TINY, cil, words


@pytest.mark.system
@pytest.mark.parametrize("method", ["simplecil", "ease", "dualprompt"])
def test_a_run_is_forecast_evaluated_and_analysed(method, tmp_path):
    settings = words(TINY | {"method": method, "protocol.classes": 4} | without_hub(method))
    for command in (
        ["demo", *settings, "--dry-run"],
        ["demo", *settings, "--out", tmp_path / "run"],
        ["eval", tmp_path / "run"],
        ["analyze", tmp_path / "run", "--epochs=1"],
    ):
        done = cil(*command)
        assert done.returncode == 0 and "unknown" not in done.stdout, done.stdout + done.stderr
    [evaluation] = (tmp_path / "run").glob("evaluations/*.json")
    recorded = json.loads((tmp_path / "run" / "results.json").read_text())
    assert json.loads(evaluation.read_text())["accuracy"] == pytest.approx(recorded["last"])

    Image.new("RGB", (28, 28), "white").save(tmp_path / "image.png")
    done = cil("predict", tmp_path / "run", tmp_path / "image.png", "--top=4")
    augment, gives_logits = recorded["settings"]["augment"], method == "dualprompt"
    white = ((1 - torch.tensor(augment["mean"])) / torch.tensor(augment["std"])).view(1, 3, 1, 1)
    scores = harness.load_model(tmp_path / "run")(white.expand(1, 3, 28, 28))[0]
    expected = sorted((scores.softmax(0) if gives_logits else scores).tolist(), reverse=True)
    assert [float(score) for score in done.stdout.split("\t")[2::2]] == pytest.approx(expected, abs=1e-3)
    assert ("no probabilities" not in done.stderr) == gives_logits


@pytest.mark.cuda
def test_der_is_captured_on_pretrained_weights_and_keeps_their_statistics(tmp_path):
    folder = save_model(tmp_path / "net", "test_resnet", {})
    settings = {"model.backbone": folder, "protocol.classes": 4, "data.train_per_class": 4, "protocol.memory": 4}
    [(results, _)] = on_gpus(1, steady_steps, settings | {"train.epochs": 3}, tmp_path / "run")
    assert results["dropped_fast_paths"] == {}
    published = safetensors.torch.load_file(folder / "model.safetensors")
    trained = harness.load_model(tmp_path / "run").extractors[1].module.state_dict()
    assert torch.equal(trained["bn1.running_var"], published["bn1.running_var"])
    assert 0 < (trained["bn1.bias"] - published["bn1.bias"]).abs().max() < 1e-3
