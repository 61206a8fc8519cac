"""The images that a method's functions get: a rank's part of a training batch, or a chunk of another phase."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from sharding import collectives
from sharding.device import to_device
from sharding.errors import InputError
from sharding.plan import Ids, rank_rows, row_counts
from sharding.randomness import Keys, uniform


def _no_teacher(images: Tensor) -> Tensor:
    raise RuntimeError("This stage has no teacher. Pass one as Stage(teacher=...).")


def _nothing_stored(name: str, ids: Ids) -> Tensor:
    raise LookupError(
        f"No exemplar has a value called {name!r}. Values come from the method's exemplar_values, and there are none "
        "before the first task's herding."
    )


def _nothing_on_hand(ids: Ids) -> Tensor:
    raise RuntimeError("This stage has no images on hand. Name them, as in Stage(on_hand=data.memory).")


class _FrozenFeatures:
    """`Batch.frozen`. Reading it is refused once the batch's images are not those that it came from."""

    def __get__(self, batch: "Batch | None", owner: type) -> Tensor | None:
        if batch is None:
            return None
        batch.check_frozen()
        return vars(batch)["frozen"]

    def __set__(self, batch: "Batch", features: Tensor | None) -> None:
        vars(batch)["frozen"] = features


@dataclass
class Batch:
    """Rows are this rank's images in their first view, then in their second. A rank may have no rows at all.

    Every rank knows all ranks' labels from the plan, so nothing here waits for the device or for a row count.
    """

    images: Tensor  # [rows, 3, S, S], normalised. S is 0 in a stage with a view bank and `needs_images=False`
    views: int
    old_classes: int
    rank_labels: list[NDArray[np.int64]]  # the labels of each rank's rows
    keys: Keys  # [rows]
    key: int  # of the step
    frozen: _FrozenFeatures = _FrozenFeatures()  # [rows, k * d] from the stage's frozen extractors
    teacher: Callable[[Tensor], Tensor] = _no_teacher  # the stage's teacher, without gradients, on the fast path
    chance: dict[str, float | Tensor] = field(default_factory=dict)  # a named loss when nothing has been learned
    logged: dict[str, Tensor] = field(default_factory=dict)  # scalars for the log, which averages them over the ranks
    recording: bool = False  # a CUDA graph will repeat this step, so no shape or host value may depend on the rows
    ids: Ids = field(default_factory=lambda: np.empty(0, np.int64))  # [rows], each row's sample id
    stored_with: Callable[[str, Ids], Tensor] = _nothing_stored  # behind `stored`
    images_on_hand: Callable[[Ids], Tensor] = _nothing_on_hand  # behind `embed`
    label_smoothing: float = 0  # the stage's
    has_smoothed: bool = False  # whether a loss has taken that into account
    frozen_from: tuple[Tensor, Tensor, int] | None = None  # the trainer's `frozen`, its images, their count of edits

    def check_frozen(self) -> None:
        """Refuse images that were changed or replaced, unless `frozen` was replaced too."""
        if self.frozen_from is None or vars(self)["frozen"] is not self.frozen_from[0]:
            return
        _, images, edits = self.frozen_from
        if images._version != edits or not (self.images is images or torch.equal(self.images, images)):
            raise InputError(
                "The losses change batch.images, but batch.frozen has the features of the images as they were. Change "
                "them in Stage(transform=...), which runs before the frozen extractors."
            )

    @cached_property
    def counts(self) -> list[int]:
        return [len(labels) for labels in self.rank_labels]

    @cached_property
    def all_labels(self) -> Tensor:
        """The labels of all ranks' rows, in the order of `gather`."""
        return self.tensor(np.concatenate(self.rank_labels))

    @cached_property
    def labels(self) -> Tensor:
        return self.own(self.all_labels)

    @cached_property
    def is_new(self) -> Tensor:
        return self.labels >= self.old_classes

    @cached_property
    def memory_rows(self) -> Tensor:
        """The indices of this rank's rows of old classes."""
        return self.tensor(np.flatnonzero(self.rank_labels[collectives.rank()] < self.old_classes))

    @cached_property
    def memory_counts(self) -> list[int]:
        self._refuse_when_recording()
        return [int((labels < self.old_classes).sum()) for labels in self.rank_labels]

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """One term for each row of `logits`, with the stage's label smoothing."""
        self.has_smoothed = True
        return F.cross_entropy(logits, targets, reduction="none", label_smoothing=self.label_smoothing)

    def smoothed(self, targets: Tensor) -> Tensor:
        """The same smoothing for another loss, whose `targets` [rows, classes] are probabilities."""
        self.has_smoothed = True
        share = self.label_smoothing
        return targets * (1 - share) + share / targets.shape[1] if share else targets

    def first_views(self, views: int) -> slice:
        """The rows of the first so many views."""
        return slice(len(self.images) // self.views * views)

    def stored(self, name: str) -> Tensor:
        """[rows, ...]: what `Method.exemplar_values` gave for each row's image. Zeros if it is no exemplar."""
        self._refuse_when_recording()
        return self.stored_with(name, self.ids).to(self.images.device)

    def embed(self, ids: Ids, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of some of the stage's images `on_hand`, under the test transform: [len(ids), ...].

        The ranks divide the work and each gets the whole result, so all must pass the same `ids`. Differentiable.
        """
        self._refuse_when_recording()
        ranks = len(self.counts)
        own = ids[rank_rows(len(ids), collectives.rank(), ranks)]
        return collectives.gather(function(self.images_on_hand(own)), row_counts(len(ids), ranks))

    def gather(self, rows: Tensor) -> Tensor:
        """All ranks' `rows`, one for each row of their batches. Differentiable."""
        return collectives.gather(rows, self.counts)

    def own(self, all_rows: Tensor) -> Tensor:
        """This rank's part of something gathered."""
        return all_rows.narrow(0, sum(self.counts[: collectives.rank()]), len(self.images))

    def partners(self, rows: Tensor) -> Tensor:
        """For mixing images: each row's partner, the same view of the image at the other end of the global batch."""
        ranks = [
            part.unflatten(0, (self.views, len(part) // self.views)) for part in self.gather(rows).split(self.counts)
        ]
        partners = torch.cat(ranks, dim=1).flip(1).split([count // self.views for count in self.counts], dim=1)
        return partners[collectives.rank()].flatten(0, 1)

    def share(self, rows: Tensor) -> tuple[Tensor, list[int]]:
        """This rank's part of any rows that all ranks hold, and the size of each rank's part."""
        counts = row_counts(len(rows), len(self.counts))
        return rows.split(counts)[collectives.rank()], counts

    global_sum = staticmethod(collectives.global_sum)
    global_mean = staticmethod(collectives.global_mean)

    def mean(self, terms: Tensor, views: int | None = None) -> Tensor:
        """A loss that is the global mean of `terms`: one per row, or per row of the first `views` views.

        This is the rank's share of that mean, times the number of ranks. The engine and the log average over ranks, so
        both see the exact mean at no communication. Use `global_mean` where the value itself feeds further maths.
        """
        count = sum(self.counts) // self.views * (views or self.views)
        return terms.float().sum() * (len(self.counts) / count)

    def uniform(self, purpose: str, count: int) -> Tensor:
        """Random numbers [rows, count] that belong to the view, whichever rank holds it."""
        return self.tensor(uniform(self.keys, purpose, count))

    def generator(self, purpose: str) -> np.random.RandomState:
        """Randomness of the step, the same on every rank."""
        self._refuse_when_recording()
        return np.random.RandomState([self.key >> 32, self.key & 0xFFFFFFFF, *purpose.encode()])

    def tensor(self, values: ArrayLike) -> Tensor:
        """Host values, placed beside the images."""
        self._refuse_when_recording()
        return to_device(values, self.images.device)

    def _refuse_when_recording(self) -> None:
        if self.recording:
            raise RuntimeError("The stage is declared capturable, but its losses use values from the host.")


@dataclass
class Chunk:
    """Some images that one rank handles alone. They are the same images together at any number of ranks."""

    images: Tensor  # [n, 3, S, S], normalised; never empty
    labels: Tensor  # [n]
    ids: Ids  # [n]
    frozen: Tensor | None = None  # [n, k * d], the features of the phase's frozen extractors
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)  # the phase's `gradients`, by name in the method

    def gradients(self, loss: Tensor) -> dict[str, Tensor]:
        """A scalar's gradient by each of `parameters`; zeros for one that it does not depend on."""
        if not self.parameters:
            raise RuntimeError("This phase has no gradients. Name the modules, as in Statistics(gradients=[...]).")
        found = torch.autograd.grad(loss, list(self.parameters.values()), retain_graph=True, materialize_grads=True)
        return dict(zip(self.parameters, found, strict=True))
