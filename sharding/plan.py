"""The batch plan: the samples and augmentation keys of each global batch, as a pure function of its step."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sharding.randomness import Keys, derive, make_key, shuffled, uniform

Ids = NDArray[np.int64]


def row_counts(rows: int, world_size: int) -> list[int]:
    """How many rows of a global batch each rank holds. Ranks hold consecutive runs, which may be empty."""
    return [rows // world_size + (rank < rows % world_size) for rank in range(world_size)]


def rank_rows(rows: int, rank: int, world_size: int) -> slice:
    counts = row_counts(rows, world_size)
    start = sum(counts[:rank])
    return slice(start, start + counts[rank])


@dataclass(frozen=True)
class Draw:
    """Some images and how to augment them."""

    ids: Ids  # [n]
    keys: Keys | None = None  # [views, n], one key a view; None asks for the test transform
    slots: Ids | None = None  # [views, n], which of an image's fixed views each one is

    def of_rank(self, rank: int, world_size: int) -> "Draw":
        rows = rank_rows(len(self.ids), rank, world_size)
        keys, slots = self.keys, self.slots
        return Draw(self.ids[rows], None if keys is None else keys[:, rows], None if slots is None else slots[:, rows])


class Plan:
    """The global batches of one stage.

    With `fixed_views`, each image has that many augmentations, and its views in a batch are distinct ones of them.
    With `repeats`, an epoch holds each of its images that many times in a row, and so sees fewer images.
    """

    def __init__(
        self,
        ids: Ids,
        key: int,
        batch_size: int,
        epochs: int,
        views: int = 1,
        *,
        drop_last: bool = False,
        repeats: int = 1,
        fixed_views: int = 0,
    ) -> None:
        self.ids, self.key, self.batch_size, self.epochs = ids, key, batch_size, epochs
        self.views, self.repeats, self.fixed_views = views, repeats, fixed_views
        # A set smaller than one batch is still trained on.
        self.epoch_rows = len(ids) - len(ids) % batch_size if drop_last and len(ids) > batch_size else len(ids)
        self.steps_per_epoch = -(-self.epoch_rows // batch_size)
        self.steps = self.steps_per_epoch * epochs
        self._latest: tuple[int, Ids] | None = None

    def epoch_ids(self, epoch: int) -> Ids:
        """All the ids, in the epoch's order."""
        latest = self._latest
        if latest is None or latest[0] != epoch:
            latest = self._latest = epoch, shuffled(make_key(self.key, "order", epoch), self.ids)
        return latest[1]

    def draw(self, step: int) -> Draw:
        epoch, index = divmod(step, self.steps_per_epoch)
        rows = np.arange(index * self.batch_size, min((index + 1) * self.batch_size, self.epoch_rows))
        ids, copies = self.epoch_ids(epoch)[rows // self.repeats], rows % self.repeats
        samples = derive(derive(make_key(self.key, "views", epoch), ids), copies)
        if not self.fixed_views:
            return Draw(ids, derive(samples, np.arange(self.views)[:, None]))
        slots = uniform(samples, "slots", self.fixed_views).argsort(axis=1, kind="stable")[:, : self.views].T
        return self.fixed_draw(ids, slots)

    def fixed_draw(self, ids: Ids, slots: Ids) -> Draw:
        """The fixed views `slots` [views, n] of the images `ids`."""
        return Draw(ids, derive(derive(make_key(self.key, "fixed"), ids), slots), slots)
