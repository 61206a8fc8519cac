"""The size of the memory. Under `protocol.budget_mb`, it is what fits beside the final network by MEMO's accounting."""

import torch

from harness.benchmark.protocol import exemplars_per_class
from harness.benchmark.tasks import Task
from harness.config import Config
from harness.config.schema import Protocol
from harness.methods.base import Method
from harness.methods.lifecycle import new_method
from harness.models.network import Extractor
from sharding.errors import InputError

MB, BYTES_PER_PARAMETER = 1 << 20, 4
_fitted: dict[tuple[str, tuple[int, ...]], Protocol] = {}  # by the settings and the tasks


def image_bytes(config: Config) -> int:
    return 3 * config.data.image_size**2


def backbone_bytes(method: Method) -> int:
    """Of the parameters of the extractors that it keeps. Heads, statistics and teachers are free."""
    inside = {own for part in method.modules() if isinstance(part, Extractor) for own in part.parameters()}
    return BYTES_PER_PARAMETER * sum(own.numel() for own in inside & set(method.kept_state().values()))


def fitted_protocol(config: Config, task: Task) -> Protocol:
    """The protocol, with the `memory` that its budget leaves if it has one. Any `task` of the run gives the same."""
    if (budget := config.protocol.budget_mb) is None:
        return config.protocol
    if (key := (repr(config.as_dict()), task.bounds)) not in _fitted:
        tasks, classes = [Task(index, task.bounds) for index in range(len(task.bounds) - 1)], task.bounds[-1]
        with torch.random.fork_rng([]):
            method = new_method(config.changed("protocol", budget_mb=None, memory=classes), tasks)
        if method.sees_past:
            raise InputError(f"{config.method.name} keeps every image. Leave out protocol.budget_mb for it.")
        network, least = backbone_bytes(method), classes * config.protocol.memories if method.uses_memory else 0
        if (fitting := int((budget * MB - network) // image_bytes(config))) < least:
            raise InputError(
                f"protocol.budget_mb={budget:g} is too small for {config.method.name}. Its final network takes "
                f"{network / MB:.2f} MB, and it needs at least {least:,} exemplars, which take "
                f"{least * image_bytes(config) / MB:.2f} MB. Raise the budget, or choose a smaller network."
            )
        _fitted[key] = config.protocol.model_copy(update={"memory": fitting if method.uses_memory else 0})
    return _fitted[key]


def exemplar_quota(config: Config, task: Task) -> int:
    """How many exemplars each class has after the task."""
    return exemplars_per_class(fitted_protocol(config, task), task.seen_classes)
