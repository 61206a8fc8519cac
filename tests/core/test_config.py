import json

import pytest
import yaml

from harness import InputError
from harness.config import load_config, parse_overrides
from harness.config.files import shipped_names
from harness.training.optimizer import learning_rate


def test_every_method_resolves_on_every_preset_and_survives_its_own_config_file(tmp_path):
    for preset in shipped_names("protocols"):
        for method in shipped_names("methods"):
            config = load_config(preset, {"method": method})
            assert all(config.schedule(stage).epochs > 0 for stage in config.stages)
            if preset == "imagenet100-b50-10":
                (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.as_dict()))
                assert load_config(tmp_path / "config.yaml").as_dict() == config.as_dict()


@pytest.mark.parametrize(
    "content",
    [
        b"preset: demo\nmethod: der\ntrain:\n  lr: 1e-3\nwandb: {mode: off}\n",
        b"\xef\xbb\xbfpreset: demo\r\nmethod: {name: der}\r\ntrain.lr: 0.001\r\nengine:\r\n",
        "preset: 'demo'\nmethod: der\ntrain: {lr: '1E-3'}".encode("utf-16"),
        json.dumps({"preset": "demo", "method": "der", "train": {"lr": 1e-3}}).encode(),
    ],
)
def test_a_file_as_users_save_it_equals_the_clean_one(tmp_path, content):
    (tmp_path / "run.yaml").write_bytes(content)
    assert load_config(tmp_path / "run.yaml") == load_config("demo", {"method": "der", "train.lr": 0.001})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nseed: 2", "seed is given twice"),
        ("train:\n\tlr: 1", "not valid YAML"),
        ("- demo", "key: value"),
        ("format: 2", "Upgrade"),
        ("#" * (1 << 21), "larger than 1 MiB"),
        (
            "a: &a [1, 1, 1, 1, 1, 1, 1, 1]\n"
            + "".join(f"{n}: &{n} [{f'*{p},' * 9}]\n" for p, n in zip("abcdefgh", "bcdefghi", strict=True)),
            "expands",
        ),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    (tmp_path / "run.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "run.yaml")


def test_the_later_word_wins_and_one_memory_rule_clears_the_other():
    given = ["protocol.memory=500", "protocol.memory_per_class=3", "seed=1", "seed=2"]
    config = load_config("cifar100-b0-10", parse_overrides(given))
    assert (config.protocol.memory, config.protocol.memory_per_class, config.seed) == (None, 3, 2)
    config = load_config("cifar100-b50-5", parse_overrides([*given, "protocol.memory=900"]))
    assert (config.protocol.memory, config.protocol.memory_per_class) == (900, None)


def test_epochs_scale_every_stage_but_not_what_the_user_sets():
    config = load_config("cifar100-b50-5", {"train.epochs": 17})
    assert (config.train.warmup, config.train.milestones) == (1, [11, 13])
    assert (config.schedule("first").epochs, config.schedule("first").milestones) == (20, [6, 12, 16])
    assert (config.schedule("balance").epochs, config.schedule("balance").milestones) == (3, [1.5])
    config = load_config("cifar100-b0-10", {"train.milestones": [5], "train.epochs": 1, "train.batch_size": 9})
    assert (config.train.milestones, config.schedule("balance").epochs, config.schedule("balance").batch_size) == (
        [5],
        1,
        9,
    )


def test_another_method_on_a_resolved_config_brings_its_own_recipe(tmp_path):
    own = {"seed": 5, "train.epochs": 4}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(load_config("demo", own).as_dict()))
    assert load_config(tmp_path / "config.yaml", {"method": "icarl"}) == load_config("demo", own | {"method": "icarl"})


def test_ders_schedule_is_the_published_one():
    schedule = load_config("cifar100-b0-10").train
    rates = {epoch: learning_rate(schedule, epoch * 55 + 54, 55) for epoch in (0, 4, 9, 109, 110, 129, 130, 169)}
    assert list(rates.values()) == pytest.approx([0.01, 0.05, 0.1, 0.1, 0.01, 0.01, 0.001, 0.001])


def test_dytoxs_schedule_is_the_published_one():
    schedule = load_config("cifar100-b0-10", {"method": "dytox"}).train
    rates = [learning_rate(schedule, step, 2) for step in (0, 10, 505, 1000)]
    assert rates == pytest.approx([1e-6, 2.5e-4, 1.3e-4, 1e-5])


@pytest.mark.parametrize("method", ["der", "der-contrastive", "dytox", "icarl"])
def test_cifar100_small_is_the_published_protocol_on_the_mini_network_and_schedule(method):
    small, mini, full = (load_config(f"cifar100-{size}", {"method": method}) for size in ("small", "mini", "b0-10"))
    assert (small.protocol, small.data) == (full.protocol, full.data)
    assert (small.protocol.classes, small.protocol.increment, small.protocol.memory) == (None, 10, 2000)
    assert (small.model, small.train, small.stages, small.augment) == (
        mini.model,
        mini.train,
        mini.stages,
        mini.augment,
    )
