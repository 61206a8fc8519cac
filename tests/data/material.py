"""Small datasets in the forms that users have them, and a loopback server for them."""

import importlib.util
import io
import json
import re
import tarfile
import threading
import zlib
from collections import Counter
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from sharding.dataset import Crop, LoaderOptions
from sharding.packs.manifest import Entry
from sharding.plan import Draw

needs_ffcv = pytest.mark.skipif(importlib.util.find_spec("ffcv") is None, reason="FFCV is not installed")
FORMATS = ["webdataset", pytest.param("ffcv", marks=needs_ffcv)]
WNIDS = ["n01440764", "n01443537", "n01484850", "n01491361"]


def picture(seed, height=40, width=48):
    """Smooth, and unlike that of any other seed."""
    coarse = np.random.RandomState(seed).randint(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def file_of(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def class_folders(root, train=6, val=2, classes=WNIDS):
    for label, wnid in enumerate(classes):
        for number in range(train + val):
            data = file_of(picture(1000 * label + number, 40 + number % 9, 56 - 3 * (label % 4)), quality=95)
            if number < train:
                put(root / "train" / wnid / f"{wnid}_{number:03d}.JPEG", data)
            else:
                serial = (number - train) * len(classes) + len(classes) - label
                put(root / "val" / wnid / f"ILSVRC2012_val_{serial:08d}.JPEG", data)
    return root


def tar_of(members, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return file.getvalue()


def everything(dataset, split="train", crop=Crop("squash", 24), **options):  # noqa: B008 - a frozen value
    """All of a split through its loader, [n, size, size, 3]."""
    with closing(dataset.loader(LoaderOptions(**options))) as loader:
        return torch.cat(list(loader.fetch(split, crop, [Draw(np.arange(len(dataset.labels[split])))])), 1)[0]


def assert_same_dataset(found, expected):
    for split in ("train", "test"):
        assert found.labels[split].tolist() == expected.labels[split].tolist()
        found.check(split, np.arange(len(found.labels[split])))
        assert torch.equal(everything(found, split), everything(expected, split))


def as_a_release_packed_it(folder):
    with np.load(folder / "index.npz") as index:
        records = {split: index[split] for split in ("train", "test")}
    np.savez(folder / "index.npz", **records)
    manifest = json.loads((folder / "manifest.json").read_text()) | {"index": vars(Entry.of(folder / "index.npz"))}
    (folder / "manifest.json").write_text(
        json.dumps({k: v for k, v in manifest.items() if k not in ("source_content", "transparent")}),
    )


class Server(ThreadingHTTPServer):
    """Serves a folder on loopback, counts the bytes it sends, and breaks the next responses that `drops` names."""

    def __init__(self, folder: Path, ranges=True, etags=False):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.ranges, self.url = folder, ranges, f"http://127.0.0.1:{self.server_port}"
        self.etags = etags
        self.sent, self.requests, self.drops = Counter(), Counter(), Counter()
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,))
        self._thread.start()

    def close(self):
        self.shutdown()
        self._thread.join()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if not self.server.etags:
            return self.send_error(501)
        self.send_response(200)
        content = (self.server.folder / self.path.lstrip("/")).read_bytes()
        self.send_header("ETag", f'"{zlib.crc32(content)}"')
        self.end_headers()

    def do_GET(self):
        server, name = self.server, self.path.lstrip("/")
        if not (server.folder / name).is_file():
            return self.send_error(404)
        data = (server.folder / name).read_bytes()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "") if server.ranges else None
        data = data[int(span[1]) : int(span[2]) + 1] if span else data
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if server.drops[name] > 0:
            server.drops[name] -= 1
            data = data[: len(data) // 2]
        server.sent[name] += len(data)
        server.requests[name] += 1
        self.wfile.write(data)

    def log_message(self, *_):
        pass
