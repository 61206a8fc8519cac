"""The view bank: the frozen extractors' features of every (image, fixed view), computed once and then looked up."""

import os
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from harness.errors import RunError
from harness.training.distributed import Control
from harness.training.fast_paths import PLAIN, Effects, Paths
from harness.training.feed import Feed
from harness.training.frozen import Extract
from sharding.collectives import gather, gather_objects
from sharding.device import to_device
from sharding.errors import InputError
from sharding.plan import Draw, Plan

CHUNK_VIEWS = 256
BYTES_PER_VALUE = 2


def bank_folder(configured: str | None) -> Path:
    return Path(os.path.expandvars(configured or tempfile.gettempdir())).expanduser()


def check_room(folder: Path, size: int) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(folder).free
    except OSError as error:
        raise InputError(f"Cannot use {folder} for the view bank: {error.strerror}. Set engine.bank_dir.") from None
    if size > free:
        raise InputError(
            f"The view bank will need {size / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free. "
            "Set engine.bank_dir to a larger node-local disk, or lower method.view_bank or train.classifier_views."
        )


class ViewBank:
    """float16 [images, fixed views, features] in a file that a node's ranks map together.

    The file is unlinked as soon as they have it open, so nothing is left behind however the run ends.
    """

    def __init__(self, plan: Plan, width: int, folder: Path, control: Control) -> None:
        self.plan, self.control, self.runtime = plan, control, control.runtime
        self.ids = np.unique(plan.ids)
        self.writes = self.runtime.local_rank == 0
        shape, path = (len(self.ids), plan.fixed_views, width), ""
        try:
            if self.writes:
                descriptor, path = tempfile.mkstemp(prefix="cil-bank-", dir=folder)
                os.close(descriptor)
            paths = gather_objects(path, self.runtime.host_group)
            file = Path(paths[self.runtime.rank - self.runtime.local_rank]).open("r+b")  # noqa: SIM115
            gather_objects(None, self.runtime.host_group)
        finally:
            if path:
                Path(path).unlink()
        with file:
            with control.together():
                if self.writes:
                    self._reserve(file.fileno(), int(np.prod(shape)) * BYTES_PER_VALUE, folder)
            self.features = np.memmap(file, np.float16, "r+", shape=shape)
        self.table = torch.from_numpy(self.features).flatten(0, 1)

    @staticmethod
    def _reserve(descriptor: int, size: int, folder: Path) -> None:
        """Claim the disk space now, because a mapped write to a full disk kills the process."""
        try:
            os.ftruncate(descriptor, size)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            raise RunError(f"No room for the view bank in {folder}: {error.strerror}. Set engine.bank_dir.") from None

    def fill(self, feed: Feed, extract: Extract, randaugment: bool) -> None:
        """Compute all the features. The ranks take turns at chunks that depend only on the plan, and so do the bits."""
        _, views, width = self.features.shape
        rank, world_size = self.runtime.rank, self.runtime.world_size
        images = max(1, CHUNK_VIEWS // views)
        starts = range(0, len(self.ids), images * world_size)

        self._check_fast_paths(extract, images * views, feed.config.data.image_size)

        def chunk(start: int, owner: int) -> np.ndarray:
            return self.ids[start + owner * images :][:images]

        slots = np.arange(views)[:, None]
        own = (chunk(start, rank) for start in starts)
        draws = (self.plan.fixed_draw(ids, slots.repeat(len(ids), axis=1)) for ids in own)
        with closing(feed.images("train", draws, True, randaugment)) as fetched:
            for start, (draw, batch) in zip(starts, fetched, strict=True):
                paths = self.runtime.piecewise_paths if len(draw.ids) == images else PLAIN
                features = extract(batch, paths).view(views, len(draw.ids), width).transpose(0, 1)
                counts = [len(chunk(start, owner)) for owner in range(world_size)]
                gathered = gather(features.clamp(-65504, 65504).half(), counts)
                if self.writes:
                    self.features[start : start + len(gathered)] = gathered.cpu().numpy()
                self.control.after_step()
        gather_objects(None, self.runtime.host_group)  # no rank reads until its node's writer is done

    def _check_fast_paths(self, extract: Extract, rows: int, size: int) -> None:
        def effects(images: Tensor, paths: Paths) -> Effects:
            return {"features": {"a chunk": extract(images, paths)}}

        if paths := self.runtime.piecewise_paths:
            noise = torch.randn(2, rows, size, size, 3, generator=torch.Generator().manual_seed(0))
            first, second = noise.to(self.runtime.device).permute(0, 1, 4, 2, 3)
            self.runtime.fast_paths.check(paths, effects, first, second, communicates=False)

    def move_to_gpu_if_it_fits(self) -> None:
        """It may take half of the memory that training leaves. Call it after a step, when that is known."""
        device = self.runtime.device
        if device.type == "cuda":
            given_back = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
            if 2 * self.table.nbytes <= torch.cuda.mem_get_info(device)[0] - given_back:
                self.table = self.table.to(device)

    def lookup(self, draw: Draw) -> Tensor:
        """[views * n, features]: on the GPU if the bank is there, or else copied once, to where a GPU can fetch it."""
        assert draw.slots is not None
        places = np.searchsorted(self.ids, draw.ids) * self.plan.fixed_views + draw.slots
        rows, table = to_device(places.ravel(), self.table.device), self.table
        if table.is_cuda:
            return table.index_select(0, rows)
        found = torch.empty(len(rows), table.shape[1], dtype=table.dtype, pin_memory=self.runtime.device.type == "cuda")
        return torch.index_select(table, 0, rows, out=found)
