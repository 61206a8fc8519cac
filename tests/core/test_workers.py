"""The loaders' worker processes: real ones, with real signals and kills."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from sharding import open_dataset
from sharding.dataset import Crop, LoaderOptions, Needs
from sharding.errors import InputError, RunError
from sharding.loaders import workers
from sharding.packs.packing import Packing, pack
from sharding.plan import Draw, Plan
from tests.data.material import class_folders, file_of, needs_ffcv, put
from tests.gpu.support import on_gpus
from tests.support import TINY, assert_same_run, logged, on_ranks, run_tiny, wait_until

pytestmark = pytest.mark.skipif(not workers.AVAILABLE, reason="workers need Linux")
RANDOM = Crop("random", 32)
ENDLESS = Plan(np.arange(24), 0, 5, epochs=10**6, views=2)


@pytest.fixture(autouse=True)
def own_notes(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("notes")))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("folders"), train=11, val=3)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Noise, in which one wrong row or weight shows, as every kind of JPEG and as some other files."""
    root, turned = tmp_path_factory.mktemp("mixed"), Image.Exif()
    turned[0x0112] = 6
    kinds = [
        *(("RGB", "JPEG", {"subsampling": subsampling}) for subsampling in (0, 1, 2, 2)),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"restart_marker_rows": 1}),
        ("RGB", "JPEG", {"exif": turned}),
        ("RGB", "JPEG", {"comment": b"\xff\xc0\x00\x11\x08\x00\x09\x00\x09"}),  # a frame header, as in a thumbnail
        *((mode, "JPEG", {}) for mode in ("L", "CMYK")),
        *((mode, "PNG", {}) for mode in ("RGBA", "P")),
    ]
    for number, (mode, kind, options) in enumerate(kinds):
        noise = np.random.RandomState(number).randint(0, 256, (301 - 23 * number, 64 + 19 * number, 3), np.uint8)
        data = file_of(Image.fromarray(noise).convert(mode), kind, **options)
        for split in ("train", "val"):
            put(root / split / str(number // 6) / f"{number:02d}.jpg", data)
    return root


def below(pid=None):
    """The process that forks the workers, and the workers."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if "sharding.loaders.worker_main" in process.cmdline():
                found.append(process)
    return found


def have_ended(processes):
    with suppress(psutil.NoSuchProcess):
        return all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes)


def shared_memory(pid="self"):
    return [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "cil-loader" in line]


def pixels(loader, first_step=0, world_size=1):
    plan, found = Plan(np.arange(12), 3, 70, epochs=6, views=2), []
    draws = [plan.draw(step) for step in range(first_step, plan.steps)]
    for crop in (RANDOM, Crop("random", 75), Crop("centre", 20)):
        ranks = [loader.fetch("train", crop, [d.of_rank(r, world_size) for d in draws]) for r in range(world_size)]
        found.append([torch.cat(parts, 1) for parts in zip(*ranks, strict=True)])
    uneven = [Draw(np.arange(count) % 12) for count in (0, 131, 1)]
    return found, list(loader.fetch("test", Crop("squash", 16), uneven))


@pytest.mark.parametrize(
    ("kind", "reduced_jpeg"), [("folder", False), ("webdataset", True), pytest.param("ffcv", False, marks=needs_ffcv)]
)
def test_workers_give_a_threads_pixels_mend_a_lost_copy_and_name_a_damaged_image(
    kind, reduced_jpeg, mixed, tmp_path, monkeypatch, capfd
):
    path = tmp_path / "data"
    shutil.copytree(mixed, path) if kind == "folder" else pack(str(mixed), path, Packing(kind))
    dataset, options = open_dataset(str(path)), partial(LoaderOptions, reduced_jpeg=reduced_jpeg)
    with closing(dataset.loader(options(workers=0, processes_after=0))) as loader:
        trained, tested = pixels(loader)
        assert not below()

    with closing(dataset.loader(options(workers=17, processes_after=0, cache_dir=tmp_path))) as loader:
        loader.stage(Needs(np.arange(6), np.arange(6, 10), np.arange(12)))  # shards, an extract, and neither
        with monkeypatch.context() as patch:
            patch.setattr(loader, "stored", lambda *_: pytest.fail("the rank read an image itself"))
            torch.testing.assert_close(pixels(loader), (trained, tested), rtol=0, atol=0)
            resumed = [batches[4:] for batches in trained], tested
            torch.testing.assert_close(pixels(loader, 4, 3), resumed, rtol=0, atol=0)
        assert len(below()) == 1 + 17 and capfd.readouterr().err == ""
        assert ("libtorch" in Path(f"/proc/{below()[-1].pid}/maps").read_text()) == (kind != "ffcv")

        for copy in tmp_path.glob("*/entries/*"):
            copy.unlink()
        torch.testing.assert_close(pixels(loader, 4), resumed, rtol=0, atol=0)

        image = (mixed / "train/0/02.jpg").read_bytes()
        for file in filter(Path.is_file, tmp_path.rglob("*")):
            if image in (data := file.read_bytes()):
                file.write_bytes(data.replace(image, bytes(len(image))))
        with pytest.raises(InputError, match=r"02\.jpg is not an image|2 in .* checksum"):
            pixels(loader)
    assert not below()


def test_few_images_start_no_process_and_the_change_to_workers_changes_no_pixel(folders):
    dataset, descriptors = open_dataset(str(folders)), psutil.Process().num_fds()
    with closing(dataset.loader(LoaderOptions(workers=2))) as loader:
        expected = list(islice(loader.fetch("train", RANDOM, map(ENDLESS.draw, range(40))), 40))
        assert not below()
    with closing(dataset.loader(LoaderOptions(workers=2, processes_after=60))) as loader:
        with closing(loader.fetch("train", RANDOM, map(ENDLESS.draw, range(ENDLESS.steps)))) as batches:
            found = list(islice(batches, 40))
        assert len(below()) == 3
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not below() and psutil.Process().num_fds() <= descriptors


@pytest.mark.cuda
@pytest.mark.system
def test_workers_that_start_after_cuda_fill_pinned_batches(folders):
    def fetch(count):
        torch.ones(1, device="cuda")
        options = LoaderOptions(workers=count, pin_memory=True, processes_after=0)
        with closing(open_dataset(str(folders)).loader(options)) as loader:
            [batch] = loader.fetch("train", RANDOM, [ENDLESS.draw(0)])
            return batch.is_pinned(), len(below()), batch.cuda(non_blocking=True).cpu().numpy().tobytes()

    [(threads, processes)] = on_gpus(1, lambda: (fetch(0), fetch(1)))
    assert processes == (True, 2, threads[2])


def test_a_dead_worker_is_an_error_that_says_how_it_ended(folders):
    with closing(open_dataset(str(folders)).loader(LoaderOptions(workers=2, processes_after=0))) as loader:
        fetch = partial(loader.fetch, "train", RANDOM)
        batches = fetch(map(ENDLESS.draw, range(ENDLESS.steps)))
        next(batches)
        server, first, second = wait_until(lambda: len(found := below()) == 3 and found)
        first.kill()
        with pytest.raises(RunError, match=r"got signal 9 \(Killed\).*data.workers"):
            list(islice(batches, 1000))
        server.kill()
        second.kill()
        with pytest.raises(RunError, match="worker process"):
            list(fetch(map(ENDLESS.draw, range(9))))


def test_workers_that_cannot_start_are_an_error(folders, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    loader = open_dataset(str(folders)).loader(LoaderOptions(processes_after=0))
    with closing(loader), pytest.raises(RunError, match="worker process"):
        list(loader.fetch("train", RANDOM, [ENDLESS.draw(0)]))


SCRIPT = """
import signal, sys
import numpy as np
from sharding import open_dataset
from sharding.dataset import Crop, LoaderOptions
from sharding.plan import Draw

print("ran", flush=True)
for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
    signal.signal(getattr(signal, name), lambda *_: None)
loader = open_dataset(sys.argv[1]).loader(LoaderOptions(workers=2, processes_after=0))
for line in sys.stdin:
    batches = loader.fetch("train", Crop("centre", 24), [Draw(np.arange(9))] * 4)
    print(sum(len(batch[0]) for batch in batches), flush=True)
"""


def test_the_workers_of_a_script_without_a_guard_outlast_its_groups_signals_but_not_its_kill(folders, tmp_path):
    command = [sys.executable, put(tmp_path / "script.py", SCRIPT.encode()), folders]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1, "process_group": 0}
    with subprocess.Popen(
        command, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}, **options
    ) as script:
        try:
            assert script.stdout.readline() == "ran\n"
            for count in (1, 3):  # while they start, and when they are up
                script.stdin.write("fetch\n")
                family = wait_until(lambda count=count: len(found := below(script.pid)) >= count and found)
                for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
                    os.killpg(script.pid, number)
                assert script.stdout.readline() == "36\n"
            script.stdin.write("fetch\n")
            assert script.stdout.readline() == "36\n" and below(script.pid) == family
            for process in family:
                assert "/dev/shm" not in Path(f"/proc/{process.pid}/maps").read_text()
                assert "/memfd:" in shared_memory(process.pid)[0]
            family[-1].suspend()  # as one that is stuck on a disk, it will not see its socket close
        finally:
            script.kill()
    wait_until(lambda: have_ended(family), timeout=20)


def test_a_forked_daemon_starts_workers_of_its_own_and_leaves_its_parents_alone(folders):
    def parent():
        loader = open_dataset(str(folders)).loader(LoaderOptions(workers=1, processes_after=0))
        running = loader.fetch("train", RANDOM, map(ENDLESS.draw, range(50)))  # so there are threads too
        first = next(running)

        def daemon():
            with closing(loader):
                assert next(loader.fetch("train", RANDOM, [ENDLESS.draw(0)])).equal(first) and len(below()) == 2

        child = multiprocessing.get_context("fork").Process(target=daemon, daemon=True)
        child.start()
        child.join()
        with closing(loader):
            return child.exitcode, len(list(running))

    assert on_ranks(1, parent) == [(0, 49)]


def test_a_run_whose_every_process_is_signalled_saves_and_continues_to_the_same_bits(folders, tmp_path):
    settings = {
        **{"data.path": str(folders), "data.image_size": 32, "augment.crop": "random", "augment.test_crop": "squash"},
        **{"protocol.classes": 4, "protocol.order": "natural", "protocol.increment": 2, "protocol.memory": 8},
    }
    out = tmp_path / "stopped"

    def until_signalled():
        import harness
        from harness.training import distributed as control
        from harness.training import executor

        vote, signalled = control.Control._vote, []

        def signalling_vote(*args, **kwargs):
            if not signalled and (out / "metrics.jsonl").exists() and logged(out)[-1:] and logged(out)[-1]["task"]:
                signalled.extend([*below(), psutil.Process()])
                for process in signalled:
                    process.send_signal(signal.SIGUSR2)
                    process.terminate()
            return vote(*args, **kwargs)

        control.Control._vote, executor.LoaderOptions = signalling_vote, partial(LoaderOptions, processes_after=0)
        with pytest.raises(harness.Interrupted):
            harness.run("demo", out, TINY | settings | {"data.workers": 2})
        return len(signalled), below()

    assert on_ranks(1, until_signalled) == [(4, [])]
    assert run_tiny(out, settings)["restarts"] == 1
    run_tiny(tmp_path / "straight", settings | {"data.workers": 0})
    assert_same_run(out, tmp_path / "straight")
