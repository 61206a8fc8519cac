"""Methods, and the interface for writing one. `docs/guides/own-method.md` has examples."""

from harness.benchmark.tasks import Task, TaskData
from harness.config.schema import MethodSettings
from harness.methods.base import SECOND_TASK, Method
from harness.methods.batch import Batch, Chunk
from harness.methods.phases import Features, Herd, Losses, Phases, Score, Stage, Statistics, Survey

__all__ = [
    "SECOND_TASK",
    "Batch",
    "Chunk",
    "Features",
    "Herd",
    "Losses",
    "Method",
    "MethodSettings",
    "Phases",
    "Score",
    "Stage",
    "Statistics",
    "Survey",
    "Task",
    "TaskData",
]
