"""A sweep's or a study's trials: their configs, and the folder that each runs in or has already run in."""

import hashlib
import itertools
import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from typing import Any

from harness.config import Config, experiment_settings, flatten, load_config, resolve, stored_config
from harness.config.files import Settings, dotted, shipped_names
from harness.config.pretrained import stored_in
from harness.config.stored import as_started
from harness.storage.folder import finished_results, has_begun, read_config
from harness.storage.identity import PARTS, data_of, differences, identity_in, planned_identity
from harness.studies.labels import RowLabel, Winner
from harness.studies.study import REPEATS, Study, StudyRun
from launchers.preflight import Preflight
from launchers.sweeps.sweep_file import SweepFile
from sharding.errors import InputError
from sharding.files.records import Record

log = logging.getLogger(__name__)
REPEAT_KEYS = ("seed", "protocol.order")  # trials that differ only in these are repeats of one setting
GRIDS = Record("grids.json", 1, "Delete it, and a q_uniform grid that has begun also tries its max.")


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
    outdated: str = ""  # what has changed since an earlier run of these settings, such as "code"
    winner: Winner | None = None  # if the study has tuned its row


def _label(settings: Mapping[str, Any], keys: Sequence[str]) -> str:
    return " ".join(f"{key.removeprefix('method.')}={settings.get(key)}" for key in keys)


def _varying(points: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for point in points for key in point)
    return [key for key in keys if len({str(point.get(key)) for point in points}) > 1]


def outdated(config: Config, folder: Path, preflight: Preflight) -> list[str]:
    """The parts of its identity, such as "code", in which the run in `folder` is not what `config` would run now."""
    if not (run := identity_in(folder)):
        return []
    with stored_in(folder):
        found = set(differences(run, planned_identity(config, preflight.data_at_hand(config, folder))))
    accepts_edits = config.checkpoint.accept_edits
    if not has_begun(folder) or (accepts_edits and not finished_results(folder)):
        found.discard("code")
    if "images" in run.inherited or ("code" in run.inherited and not accepts_edits):
        found.add("inherited")
    return [part for part in PARTS if part in found]


class Folders:
    """Gives an experiment the folder under `out` that already holds it, whatever that is called, or else a new one.

    `swept` keys tell trials apart even if they may change between one run's starts, as data.path may.
    """

    def __init__(self, out: Path, preflight: Preflight, swept: Sequence[str] = ()) -> None:
        if out.is_file() or (out / "config.yaml").exists():
            kind = "a file" if out.is_file() else "one run's folder"
            raise InputError(f"{out} is {kind}. A sweep's --out holds a folder for each trial; choose another.")
        self.out, self.preflight, self.swept = out, preflight, [key for key in swept if key != "preset"]
        self.runs: dict[Path, Config] = {}  # those that are stored, and the trials that have been given a new folder
        self.alike: dict[str, list[Path]] = defaultdict(list)  # by `_key`
        self._data_checked: dict[tuple[Path, str | None], bool] = {}
        for folder, stored in _stored_runs(out):
            self._add(folder, stored)
        # Runs that a release made. No newer run has this rule, unless it ends a release's sweep.
        self.released = [folder for folder, stored in self.runs.items() if "scored-copies" in stored.kept_rules]

    def _add(self, folder: Path, config: Config) -> None:
        if folder not in self.runs:
            self.runs[folder] = config
            self.alike[self._key(config)].append(folder)

    def _swept_values(self, config: Config) -> Settings:
        settings = flatten(config.as_dict())
        return {key: settings[key] for key in self.swept if key in settings}

    def _key(self, config: Config) -> str:
        """Runs that have the same settings have the same key. A user's method may have gained or lost some."""
        settings = self._swept_values(config) | resolve.compared_settings(config)
        own = settings.keys() - {"method.name", *self.swept} if ":" in config.method.name else ()
        return repr(sorted(item for item in settings.items() if not (item[0] in own and item[0].startswith("method."))))

    def with_settings_of(self, config: Config) -> list[Path]:
        return [
            folder for folder in self.alike[self._key(config)] if not resolve.differences(self.runs[folder], config)
        ]

    def begun_by_release(self, config: Config) -> Config | None:
        """The settings of a run that a release stored for this trial's sweep, on the same data."""
        of_the_sweep = [folder for folder in self.released if self.runs[folder].wandb.group == config.wandb.group]
        return self._on_same_data(config, of_the_sweep if config.wandb.group else [])

    def _on_same_data(self, config: Config, folders: Sequence[Path]) -> Config | None:
        return next((self.runs[folder] for folder in folders if self._has_data(folder, config.data.path)), None)

    def _has_data(self, folder: Path, path: str | None) -> bool:
        """Whether the run in `folder` had the data that is at `path`, as far as can be told."""
        if (folder, path) not in self._data_checked:
            run = identity_in(folder)
            dataset = self.preflight.data_at_hand(self.runs[folder].changed("data", path=path), folder)
            self._data_checked[folder, path] = not (run and run.data and dataset) or run.data.is_same(data_of(dataset))
        return self._data_checked[folder, path]

    def as_begun(self, config: Config) -> Config:
        """`config` under the rules of the release that began its sweep or its run, so that trials stay comparable."""
        second = resolve.with_released_recipe(config).changed("train", frozen_precision="same", classifier_views=0)
        earlier = [folder for folder in self.with_settings_of(second) if folder in self.released]
        first = self.with_settings_of(second.changed("train", min_steps=0))
        earlier += [folder for folder in first if folder in self.released and self.runs[folder].is_from_first_release]
        begun = self.begun_by_release(config) or self._on_same_data(config, earlier)
        return as_started(config, begun) if begun else config

    def began_with_max(self, group: str | None) -> bool:
        """Whether the first release began this sweep. Its `q_uniform` grids included `max`, where W&B's stop short."""
        if group in (GRIDS.read(self.out) or {}).get("as_in_wandb", []):  # the second release listed its own sweeps
            return False
        released = (self.runs[folder] for folder in self.released)
        return any(stored.wandb.group == group and stored.is_from_first_release for stored in released)

    def trial(self, label: str, config: Config, row: RowLabel | None = None) -> Trial:
        """The trial of `config`. If the code or the data has changed since it ran, it gets a new folder."""
        config = self.as_begun(config)
        changes = {folder: outdated(config, folder, self.preflight) for folder in self.with_settings_of(config)}
        if current := [folder for folder, parts in changes.items() if not parts]:
            folder = max(current, key=lambda folder: bool(finished_results(folder)))
        else:
            folder = self._new_folder(label, config)
            self._add(folder, config)
        changed = min(filter(None, changes.values()), key=len, default=[])
        return Trial(label, config, folder, row, " and ".join(changed))

    def _new_folder(self, label: str, config: Config) -> Path:
        words = (re.sub(r"[^a-z0-9.]+", "-", word).strip("-.") for word in label.lower().split())
        slug = "_".join(filter(None, words))[:80] or "trial"
        settings = json.dumps(experiment_settings(config) | self._swept_values(config), sort_keys=True)
        name = f"{slug}-{hashlib.sha256(settings.encode()).hexdigest()[:10]}"
        folders = (self.out / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
        return next(folder for folder in folders if folder not in self.runs)


def trial_config(sweep: SweepFile, point: Settings, overrides: Settings) -> Config:
    place = {"wandb.group": sweep.name, "wandb.project": sweep.header.project, "wandb.entity": sweep.header.entity}
    settings = dotted({key: value for key, value in place.items() if value}, point, overrides)
    return load_config(str(settings.pop("preset", "custom")), settings)


def _tuning_config(sweep: SweepFile, point: Settings, overrides: Settings, folders: Folders) -> Config:
    """A trial's config. If the sweep chooses among settings, it holds validation images out, unless told otherwise."""
    config, given = trial_config(sweep, point, overrides), dotted(point, overrides)
    chooses = any(key not in REPEAT_KEYS for key in swept_keys(sweep, overrides))
    names_its_split = "data.validation_per_class" in given or given.get("data.test_split")
    if not chooses or names_its_split or config.data.validation_per_class:
        return config
    if (begun := folders.begun_by_release(config)) and not begun.data.validation_per_class:
        return config
    return config.changed("data", validation_per_class="auto")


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


def _points(sweep: SweepFile, overrides: Settings, folders: Folders, count: int | None) -> list[Settings]:
    """The points that the search visits. A sweep that is under way keeps the grid that it began with."""
    free = {key: parameter for key, parameter in sweep.parameters.items() if key not in overrides}
    short = ", ".join(key for key, parameter in free.items() if parameter.grid_size() != parameter.grid_size(True))
    if sweep.header.method != "grid" or not short:
        return sweep.points(overrides, count)
    with_max = folders.began_with_max(overrides.get("wandb.group", sweep.name))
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
    chosen = [key for key in keys if key not in REPEAT_KEYS]
    return [(_label(point, keys) or sweep.name, _label(point, chosen) or sweep.name) for point in points]


def sweep_trials(
    sweep: SweepFile, overrides: Settings, out: Path, preflight: Preflight, count: int | None
) -> list[Trial]:
    """The trials of a grid or random search. Points that come to the same experiment are one trial."""
    folders = Folders(out, preflight, swept_keys(sweep, overrides))
    points = _points(sweep, overrides, folders, count)
    _note_unused(sweep, overrides)
    trials: dict[Path, Trial] = {}
    for point, (label, setting) in zip(points, labelled(sweep, points), strict=True):
        try:
            trial = folders.trial(label, _tuning_config(sweep, point, overrides, folders))
        except InputError as error:
            raise InputError(f"Trial {label}: {error}") from None
        trials.setdefault(trial.folder, replace(trial, setting=setting))
    return list(trials.values())


def tidied(sweep: SweepFile, point: Settings) -> Settings:
    known = sweep.parameters
    return {key: known[key].without_noise(value) if key in known else value for key, value in point.items()}


def steered_trial(sweep: SweepFile, point: Settings, overrides: Settings, folders: Folders) -> Trial:
    """The trial for W&B's `point`. It has our grid's values, unless it began with W&B's, whose last digits differ."""
    if not folders.with_settings_of(folders.as_begun(_tuning_config(sweep, point, overrides, folders))):
        point = tidied(sweep, point)
    label = _label(point, swept_keys(sweep, overrides)) or sweep.name
    return folders.trial(label, _tuning_config(sweep, point, overrides, folders))


def example_trial(sweep: SweepFile, overrides: Settings, out: Path, preflight: Preflight) -> Trial:
    """One point of the search, to check and to cost before W&B has chosen any."""
    point = {key: parameter.draw(Random(0)) for key, parameter in sweep.parameters.items() if key not in overrides}
    return steered_trial(sweep, dotted(point), overrides, Folders(out, preflight, swept_keys(sweep, overrides)))


def run_labels(runs: Sequence[StudyRun]) -> list[str]:
    """For each run of a study, its row's label with its values of `over`, and the repeats that vary."""
    points = [
        flatten(run.config.as_dict()) | {"preset": Path(run.settings.get("preset", "custom")).name} for run in runs
    ]
    keys = _varying([{key: point[key] for key in REPEATS} for point in points])
    labels = (f"{run.label} {_label(point, [*run.over, *keys])}" for run, point in zip(runs, points, strict=True))
    return [label.replace("protocol.", "").strip() for label in labels]


def study_trials(study: Study, overrides: Settings, out: Path, preflight: Preflight, count: int | None) -> list[Trial]:
    """The runs of a study. Rows that are the same experiment are all listed, and share a folder."""
    runs = study.runs({"wandb.group": study.name} | overrides)
    if not runs:
        raise InputError(f"The study {study.name} has only published figures, and nothing to run.")
    folders, listed = Folders(out, preflight), list(zip(run_labels(runs), runs, strict=True))[:count]
    return [folders.trial(label, run.config, RowLabel(study.name, run.label)) for label, run in listed]


def unfinished(trials: Sequence[Trial]) -> list[Trial]:
    """One trial for each folder that still has work."""
    return list({trial.folder: trial for trial in trials if not finished_results(trial.folder)}.values())
