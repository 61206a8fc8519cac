"""A sweep's or a study's trials: their configs, and the folder that each runs in or has already run in."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from typing import Any

from harness.config import Config, experiment_settings, flatten, load_config, stored_config
from harness.config.files import Settings, dotted, shipped_names
from harness.config.stored import as_started
from harness.storage.folder import finished_results, read_config
from harness.studies.labels import RowLabel
from harness.studies.study import REPEATS, load_study
from launchers.sweeps.sweep_file import SweepFile
from sharding.errors import InputError
from sharding.files.records import Record

log = logging.getLogger(__name__)
GRIDS = Record("grids.json", 1, "Delete it, and a q_uniform grid that has begun also tries its max.")


def began_with_max(out: Path, group: str | None) -> bool:
    """Whether the first release began this sweep. Its `q_uniform` grids included `max`, where W&B's stop short."""
    if group in (GRIDS.read(out) or {}).get("as_in_wandb", []):  # the second release listed its own sweeps
        return False
    return any(stored.wandb.group == group and stored.is_from_first_release for _, stored in _stored_runs(out))


def _stored_runs(out: Path) -> Iterator[tuple[Path, Config]]:
    """The runs under `out` that have started, and then those that were queued."""
    for file in (*sorted(out.glob("*/config.yaml")), *sorted(out.glob("*/slurm/config.yaml"))):
        with suppress(InputError):  # another program's folder
            started = file.parents[1] == out
            yield (file.parent, read_config(file.parent)) if started else (file.parents[1], stored_config(file))


@dataclass(frozen=True)
class Trial:
    label: str
    setting: str = field(default="", kw_only=True)  # in a sweep: the label less its seed and class order
    config: Config
    folder: Path
    row: RowLabel | None = None  # in a study


def _label(settings: Mapping[str, Any], keys: Sequence[str]) -> str:
    return " ".join(f"{key.removeprefix('method.')}={settings.get(key)}" for key in keys)


def _varying(points: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for point in points for key in point)
    return [key for key in keys if len({str(point.get(key)) for point in points}) > 1]


class Folders:
    """Gives an experiment the folder under `out` that already holds it, whatever that is called, or else a new one.

    `swept` keys tell trials apart even if they may change between one run's starts, as data.path may.
    """

    def __init__(self, out: Path, swept: Sequence[str] = ()) -> None:
        if out.is_file() or (out / "config.yaml").exists():
            kind = "a file" if out.is_file() else "one run's folder"
            raise InputError(f"{out} is {kind}. A sweep's --out holds a folder for each trial; choose another.")
        self.out, self.swept = out, [key for key in swept if key != "preset"]
        self.known: dict[str, Path] = {}
        self.older: dict[str | None, Config] = {}  # runs stored before some default existed, by digest and by sweep
        for folder, stored in _stored_runs(out):
            digest = self.digest(stored)
            if stored.kept_rules:
                self.older |= {digest: stored, stored.wandb.group: stored}
            if digest not in self.known or (finished_results(folder) and not finished_results(self.known[digest])):
                self.known[digest] = folder

    def holds(self, config: Config) -> bool:
        return self.digest(self._as_begun(config)) in self.known

    def digest(self, config: Config) -> str:
        settings = flatten(config.as_dict())
        identity = experiment_settings(config) | {key: settings[key] for key in self.swept if key in settings}
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]

    def trial(self, label: str, config: Config, row: RowLabel | None = None) -> Trial:
        config = self._as_begun(config)
        digest = self.digest(config)
        words = (re.sub(r"[^a-z0-9.]+", "-", word).strip("-.") for word in label.lower().split())
        slug = "_".join(filter(None, words))[:80] or "trial"
        return Trial(label, config, self.known.setdefault(digest, self.out / f"{slug}-{digest}"), row)

    def _as_begun(self, config: Config) -> Config:
        """A sweep that was begun without a default ends without it, so that its trials stay comparable."""
        second = config.changed("train", frozen_precision="same", classifier_views=0)  # as the releases stored it
        first = second.changed("train", min_steps=0)
        places = config.wandb.group, self.digest(second), self.digest(first)
        begun = [self.older[place] for place in places if place and place in self.older]
        return as_started(config, begun[0]) if begun else config


def trial_config(sweep: SweepFile, point: Settings, overrides: Settings) -> Config:
    place = {"wandb.group": sweep.name, "wandb.project": sweep.header.project, "wandb.entity": sweep.header.entity}
    settings = dotted({key: value for key, value in place.items() if value}, point, overrides)
    return load_config(str(settings.pop("preset", "custom")), settings)


def _note_unused(sweep: SweepFile, overrides: Settings) -> None:
    words = [word for word in sweep.header.command or [] if word and "${" not in word and not word.startswith("-")]
    keys = {word: "preset" if word in shipped_names("protocols") else word.partition("=")[0] for word in words}
    given = sweep.parameters.keys() | overrides.keys()
    if unused := [word for word, key in keys.items() if key != word and dotted({key: 0}).keys() - given]:
        log.warning(f"Only `wandb agent` runs the file's command, so this is not applied: {' '.join(unused)}")
    if sweep.header.early_terminate:
        log.warning("Only W&B's server applies early_terminate (see --agent), so every trial runs to its end.")


def swept_keys(sweep: SweepFile, overrides: Settings) -> list[str]:
    varied = (key for key, parameter in sweep.parameters.items() if parameter.grid_size(with_max=True) != 1)
    return [key for key in varied if key not in overrides]


def _points(sweep: SweepFile, overrides: Settings, out: Path, count: int | None) -> list[Settings]:
    """A sweep that is under way keeps the grid that it began with."""
    free = {key: parameter for key, parameter in sweep.parameters.items() if key not in overrides}
    short = ", ".join(key for key, parameter in free.items() if parameter.grid_size() != parameter.grid_size(True))
    if sweep.header.method != "grid" or not short:
        return sweep.points(overrides, count)
    with_max = began_with_max(out, overrides.get("wandb.group", sweep.name))
    if with_max:
        log.warning(f"This sweep began with the max of {short} on its grid, and keeps it. W&B's grid leaves it out.")
    else:
        log.warning(f"As in W&B, the grid of {short} stops short of max. To try that too, list the values.")
    return sweep.points(overrides, count, with_max)


def labelled(sweep: SweepFile, points: Sequence[Settings], swept: Sequence[str] = ()) -> list[tuple[str, str]]:
    """The label of each point, and that of its setting. `swept` keys are named even if these points agree on them."""
    points = [dotted(point) for point in points]
    named = [key for key in swept if any(key in point for point in points)]
    keys = list(dict.fromkeys(named + _varying(points)))
    chosen = [key for key in keys if key not in ("seed", "protocol.order")]
    return [(_label(point, keys) or sweep.name, _label(point, chosen) or sweep.name) for point in points]


def sweep_trials(sweep: SweepFile, overrides: Settings, out: Path, count: int | None) -> list[Trial]:
    """Points that come to the same experiment are one trial."""
    folders = Folders(out, swept_keys(sweep, overrides))
    points = _points(sweep, overrides, out, count)
    _note_unused(sweep, overrides)
    trials: dict[Path, Trial] = {}
    for point, (label, setting) in zip(points, labelled(sweep, points), strict=True):
        try:
            trial = folders.trial(label, trial_config(sweep, point, overrides))
        except InputError as error:
            raise InputError(f"Trial {label}: {error}") from None
        trials.setdefault(trial.folder, replace(trial, setting=setting))
    return list(trials.values())


def tidied(sweep: SweepFile, point: Settings) -> Settings:
    known = sweep.parameters
    return {key: known[key].without_noise(value) if key in known else value for key, value in point.items()}


def steered_trial(sweep: SweepFile, point: Settings, overrides: Settings, folders: Folders) -> Trial:
    """It has our grid's values, unless it has begun with those of W&B, which differ in the last digits."""
    keys = swept_keys(sweep, overrides)
    exact = trial_config(sweep, point, overrides)
    if not folders.holds(exact):
        point = tidied(sweep, point)
    return folders.trial(_label(point, keys) or sweep.name, trial_config(sweep, point, overrides))


def agent_trial(sweep: SweepFile, point: Settings, overrides: Settings, out: Path) -> Trial:
    return steered_trial(sweep, point, overrides, Folders(out, swept_keys(sweep, overrides)))


def example_trial(sweep: SweepFile, overrides: Settings, out: Path) -> Trial:
    """One point of the search, to check and to cost before W&B has chosen any."""
    point = {key: parameter.draw(Random(0)) for key, parameter in sweep.parameters.items() if key not in overrides}
    return agent_trial(sweep, dotted(point), overrides, out)


def study_trials(source: str, overrides: Settings, out: Path, count: int | None) -> list[Trial]:
    """Rows that are the same experiment are all listed, and share a folder."""
    study = load_study(source)
    runs = study.runs({"wandb.group": study.name} | overrides)
    if not runs:
        raise InputError(f"The study {study.name} has only published figures, and nothing to run.")
    points = [flatten(config.as_dict()) for _, config in runs]
    keys = _varying([{key: point[key] for key in REPEATS} for point in points])
    folders = Folders(out)
    return [
        folders.trial(
            f"{row} {_label(point, keys)}".replace("protocol.", "").strip(), config, RowLabel(study.name, row)
        )
        for (row, config), point in zip(runs, points, strict=True)
    ][:count]


def unfinished(trials: Sequence[Trial]) -> list[Trial]:
    """One for each folder that still has work."""
    return list({trial.folder: trial for trial in trials if not finished_results(trial.folder)}.values())
