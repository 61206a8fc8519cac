"""The runs that a report is about, as their folders record them."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from harness.config import Config, experiment_settings, flatten, load_config
from harness.config.resolve import CODE_KEYS, compared_settings, placeless
from harness.config.stored import with_defaults_of
from harness.storage.entries import entries
from harness.storage.folder import ANALYSIS, read_config, recorded_results
from harness.storage.identity import named_parts, stored_identity
from harness.studies.labels import RowLabel, Winner, digest, read_listings
from sharding.errors import InputError, suggestion

MAX_RUNS = 2000
BASE_RECIPE = "replay"  # that of `Method` itself
HEADLINE = ("avg", "last", "avg_top5", "last_top5", "forgetting", "bwt", "fwt", "params_millions")


@dataclass(eq=False)
class Run:
    folder: Path
    name: str
    config: Config
    results: dict[str, Any]
    analysis: dict[str, Any]
    labels: dict[RowLabel, int]  # those that studies gave it, each with its place in its study
    winners: dict[RowLabel, Winner]  # for those of its labels whose row was tuned
    parts: dict[str, str | None]  # a short name for its data, its code and the other `PARTS` of its identity

    @property
    def complete(self) -> bool:
        return self.results["status"] == "complete"

    @property
    def split(self) -> str:
        return self.results["evaluated_on"]

    @property
    def has_own_method(self) -> bool:
        return ":" in self.config.method.name

    @property
    def _facts(self) -> dict[str, Any]:
        """What the run turned out to be, beyond its settings."""
        return self.parts | {
            "tasks": self.results["classes_per_task"],
            "split": self.split,
            "train.frozen_precision": self.results.get("frozen_precision", "same"),
        }

    @cached_property
    def values(self) -> dict[str, Any]:
        """All that a table can name the run by: its config keys, with no file's place, and its facts."""
        settings = flatten(self.config.as_dict())
        return settings | {key: placeless(settings[key]) for key in settings if key.endswith(CODE_KEYS)} | self._facts

    @cached_property
    def experiment(self) -> dict[str, Any]:
        """All that decides the result."""
        own = {"preset": self.config.preset, "train.classifier_views": self.results.get("classifier_views", 0)}
        return compared_settings(self.config) | self._facts | own

    @cached_property
    def changed(self) -> list[str]:
        """The keys in which the run differs from its preset and its method's recipe.

        Only its code knows the recipe of a user's method, and a report executes none. So that of `Method` stands in.
        """
        config = self.config
        chosen = {"preset": config.preset, "method": BASE_RECIPE if self.has_own_method else config.method.name}
        inputs = {}
        if backbone := self.results.get("backbone"):  # as recorded, so that it is not looked up
            inputs = {"model.backbone": backbone["name"], **backbone["inputs"]}

        def recipe_with(keys: dict[str, Any]) -> dict[str, Any]:
            return experiment_settings(with_defaults_of(load_config("custom", keys | chosen), config))

        own, usual = experiment_settings(config), recipe_with(inputs)
        scaled = recipe_with(inputs | {"train.epochs": config.train.epochs})
        del scaled["train.epochs"]  # it stands for all the schedules that follow from it
        if backbone:
            usual["model.backbone"] = scaled["model.backbone"] = recipe_with({})["model.backbone"]
        keys = [key for key in own | usual if key != "method.name"]
        return [key for key in keys if own.get(key) not in (usual.get(key), scaled.get(key, usual.get(key)))]

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Every single figure of the run, by the name that `--metrics` takes."""
        results, representation = self.results, self.analysis.get("representation", {})
        found = {name: results[name] for name in HEADLINE} | {"minutes": sum(results["seconds"].values()) / 60}
        found["final_params_millions"] = results["step_parameters"][-1] / 1e6 if results["step_parameters"] else None
        found |= {name: results.get(name) for name in ("exemplars", "memory_mb", "memory_mb_backbones", "tflop")}
        found |= results.get("scores", {})
        for name, steps in results["other_step_accuracy"].items():
            found |= {f"avg_{name}": fmean(steps), f"last_{name}": steps[-1]}
        found |= results["measurements"][-1] if results["measurements"] else {}
        found |= {f"{name}_representation": representation.get(name) for name in ("bwt", "fwt")}
        return {name: value for name, value in found.items() if isinstance(value, int | float)}


def _has_started(folder: Path) -> bool:
    is_ours = os.path.isfile(folder / "config.yaml") or bool(entries(folder / "checkpoints"))  # noqa: PTH113
    return is_ours and recorded_results(folder) is not None


def _run_folders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the --out of a `cil run` or a `cil sweep`.")
    if _has_started(folder):
        return [folder]
    found = sorted(filter(_has_started, folder.iterdir()))
    if not found:
        raise InputError(f"{folder} holds no run that has started. Give the --out of a `cil run` or a `cil sweep`.")
    return found


def find_runs(folders: Iterable[Path]) -> list[Run]:
    """Read the runs in these folders or directly under them. Each is named by its path below what they all share."""
    unique: dict[Path, Path] = {}
    for path in (path for folder in folders for path in _run_folders(folder)):
        unique.setdefault(path.resolve(), Path(os.path.normpath(path.absolute())))
    if not unique or len(unique) > MAX_RUNS:
        raise InputError(f"A report takes 1 to {MAX_RUNS:,} runs, and these folders hold {len(unique):,}.")
    shared = os.path.commonpath([path.parent for path in unique.values()])
    runs, identities, listings_in = [], [], cache(read_listings)
    for path in unique.values():
        name = os.fsencode(path.relative_to(shared)).decode(errors="replace")
        results, analysis = recorded_results(path) or {}, ANALYSIS.read(path) or {}
        current = analysis.get("tasks") == len(results["step_accuracy"])  # not if the run has gone on since
        config = read_config(path)
        own, listings = digest(config), listings_in(path.parent)
        labels = {listing.label: place for place, listing in enumerate(listings) if listing.digest == own}
        winners = {
            row.label: row.winner for row in listings if row.winner and (row.digest, row.folder) == (own, path.name)
        }
        runs.append(Run(path, name, config, results, analysis if current else {}, labels, winners, {}))
        identities.append(stored_identity(path, config, results))
    return [replace(run, parts=parts) for run, parts in zip(runs, named_parts(identities), strict=True)]


def of_study(runs: Sequence[Run], study: str) -> list[Run]:
    """The runs of one study, with its labels alone."""
    known = {label.study for run in runs for label in run.labels}
    if study not in known:
        advice = suggestion(study, known) if known else "Its `cil sweep` records them, even if all have finished."
        raise InputError(f"None of these runs is recorded as part of the study {study!r}. {advice}")
    labels = [{label: place for label, place in run.labels.items() if label.study == study} for run in runs]
    return [replace(run, labels=own) for run, own in zip(runs, labels, strict=True) if own]
