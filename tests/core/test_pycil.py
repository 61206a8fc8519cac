"""A settings file of PyCIL's gives the same experiment here, and what it cannot give is said."""

import json
import shlex

import numpy as np
import pytest

from harness.benchmark.data import planned_benchmark
from harness.config import load_config, parse_overrides, pycil
from sharding.errors import InputError
from tests.support import cil

FILE = {"dataset": "cifar100", "model_name": "der", "convnet_type": "resnet32", "seed": [11], "shuffle": True}
FILE |= {"init_cls": 25, "increment": 25, "memory_size": 500, "memory_per_class": 20, "fixed_memory": False}


@pytest.fixture
def written(tmp_path):
    def write(**changes):
        (path := tmp_path / "exp.json").write_text(json.dumps(FILE | changes))
        return path

    return write


def test_the_method_tasks_memory_and_order_are_pycils(written):
    config = load_config(written())
    assert (config.method.name, config.model.backbone, config.seed) == ("der-pycil", "resnet32", 11)
    assert (config.protocol.memory, config.protocol.memory_per_class) == (500, None)
    benchmark = planned_benchmark(config)
    assert benchmark.tasks[-1].sizes == [25] * 4
    assert benchmark.class_order == np.random.RandomState(11).permutation(100).tolist()

    config = load_config(written(init_cls=50, increment=15, fixed_memory=True, shuffle=False))
    assert (config.protocol.memory, config.protocol.memory_per_class) == (None, 20)
    benchmark = planned_benchmark(config)
    assert (benchmark.tasks[-1].sizes, benchmark.class_order) == ([50, 15, 15, 15, 5], list(range(100)))


@pytest.mark.parametrize("name", pycil.METHODS)
@pytest.mark.parametrize("dataset", ["cifar10", "cifar100", "imagenet100"])
def test_the_printed_keys_give_the_same_settings_as_the_file(name, dataset, written):
    path = written(model_name=name, dataset=dataset, boosting_epochs=40, init_lr=0.03, init_cls=5, increment=5)
    _, _, preset, *keys = shlex.split(pycil.translate(path).described(load_config(path), {}).splitlines()[1])
    assert load_config(preset, parse_overrides(keys)) == load_config(path)


def test_a_schedule_counts_only_for_the_methods_that_read_it_from_the_file(written):
    schedule = {"init_epochs": 50, "boosting_epochs": 40, "compression_epochs": 30, "lr": 0.02, "beta1": 0.9}
    foster = load_config(written(model_name="foster", **schedule))
    assert [foster.schedule(stage).epochs for stage in ("first", "train", "compress")] == [50, 40, 30]
    assert (foster.train.lr, foster.method.beta1) == (0.02, 0.9)
    assert load_config(written(**schedule)).train.lr == 0.1
    assert "lr: 0.02" in pycil.translate(written(**schedule)).lost


def test_memos_file_sets_its_schedule_and_weights(written):
    first = {"init_epoch": 50, "init_milestones": [20, 40], "init_lr": 0.2, "init_lr_decay": 0.5}
    later = {"epochs": 30, "milestones": [10], "lrate": 0.05, "lrate_decay": 0.2}
    path = written(model_name="memo", alpha_aux=0.3, train_base=False, train_adaptive=True, **first, **later)
    config = load_config(path)
    for schedule, given in (config.schedule("first"), first), (config.schedule("train"), later):
        assert [schedule.epochs, schedule.milestones, schedule.lr, schedule.milestone_factor] == list(given.values())
    assert (config.method.aux_weight, config.method.train_trunk) == (0.3, False)
    assert pycil.translate(path).lost == ["train_adaptive: true"]


def test_tagfexs_contrast_factor_weighs_both_of_its_self_supervised_losses(written):
    weights = {"contrast_factor": 0.5, "contrast_kd_factor": 3, "trans_cls_factor": 0.7, "transfer_factor": 0.1}
    path = written(model_name="tagfex", infonce_temp=0.3, infonce_kd_temp=0.3, kd_temp=4, aug=2, **weights)
    method = load_config(path).method
    assert (method.contrast_weight, method.prediction_weight) == (0.5, 1.5)
    assert (method.merge_weight, method.transfer_weight, method.temperature) == (0.7, 0.1, 0.3)
    assert pycil.translate(path).lost == ["kd_temp: 4"]
    with pytest.raises(InputError, match="contrast_weight"):
        load_config(written(model_name="tagfex", contrast_factor="half"))


def test_the_exemplar_free_methods_files_set_their_schedules_and_weights(written):
    def loaded(name, **keys):
        path = written(model_name=name, memory_size=0, **keys)
        config = load_config(path)
        return config.method, config.schedule("first"), pycil.translate(path).lost

    method, first, lost = loaded("fecam", init_epochs=9, beta=0.3, alpha1=2, alpha2=0, tukey=True, per_class=False)
    assert (first.epochs, method.power, method.diagonal, method.off_diagonal) == (9, 0.3, 2, 0)
    assert lost == ["per_class: false"]

    method, first, lost = loaded("fetril", init_epochs=9, init_lr=0.2, epochs=7, lr=0.01, batch_size=16, T=2)
    assert (first.epochs, first.lr, first.batch_size, lost) == (9, 0.2, 16, [])
    assert (method.head_epochs, method.head_lr, method.head_batch_size) == (7, 0.01, 16)

    method, first, lost = loaded("pass", epochs=21, step_size=10, gamma=0.5, lr=0.002, lambda_fkd=3, temp=1)
    assert (first.optimizer, first.lr, first.milestones, first.milestone_factor) == ("adam", 0.002, [10, 20], 0.5)
    assert (method.drift_weight, method.temperature, lost) == (3, 1, [])

    for kind, decay, milestones in ("MultiStep", "milestones", [4]), ("CosineAnnealing", "cosine-by-epoch", []):
        own = {"buffer_size": 99, "gamma": 2, "scheduler": {"type": kind, "init_epochs": 9, "milestones": [4]}}
        method, first, lost = loaded("acil", configurations={"imagenet1000": {"gamma": 7}, "cifar100": own})
        assert (first.epochs, first.decay, first.milestones) == (9, decay, milestones)
        assert (method.features, method.penalty, lost) == (99, 2, [])


@pytest.mark.parametrize(
    ("dataset", "network", "base", "stem"),
    [
        ("imagenet100", "resnet18", 25, "imagenet"),
        ("imagenet100", "resnet18", 50, "imagenet-3x3"),
        ("imagenet100", "memo_resnet18", 50, "imagenet"),
        ("cifar100", "resnet18", 50, "auto"),
        ("cifar100", "memo_resnet18", 25, "imagenet"),
    ],
)
def test_resnet18_gets_the_stem_that_pycil_gives_it(dataset, network, base, stem, written):
    assert load_config(written(dataset=dataset, convnet_type=network, init_cls=base)).model.stem == stem


def test_autoaugment_comes_with_the_dataset_as_in_pycil(written):
    for method, dataset, expected in ("der", "cifar100_aa", ("cifar10", 16)), ("tagfex", "cifar100", ("none", 0)):
        augment = load_config(written(model_name=method, dataset=dataset)).augment
        assert (augment.autoaugment, augment.cutout) == expected


def test_keys_on_the_command_line_win_and_pycils_own_download_is_used(written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data/cifar-100-python").mkdir(parents=True)
    config = load_config(written(model_name="gem"), {"method": "replay", "protocol.memory_per_class": 5})
    assert (config.method.name, config.protocol.memory, config.protocol.increment) == ("replay", None, 25)
    assert config.data.path == str(tmp_path / "data/cifar-100-python")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_name": "gem"}, "'gem', which is not implemented here.*add method=NAME"),
        ({"increment": None}, "lacks PyCIL's key increment"),
        ({"shuffle": "yes"}, 'shuffle: "yes", where bool is expected'),
        ({"seed": []}, r"seed: \[\], where a list of numbers"),
    ],
)
def test_a_file_that_cannot_be_run_is_refused(changes, message, written):
    with pytest.raises(InputError, match=message):
        load_config(written(**changes))


def test_the_command_prints_the_keys_and_what_was_lost(written):
    output = cil("run", written(seed=[11, 12], sinkhorn=0.4), "--dry-run").stdout
    for text in (
        "cil run cifar100-b0-10 protocol.increment=25",
        "sinkhorn: 0.4",
        "seed=12 protocol.order=12",
        "4 tasks",
    ):
        assert text in output


PILOT = {"dataset": "cifar224", "backbone_type": "vit_base_patch16_224"}
TUNED = {"tuned_epoch": 7, "init_lr": 0.02, "batch_size": 12, "weight_decay": 0.003, "min_lr": 1e-4}


@pytest.mark.parametrize("name", pycil.PILOT_METHODS)
def test_pilots_file_plans_its_method_on_its_vit_with_its_images(name, written):
    config = load_config(path := written(model_name=name, **PILOT))
    assert config.model.backbone == "timm/vit_base_patch16_224.augreg_in21k_ft_in1k"
    assert (config.data.image_size, config.augment.mean, config.augment.std) == (224, (0, 0, 0), (1, 1, 1))
    assert config.augment.test_crop == ("whole" if name == "coda_prompt" else "centre")
    assert planned_benchmark(config).class_order == np.random.RandomState(11).permutation(100).tolist()
    _, _, preset, *keys = shlex.split(pycil.translate(path).described(config, {}).splitlines()[1])
    assert load_config(preset, parse_overrides(keys)) == config


def test_pilots_schedules_and_sizes_are_carried_over(written):
    def schedule(config, stage="train"):
        own = config.schedule(stage)
        return own.epochs, own.optimizer, own.lr, own.decay, own.final_lr

    prompts = {"optimizer": "adam", "scheduler": "constant", "size": 20, "top_k": 3, "batchwise_prompt": True}
    l2p = load_config(path := written(model_name="l2p", **PILOT, **TUNED, **prompts))
    assert (*schedule(l2p), l2p.method.pool, l2p.method.chosen) == (7, "adam", 0.02, "milestones", 0, 20, 3)
    assert any(line.startswith("batchwise_prompt: true") for line in pycil.translate(path).lost)

    coda = load_config(written(model_name="coda_prompt", scheduler="cosine", prompt_param=[50, 6.0, 0.0], **PILOT))
    assert (coda.train.decay, coda.train.drop_last) == ("quarter-cosine", True)
    assert (coda.method.pool, coda.method.length) == (50, 3)

    in21k = PILOT | {"backbone_type": "pretrained_vit_b16_224_in21k_adapter"}
    ranpac = load_config(written(model_name="ranpac", optimizer="adam", M=500, ffn_num=8, **in21k, **TUNED))
    assert schedule(ranpac) == (7, "adamw", 0.02, "cosine-by-epoch", 1e-4) and ranpac.model.backbone.endswith("in21k")
    assert (ranpac.method.adapt, ranpac.method.features, ranpac.method.rank) == (True, 500, 8)

    ease = load_config(written(model_name="ease", init_epochs=4, init_lr=0.03, later_epochs=9, later_lr=0, **PILOT))
    assert [schedule(ease, stage)[:3] for stage in ("first", "train")] == [(4, "sgd", 0.03), (9, "sgd", 0.03)]

    der = load_config(written(init_epoch=3, init_lr=0.002, epochs=5, lrate=0.001, milestones=[80], **PILOT))
    assert [schedule(der, stage)[:3] for stage in ("first", "train")] == [(3, "sgd", 0.002), (5, "sgd", 0.001)]
    assert (der.model.lr_factor, der.method.align, der.train.milestones) == (1, False, [80])


def test_what_pilot_has_and_we_lack_is_refused_by_name(written):
    with pytest.raises(InputError, match="'slca', which is not implemented here"):
        load_config(written(model_name="slca", **PILOT))
    with pytest.raises(InputError, match="'pretrained_vit_b16_224_ssf', which is not implemented here"):
        load_config(written(model_name="ranpac", **PILOT | {"backbone_type": "pretrained_vit_b16_224_ssf"}))
    assert load_config(written(model_name="slca", **PILOT), {"method": "ease"}).protocol.increment == 25
