"""A reconstruction of TPCIL (Tao et al., 2020), for which no code was released. The reference says what is assumed.

The exemplars are the vertices of a graph in feature space. Later tasks keep the cosines along its edges in proportion.
"""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from harness.config import Config
from harness.methods import (
    Batch,
    Chunk,
    Herd,
    Losses,
    MethodSettings,
    Phases,
    Stage,
    Statistics,
    Survey,
    Task,
    TaskData,
)
from harness.methods.distillation import unit_mean
from harness.methods.memory_size import exemplar_quota
from harness.methods.ucir import CosineMethod
from harness.models.hebbian import strongest_edges, topology_loss, vertex_rows, winning_pairs
from sharding.plan import Ids

EDGES_PER_VERTEX = 8  # the most that the graph keeps, on average


class TPCILSettings(MethodSettings):
    tpl_weight: NonNegativeFloat = 0.3
    edges: Annotated[int, Field(ge=2, le=4096)] = 64  # drawn for each step


class TPCIL(CosineMethod):
    Settings = TPCILSettings
    recipe = "tpcil"
    discards = ("old_edges",)
    late_keys = {}
    old_edges: Tensor  # [most, 2] rows of the memory, and then rows of -1
    edges: Tensor  # the same for the next memory

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for block in self.blocks[-1:]:
            block.activation = nn.Identity()
        self.register_buffer("edges", torch.zeros(0, 2, dtype=torch.long))

    @classmethod
    def reads_ahead(cls, config: Config, task: Task) -> dict[str, Any]:
        return {"the number of vertices a class": exemplar_quota(config, task)}

    def expand(self, task: Task) -> None:
        self.head.add_task(task.new_classes)
        vertices = task.seen_classes * exemplar_quota(self.config, task)
        self.register_buffer("old_edges", self.edges)
        self.edges = torch.full((EDGES_PER_VERTEX * vertices, 2), -1)

    def stages(self, task: Task, data: TaskData) -> Phases:
        if task.index:
            yield Survey("imprint", data.new, self.model.features, unit_mean, self.head.imprint)
        edges = np.array([edge for edge in self.old_edges.tolist() if edge[0] >= 0])
        if not len(edges):  # only a forecast has vertices and no graph. A chain gives it the loss's arithmetic
            edges = np.arange(len(data.memory) - 1)[:, None] + [0, 1]

        def losses(batch: Batch) -> Losses:
            ce = batch.cross_entropy(self.model(batch.images), batch.labels)
            return {"ce": ce} | ({"tpl": self.tpl(batch, data, edges)} if len(edges) > 1 else {})

        passes = 2 if task.index else 1
        yield Stage("train", data.samples, self.trained(), losses, self.schedule(), passes=passes, on_hand=data.memory)
        yield Herd(refresh=True)
        if len(data.next_stored["vertex"]) > 1:
            yield self.connect(np.unique(data.samples), data.next_stored["vertex"])

    def tpl(self, batch: Batch, data: TaskData, edges: Ids) -> Tensor:
        """The topology-preserving loss of some of the `edges` [e, 2], drawn afresh in each step."""
        ends = edges[batch.generator("edges").permutation(len(edges))[: self.settings.edges]].ravel()
        before = batch.tensor(data.stored["vertex"][ends].numpy())
        # As when the vertices were stored. Else BatchNorm would take its running statistics from old classes alone.
        extractor, was_training = self.model.newest, self.model.newest.training
        now = F.normalize(batch.embed(data.memory[ends], extractor.eval()).float(), dim=1)
        extractor.train(was_training)
        return topology_loss(*((unit[::2] * unit[1::2]).sum(1) for unit in (before, now)))

    def choose_exemplars(self, features: Tensor, label: int, count: int) -> list[int]:
        return vertex_rows(features, count)

    def exemplar_values(self, chunk: Chunk) -> Mapping[str, Tensor]:
        return {"vertex": F.normalize(self.model.features(chunk.images), dim=1)}

    def connect(self, samples: Ids, vertices: Tensor) -> Statistics:
        """Each of the sorted `samples` fills its own row of a table, so the sum over the chunks is the whole table."""
        vertices = self.head.scale.new_empty(vertices.shape).copy_(vertices)

        def measure(chunk: Chunk) -> dict[str, Tensor]:
            pairs = chunk.labels.new_zeros(len(samples), 2)
            pairs[samples.searchsorted(chunk.ids)] = winning_pairs(self.model.features(chunk.images), vertices)
            return {"pairs": pairs}

        def store(sums: dict[str, Tensor]) -> None:
            edges = strongest_edges(sums["pairs"].long(), len(self.edges))
            self.edges[: len(edges)] = edges

        return Statistics("graph", samples, measure, store)
