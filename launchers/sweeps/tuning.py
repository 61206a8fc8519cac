"""A study that tunes its rows: the same number of trials for each, on validation images, then each winner's runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from random import Random
from statistics import fmean

import numpy as np

from harness import signals
from harness.benchmark.data import SIZES, StandIn
from harness.benchmark.orders import class_order
from harness.config import Config
from harness.config.files import Settings, dotted
from harness.errors import Interrupted, RunError
from harness.storage.folder import finished_results
from harness.studies.labels import RowLabel, Winner
from harness.studies.study import MAX_RUNS, REPEATS, Study, StudyRun, Tune
from launchers.columns import print_table
from launchers.preflight import Preflight
from launchers.sweeps import runner
from launchers.sweeps.runner import Placement
from launchers.sweeps.sweep_file import read_parameters
from launchers.sweeps.trials import Folders, Trial, run_labels
from sharding.errors import InputError

FOLDER = "tuning"  # under the study's --out, so that its report holds only the final runs
NOT_SEARCHED = (*REPEATS, "data.validation_per_class", "data.test_", "data.path")  # they choose the images
DRAWS_PER_TRIAL = 100  # after so many draws that only repeat earlier ones, a search space has no more points


@dataclass
class Search:
    """The tuning of one row, on one preset and at one value of each key of `over`."""

    runs: list[StudyRun]  # the final ones, before tuning
    candidates: list[tuple[Settings, list[Trial]]]  # each point that is tried, with its repeats; none without a space

    @property
    def trials(self) -> list[Trial]:
        return [trial for _, repeats in self.candidates for trial in repeats]

    def winner(self, metric: str) -> tuple[Settings, Winner | None]:
        """The point with the best mean, among those whose trials have all finished. The earlier one wins a tie."""
        if not self.candidates:
            return {}, None
        scored = []
        for point, repeats in self.candidates:
            results = list(filter(None, (finished_results(trial.folder) for trial in repeats)))
            if len(results) == len(repeats):
                scored.append((fmean(found[metric] for found in results), point))
        if not scored:
            raise RunError(f"Every trial of the row {self.runs[0].label!r} failed. Change its search, and run again.")
        score, point = max(scored, key=lambda pair: pair[0])
        return point, Winner(_described(point), metric, score, len(scored), len(self.candidates))


def _described(point: Settings) -> str:
    return " ".join(f"{key}={value}" for key, value in point.items())


def _row_name(run: StudyRun) -> str:
    return f"{run.label} {_described({key: run.settings.get(key) for key in run.over})}".strip()


def _points(study: Study, tune: Tune, label: str, overrides: Settings) -> list[Settings]:
    """Different draws from a row's search space. Rows get the same draws of a key, and more trials extend the list."""
    row, source = study.rows[label], f"The search of the study {study.name}"
    shared = read_parameters(tune.search, source) if tune.search else {}
    own = read_parameters(row.search, f"{source}, row {label!r}") if row.search else {}
    fixed = dotted(row.model_extra or {}, row.over or study.over)
    space = {key: values for key, values in shared.items() if key not in fixed} | own
    space = {key: values for key, values in space.items() if key not in overrides}
    points: dict[str, Settings] = {}
    for index in range(DRAWS_PER_TRIAL * tune.trials if space else 0):
        point = dotted({key: values.draw(Random(f"{key} {index}")) for key, values in space.items()})
        if refused := [key for key in point if key.startswith(NOT_SEARCHED)]:
            raise InputError(f"{source} has {refused[0]}. Scores with another value of it cannot be compared.")
        points.setdefault(_described(point), point)
        if len(points) == tune.trials:
            break
    return list(points.values())


def _divided_order(config: Config, count: int, preflight: Preflight) -> tuple[list[str], list[str]]:
    """A run's class order as two: that of the dataset's first `count` classes, and that of the others."""
    dataset = preflight.dataset(config)
    if not dataset and preflight.dry_run and config.protocol.dataset in SIZES:
        dataset = StandIn(*SIZES[config.protocol.dataset])
    if not dataset:
        raise InputError("`tune: classes` needs the names of the classes. Leave out --no-check-data.")
    names, whole = dataset.class_names, config.changed("protocol", classes=None)
    empty = np.flatnonzero(np.bincount(dataset.labels["train"], minlength=len(names)) == 0).tolist()
    first = class_order(whole.changed("protocol", order="natural").protocol, names, empty)[:count]
    order = class_order(whole.protocol, names, empty)
    tuned = [names[label] for label in order if label in first]
    final = [names[label] for label in order if label not in first]
    if not tuned or not final:
        raise InputError(f"`tune: classes` takes {len(tuned)} of the {len(order)} classes. Both sides need some.")
    return tuned, final


class Tuning:
    """A study's searches, and the final runs that follow from them."""

    def __init__(self, study: Study, tune: Tune, overrides: Settings, place: Placement) -> None:
        self.study, self.tune, self.place = study, tune, place
        self.overrides = {"wandb.group": study.name} | overrides
        by_preset: dict[tuple[str, object], list[StudyRun]] = {}
        for run in study.runs(self.overrides):
            by_preset.setdefault((_row_name(run), run.settings.get("preset")), []).append(run)
        most = len(by_preset) * tune.trials * max(1, len(tune.orders)) * max(1, len(tune.seeds))
        if most > MAX_RUNS:
            raise InputError(f"The study {study.name} has {most:,} tuning trials, and takes {MAX_RUNS:,}. Try fewer.")
        self.folders = Folders(place.out / FOLDER, place.preflight)
        self.searches = [self._search(runs) for runs in by_preset.values()]

    def _search(self, runs: list[StudyRun]) -> Search:
        first = runs[0]
        axes = {"protocol.order": self.tune.orders, "seed": self.tune.seeds}
        axes = {key: values for key, values in axes.items() if values and key not in self.overrides}
        repeats = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
        points = _points(self.study, self.tune, first.label, self.overrides)
        return Search(runs, [(point, [self._trial(first, point | repeat) for repeat in repeats]) for point in points])

    def _trial(self, run: StudyRun, values: Settings) -> Trial:
        config = self._config(run, values, for_tuning=True)
        label = f"{_row_name(run)} {_described(values)}"
        return self.folders.trial(label, config, RowLabel(self.study.name, run.label))

    def _config(self, run: StudyRun, values: Settings, for_tuning: bool) -> Config:
        """The config of a tuning trial or of a final run. Only the former holds out validation images."""
        held_out = (run.config.data.validation_per_class or "auto") if for_tuning else 0
        settings = run.settings | values | {"data.validation_per_class": held_out}
        config = self.study.config(run.label, settings)
        if self.tune.classes:
            tuned, final = _divided_order(config, self.tune.classes, self.place.preflight)
            config = self.study.config(run.label, settings | {"protocol.order": tuned if for_tuning else final})
        return config

    def final_trials(self, winners: Sequence[tuple[Settings, Winner | None]]) -> list[Trial]:
        """The study's runs, with the winning point of each search."""
        folders, trials = Folders(self.place.out, self.place.preflight), []
        chosen = [(run, *won) for search, won in zip(self.searches, winners, strict=True) for run in search.runs]
        for (run, point, winner), label in zip(chosen, run_labels([run for run, _, _ in chosen]), strict=True):
            config = self._config(run, point, for_tuning=False)
            trial = folders.trial(label, config, RowLabel(self.study.name, run.label))
            trials.append(replace(trial, winner=winner))
        return trials


def _print_winners(searches: Sequence[Search], winners: Sequence[Winner | None], metric: str) -> None:
    rows = [
        [
            _row_name(search.runs[0]),
            search.runs[0].config.preset,
            won.values,
            f"{won.score:.2f}",
            f"{won.finished} of {won.trials}",
        ]
        for search, won in zip(searches, winners, strict=True)
        if won
    ]
    print()
    print_table(["row", "preset", "winner", f"validation {metric}", "finished settings"], rows, str.ljust)
    print(flush=True)


def run_tuned_study(study: Study, overrides: Settings, place: Placement, count: int | None) -> None:
    """Tune each row, then run its winner. `count` replaces the study's number of trials.

    A trial that fails, as when its rate is too high, only loses. The command still fails, after the final runs.
    """
    assert study.tune
    tuning = Tuning(study, study.tune.model_copy(update={"trials": count or study.tune.trials}), overrides, place)
    searches, metric = tuning.searches, study.tune.metric
    trials, ended = [trial for search in searches for trial in search.trials], []
    # Any point shows what the final runs would refuse, and about what they cost.
    likely = tuning.final_trials([(search.candidates[0][0] if search.candidates else {}, None) for search in searches])
    forecasts = runner.check_trials(likely, place.preflight)
    apart = replace(place, out=place.out / FOLDER, wait=True)
    if place.preflight.dry_run and not all(finished_results(trial.folder) for trial in trials):
        runner.show(trials, apart)
        steps = sum(expected.steps for expected in forecasts.values() if expected)
        cost = f", of about {steps:,} steps in all" if steps else ""
        print(f"Then the winners have {len(likely)} final runs{cost}.")
        return
    if trials and not place.preflight.dry_run:
        print("Tuning each row on validation images.", flush=True)
        with signals.catching():
            ended = runner.run_trials(trials, apart, None)
            if signals.stop_requested():
                raise Interrupted(runner.STOPPED_MESSAGE)
        runner.require_finished([(label, state) for label, state in ended if state != "failed"])

    winners = [search.winner(metric) for search in searches]
    _print_winners(searches, [winner for _, winner in winners], metric)
    if place.preflight.dry_run:
        runner.show(tuning.final_trials(winners), place)
        return
    runner.require_finished(ended + runner.run_trials(tuning.final_trials(winners), place, None))
