"""The whole state of a run: how it moves on, what a checkpoint keeps of it, and how it is restored."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.benchmark.protocol import Benchmark
from harness.benchmark.stored import Stored
from harness.benchmark.tasks import TaskData
from harness.config import Config
from harness.errors import RunError
from harness.methods import Method
from harness.methods.lifecycle import expand, new_method, phases
from harness.methods.phases import Phase, Score
from harness.models.network import marks, set_marks
from harness.storage.checkpoints import Checkpoint, section
from harness.training.optimizer import OptimizerState
from harness.training.trainer import StageTrainer
from sharding.batchnorm import BatchNorm

MOST_VALUES = 1 << 18  # of a buffer that a decision may rest on; one flag for each image of a task fits
SCORE = ".score"  # no buffer has this name


@dataclass
class Progress:
    """How far a run has come, as a checkpoint's header holds it."""

    task: int = 0
    phase: int | None = None  # under way, counting evaluation as the last; None before the task has begun
    stage_steps: int = 0
    earlier_steps: int = 0  # of all finished stages
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    cpu_seconds: float = 0  # of rank 0, all its threads together
    metrics_bytes: int = 0
    flops: float | None = None  # of the finished phases. None if unknown, as in a checkpoint that a release wrote
    warnings: list[str] = field(default_factory=list)  # that cast doubt on the result
    reused_steps: int = 0  # that an earlier run took
    phases: list[str] = field(default_factory=list)  # of this task so far, by name
    marks: dict[str, list[str]] = field(default_factory=dict)  # what was frozen when the last task was done


def phase_name(phase: Phase | None) -> str:
    return "the end" if phase is None else f"{type(phase).__name__} {getattr(phase, 'name', '')}".rstrip()


def _small_buffers(method: Method) -> dict[str, Tensor]:
    return {
        name: buffer
        for prefix, module in method.named_modules()
        if not isinstance(module, BatchNorm)
        for name, buffer in module.named_buffers(prefix, recurse=False)
        if buffer.numel() <= MOST_VALUES
    }


class Trail:
    """What a method's `stages` could read between the phases of a task, so that a continued run takes the same turns.

    That is the small buffers and the last score. Turn k is the moment before phase k is asked for.
    """

    def __init__(self, tensors: dict[str, Tensor] | None = None) -> None:
        self.tensors = tensors or {}  # "<turn>/<name>", for what had changed since the turn before
        self.latest: dict[str, Tensor] = {}

    def note(self, turn: int, method: Method, finished: Phase | None) -> None:
        for name, buffer in _small_buffers(method).items():
            value = buffer.detach().to("cpu", copy=True)
            if name not in self.latest or not torch.equal(value, self.latest[name]):
                self.latest[name] = self.tensors[f"{turn}/{name}"] = value
        if isinstance(finished, Score):
            self.tensors[f"{turn}/{SCORE}"] = torch.tensor(finished.value, dtype=torch.float64)

    @torch.no_grad()
    def retrace(self, turn: int, method: Method, finished: Phase | None) -> None:
        """Put back what `note` saw. Call it for each turn in order."""
        for name, buffer in _small_buffers(method).items():
            if (value := self.tensors.get(f"{turn}/{name}", self.latest.get(name))) is not None:
                self.latest[name] = value
                buffer.copy_(value)
        if isinstance(finished, Score) and f"{turn}/{SCORE}" in self.tensors:
            finished.value = self.tensors[f"{turn}/{SCORE}"].item()


class RunState:
    """A restored state is the state that was saved, so nothing else needs to know whether a run was resumed."""

    def __init__(self, config: Config, benchmark: Benchmark, device: torch.device) -> None:
        self.benchmark, self.device = benchmark, device
        self.method, self.progress = new_method(config), Progress(flops=0)
        self.memory = np.empty(0, dtype=np.int64)  # as the last finished task left it
        self.stored: Stored = {}  # a row for each of `memory`
        self.trail = Trail()
        self.data: TaskData  # of the task under way
        self.phase: Phase | None = None  # None once the task has only its evaluation left
        self.trainer: StageTrainer | None = None  # while the phase is a stage that is being trained
        self.optimizer: OptimizerState = {}  # of a restored stage, until it has a trainer

    def begin_task(self) -> None:
        self._expand()
        self.progress.phase = 0
        self._turn()

    def finish_phase(self) -> None:
        assert self.progress.phase is not None
        self.progress.earlier_steps += self.trainer.done if self.trainer else 0
        self.progress.stage_steps, self.trainer = 0, None
        self.progress.phase += 1
        self._turn()

    def _turn(self) -> None:
        self.trail.note(len(self.progress.phases), self.method, self.phase)
        self.phase = next(self._phases, None)
        self.progress.phases.append(phase_name(self.phase))

    def finish_task(self, evaluation: dict[str, Any]) -> None:
        if self.data.next_memory is not None:
            self.memory, self.data.next_memory = self.data.next_memory, None
            self.stored, self.data.next_stored = self.data.next_stored, {}
        self.trail, self.progress.phases, self.progress.marks = Trail(), [], marks(self.method)
        self.progress.evaluations.append(evaluation)
        self.progress.task, self.progress.phase = self.progress.task + 1, None

    def extras(self) -> dict[str, torch.Tensor]:
        """What a checkpoint holds besides the progress and the method's weights. Every rank must call it."""
        extras = {"memory": torch.from_numpy(self.memory)}
        if self.data.next_memory is not None:
            extras["next_memory"] = torch.from_numpy(self.data.next_memory)
        optimizer = self.trainer.optimizer_state() if self.trainer else self.optimizer
        sections = {"stored": self.stored, "next_stored": self.data.next_stored, "trail": self.trail.tensors}
        for prefix, tensors in (sections | {"optimizer": optimizer}).items():
            extras |= {f"{prefix}/{name}": value for name, value in tensors.items()}
        return extras

    def restore(self, checkpoint: Checkpoint) -> None:
        """Take a new state to the checkpoint's, by doing again all that the method did except training."""
        self.progress, self.memory = Progress(**checkpoint.progress), checkpoint.extras["memory"].numpy()
        self.optimizer = section(checkpoint.extras, "optimizer/")
        self.stored, self.trail = section(checkpoint.extras, "stored/"), Trail(section(checkpoint.extras, "trail/"))
        for task in self.benchmark.tasks[: self.progress.task]:
            expand(self.method, task)
        set_marks(self.method, self.progress.marks)
        if self.progress.phase is not None:
            self._expand()
            if "next_memory" in checkpoint.extras:
                self.data.next_memory = checkpoint.extras["next_memory"].numpy()
                self.data.next_stored = section(checkpoint.extras, "next_stored/")
            # A method's code between phases may read its weights, as SEED's does to find the chosen expert, and may
            # edit them, as DER's does to reset the classifier. So they are loaded both before and after it runs.
            self.method.load_state_dict(checkpoint.weights)
            self._retrace(self.progress.phase)
        self.method.load_state_dict(checkpoint.weights)

    def _retrace(self, last: int) -> None:
        names = []
        for turn in range(last + 1):
            self.trail.retrace(turn, self.method, self.phase)
            self.phase = next(self._phases, None)
            names.append(phase_name(self.phase))
        if self.progress.phases and names != self.progress.phases:
            raise RunError(
                f"Task {self.progress.task + 1} cannot be continued. It had the phases {self.progress.phases}, and the "
                f"method now gives {names}. Let `stages` decide by buffers or a Score alone, which are restored."
            )
        self.progress.phases = names

    def _expand(self) -> None:
        method, task = self.method, self.benchmark.tasks[self.progress.task]
        expand(method, task)
        method.to(self.device)
        self.data = replace(self.benchmark.data(task, self.memory, method.sees_past), stored=self.stored)
        self._phases = phases(method, self.data)
