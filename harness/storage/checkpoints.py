"""Saving and loading a run's state. `entries` describes the files."""

import json
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import safetensors.torch
import torch
from torch import Tensor, nn

from harness.models.network import frozen_parts
from harness.storage.entries import FORMAT, Damaged, Entry, digest, entries, frozen_files, header, verified
from harness.terminal import command
from sharding.errors import InputError
from sharding.files.atomic import PARTIAL, write_atomically, writing

log = logging.getLogger(__name__)


@dataclass
class Checkpoint:
    progress: dict[str, Any]
    weights: dict[str, Tensor]  # the method's state_dict
    extras: dict[str, Tensor]  # the memory and the optimiser's state
    frozen: dict[str, str]  # module name -> its file
    start: dict[str, Any] = field(default_factory=dict)  # its experiment and data; empty from the first release


def section(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def _state_without(method: nn.Module, parts: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    with ExitStack() as undo:
        for path, part in parts.items():
            parent, _, name = path.rpartition(".")
            owner = method.get_submodule(parent)
            owner.register_module(name, None)
            undo.callback(owner.register_module, name, part)
        return method.state_dict()


class Checkpoints:
    """A run's `checkpoints/`. Each header gets `start`, which says which experiment and data this is."""

    def __init__(self, folder: Path, start: Mapping[str, Any] | None = None) -> None:
        self.folder, self.start = folder, {} if start is None else start
        self.written: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()

    def entries(self) -> list[Entry]:
        return entries(self.folder)

    def save(
        self, task: int, final: bool, progress: dict[str, Any], method: nn.Module, extras: Mapping[str, Tensor]
    ) -> None:
        parts = frozen_parts(method)
        for part in parts.values():
            if part not in self.written:
                self.written[part] = self.write_frozen(part)
        frozen = {name: self.written[part] for name, part in parts.items()}
        self.add(task, final, Checkpoint(progress, _state_without(method, parts), dict(extras), frozen))

    def write_frozen(self, module: nn.Module) -> str:
        return self._write("frozen", module.state_dict(), {})

    def add(self, task: int, final: bool, own: Checkpoint) -> None:
        """Write the next entry. `own` holds only the weights that are in no frozen file."""
        tensors = {f"weights/{name}": value for name, value in own.weights.items()}
        tensors |= {f"extras/{name}": value for name, value in own.extras.items()}
        earlier = self.entries()
        stem = f"{earlier[-1].number + 1 if earlier else 1:06d}-task{task}-{'final' if final else 'partial'}"
        self._write(stem, tensors, {"progress": own.progress, "frozen": own.frozen, "start": self.start})
        self._remove_partial(earlier[:-1])

    def _write(self, stem: str, tensors: Mapping[str, Tensor], fields: dict[str, Any]) -> str:
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
        # Copies, because under ZeRO parameters are views of one buffer.
        own = {k: v.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for k, v in tensors.items()}
        content = safetensors.torch.save(own, {"cil": json.dumps({"format": FORMAT, **fields})})
        name = f"{stem}-{digest(content)}.safetensors"
        write_atomically(self.folder / name, content)
        return name

    @staticmethod
    def load_own(entry: Entry) -> Checkpoint:
        """The checkpoint without the weights that are in frozen files."""
        tensors, found = safetensors.torch.load(verified(entry.path)), header(entry.path)
        weights, extras = section(tensors, "weights/"), section(tensors, "extras/")
        return Checkpoint(found["progress"], weights, extras, found["frozen"], found.get("start", {}))

    def load(self, entry: Entry) -> Checkpoint:
        return self._with_frozen(entry, self.load_own(entry))

    @staticmethod
    def _with_frozen(entry: Entry, checkpoint: Checkpoint) -> Checkpoint:
        for module, path in frozen_files(entry).items():
            tensors = safetensors.torch.load(verified(path))
            checkpoint.weights |= {f"{module}.{name}": value for name, value in tensors.items()}
        return checkpoint

    def newest_intact(self, finished_tasks: int) -> tuple[Entry, Checkpoint] | None:
        """Where a start goes on from: back by one finished task at most, and never for want of a frozen file."""
        found, run, newest = self.entries(), self.folder.parent, None
        remedy = (
            f"Nothing was changed. Restore it from a copy, or keep what is whole with {command('--from', run)} and "
            "another --out, or start afresh with --overwrite."
        )
        for entry in reversed(found):
            try:
                own = self.load_own(entry)
            except Damaged as error:
                log.warning(f"{error} Going back to the state before it.")
                continue
            try:
                newest = entry, self._with_frozen(entry, own)
                break
            except Damaged as error:
                raise InputError(f"{error} The run cannot go on without it. {remedy}") from None
        lost = finished_tasks - (newest[1].progress["task"] if newest else 0)
        pattern = self.folder / f"*-task{finished_tasks - 1}-final-*.safetensors"
        problem = f"{run} has finished {finished_tasks} task(s), but there is no intact {pattern}."
        if lost > (1 if found else 0):
            raise InputError(f"{problem} {remedy}")
        if lost > 0:
            log.warning(f"{problem} That task is learned again.")
        return newest

    def note_written(self, method: nn.Module, checkpoint: Checkpoint) -> None:
        for module, name in checkpoint.frozen.items():
            self.written[method.get_submodule(module)] = name

    def tidy(self, after: Entry | None = None) -> None:
        """Remove half-written files, and the states from within a task that came `after` an entry, or else all."""
        self._remove_partial([entry for entry in self.entries() if after is None or entry.number > after.number])
        for path in self.folder.glob(f".*{PARTIAL}"):
            path.unlink(missing_ok=True)

    @staticmethod
    def _remove_partial(superseded: list[Entry]) -> None:
        for entry in superseded:
            if not entry.final:
                entry.path.unlink(missing_ok=True)
