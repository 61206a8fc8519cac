"""What a large catalogue costs a rank: the time and memory to its first batch, and the time to plan an epoch.

    python benchmarks/catalogue.py [--samples N ...] [--formats webdataset ffcv folder list csv]

The catalogues are synthetic, with 1,000 classes and 50,000 test images. Their tables have the full size, but all
rows lead to one small JPEG. Each is measured in a fresh process, after PyTorch has been imported.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

from sharding import open_dataset
from sharding.dataset import Crop, LoaderOptions, Needs
from sharding.files import images
from sharding.packs import beton
from sharding.packs.manifest import VERSION, Entry, Manifest, write_index
from sharding.plan import Plan
from sharding.sources.betons import tables_checksum
from sharding.sources.tar_index import RECORD

CLASSES, TEST_IMAGES, BATCH = 1000, 50_000, 256
JPEG = images.encode(np.full((32, 32, 3), 128, np.uint8), quality=90)
NAMES = [f"n{label:08d}" for label in range(CLASSES)]


def make_folders(folder: Path, samples: int) -> None:
    for split, count in (("train", samples), ("val", TEST_IMAGES)):
        for name in NAMES:
            first = folder / split / name / f"{name}_0.JPEG"
            first.parent.mkdir(parents=True)
            first.write_bytes(JPEG)
            for number in range(1, count // CLASSES):
                os.link(first, f"{first.parent}/{name}_{number}.JPEG")


def make_lists(folder: Path, samples: int, kind: str) -> None:
    """`path label` lines for each split, or one CSV with a split column. Every row has a path of its own.

    The classes' folders are links to one, so that millions of paths lead to files that are quick to make.
    """
    (files := folder / "files").mkdir()
    for number in range(-(-samples // CLASSES) + TEST_IMAGES // CLASSES):
        (files / f"ILSVRC2012_{number:08d}.JPEG").write_bytes(JPEG)
    for split, count, first in (("val", TEST_IMAGES, 0), ("train", samples, TEST_IMAGES // CLASSES)):
        (folder / "images" / split).mkdir(parents=True)
        for name in NAMES:
            (folder / "images" / split / name).symlink_to(files)
        with (folder / ("labels.csv" if kind == "csv" else f"{split}.txt")).open("a") as file:
            if kind == "csv" and not file.tell():
                file.write("path,label,split\n")
            for row in range(count):
                number, label = divmod(row, CLASSES)
                path = f"images/{split}/{NAMES[label]}/ILSVRC2012_{first + number:08d}.JPEG"
                file.write(f"{path},{NAMES[label]},{split}\n" if kind == "csv" else f"{path} {label}\n")


def make_pack(folder: Path, samples: int, kind: str) -> None:
    records = {"train": np.zeros(samples, RECORD), "test": np.zeros(TEST_IMAGES, RECORD)}
    for rows in records.values():
        rows["label"] = np.arange(len(rows)) * CLASSES // len(rows)
        rows["size"], rows["crc"], rows["plain"] = len(JPEG), zlib.crc32(JPEG), True
    table_checksum = None
    if kind == "ffcv":
        paths = [folder / beton.FILE]
        offset, table_checksum = _write_beton(paths[0], samples + TEST_IMAGES)
        records["train"]["offset"] = records["test"]["offset"] = offset
    else:
        paths = [folder / f"shard-{number:06d}.tar" for number in range(2 * CLASSES)]
        for path in paths:
            path.write_bytes(JPEG)
        records["train"]["shard"], records["test"]["shard"] = (
            records["train"]["label"],
            records["test"]["label"] + CLASSES,
        )
    counts, files = {split: len(rows) for split, rows in records.items()}, [Entry.of(path) for path in paths]
    index = write_index(folder, records, {split: np.zeros(count, np.uint64) for split, count in counts.items()})
    Manifest(VERSION, kind, "synthetic", None, None, counts, [], NAMES, index, files, table_checksum).write(folder)


def _write_beton(path: Path, rows: int) -> tuple[int, str]:
    from ffcv.types import ALLOC_TABLE_TYPE

    adapter = beton.adapter()
    writer = adapter.DatasetWriter(str(path), {"image": adapter.RGBImageField(), "label": adapter.IntField()})
    writer.num_samples = rows
    writer.prepare()
    offset, table = writer.data_region_start, np.zeros(rows, writer.metadata_type)
    table["f0"] = adapter.IMAGE_MODES["jpg"], 32, 32, offset
    allocations = np.zeros(rows, ALLOC_TABLE_TYPE)
    allocations["sample_id"], allocations["ptr"], allocations["size"] = np.arange(rows), offset, len(JPEG)
    writer.header["alloc_table_ptr"] = offset + len(JPEG)
    with path.open("r+b") as file:
        file.write(writer.header.tobytes())
        file.seek(writer.metadata_start)
        file.writelines([table.tobytes(), JPEG, allocations.tobytes()])
    writer.metadata_sm.close()
    writer.metadata_sm.unlink()
    return offset, tables_checksum(path)


def start_up(path: str) -> dict[str, float]:
    """What a rank does before its first step, with the whole catalogue as one task."""
    before, start, cpu_start = psutil.Process().memory_info().rss, time.perf_counter(), time.process_time()
    dataset = open_dataset(path)
    opening = {"open_cpu_seconds": round(time.process_time() - cpu_start, 2), "open_peak_mb": _peak_mb(before)}
    ids, test_ids = (np.arange(len(labels)) for labels in dataset.labels.values())
    if dataset.details["format"] not in ("folder", "list"):  # there, the first check decodes every file
        dataset.check("train", ids)
        dataset.check("test", test_ids)
    with closing(dataset.loader(LoaderOptions())) as loader:
        loader.stage(Needs(ids, ids[:0], test_ids))
        plan = Plan(ids, 0, BATCH, epochs=2, views=2)
        list(loader.fetch("train", Crop("random", 224), [plan.draw(0).of_rank(0, 8)]))
        ready = time.perf_counter()
        for step in range(plan.steps_per_epoch, plan.steps):
            plan.draw(step)
        planned = time.perf_counter()
    return opening | {
        "start_up_seconds": round(ready - start, 2),
        "epoch_plan_seconds": round(planned - ready, 2),
        "peak_mb_over_imports": _peak_mb(before),
        "imports_mb": round(before / 1e6),
    }


def _peak_mb(before: int) -> int:
    """Unlike ru_maxrss, this peak does not start from the parent's."""
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return round((peak - before) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, nargs="+", default=[1_281_167, 12_811_670])
    parser.add_argument(
        "--formats", nargs="+", choices=["webdataset", "ffcv", "folder", "list", "csv"], default=["webdataset", "ffcv"]
    )
    parser.add_argument("--measure", metavar="PATH", help="measure this dataset instead, in this process")
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(start_up(arguments.measure)))
        return
    rows = []
    for kind in arguments.formats:
        for samples in arguments.samples:
            with tempfile.TemporaryDirectory(prefix="cil-catalogue") as folder:
                if kind == "folder":
                    make_folders(Path(folder), samples)
                elif kind in ("list", "csv"):
                    make_lists(Path(folder), samples, kind)
                else:
                    make_pack(Path(folder), samples, kind)
                figures = subprocess.check_output([sys.executable, __file__, "--measure", folder])
            rows.append({"dataset": kind, "samples": samples, **json.loads(figures)})
    print(json.dumps({"format": 1, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
