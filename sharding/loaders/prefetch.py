"""The loop that all loaders share: the next few batches are filled while the caller trains on this one."""

import os
from abc import abstractmethod
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sharding.augment import crops
from sharding.dataset import Crop, Loader, LoaderOptions, Split, ValueRange
from sharding.files.images import Pixels, Stored
from sharding.files.places import Place
from sharding.loaders import workers
from sharding.loaders.cutter import Cutter
from sharding.loaders.threads import thread_pool
from sharding.plan import Draw, Ids
from sharding.randomness import Keys

DRAWS_AHEAD = 2
THREAD_ROWS, WORKER_ROWS = 64, 128  # the most in one job
# Small images that are used whole, as CIFAR's are, cost more to decode than to keep.
KEPT_SIDE, KEPT_BYTES = 64, 2 * 10**9
Labels = dict[Split, NDArray[np.int32]]


class PrefetchingLoader(Loader):
    """Each job has a thread. It decodes the first images itself, and later hands them to a worker process and waits."""

    def __init__(self, labels: Labels, options: LoaderOptions, cutter: Cutter) -> None:
        self.counts = {split: len(own) for split, own in labels.items()}
        self.options, self.cutter = options, cutter
        self._kept: dict[tuple[Split, int], tuple[Pixels, NDArray[np.bool_]]] = {}
        self._workers: workers.Workers | None = None
        self._asked = 0  # images that workers could have decoded

    @abstractmethod
    def stored(self, split: Split, sample: int) -> Stored:
        """The image, or an error that names it. It is also asked for what a worker failed to read. Thread-safe."""

    @abstractmethod
    def name(self, split: Split, sample: int) -> str: ...

    @abstractmethod
    def places(self, split: Split, ids: Ids) -> list[Place] | None:
        """Where workers find the images. None if only this process can read them. Thread-safe."""

    def fetch(self, split: Split, crop: Crop, draws: Iterable[Draw]) -> Generator[Tensor, None, None]:
        if crop.kind == "whole" and crop.size <= KEPT_SIDE and self.counts[split] * crop.size**2 * 3 <= KEPT_BYTES:
            return self._fetch_kept(split, crop, draws)
        return self._fetch_ahead(split, crop, draws)

    def close(self) -> None:
        self._kept.clear()
        if self._workers:
            self._workers.close()
            self._workers = None

    def _allocate(self, crop: Crop, draw: Draw) -> Tensor:
        shape = crops.view_count(crop, draw), len(draw.ids), crop.size, crop.size, 3
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self.options.pin_memory)

    def _fetch_kept(self, split: Split, crop: Crop, draws: Iterable[Draw]) -> Generator[Tensor, None, None]:
        if (split, crop.size) not in self._kept:
            count = self.counts[split]  # only the pages that get written take memory
            self._kept[split, crop.size] = np.empty((count, crop.size, crop.size, 3), np.uint8), np.zeros(count, bool)
        images, known = self._kept[split, crop.size]
        for draw in draws:
            missing = draw.ids[~known[draw.ids]]
            if len(missing):
                fresh = np.empty((1, len(missing), *images.shape[1:]), np.uint8)
                self._fill(fresh, split, crop, missing, None)
                images[missing], known[missing] = fresh[0], True
            batch = self._allocate(crop, draw)
            batch.numpy()[0] = images[draw.ids]
            yield batch

    def _fetch_ahead(self, split: Split, crop: Crop, draws: Iterable[Draw]) -> Generator[Tensor, None, None]:
        threads = max(1, self.options.workers)
        shareable = workers.AVAILABLE and self.options.workers > 0 and self.counts[split] > 0
        shareable = shareable and self.places(split, np.zeros(1, np.int64)) is not None
        pending: deque[tuple[Tensor, list[Future[None]]]] = deque()

        def finish_oldest() -> Tensor:
            batch, jobs = pending.popleft()
            for job in jobs:
                job.result()
            return batch

        with thread_pool("loader", threads) as pool:
            for draw in draws:
                batch, count = self._allocate(crop, draw), len(draw.ids)
                views, fitting = batch.numpy(), workers.SLOT_BYTES // (len(batch) * crop.size**2 * 3)
                processes = self._processes(count) if shareable and fitting else None
                # A job costs this process the same at any length. So workers get long jobs, from more draws at once.
                most_rows = min(WORKER_ROWS, fitting) if processes else min(THREAD_ROWS, -(-count // threads) or 1)
                parts = max(1, -(-count // most_rows))
                ahead = DRAWS_AHEAD + ((threads - 1) // parts if processes else 0)
                jobs = []
                for part in range(min(parts, count)):
                    rows = slice(count * part // parts, count * (part + 1) // parts)
                    keys = None if draw.keys is None else draw.keys[:, rows]
                    jobs.append(pool.submit(self._fill, views[:, rows], split, crop, draw.ids[rows], keys, processes))
                pending.append((batch, jobs))
                if len(pending) > ahead:
                    yield finish_oldest()
            while pending:
                yield finish_oldest()

    def _processes(self, count: int) -> workers.Workers | None:
        """The workers, if the next `count` images are theirs. They start half-way, to be up by the time they begin."""
        before, self._asked = self._asked, self._asked + count
        if 2 * before < self.options.processes_after:
            return None
        if self._workers is None or self._workers.owner != os.getpid():
            self._workers = workers.Workers(self.options.workers, self.cutter)
        return self._workers if before >= self.options.processes_after else None

    def _fill(
        self,
        views: Pixels,
        split: Split,
        crop: Crop,
        ids: Ids,
        keys: Keys | None,
        processes: workers.Workers | None = None,
    ) -> None:
        """Cut the views [views, n, size, size, 3] of the images `ids`."""
        rows: Iterable[int] = range(len(ids))
        if processes and (places := self.places(split, ids)):
            rows = processes.fill(views, crop, keys, places)
        if rows:
            chances, samples = crops.view_chances(crop, keys, len(ids)), ids.tolist()
            for row in rows:
                data, name = self.stored(split, samples[row]), self.name(split, samples[row])
                self.cutter.cut(views[:, row], data, name, crop, chances[row])


class Readable(Protocol):
    labels: Labels
    value_range: ValueRange | None
    drops_alpha: bool

    def stored(self, split: Split, sample: int) -> Stored: ...

    def name(self, split: Split, sample: int) -> str: ...

    def places(self, split: Split, ids: Ids) -> list[Place] | None: ...


class SourceLoader(PrefetchingLoader):
    """Reads a dataset's images where they lie."""

    def __init__(self, source: Readable, options: LoaderOptions) -> None:
        super().__init__(source.labels, options, Cutter(source.value_range, options.reduced_jpeg, source.drops_alpha))
        self._source = source

    def stored(self, split: Split, sample: int) -> Stored:
        return self._source.stored(split, sample)

    def name(self, split: Split, sample: int) -> str:
        return self._source.name(split, sample)

    def places(self, split: Split, ids: Ids) -> list[Place] | None:
        return self._source.places(split, ids)
