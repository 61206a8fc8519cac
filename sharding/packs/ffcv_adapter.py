"""All that touches FFCV. Import it through `sharding.packs.beton.adapter`.

FFCV's own threads and processes hang their caller when they fail, and outlive it when it stops early. So its writer
runs here on the caller's threads, where an error is an exception, and our own workers call its native decoder.
"""

import zlib
from collections.abc import Callable, Generator
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any

import ffcv
import numpy as np
from ffcv.fields import IntField, RGBImageField
from ffcv.fields.rgb_image import IMAGE_MODES, RandomResizedCropRGBImageDecoder
from ffcv.memory_allocator import MemoryAllocator
from ffcv.pipeline import PipelineSpec
from ffcv.writer import MIN_PAGE_SIZE, DatasetWriter, handle_sample

from sharding.dataset import Split
from sharding.files import images
from sharding.packs.conversion import Conversion
from sharding.sources.betons import tables_checksum
from sharding.sources.source import SPLITS
from sharding.sources.tar_index import RECORD, Records

IMAGES_READ_AHEAD = 256
LIBRARY = ffcv._libffcv.__file__


def stock_views(path: Path, samples: int, batch: int, size: int, views: int) -> Generator[int, None, None]:
    """For benchmarks: epochs of FFCV's own random crops, a pipeline for each view. Yields each epoch's image count."""
    # FFCV allocates its buffers for each epoch, which would count against it in a short one.
    indices = np.arange(max(samples, 32 * batch)) % samples
    names = ["image", *(f"view{view}" for view in range(1, views))]
    crops = {name: PipelineSpec("image", RandomResizedCropRGBImageDecoder((size, size))) for name in names}
    options = {"order": ffcv.loader.OrderOption.RANDOM, "indices": indices, "drop_last": False, "os_cache": True}
    loader = ffcv.Loader(
        str(path), batch, num_workers=1, batches_ahead=1, pipelines={"label": None, **crops}, **options
    )
    while True:
        yield sum(len(outputs[views - 1]) for outputs in loader)


def write(
    samples: Conversion, path: Path, pool: Executor, advance: Callable[[int], None]
) -> tuple[dict[Split, Records], str]:
    """Write a .beton that stock FFCV reads. Plain JPEGs go in as they are, and all other images as raw pixels."""
    records = {split: np.zeros(len(samples.labels[split]), RECORD) for split in SPLITS}
    for split, facts in samples.facts.items():
        raw_size = 3 * facts["height"].astype(np.int64) * facts["width"]
        records[split]["label"], records[split]["plain"] = samples.labels[split], facts["plain"]
        records[split]["size"] = np.where(facts["plain"], facts["size"], raw_size)
    largest = max(int(rows["size"].max(initial=0)) for rows in records.values())

    field = RGBImageField()
    field.encode = _store  # a subclass would be a custom field, unreadable without our code
    page_size = max(MIN_PAGE_SIZE, 1 << largest.bit_length())
    writer = DatasetWriter(str(path), {"image": field, "label": IntField()}, page_size, num_workers=1)
    writer.num_samples = sum(map(len, records.values()))
    writer.prepare()
    try:
        table, row = np.zeros(writer.num_samples, writer.metadata_type), 0
        allocator = MemoryAllocator(str(path), writer.data_region_start, page_size)
        with allocator:
            for split, rows in records.items():
                for first in range(0, len(rows), IMAGES_READ_AHEAD):
                    ids = range(first, min(first + IMAGES_READ_AHEAD, len(rows)))
                    for sample, data in zip(ids, pool.map(partial(_payload, samples, split), ids), strict=True):
                        values = (data, samples.facts[split][sample]), rows["label"][sample]
                        handle_sample(values, row, table.dtype.names, table, allocator, writer.fields)
                        rows["offset"][sample], rows["crc"][sample] = allocator.allocations[-1][1], zlib.crc32(data)
                        row += 1
                    advance(len(ids))
        writer.metadata_sm.buf[: table.nbytes] = table.tobytes()
        writer.finalize(allocator.allocations)
    finally:
        writer.metadata_sm.close()
        writer.metadata_sm.unlink()
    return records, tables_checksum(path)


def _payload(samples: Conversion, split: Split, sample: int) -> bytes:
    data = samples.read(split, sample)
    if samples.facts[split]["plain"][sample]:
        return data
    return images.decode(data, f"{split} image {sample}", None, samples.source.drops_alpha).tobytes()


def _store(destination: Any, image: tuple[bytes, Any], malloc: Callable[[int], tuple[int, Any]]) -> None:
    data, facts = image
    destination["mode"] = IMAGE_MODES["jpg" if facts["plain"] else "raw"]
    destination["height"], destination["width"] = facts["height"], facts["width"]
    destination["data_ptr"], storage = malloc(len(data))
    storage[:] = np.frombuffer(data, np.uint8)
