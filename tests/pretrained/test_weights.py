"""Weights under each of timm's names, from one file, and from transformers' folders."""

import argparse
import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

import harness
from harness.config import hub, load_config
from harness.config.pretrained import published
from harness.config.schema import Model
from harness.config.views import augmentation
from harness.models.backbones import build_extractor
from harness.models.branched import build_branched
from tests.methods.watching import without_pages
from tests.pretrained.material import save_model, tiny_vit
from tests.support import TINY, on_ranks

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
SIZES |= {"image_size": 32, "patch_size": 8}
NORMALISED = {"augment.mean": [0.5] * 3, "augment.std": [0.5] * 3}


def extractor(backbone, weights=None, **keys):
    keys |= {"model.backbone": backbone, "model.weights": weights, "data.image_size": 32}
    return build_extractor(load_config("photos", keys))


def randomised(module, seed=0):
    """So that no tensor has the value that a new network starts with."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator) * 0.05
            tensor += noise.abs() if "running_var" in name else noise
    return module.eval()


def network(architecture, seed=0, **arguments):
    return randomised(timm.create_model(architecture, num_classes=0, **arguments), seed)


def prefixed(prefix, module):
    return {prefix + name: value for name, value in module.state_dict().items()}


@pytest.mark.system
def test_every_name_in_timms_registry_gets_its_architecture_and_its_weights(tmp_path):
    (tmp_path / "main").mkdir()

    def from_hub(repository, file, revision, local_files_only):
        """Each config.json names the architecture in its repository's name, as timm's own do."""
        asked.append((repository, revision))
        architecture = repository.partition("/")[2].partition(".")[0]
        inputs = {"input_size": [3, 8, 8], "mean": [0] * 3, "std": [1] * 3}
        (tmp_path / "main" / file).write_text(json.dumps({"architecture": architecture, "pretrained_cfg": inputs}))
        return tmp_path / "main" / file

    def from_address(url, check_hash):
        asked.append((url, None))
        return tmp_path / "main" / "weights.pth"

    tagged, older = timm.list_pretrained(), timm.models.get_deprecated_models()
    untagged = [name for name in timm.list_models(pretrained=False) if timm.models.is_model_pretrained(name)]
    meanings = {name: name for name in tagged + untagged if not hub.FROM_SCRATCH.fullmatch(name)}
    meanings |= {name: now for name, now in older.items() if now in meanings}
    assert len(tagged) > 1500 and len(meanings) > len(tagged) + 1000
    with (
        patch("huggingface_hub.hf_hub_download", from_hub),
        patch("timm.models._hub.download_cached_file", from_address),
    ):
        for name, meaning in meanings.items():
            asked, own, full = [], timm.get_pretrained_cfg(meaning), hub.full_name(name)
            assert hub.is_pretrained(full) and hub.full_name(full) == full, name
            source = published(Model(backbone=full))
            source.files()
            assert source.architecture["architecture"] == meaning.partition(".")[0], name
            assert {place for place, _ in asked} == {own.hf_hub_id or own.url}, name
        for name in "convnext_atto", "resnet18.a1_in1k", "vit_base_patch32_clip_quickgelu_224":
            asked = []
            hub.weight_files(hub.full_name(f"{name}@v2"), None)
            assert asked == [(timm.get_pretrained_cfg(name).hf_hub_id, "v2")]


@pytest.mark.parametrize("tag", ["", ".openai"])
def test_clips_quickgelu_is_built_as_such(tag):
    source = published(Model(backbone=hub.full_name(f"vit_base_patch32_clip_quickgelu_224{tag}")))
    with torch.device("meta"):
        module = timm.create_model(source.architecture["architecture"])
    assert type(module.blocks[0].mlp.act).__name__ == "QuickGELU"


def test_a_wrong_tag_lists_the_right_ones():
    with pytest.raises(harness.InputError, match=r"no pretrained weights called convnext_atto\.d3.*d2_in1k"):
        hub.full_name("convnext_atto.d3")


@pytest.mark.parametrize("layout", ["moco", "dino", "mae", "safetensors"])
@torch.no_grad()
def test_a_file_gives_the_features_of_the_network_that_its_authors_evaluate(layout, tmp_path):
    architecture = "test_vit" if layout in ("dino", "mae") else "resnet10t"
    size = {"img_size": 32} if architecture == "test_vit" else {}
    wanted, other, extra = network(architecture, **size), network(architecture, 1, **size), torch.ones(7, 3)
    content = {
        "moco": {
            "state_dict": prefixed("module.encoder_k.", other)
            | prefixed("module.encoder_q.", wanted)
            | {"module.encoder_q.fc.0.weight": extra, "module.queue": extra}
        },
        "dino": {
            "student": prefixed("module.backbone.", other),
            "teacher": prefixed("backbone.", wanted) | {"head.mlp.0.weight": extra},
            "args": argparse.Namespace(lr=np.float64(0.1)),
        },
        "mae": {"model": prefixed("", wanted) | {"mask_token": extra, "decoder_blocks.0.norm1.weight": extra}},
    }
    if layout == "safetensors":
        safetensors.torch.save_file(prefixed("", wanted) | {"fc.weight": extra}, file := tmp_path / "a.safetensors")
    else:
        torch.save({"epoch": 9} | content[layout], file := tmp_path / "checkpoint.pth.tar")
    assert torch.equal(extractor(architecture, file)(IMAGES), wanted(IMAGES))


def test_a_files_images_are_imagenets_unless_a_tag_says_whose_weights_it_began_with(tmp_path):
    (tmp_path / "dino.pth").touch()
    (tmp_path / "exp.yaml").write_text("model: {backbone: vit_base_patch16_224}")
    config = load_config(tmp_path / "exp.yaml", {"model.weights": tmp_path / "dino.pth"})
    assert (config.augment.mean, config.train.optimizer) == ((0.485, 0.456, 0.406), "adamw")
    tagged = {"model.backbone": "vit_small_patch16_224.augreg_in21k", "model.weights": tmp_path / "dino.pth"}
    assert load_config("photos", tagged).augment.mean == (0.5, 0.5, 0.5)
    (tmp_path / "config.yaml").write_text(config.as_yaml())
    assert load_config(tmp_path / "config.yaml", {"method": "simplecil"}).model == config.model


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("lacking", r"Missing key.*layer2\.0\.bn1\.bias"),
        ("deeper", r"Unexpected key.*layer2\.1\.bn1\.bias"),
        ("another", "has none of that architecture's weights"),
        ("two", "several such networks, under a., b."),
        ("code", "could run code"),
    ],
)
def test_a_file_that_is_not_just_that_architecture_is_refused(fault, complaint, tmp_path):
    state = network("resnet10t").state_dict()
    content = {
        "lacking": {name: value for name, value in state.items() if name != "layer2.0.bn1.bias"},
        "deeper": state | {"layer2.1.bn1.bias": torch.ones(128)},
        "another": {"cls_token": torch.ones(1)},
        "two": {"a": state, "b": state},
        "code": {"model": state, "hook": Touching(tmp_path / "ran")},
    }
    torch.save(content[fault], tmp_path / "a.pth")
    with pytest.raises(harness.InputError, match=complaint):
        extractor("resnet10t", tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


def test_weights_for_other_patches_or_without_an_architecture_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(network("test_vit", img_size=32, patch_size=8).state_dict(), "moco.pth.tar")
    with pytest.raises(harness.InputError, match=r"patch_embed\.proj\.weight is \[64, 3, 8, 8\]"):
        extractor("test_vit", "moco.pth.tar")
    for name in "moco.pth.tar", "./moco.pth.tar":
        with pytest.raises(harness.InputError, match=f"backbone=ARCHITECTURE model.weights={name}"):
            extractor(name)
    with pytest.raises(harness.InputError, match="needs one of timm's architectures"):
        load_config("photos", {"model.weights": "moco.pth.tar"})
    with pytest.raises(harness.InputError, match=r"gone\.pth is not a file"):
        extractor("resnet50", "gone.pth")


@pytest.mark.system
def test_the_file_and_a_folders_settings_are_part_of_the_experiment(tmp_path):
    file, folder = tmp_path / "a.pth", shutil.copytree(tiny_vit(), tmp_path / "model")
    of_file = TINY | {"method": "simplecil", "model.backbone": "test_resnet", "model.weights": file}
    of_file |= {"data.image_size": 32}
    of_folder = TINY | {"method": "simplecil", "model.backbone": folder}

    def change_each():
        torch.save(network("test_resnet").state_dict(), file)
        first = harness.run("demo", tmp_path / "file", of_file)
        torch.save(network("test_resnet", 1).state_dict(), file)
        with pytest.raises(harness.InputError, match=r"a\.pth has other weights"):
            harness.run("demo", tmp_path / "file", of_file)
        file.unlink()  # the run has its own copy
        assert harness.run("demo", tmp_path / "file", of_file)["avg"] == first["avg"]
        assert harness.load_model(tmp_path / "file")(IMAGES).shape == (2, 6)

        harness.run("demo", tmp_path / "folder", of_folder)
        text = (folder / "config.json").read_text()
        for old, new in ('"num_heads": 2', '"num_heads": 4'), ("[0.4, 0.4, 0.4]", "[0.1, 0.4, 0.4]"):
            (folder / "config.json").write_text(text.replace(old, new))
            with pytest.raises(harness.InputError, match="settings have changed"):
                harness.run("demo", tmp_path / "folder", of_folder)

    on_ranks(1, without_pages, change_each)


@torch.no_grad()
def test_timms_folder_needs_no_classifier(tmp_path):
    folder = save_model(tmp_path / "net", "test_resnet", {})
    expected, state = extractor(folder)(IMAGES), safetensors.torch.load_file(folder / "model.safetensors")
    headless = {name: value.clone() for name, value in state.items() if not name.startswith("fc.")}
    (folder / "model.safetensors").unlink()
    safetensors.torch.save_file(headless, folder / "model.safetensors")
    assert len(headless) < len(state) and torch.equal(extractor(folder)(IMAGES), expected)


def of_transformers(kind):
    """The model to save, and what gives its features."""
    import transformers as t

    if kind == "vit":
        model = t.ViTForImageClassification(t.ViTConfig(**SIZES))
        return model, lambda images: model.vit(images).last_hidden_state[:, 0]
    if kind == "clip":
        model = t.CLIPModel(t.CLIPConfig(vision_config=SIZES, text_config=SIZES))
        return model, lambda images: model.vision_model(images).pooler_output
    if kind == "clip-vision":
        model = t.CLIPVisionModel(t.CLIPVisionConfig(**SIZES))
    else:
        model = t.ResNetModel(t.ResNetConfig(layer_type=kind, hidden_sizes=[16, 32, 32, 64], depths=[1, 2, 1, 1]))
    return model, lambda images: model(images).pooler_output.flatten(1)


@pytest.mark.parametrize("kind", ["vit", "clip", "clip-vision", "basic", "bottleneck"])
@torch.no_grad()
def test_transformers_sharded_folder_without_a_processor_gives_that_librarys_features(kind, tmp_path):
    model, features = of_transformers(kind)
    randomised(model).save_pretrained(tmp_path, max_shard_size="20KB")
    assert (tmp_path / "model.safetensors.index.json").is_file()
    torch.testing.assert_close(extractor(tmp_path, **NORMALISED)(IMAGES), features(IMAGES), rtol=1e-4, atol=1e-5)
    with pytest.raises(harness.InputError, match=r"give augment\.mean=\[R,G,B\] and augment\.std"):
        extractor(tmp_path)


def test_a_config_with_fewer_layers_than_the_weights_is_refused(tmp_path):
    model, _ = of_transformers("vit")
    model.config.num_hidden_layers = 1
    model.save_pretrained(tmp_path)
    with pytest.raises(harness.InputError, match=r"encoder\.layer\.1.*has no place"):
        extractor(tmp_path, **NORMALISED)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]},
        {"rescale_factor": 1 / 127.5, "image_mean": [1, 1, 1], "image_std": [1, 1, 1]},
        {"do_rescale": False, "do_normalize": False},
    ],
)
def test_a_processors_rescaling_is_honoured(settings, tmp_path):
    import transformers

    transformers.ViTConfig(**SIZES).save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, **settings)
    processor.save_pretrained(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    ours = augmentation(load_config("photos", {"model.backbone": tmp_path}))(torch.from_numpy(pixels)[None, None], None)
    theirs = processor(Image.fromarray(pixels), return_tensors="pt").pixel_values.float()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_memos_branches_of_a_vit_start_as_the_vit():
    config, images = load_config("demo", {"method": "memo", "model.backbone": tiny_vit()}), IMAGES[..., :28, :28]
    branched = build_branched(config)
    branched.add_branch()
    assert torch.equal(branched.eval()(images), build_extractor(config)(images).repeat(1, 2))


@pytest.mark.parametrize("share", ["NaN", "null", '"n/a"'])
def test_a_bad_value_in_a_config_is_named(share, tmp_path):
    file = shutil.copytree(tiny_vit(), tmp_path / "model") / "config.json"
    file.write_text(file.read_text().replace('"crop_pct": 0.9', f'"crop_pct": {share}'))
    with pytest.raises(harness.InputError, match=r"crop_pct=.* is not possible"):
        extractor(file.parent)
