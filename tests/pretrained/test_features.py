"""A fixed backbone sees each image once."""

import os
from unittest.mock import patch

import numpy as np
from PIL import Image

import harness
from harness.models.pretrained import Pretrained
from harness.training.feature_cache import FeatureCache
from tests.methods.watching import without_pages
from tests.pretrained.material import save_model, tiny_vit
from tests.support import TINY, assert_same_run, on_ranks

ALL_CLASSES = TINY | {"method": "simplecil", "protocol.classes": 10}
IMAGES = 10 * (11 + 20)


def counted(out, settings, preset="demo"):
    """The results, and how many images this rank's backbone saw for them. Call it on a rank."""
    forward, counts = Pretrained.forward, []

    def counting(backbone, images):
        counts.append(len(images))
        return forward(backbone, images)

    with (
        patch.object(Pretrained, "forward", counting),
        patch("harness.experiment.probe.LossProbe.forward_flops", return_value=0),
        patch("harness.experiment.audit.Audit.check_saved", lambda *_: []),
    ):
        return without_pages(harness.run, preset, out, settings), sum(counts)


def test_ranks_share_the_work_and_other_orders_seeds_and_heads_reuse_it(tmp_path, feature_cache):
    settings = ALL_CLASSES | {"model.backbone": tiny_vit()}
    (first, on_one), (_, on_other) = on_ranks(2, counted, tmp_path / "first", settings)
    assert on_one + on_other == IMAGES and min(on_one, on_other) > IMAGES / 3

    def later():
        other, seen = counted(tmp_path / "order", settings | {"protocol.order": 5, "protocol.increment": 5, "seed": 1})
        assert (seen, other["last"]) == (0, first["last"]) and other["class_order"] != first["class_order"]
        assert counted(tmp_path / "head", settings | {"method": "ranpac", "method.features": 64})[1] == 0

        file = max(feature_cache.iterdir(), key=lambda path: path.stat().st_size)
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
        assert counted(tmp_path / "damaged", settings)[1] == 20
        assert counted(tmp_path / "uncached", settings | {"data.feature_cache_gb": 0})[1] == IMAGES

    on_ranks(1, later)
    assert_same_run(tmp_path / "damaged", tmp_path / "first")
    assert_same_run(tmp_path / "uncached", tmp_path / "first")


def test_other_weights_pixels_or_transforms_are_computed_anew(tmp_path):
    random = np.random.default_rng(0)

    def draw(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (28, 28, 3), dtype=np.uint8)).save(file)

    for place in ("train/a", "train/b", "val/a", "val/b"):
        draw(tmp_path / "data" / place / "0.bmp")
    settings = {"method": "simplecil", "model.backbone": tiny_vit(), "data.path": tmp_path / "data"}
    changes = [{}, {"augment.test_share": 0.5}, {"augment.mean": [0, 0, 0]}, {"train.precision": "bf16"}]
    changes.append({"model.backbone": save_model(tmp_path / "other", seed=1)})

    def runs():
        for number, change in enumerate(changes):
            assert counted(tmp_path / str(number), settings | change, "custom")[1] == 4, change
        draw(tmp_path / "data/val/b/0.bmp")
        assert counted(tmp_path / "edited", settings, "custom")[1] == 1

    on_ranks(1, runs)


def test_the_cache_drops_what_was_used_longest_ago(feature_cache):
    cache, rows = FeatureCache(most_bytes=1000), np.arange(100, dtype=np.float32).reshape(4, 25)
    for age, key in enumerate("abc"):
        cache.write(key, rows)
        os.utime(feature_cache / key, (age, age))
    assert np.array_equal(cache.read("a", 4), rows)
    cache.trim()
    assert sorted(file.name for file in feature_cache.iterdir()) == ["a", "c"]


def test_a_cache_that_cannot_be_written_is_one_warning(tmp_path, caplog):
    (tmp_path / "cache").touch()
    cache = FeatureCache(1000)
    for key in "ab":
        cache.write(key, np.ones((1, 2), np.float32))
    cache.trim()
    assert cache.read("a", 1) is None and len(caplog.records) == 1
