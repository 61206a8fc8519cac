"""Calling a method's losses on a few images of noise before training, to check them and to count their arithmetic."""

import difflib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.experiment.price import FlopCount, StagePrice
from harness.methods import Batch, Method, Stage, TaskData
from harness.methods.lifecycle import apply_transform, named_losses
from harness.models.network import parameter_count
from harness.training.modes import differentiable, to_optimise
from harness.training.optimizer import orthogonalising_flops
from sharding.collectives import alone
from sharding.errors import InputError, suggestion
from sharding.randomness import derive, make_key

TRIES = 8  # batches, for a loss that only some steps have


class LossProbe:
    """It may change the method, which must be a copy that is not trained."""

    def __init__(self, method: Method) -> None:
        self.method, self.size = method, method.config.data.image_size
        self.weighted: dict[str, str] = {}  # a name in some stage's `weights` -> that stage
        self.returned: set[str] = set()
        self.saw_all = True  # no loss has failed on the untrained method
        self.passes: dict[tuple[type, int], tuple[int, Tensor]] = {}  # a kind of extractor -> its FLOP and features

    def try_stage(self, stage: Stage, data: TaskData) -> StagePrice | None:
        """Refuse losses that a real step would get wrong. Returns the stage's price, or None if they fail here."""
        method, trained = self.method, to_optimise(self.method, stage)
        if not type(method).__module__.startswith("harness.methods."):
            self.weighted = dict.fromkeys(stage.weights, stage.name) | self.weighted
        parameters = set(trained.parameters.values())
        try:
            with alone(), differentiable(method, stage.name, parameters):
                of_two = self._step(stage, data, parameters)
                of_four = 2 * of_two if stage.on_hand is None else self._step(stage, data, parameters, pairs=2)
                if self.weighted.keys() - self.returned and method.task.index in (1, len(method.task.bounds) - 2):
                    self._look_further(stage, data, parameters)
        except InputError:
            raise
        except Exception:  # it may rely on an earlier phase's result. If not, its first real step shows the error
            self.saw_all = False
            return None
        finally:
            method.eval()
        muons = [own for own in parameters if trained.optimizer_name(own, stage.schedule) == "muon"]
        per_step = 2 * of_two - of_four + sum(map(orthogonalising_flops, muons))
        return StagePrice((of_four - of_two) / 2 / stage.views, self.forward_flops(stage.frozen), per_step)

    def forward_flops(self, extractors: Sequence[nn.Module]) -> int:
        """Of one image through all of them."""
        return sum(self._pass(extractor)[0] for extractor in extractors)

    def check_weights(self, tasks: int) -> None:
        """After the last task: each weight must be that of a loss that some task has."""
        for name, stage in self.weighted.items():
            # Where there may be losses that were not seen, only the likeness to an unweighted one gives a name away.
            is_near = difflib.get_close_matches(name, self.returned - self.weighted.keys(), cutoff=0.7)
            if name not in self.returned and (is_near or (self.saw_all and tasks > 1)):
                raise InputError(
                    f"Stage {stage!r} has a weight for {name!r}, and no task's losses have that name. "
                    f"{suggestion(name, self.returned)} A loss that only some steps need can be zero in the others."
                )

    def _pass(self, extractor: nn.Module) -> tuple[int, Tensor]:
        if (kind := (type(extractor), parameter_count(extractor))) not in self.passes:
            with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCount() as count:
                features = extractor(torch.zeros(1, 3, self.size, self.size))
            self.passes[kind] = count.total, features
        return self.passes[kind]

    def _look_further(self, stage: Stage, data: TaskData, parameters: set[nn.Parameter]) -> None:
        with torch.no_grad():
            for epoch in sorted(stage.events):
                stage.events[epoch]()
        for number in range(1, TRIES):
            self._step(stage, data, parameters, number=number)

    def _step(
        self, stage: Stage, data: TaskData, parameters: set[nn.Parameter], pairs: int = 1, number: int = 0
    ) -> int:
        """The FLOP of the losses and their gradients. A pair is an image of the first class and one of the last."""
        key, shape, labels = make_key("probe", number), (3, self.size, self.size), data.labels[stage.samples]
        ids = np.tile(stage.samples[[labels.argmin(), labels.argmax()]], pairs * stage.views)
        rank_labels, keys = [data.labels[ids].astype(np.int64)], derive(key, np.arange(len(ids)))
        batch = Batch(torch.randn(len(ids), *shape), stage.views, self.method.task.old_classes, rank_labels, keys, key)
        batch.ids, batch.images_on_hand = ids, lambda wanted: torch.randn(len(wanted), *shape)
        if (teacher := stage.teacher) is not None:
            batch.teacher = lambda images: teacher(images).detach().float()
        width = sum(self._pass(extractor)[1].shape[1] for extractor in stage.frozen)
        with sdpa_kernel(SDPBackend.MATH), FlopCount() as count:  # a CPU's fused attention has no formula
            apply_transform(stage, batch)
            batch.frozen = torch.rand(len(ids), width) if stage.frozen else None
            losses = named_losses(self.method, stage, batch)
            self.returned.update(losses)
            total = torch.stack([loss.float().sum() for loss in losses.values()]).sum()
            torch.autograd.grad(total, list(parameters), allow_unused=True)
        return count.total
