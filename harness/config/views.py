"""The crops and augmentation that a config asks for."""

from harness.config.schema import Config
from sharding.augment.augmentation import Augmentation
from sharding.dataset import Crop


def training_crop(config: Config) -> Crop:
    own, size = config.augment, config.data.image_size
    if own.supcon:
        return Crop("random", size, area=(0.2, 1.0), interpolation=own.interpolation)
    return Crop(
        "whole" if own.crop == "pad" else "random", size, (own.smallest_crop, 1.0), interpolation=own.interpolation
    )


def evaluation_crop(config: Config) -> Crop:
    own = config.augment
    return Crop(own.test_crop, config.data.image_size, share=own.test_share, interpolation=own.interpolation)


def augmentation(config: Config, randaugment: bool = False) -> Augmentation:
    own = config.augment
    return Augmentation(
        own.mean,
        own.std,
        padding=own.padding if training_crop(config).kind == "whole" else 0,
        flip=own.flip,
        jitter=(0.4, 0.4, 0.4, 0.1) if own.supcon else (own.brightness, own.contrast, own.saturation, 0.0),
        jitter_probability=0.8 if own.supcon else 1.0,
        greyscale_probability=0.2 if own.supcon else 0.0,
        randaugment=randaugment or own.randaugment,
        autoaugment=None if own.autoaugment == "none" else own.autoaugment,
        cutout=own.cutout,
    )
