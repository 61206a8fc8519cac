"""One tiny run of every method on the tuned GPU path."""

import pytest

from harness.config import load_config
from harness.config.files import shipped_names
from tests.gpu.steps import steady_steps
from tests.gpu.support import on_gpus
from tests.pretrained.material import without_hub
from tests.support import logged

pytestmark = pytest.mark.cuda
QUICK = ("der-contrastive", "dytox", "icarl")  # the rest are left to `make test-system`, for the time that they take
METHODS = [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.system]) for name in shipped_names("methods")]


@pytest.mark.parametrize("method", METHODS)
def test_a_method_runs_on_its_fast_paths_and_no_step_waits(method, tmp_path):
    """The exception is MCG's gate, which matches its centroids on the host."""
    stages = load_config("demo", {"method": method}).stages
    three_steps = {"epochs": 3, "batch_size": 8, "warmup": 0}
    settings = {f"stages.{stage}.{key}": value for stage in stages for key, value in three_steps.items()}
    settings |= {f"train.{key}": value for key, value in three_steps.items()}
    settings |= {"method": method, "data.train_per_class": 4, "protocol.memory": 8, "model.blocks": 1}
    settings |= {"method.experts": 1} if method == "seed" else {}
    settings |= without_hub(method)
    [(results, launches)] = on_gpus(1, steady_steps, settings, tmp_path, may_wait=["gate"])
    assert (results["status"], results["hardware"]["device"]) == ("complete", "cuda")
    assert results["dropped_fast_paths"] == {}
    assert set(launches) == {(line["task"], line["stage"]) for line in logged(tmp_path)}
