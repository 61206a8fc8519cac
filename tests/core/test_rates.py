"""A rate belongs to its optimiser."""

import json
import shlex

import pytest

from harness.config import differences, load_config, parse_overrides, pycil
from harness.config.stored import as_started
from tests.core.test_pycil import FILE

PRETRAINED = {"model.backbone": "facebook/dinov2-small"}


def rates(source, **keys):
    config = load_config(source, keys)
    return [config.schedule(stage).lr for stage in ("train", "finetune")]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [0.1, 0.05]),
        ({"train.optimizer": "adam"}, [0.01, 0.005]),
        ({"train.optimizer": "adamw", "train.lr": 0.02}, [0.02, 0.005]),
        ({"stages.finetune.optimizer": "adamw"}, [0.1, 0.005]),
        ({"train.optimizer": "adamw", "stages.finetune.optimizer": "sgd"}, [0.01, 0.05]),
        ({"train.optimizer": "muon"}, [0.1, 0.05]),
        (PRETRAINED | {"train.optimizer": "adam"}, [0.01, 0.005]),
        (PRETRAINED | {"train.optimizer": "sgd"}, [0.01, 0.005]),
    ],
)
def test_a_recipes_rates_follow_the_optimiser(keys, expected):
    assert rates("custom", method="podnet", **keys) == expected


def test_a_files_rate_follows_only_if_the_file_names_its_optimiser(tmp_path):
    (tmp_path / "config.yaml").write_text(load_config("custom", {"method": "podnet", "train.lr": 0.2}).as_yaml())
    (tmp_path / "any.yaml").write_text("method: podnet\ntrain: {lr: 0.003}")
    assert rates(tmp_path / "config.yaml", **{"train.optimizer": "adamw"}) == [0.02, 0.005]
    assert rates(tmp_path / "any.yaml", **{"train.optimizer": "adamw"}) == [0.003, 0.005]
    assert load_config("custom", {"method": "rpsnet", "train.optimizer": "sgd"}).train.lr == 0.01


@pytest.fixture
def foster(tmp_path):
    (path := tmp_path / "foster.json").write_text(
        json.dumps(FILE | {"model_name": "foster", "init_lr": 0.2, "lr": 0.1})
    )
    return path


def test_pycils_rates_are_sgds_and_the_printed_keys_say_what_runs(foster):
    config = load_config(foster, PRETRAINED)
    assert (config.train.optimizer, config.train.lr, config.schedule("first").lr) == ("adamw", 0.01, 0.02)
    _, _, preset, *keys = shlex.split(pycil.translate(foster).described(config, PRETRAINED).splitlines()[1])
    assert load_config(preset, parse_overrides(keys)).as_dict() == config.as_dict()


def test_a_releases_run_goes_on_at_the_rate_that_it_began_with(foster):
    adamw = {"method": "podnet", "train.optimizer": "adamw"}
    for source, keys, then in [
        ("custom", adamw, {"train.lr": 0.1, "stages.finetune.lr": 0.05}),
        (foster, PRETRAINED, {"train.lr": 0.1, "stages.first.lr": 0.2}),
    ]:
        today = load_config(source, keys | then)
        released = today.model_copy(update={"kept_rules": ["scored-copies"]})
        assert differences(released, as_started(load_config(source, keys), released)) == {}
        assert "train.lr" in differences(today, as_started(load_config(source, keys), today))
        asked = load_config(source, keys | {"train.lr": 0.01})
        assert differences(released, as_started(asked, released)) == {"train.lr": (0.1, 0.01)}
