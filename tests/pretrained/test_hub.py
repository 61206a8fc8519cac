"""The real models, from the Hub."""

import numpy as np
import pytest
import torch
from PIL import Image

from harness.config import load_config
from harness.config.files import CONFIGS, read_yaml
from harness.config.pretrained import _TimmInputs, published
from harness.config.schema import Model
from harness.config.views import augmentation, evaluation_crop
from harness.models.backbones import build_extractor
from harness.models.tuned import Adapted
from sharding.augment.crops import cut


def their_own(name):
    """The library's transform and its features."""
    if name.startswith("timm/"):
        import timm

        model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
        return timm.data.create_transform(**timm.data.resolve_model_data_config(model)), model
    from transformers import AutoImageProcessor, AutoModel

    processor, model = AutoImageProcessor.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    return (
        lambda photo: processor(photo, return_tensors="pt").pixel_values[0],
        lambda images: model(images).pooler_output.flatten(1) if "resnet" in name else model(images)[0][:, 0],
    )


@pytest.mark.system
@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["timm/resnet18.a1_in1k", "facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"]
)
@torch.no_grad()
def test_features_and_images_are_those_of_the_models_own_library(name, real_data):
    config, (transform, theirs) = load_config("demo", {"model.backbone": name}), their_own(name)
    photos = [Image.open(file).convert("RGB") for file in sorted(real_data.glob("imagenet-sample/val/*/*"))[:2]]
    images, ours = torch.stack([transform(photo) for photo in photos]), build_extractor(config)
    expected = theirs(images)
    print(name, "differs by", (ours(images) - expected).abs().max().item())
    torch.testing.assert_close(ours(images), expected, rtol=0, atol=1e-4)
    if "resnet" not in name:
        torch.testing.assert_close(Adapted(ours, 4, 0.1)(images), expected, rtol=0, atol=1e-4)

    # We crop and then resize, so the two grids can be half a pixel apart.
    pixels = np.stack([cut(np.asarray(photo), evaluation_crop(config)) for photo in photos])
    our_images = augmentation(config)(torch.from_numpy(pixels)[None], None)
    assert (our_images - images).abs().mean() < 0.1
    assert torch.cosine_similarity(ours(our_images), expected).min() > 0.97


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name.startswith("timm/") else [pytest.mark.system, pytest.mark.hub])
        for name in read_yaml(CONFIGS / "backbones.yaml")
    ],
)
def test_the_shipped_inputs_are_the_models_own(name):
    import timm

    is_timm = name.startswith("timm/")
    own = (
        _TimmInputs(**timm.get_pretrained_cfg(name[5:]).to_dict()).settings()
        if is_timm
        else published(Model(backbone=name)).inputs
    )
    assert load_config("demo", {"model.backbone": name}) == load_config("demo", {"model.backbone": name} | own)
