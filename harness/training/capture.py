"""A stage's whole step as one CUDA graph, so that the host launches it once and not a thousand times."""

import dataclasses
import functools
import gc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from harness.config import Config
from harness.methods import Stage
from harness.training.engine import Engine
from harness.training.fast_paths import COMPILE, CUDA_GRAPHS, PLAIN, Paths
from harness.training.feed import Inputs
from harness.training.graphs import Graph
from harness.training.proof import Effects, Pair, Reference, flat, seen_through, undone
from harness.training.runtime import Runtime
from harness.training.step import Outcome, Step

NEXT = "next/"  # marks those of a graph's inputs that belong to the following step
AHEAD = "next step's frozen features"


def engine_can_capture(config: Config, runtime: Runtime) -> bool:
    """ZeRO 1 and 2 and fp16 wait for the device in every step, to learn whether the gradients overflowed."""
    return CUDA_GRAPHS in runtime.fast_paths.open and config.engine.zero_stage == 0 and runtime.precision != "fp16"


def can_capture(stage: Stage, config: Config, runtime: Runtime) -> bool:
    return (
        stage.capturable
        and not stage.transform
        and engine_can_capture(config, runtime)
        and ":" not in config.model.backbone  # a user's own may read values on the host
        and not stage.schedule.has_own_optimizer
        and (runtime.world_size == 1 or config.engine.capture_collectives)
    )


class CapturedSteps:
    """One graph for each way in which the stage's batches are divided among the ranks: the usual one, and the last.

    Where a step prepares the next one's frozen features, that is in its graph, so there is one for each pair of ways.

    NCCL: a collective must be captured on all ranks or on none, and all must replay the graphs of the same capture.
    So a graph is chosen by all ranks' row counts, and the ranks vote before any of them replays.
    """

    def __init__(self, step: Step, engine: Engine) -> None:
        self.step, self.engine = step, engine
        self.graphs: dict[tuple[int, ...], Graph[Outcome]] = {}
        self.stand_in: Inputs | None = None  # follows the stage's last step, whose graph prepares a next one too

    def build(self, pairs: Sequence[Pair]) -> bool:
        """Record the graphs, and check each on other rows and at another rate. False if any rank could not."""
        step, engine, rate = self.step, self.engine, self.step.stage.schedule.lr
        references: list[Reference] = []
        self.stand_in = pairs[0][0] if pairs[0][0].following else None

        def warm_up() -> None:
            engine.set_rate(rate)
            references.extend(Reference(step.runtime, functools.partial(self._plain, second)) for _, second in pairs)
            engine.set_rate(rate / 10)
            gc.collect()  # PyTorch: an autograd node that survives from the main stream would be run there
            for first, _ in pairs:
                graph = Graph(functools.partial(self._work, first), self._tensors(first), step.runtime.device)
                self.graphs[first.shapes] = graph
                with undone(step, engine):
                    graph.warm_up()

        def record() -> None:
            # Only after all the warm-ups, which would otherwise need their memory beside the graphs' pool.
            pool = torch.cuda.graph_pool_handle()
            with undone(step, engine):
                for graph in self.graphs.values():
                    graph.record(pool)

        def compare() -> None:
            engine.set_rate(rate)
            replayed = [self._effects(functools.partial(self, second)) for _, second in pairs]
            for reference, effects in zip(references, replayed, strict=True):
                reference.check(effects)

        return step.runtime.fast_paths.attempt(CUDA_GRAPHS, [warm_up, record, compare])

    def __call__(self, inputs: Inputs) -> Outcome:
        """Its batch has the right shape and chance levels, but the host's labels and keys are an earlier step's."""
        self.engine.updates += 1
        inputs = dataclasses.replace(inputs, following=inputs.following or self.stand_in)
        return self.graphs[inputs.shapes](self._tensors(inputs))

    def close(self) -> None:
        while self.graphs:
            self.graphs.popitem()[1].close()

    def _paths(self, inputs: Inputs) -> Paths:
        return self.step.runtime.fast_paths.open & {COMPILE} if self.step.is_regular(inputs) else PLAIN

    def _tensors(self, inputs: Inputs) -> dict[str, Tensor]:
        """The step's own are copied first, since they may lie where the following step's are about to go."""
        if inputs.following is None:
            return inputs.tensors
        own = inputs.tensors if inputs.prepared else self.step.prepare(inputs, self._paths(inputs))
        return own | {NEXT + name: tensor for name, tensor in inputs.following.tensors.items()}

    def _work(self, example: Inputs, tensors: dict[str, Tensor]) -> Outcome:
        batch, ahead = self.step.batch(example, tensors), None
        batch.recording = True
        if following := example.following:
            theirs = {name.removeprefix(NEXT): tensor for name, tensor in tensors.items() if name.startswith(NEXT)}
            ahead = functools.partial(self.step.prepare, following, self._paths(following), theirs)
        return self.step.train(self.engine, batch, self._paths(example), ahead)

    def _plain(self, inputs: Inputs, view: Callable[[Tensor], Tensor]) -> Effects:
        step = self.step
        effects = self._effects(lambda: step.train(self.engine, seen_through(step, inputs, view), self._paths(inputs)))
        if following := inputs.following:
            batch = seen_through(step, following, view)
            step.add_frozen_features(batch, self._paths(following))
            assert batch.frozen is not None
            effects[AHEAD] = batch.frozen.flatten()
        return effects

    def _effects(self, take_step: Callable[[], Outcome]) -> Effects:
        with undone(self.step, self.engine) as changes:
            outcome = take_step()
            effects = {"losses": flat(outcome.losses.values(), self.step.runtime.device), **changes()}
        if outcome.ahead:
            effects[AHEAD] = outcome.ahead["frozen"].flatten().clone()
        return effects
