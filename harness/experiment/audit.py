"""Checks that a method keeps its promises. One that does not would end well, and leave a model that is another one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from harness.errors import RunError
from harness.methods import Method, Task
from harness.methods.lifecycle import expand, new_method
from harness.models.network import frozen_parts, marks, set_marks
from harness.training.distributed import seed_torch
from harness.training.modes import weights_checksum
from sharding.errors import some

TOLERANCE = 1e-3  # of the largest score; two copies of a network may get different kernels
MODULE_OWN = vars(nn.Module()).keys()
FIRST_TASKS, MODULES_IN_A_TURN = 10, 8
RULE = "Keep all state in parameters and buffers that are created in __init__ or expand."


def _tensors_in(value: Any, registered: set[Any]) -> Iterator[Tensor]:
    if isinstance(value, Tensor | nn.Module) and value not in registered:
        yield from [value.detach()] if isinstance(value, Tensor) else value.state_dict().values()
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield torch.tensor(value.ravel().astype(np.float64))
    elif isinstance(value, list | tuple | dict):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(entry, registered)


def _unsaved(method: Method) -> dict[str, list[Tensor]]:
    """The tensors that are held in plain attributes, or in buffers that are not persistent."""
    registered, saved = {*method.modules(), *method.parameters()}, method.state_dict(keep_vars=True)
    registered |= set(saved.values())
    found: dict[str, list[Tensor]] = {name: [buffer] for name, buffer in method.named_buffers() if name not in saved}
    for prefix, module in method.named_modules():
        for name in vars(module).keys() - MODULE_OWN:
            found[f"{prefix}.{name}".lstrip(".")] = list(_tensors_in(vars(module)[name], registered))
    return {name: tensors for name, tensors in found.items() if tensors}


def _close(found: Tensor, expected: Tensor) -> bool:
    found, expected = found.cpu().double(), expected.cpu().double()
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    return found.shape == expected.shape and torch.allclose(found, expected, 0, TOLERANCE * scale, equal_nan=True)


def _scores(method: Method, images: Tensor) -> Mapping[str, Tensor]:
    seed_torch(0, images.device)
    blocks = [extractor(images) for extractor in method.model.frozen_extractors()]
    return method.scores(images, torch.cat(blocks, dim=1) if blocks else None)


class Audit:
    """Watches the method that is being trained.

    The network may grow with each task. So after the first tasks, all of it is checked only at doubling intervals and
    in the last task. In between, the frozen modules take turns.
    """

    def __init__(self, method: Method, tasks: Sequence[Task]) -> None:
        self.method, self.tasks = method, tasks
        self.checksums: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self.twin: Method | None = None  # expanded like the method and never trained, which is where loading starts

    @property
    def _is_thorough(self) -> bool:
        count = self.method.task.index + 1
        return count <= FIRST_TASKS or count.bit_count() == 1 or count == len(self.tasks)

    def check_frozen(self, also: Iterable[nn.Module] = ()) -> None:
        """Refuse a frozen module that has changed. Call it before each phase, which may save it or cache features."""
        method = self.method
        frozen = dict.fromkeys([*frozen_parts(method).values(), *method.model.frozen_extractors(), *also])
        known = [module for module in self.checksums if module in frozen]  # checked longest ago first
        new = [module for module in frozen if module not in self.checksums]
        for module in new + (known if self._is_thorough else known[:MODULES_IN_A_TURN]):
            checksum = weights_checksum(module)
            before, self.checksums[module] = self.checksums.pop(module, checksum), checksum
            if before != checksum:
                name = next((name for name, part in method.named_modules() if part is module), type(module).__name__)
                raise RunError(
                    f"The frozen module {name} has changed in task {method.task.index + 1}. A frozen module is saved "
                    "once and its features are cached, so the change would be lost. Change a trainable_copy of it, or "
                    "freeze it only when it is final."
                )

    @torch.no_grad()
    def check_saved(self, images: Tensor) -> list[str]:
        """Refuse a method that would score `images` differently once it is saved and loaded. Returns warnings."""
        if not self._is_thorough:
            return []
        method, twin = self.method, self._twin()
        place = f"After task {method.task.index + 1}, the saved state of {type(method).__name__}"
        untrained = {name: tensor.clone() for name, tensor in twin.state_dict().items()}
        try:
            twin.load_state_dict(method.state_dict())
        except RuntimeError as error:
            raise RunError(f"{place} cannot be loaded again. {RULE}\n{error}") from None
        set_marks(twin, marks(method))
        restored = _unsaved(twin.to(images.device))
        lost = [
            name
            for name, tensors in _unsaved(method).items()
            if len(tensors) != len(restored.get(name, ())) or not all(map(_close, restored[name], tensors))
        ]
        cause = f" Not saved: {some(sorted(lost))}." if lost else ""
        expected = _scores(method, images)
        try:
            found = _scores(twin, images)
        except Exception as error:
            raise RunError(f"{place} gives a model that fails: {error}.{cause} {RULE}") from error
        if not all(name in found and _close(found[name], scores) for name, scores in expected.items()):
            raise RunError(f"{place} gives other scores than the model that was trained.{cause} {RULE}")
        twin.cpu().load_state_dict(untrained)
        return [
            f"{type(method).__name__}'s {name} is not in its state_dict, so a run that is stopped and continued will "
            "lose it. If training depends on it, make it a buffer in expand."
            for name in sorted(lost)
        ]

    def _twin(self) -> Method:
        if self.twin is None:
            self.twin = new_method(self.method.config, self.tasks[:1])
        for task in self.tasks[self.twin.task.index + 1 : self.method.task.index + 1]:
            expand(self.twin, task)
        return self.twin
