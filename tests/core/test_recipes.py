"""Recipes give no method a handicap that its rivals lack, and what a release began keeps that release's recipe."""

import pytest
import yaml

from harness.config import differences, load_config
from harness.config.stored import as_started, recorded_config, with_defaults_of
from harness.studies.study import load_study


def stored_by_a_release(preset, keys):
    settings = load_config(preset, keys).as_dict()
    del settings["kept_rules"]
    return settings


@pytest.mark.parametrize("preset", ["cifar100-mini", "cifar100-small", "demo"])
def test_a_small_presets_divisor_follows_feature_adjustment(preset):
    def delta(method, **keys):
        return load_config(preset, {"method": method} | {f"method.{k}": v for k, v in keys.items()}).method.delta

    assert [delta("der"), delta("mcg"), delta("der-contrastive", feature_adjustment=False)] == [2, 2, 2]
    assert [delta("der-contrastive"), delta("der", feature_adjustment=True), delta("der", delta=5)] == [8, 8, 5]
    assert load_config("cifar100-b0-10").method.delta == 5


def test_no_row_of_the_leaderboard_has_heavy_augmentation_or_another_first_task():
    for label, config, *_ in load_study("mini-leaderboard").runs():
        views = config.augment
        assert (views.autoaugment, views.cutout, views.randaugment) == ("none", 0, False), label
        assert not getattr(config.method, "gate_randaugment", False), label
        assert config.schedule("first").epochs == {"der-fast": 8, "pass": 10}.get(label, 20), label  # PASS has 4 turns


def test_the_rows_of_the_small_set_share_their_network_and_first_task():
    configs = [config for _, config, *_ in load_study("short-stages").runs()]
    assert {config.schedule("first").epochs for config in configs} == {20}
    assert {config.model.backbone for config in configs if not config.method.name.startswith("dytox")} == {"resnet"}


@pytest.mark.parametrize(
    ("preset", "method", "then"),
    [
        ("demo", "der-contrastive", {"method.delta": 5}),
        ("cifar100-mini", "mcg", {"method.delta": 5, "method.gate_randaugment": True}),
        ("cifar100-mini", "tagfex", {"augment.autoaugment": "cifar10", "augment.cutout": 16}),
        ("cifar100-b0-10", "foster", {"augment.autoaugment": "none", "augment.cutout": 0}),
    ],
)
def test_a_releases_run_keeps_its_recipe_unless_a_key_is_given(preset, method, then):
    started, today = recorded_config(stored_by_a_release(preset, {"method": method} | then)), {"method": method}
    assert differences(started, load_config(preset, today)).keys() == then.keys()
    assert differences(started, as_started(load_config(preset, today), started)) == {}
    assert differences(started, with_defaults_of(load_config(preset, today), started)) == {}
    section, key = next(iter(then)).split(".")
    asked = today | {f"{section}.{key}": getattr(getattr(load_config(preset, today), section), key)}
    assert list(differences(started, as_started(load_config(preset, asked), started))) == [f"{section}.{key}"]


def test_a_releases_wa_is_pycils():
    settings = stored_by_a_release("cifar100-b0-10", {"method": "wa-pycil", "train.epochs": 17})
    settings["method"]["name"] = "wa"
    started, asked = recorded_config(settings), load_config("cifar100-b0-10", {"method": "wa", "train.epochs": 17})
    assert started.method.name == "wa-pycil" and differences(started, as_started(asked, started)) == {}


def test_a_releases_config_gives_another_method_todays_recipe(tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored_by_a_release("demo", {"method.delta": 5})))
    assert load_config(tmp_path / "config.yaml").method.delta == 5
    assert load_config(tmp_path / "config.yaml", {"method": "der"}).method.delta == 2
    assert load_config(tmp_path / "config.yaml", {"method": "replay"}).method.name == "replay"
