"""Every loader serves exactly what the plan names, however the work is divided."""

import os
import platform
import shutil
import threading
from contextlib import closing
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from sharding import open_dataset
from sharding.augment import crops
from sharding.dataset import Crop, LoaderOptions
from sharding.errors import InputError
from sharding.files import images
from sharding.loaders.ffcv_cutter import FfcvCutter
from sharding.packs import beton
from sharding.plan import Draw, Plan
from tests.data.material import FORMATS, everything, file_of, needs_ffcv, put

KINDS = ["folder", *FORMATS]
RANDOM = Crop("random", 32)


@pytest.fixture(scope="session")
def maps(tmp_path_factory):
    """Images whose pixels tell where they came from: red is 2 × row, green 2 × column, and blue the id."""
    root = tmp_path_factory.mktemp("maps")
    for sample in range(11):
        rows, columns = np.indices((30 + 9 * sample, 120 - 7 * sample))
        for split, blue in (("train", sample), ("val", 100 + sample)):
            pixels = np.dstack([2 * rows, 2 * columns, np.full_like(rows, blue)]).astype(np.uint8)
            put(root / split / str(sample // 4) / f"{sample:02d}.png", file_of(Image.fromarray(pixels), "PNG"))
    return root


def through_ranks(loader, plan, world_size, first_step=0, crop=RANDOM):
    draws = [plan.draw(step) for step in range(first_step, plan.steps)]
    ranks = [loader.fetch("train", crop, [d.of_rank(rank, world_size) for d in draws]) for rank in range(world_size)]
    return [torch.cat(parts, 1) for parts in zip(*ranks, strict=True)]


@pytest.mark.parametrize("kind", KINDS)
def test_ids_labels_and_boxes_are_the_plans_at_any_worker_count_world_size_and_first_step(kind, maps, packed):
    dataset = open_dataset(str(packed(maps, kind)))
    assert dataset.labels["train"].tolist() == [0] * 4 + [1] * 4 + [2] * 3
    plan = Plan(np.array([0, 1, 2, 4, 5, 7, 8, 9, 10]), key=5, batch_size=4, epochs=2, views=2)
    with closing(dataset.loader(LoaderOptions(workers=1))) as loader:
        batches = through_ranks(loader, plan, 1)
    for step, batch in enumerate(batches):
        draw = plan.draw(step)
        assert batch.dtype == torch.uint8 and batch.shape == (2, len(draw.ids), 32, 32, 3)
        drawn = crops.view_chances(RANDOM, draw.keys, len(draw.ids))
        for row, (sample, chances) in enumerate(zip(draw.ids.tolist(), drawn, strict=True)):
            for view, chance in zip(batch[:, row].numpy().astype(float), chances, strict=True):
                top, bottom, left, right = crops.box(RANDOM, 30 + 9 * sample, 120 - 7 * sample, chance)
                assert (view[..., 2] == sample).all()
                for ramp, start, end in ((view[:, 0, 0] / 2, top, bottom), (view[0, :, 1] / 2, left, right)):
                    centres = start + (np.arange(32) + 0.5) * (end - start) / 32 - 0.5
                    assert np.abs(ramp - centres).max() < 1 and abs((ramp - centres).mean()) < 0.4
    with closing(dataset.loader(LoaderOptions(workers=3))) as loader:
        for world_size, first_step in ((2, 0), (3, 0), (5, 4)):
            again = through_ranks(loader, plan, world_size, first_step)
            assert all(a.equal(b) for a, b in zip(again, batches[first_step:], strict=True))
        for crop in (Crop("centre", 20), Crop("whole", 16), Crop("whole", 80)):
            views = list(loader.fetch("test", crop, [Draw(np.array(ids, int)) for ids in ([9, 2, 9], [], [2])]))
            assert [view[0, :, 5, 5, 2].tolist() for view in views] == [[109, 102, 109], [], [102]]


@pytest.mark.parametrize(("kind", "tolerance"), [("webdataset", 0), pytest.param("ffcv", 2.5, marks=needs_ffcv)])
def test_real_photographs_agree_with_the_folder_to_the_stated_tolerance(kind, tolerance, photos, packed):
    plan, views = Plan(np.arange(0, 160, 3), 1, 32, epochs=1, views=2), []
    for path in (photos, packed(photos, kind)):
        with closing(open_dataset(str(path)).loader(LoaderOptions())) as loader:
            views.append(torch.cat(through_ranks(loader, plan, 1, crop=Crop("random", 224)), 1).short())
    assert (views[0] - views[1]).abs().float().mean() <= tolerance


@pytest.mark.parametrize("kind", KINDS)
def test_batches_stay_the_callers_and_leaving_early_leaves_nothing_running(kind, tiny, packed):
    dataset, plan = open_dataset(str(packed(tiny, kind))), Plan(np.arange(24), 0, 5, epochs=10**6, views=2)
    before = set(threading.enumerate()), psutil.Process().children(recursive=True)
    steps = iter(range(plan.steps))
    with closing(dataset.loader(LoaderOptions(workers=3))) as loader:
        with closing(loader.fetch("train", RANDOM, map(plan.draw, steps))) as batches:
            first = next(batches)
            copy = first.clone()
            assert not any(batch.equal(copy) for batch in islice(batches, 12))
        assert first.equal(copy) and 13 < next(steps) < 20
        assert (set(threading.enumerate()), psutil.Process().children(recursive=True)) == before


def test_an_image_is_decoded_once_for_all_its_views_and_a_small_whole_one_once_for_ever(tiny, monkeypatch):
    decoded, decode = [], images.decode_plain
    monkeypatch.setattr(images, "decode_plain", lambda data, *rest: decoded.append(data) or decode(data, *rest))
    with closing(open_dataset(str(tiny)).loader(LoaderOptions())) as loader:
        through_ranks(loader, Plan(np.arange(24), 0, 8, epochs=1, views=3), 1)
        assert len(decoded) == 24
        through_ranks(loader, Plan(np.arange(24), 0, 8, epochs=3, views=2), 1, crop=Crop("whole", 32))
        assert len(decoded) == 48


@pytest.mark.parametrize("kind", FORMATS)
def test_a_damaged_pack_is_refused_by_name(kind, tiny, packed, tmp_path):
    folder = shutil.copytree(packed(tiny, kind), tmp_path / "pack")
    file = folder / ("images.beton" if kind == "ffcv" else "train-000001.tar")
    data = bytearray(file.read_bytes())
    data[data.index((tiny / "train/n01443537/n01443537_002.JPEG").read_bytes()) + 700] ^= 1
    file.write_bytes(data)
    with pytest.raises(InputError, match=f"8 in .*{file.name} .*checksum"):
        everything(open_dataset(str(folder)), workers=2)
    os.truncate(file, len(data) // 2)
    with pytest.raises(InputError, match=f"{file.name} is truncated"):
        open_dataset(str(folder)).check("train", np.arange(24))


@needs_ffcv
def test_ffcv_keeps_torchs_threads_and_refuses_what_would_abort_it(tiny, packed, tmp_path):
    folder, threads = shutil.copytree(packed(tiny, "ffcv"), tmp_path / "pack"), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        everything(open_dataset(str(folder)))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)
    view, picture = np.empty((8, 8, 3), np.uint8), np.zeros((40, 56, 3), np.uint8)
    with pytest.raises(ValueError, match="outside its image"):
        FfcvCutter(library=beton.adapter().LIBRARY).resample(view, picture, (0, 41, 0, 10))
    file = folder / beton.FILE
    data = bytearray(file.read_bytes())
    data[data.index(beton.adapter().ffcv.reader.Reader(str(file)).metadata[:1].tobytes()[2:6]) + 1] ^= (
        1  # the first image's width
    )
    file.write_bytes(data)
    with pytest.raises(InputError, match="damaged header"):
        everything(open_dataset(str(folder)))


@needs_ffcv
def test_our_area_resampling_is_used_only_while_it_gives_ffcvs_bits(monkeypatch):
    ours, theirs = (FfcvCutter(library=beton.adapter().LIBRARY) for _ in range(2))
    ours.prepare()
    assert ours.shrink or platform.machine() != "x86_64"
    random = np.random.RandomState(1)
    noise = random.randint(0, 256, (620, 640, 3), np.uint8)
    sides = [(size, *random.randint(size - 2, min(600, 9 * size), 2)) for size in (3, 7, 32, 224) * 80]
    for size, rows, columns in [*sides, (224, 224, 225), (224, 448, 448), (224, 448, 300), (32, 96, 32)]:
        views, top, left = np.zeros((2, size, size, 3), np.uint8), *random.randint(0, 21, 2)
        for cutter, view in zip((ours, theirs), views, strict=True):
            cutter.resample(view, noise, tuple(map(int, (top, top + rows, left, left + columns))))
        assert np.array_equal(*views), (size, rows, columns)
    monkeypatch.setattr("sharding.loaders.area_resize.shrink", lambda view, *_: view.fill(0))
    ours.prepare()
    assert ours.shrink is None


@pytest.mark.parametrize("kind", KINDS)
def test_reduced_jpegs_keep_to_the_stated_tolerance_and_a_view_does_not_depend_on_the_others(kind, photos, packed):
    def views(crop, draw, reduced_jpeg=True):
        with closing(dataset.loader(LoaderOptions(reduced_jpeg=reduced_jpeg))) as loader:
            return next(loader.fetch("train", crop, [draw])).float()

    dataset, draw = open_dataset(str(packed(photos, kind))), Plan(np.arange(0, 160, 5), 1, 32, 1, views=2).draw(0)
    for crop in (Crop("centre", 32), Crop("centre", 112), RANDOM):
        assert 0 < (views(crop, draw) - views(crop, draw, False)).abs().mean() <= (7 if kind == "ffcv" else 5)
    assert views(RANDOM, draw)[1:].equal(views(RANDOM, Draw(draw.ids, draw.keys[1:])))
    assert views(Crop("random", 224), draw).equal(views(Crop("random", 224), draw, False))  # none is large enough


@pytest.mark.parametrize(
    ("crop", "height", "width", "factor"),
    [
        (Crop("random", 224), 375, 500, 1),
        (Crop("random", 224), 3000, 4000, 2),
        (Crop("random", 224, (0.5, 1)), 3000, 4000, 8),
        (Crop("random", 224), 400, 60_000, 1),
        (Crop("centre", 224), 510, 900, 1),
        (Crop("centre", 224), 512, 900, 2),
        (Crop("whole", 32), 375, 500, 8),
    ],
)
def test_a_jpeg_is_reduced_only_while_every_box_keeps_the_views_size(crop, height, width, factor):
    assert crops.reduction(crop, height, width) == factor
