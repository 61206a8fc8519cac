"""One pass of `cil analyze` over a run's saved models. Every rank runs it in step."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from harness.analysis import observations
from harness.analysis.probes import Features, Probe, Reference
from harness.benchmark import metrics
from harness.methods import Method, Stage, Task
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import ANALYSIS
from harness.trained.loading import load_method
from harness.training.executor import Executor
from sharding.collectives import gather_objects
from sharding.plan import Ids
from sharding.randomness import make_key

ON_FEATURES = ("feature_norms", "plasticity", "tsne", "representation")


class Analysis:
    def __init__(
        self, executor: Executor, folder: Path, results: dict[str, Any], epochs: int, reference: bool, trust_code: bool
    ) -> None:
        self.trust_code = trust_code
        self.executor, self.folder, self.epochs, self.with_reference = executor, folder, epochs, reference
        self.matrix, self.first = results["accuracy_matrix"], executor.runtime.rank == 0
        self.tasks = executor.benchmark.tasks[: len(self.matrix)]
        self.skipped: dict[str, str] = {}
        with executor.control.together():
            self.stored = ANALYSIS.read(folder) or {}
        # Each trained classifier's accuracies. A name holds its checkpoint's digest, so it never outlives that model.
        self.trained: dict[str, list[float]] = self.stored.setdefault("trained", {})
        entries = Checkpoints(folder / "checkpoints").entries()
        self.models = {entry.task: entry.path.stem.rpartition("-")[2] for entry in entries if entry.final}

    def run(self) -> dict[str, Any]:
        confusions, refitted, scratch = [], [], []
        memory = np.empty(0, dtype=np.int64)
        for task in self.tasks:
            self._say(f"task {task.index + 1}/{len(self.tasks)}")
            with self.executor.control.together():
                method, checkpoint = load_method(self.folder, task.index, self.trust_code)
            method.to(self.executor.runtime.device).eval()
            self.executor.prefetch(task, memory, with_past=True)
            confusions.append(observations.task_confusion(self.executor, method))
            if width := self._width(method):
                refitted.append(self._refit(method, width))
            scratch.append(self._reference(task, memory, method.sees_past))
            memory = checkpoint.extras["memory"].numpy()

        found: dict[str, Any] = {"format": ANALYSIS.format, "tasks": len(self.tasks), "probe_epochs": self.epochs}
        found |= {"task_accuracy": self.matrix[-1], **observations.confusion_figures(confusions)}
        if len(self.tasks) == 1:
            del found["old_as_new"]
            self.skipped["old_as_new"] = "It needs two tasks."
        if None in scratch[1:]:
            self.skipped["fwt"] = "Add --reference to train the networks that it is measured against."
            scratch = []
        found |= {"reference": scratch, "fwt": metrics.forward_transfer(self.matrix, scratch)}
        if width:
            transfers = {"bwt": metrics.backward_transfer(refitted), "fwt": metrics.forward_transfer(refitted, scratch)}
            found |= {"representation": {"accuracy_matrix": refitted, **transfers}, **self._of_features(method, width)}
        else:
            self.skipped |= dict.fromkeys(ON_FEATURES, "This method's network defines no `features`.")
        self.stored = found | {"skipped": self.skipped, "trained": self.trained}
        self._save()
        return self.stored

    def _width(self, method: Method) -> int:
        """Of the model's features; 0 if it has none."""
        size = self.executor.config.data.image_size
        image = torch.zeros(1, 3, size, size, device=self.executor.runtime.device)
        try:
            with torch.no_grad():
                return method.model.features(image).shape[1]
        except NotImplementedError:
            return 0

    def _modules(self, method: Method, width: int) -> list[nn.Module]:
        """The frozen extractors, where the features are just their outputs: their fast path is the cheaper one."""
        frozen = method.model.frozen_extractors()
        return frozen if sum(getattr(part, "dim", 0) for part in frozen) == width else [Features(method.model)]

    def _refit(self, method: Method, width: int) -> list[float]:
        """Each task's accuracy with the classifier refitted on all training images of the classes seen."""
        task, samples = method.task, np.concatenate(self.executor.benchmark.train[: method.task.index + 1])
        probe = Probe(self.executor.config, task, self._modules(method, width), width, range(task.seen_classes))
        name = f"refit, task {task.index}, {self.epochs} epochs"
        return self._once(name, task, lambda: self._fit(probe, probe.stage(samples, self.epochs), name))

    def _task_widths(self, method: Method, width: int) -> list[int] | None:
        """How many of the features come from each task's module; None unless there is one module for each task."""
        model, tasks = method.model, len(self.tasks)
        frozen = [getattr(part, "dim", 0) for part in model.frozen_extractors()]
        readings = getattr(model, "widths", []), frozen, [getattr(model, "dim", 0)] * tasks
        return next((widths for widths in readings if len(widths) == tasks and sum(widths) == width), None)

    def _plasticity(self, method: Method, widths: list[int], task: Task) -> float:
        modules, dim, start = self._modules(method, sum(widths)), widths[task.index], sum(widths[: task.index])
        block = slice(start, start + dim)
        module = modules[task.index] if len(modules) == len(self.tasks) else Features(method.model, block)
        probe = Probe(self.executor.config, task, [module], dim, range(task.old_classes, task.seen_classes))
        stage = probe.stage(self.executor.benchmark.train[task.index], self.epochs)
        name = f"plasticity, task {task.index}, {self.epochs} epochs"
        return self._once(name, method.task, lambda: self._fit(probe, stage, name))[-1]

    def _reference(self, task: Task, memory: Ids, sees_past: bool) -> float | None:
        name, data = f"reference, task {task.index}", self.executor.benchmark.data(task, memory, sees_past)
        if not task.index or not (self.with_reference or self._label(name, task) in self.trained):
            return None

        def train() -> list[float]:
            reference = Reference(self.executor.config, task)
            return self._fit(reference, reference.stage(np.concatenate([data.samples, *data.past])), name)

        return self._once(name, task, train)[-1]

    def _of_features(self, method: Method, width: int) -> dict[str, Any]:
        executor, found = self.executor, dict[str, Any]()
        widths = self._task_widths(method, width)
        norms, sample = observations.survey_features(executor, method, widths or [width])
        if widths:
            found["feature_norms"] = norms
            found["plasticity"] = [self._plasticity(method, widths, task) for task in self.tasks]
        else:
            self.skipped |= dict.fromkeys(ON_FEATURES[:2], "This method does not keep one module for each task.")
        if len(sample) < 4 or width < 2 or not np.ptp(np.stack(list(sample.values())), axis=0).any():
            self.skipped["tsne"] = "It needs at least four held-out images, with features that differ."
            return found
        self._say("t-SNE")
        labels = executor.benchmark.labels[executor.benchmark.held_out_split]
        own = executor.control.wait_for(lambda: self.first and observations.tsne(sample, labels, method.task.sizes))
        return found | {"tsne": gather_objects(own, executor.runtime.host_group)[0]}

    def _label(self, name: str, model: Task) -> str:
        return f"{name}, model {self.models[model.index]}"

    def _once(self, name: str, model: Task, train: Callable[[], list[float]]) -> list[float]:
        """Kept on disk at once, so that a stopped analysis goes on from here."""
        if (label := self._label(name, model)) not in self.trained:
            self.trained[label] = train()
            self._save()
        return self.trained[label]

    def _fit(self, method: Method, stage: Stage, name: str) -> list[float]:
        """Train one stage, and return each task's accuracy."""
        executor = self.executor
        method.to(executor.runtime.device).eval()
        trainer = executor.trainer(method, stage, make_key(executor.config.seed, "analysis", name))
        self._say(f"  {stage.name}: {len(stage.samples):,} images, {trainer.plan.steps:,} steps")
        trainer.fill_bank()
        trainer.run(0, lambda batch, line: None)
        right = executor.inference.evaluate(method)["accuracy"]
        return [100 * top1 / len(ids) for (top1, _), ids in zip(right, executor.benchmark.held_out, strict=False)]

    def _save(self) -> None:
        with self.executor.control.together():
            if self.first:
                ANALYSIS.write(self.folder, self.stored)

    def _say(self, text: str) -> None:
        if self.first:
            print(text, file=sys.stderr, flush=True)
