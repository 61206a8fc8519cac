"""What `cil sweep` prints: the trials and their cost beforehand, and their results and the best setting afterwards."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev

from harness.benchmark.data import reading
from harness.config import Config
from harness.config.resolve import placeless
from harness.experiment.forecast import Forecast
from harness.experiment.reusing import comparable
from harness.reuse.choice import furthest
from harness.reuse.earlier import runs_under, sweep_settings
from harness.reuse.prefix import START, Classes, parting
from harness.storage.entries import entries
from harness.storage.folder import finished_results, read_results
from harness.storage.identity import identity_in, named_parts
from harness.tracking.history import History
from launchers.columns import print_table, printable
from launchers.preflight import Preflight
from launchers.sweeps.sweep_file import Metric
from launchers.sweeps.trials import Trial, unfinished

log = logging.getLogger(__name__)
MOST_COMPARED = 20  # so that a grid of thousands is listed at once. It can only understate the saving.


def savings(
    trials: Sequence[Trial], forecasts: Mapping[Path, Forecast | None], out: Path, preflight: Preflight
) -> dict[Path, Forecast]:
    """The stages that each trial that has not begun can reuse, if they run one after another."""
    earlier: dict[Hashable, deque[tuple[Config, Classes]]] = {}
    stored, found = runs_under(out), {}
    for trial in unfinished(trials):
        if (expected := forecasts[trial.folder]) is None:
            continue
        if (kind := repr(sorted(sweep_settings(trial.config).items()))) not in earlier:
            dataset = preflight.data_at_hand(trial.config, trial.folder)
            runs = comparable(stored, trial.config, dataset) if dataset else []
            begun = ((run.config, run.classes[: len(run.results["step_accuracy"])]) for run in runs)
            earlier[kind] = deque(begun, maxlen=MOST_COMPARED)
        alike, outline = earlier[kind], expected.outline
        if not entries(trial.folder / "checkpoints"):
            limits = [parting(*old, trial.config, expected.classes, outline).at for old in alike]
            reached = furthest(max(limits, default=START), outline)
            found[trial.folder] = expected.before(reached)
        alike.append((trial.config, expected.classes))
    return found


@dataclass
class Setting:
    trials: int = 0
    method: str = ""
    repeats: set[str] = field(default_factory=set)  # the seeds and orders of those that are scored
    figures: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


def _final_value(folder: Path, name: str) -> float | None:
    """The last value that the run logged under this name, as in W&B's summary."""
    values = [row[name] for _, row in History(folder).read() if isinstance(row.get(name), int | float)]
    return values[-1] if values else None


def _settings(trials: Sequence[Trial], name: str) -> dict[str, Setting]:
    """The settings with a finished trial that logs `name`, by label."""
    settings: dict[str, Setting] = defaultdict(Setting)
    for trial in trials:
        setting = settings[trial.setting]
        setting.trials += 1
        setting.method = placeless(trial.config.method.name)
        if (results := finished_results(trial.folder)) and (score := _final_value(trial.folder, name)) is not None:
            setting.repeats.add(repr((trial.config.seed, trial.config.protocol.order)))
            for figure, value in {"avg": results["avg"], "last": results["last"], name: score}.items():
                setting.figures[figure].append(value)
    return {label: setting for label, setting in settings.items() if setting.repeats}


def _mean(values: Sequence[float], form: str) -> str:
    return f"{fmean(values):{form}}" + (f" ± {stdev(values):{form}}" if len(values) > 1 else "")


def _print_means(ranked: dict[str, Setting], name: str, split: str) -> None:
    forms = {name: ".4g"} | {"avg": ".2f", "last": ".2f"}
    rows = [
        [label, f"{len(own.repeats)} of {own.trials}", *(_mean(own.figures[key], form) for key, form in forms.items())]
        for label, own in ranked.items()
    ]
    print(f"\nMean ± standard deviation over seeds and class orders, on the {split} images")
    print_table(["setting", "runs", *forms], rows, str.ljust)


def _have_mixed_data(trials: Sequence[Trial]) -> bool:
    """Whether finished trials that name the same data had different data. That goes unseen if it is not at hand."""
    runs = [
        (trial.config, run) for trial in trials if finished_results(trial.folder) and (run := identity_in(trial.folder))
    ]
    names: dict[Hashable, set[str | None]] = defaultdict(set)
    for (config, _), parts in zip(runs, named_parts([run for _, run in runs]), strict=True):
        names[config.data.path, reading(config)].add(parts["data"])
    return any(len(found) > 1 for found in names.values())


def print_ranking(trials: Sequence[Trial], metric: Metric | None) -> None:
    """Rank the settings by their mean over seeds and class orders.

    Without a metric, repeated settings are listed by `avg`, and none is named the best.
    """
    splits = {results["evaluated_on"] for trial in trials if (results := finished_results(trial.folder))}
    if not splits or not all(trial.setting for trial in trials):  # a study lists its runs, and searches nothing
        return
    if _have_mixed_data(trials):
        log.warning("The trials' data differs, although they name the same, so they are not ranked.")
        return
    by = metric or Metric(name="avg", goal="maximize")
    if not (settings := _settings(trials, by.name)):
        log.warning(f"No trial logs the sweep's metric, {by.name}. Name one such as avg, last or loss.")
        return
    # A setting that lacks some of another's repeats may only have been lucky in those that it has.
    repeat_sets = {frozenset(own.repeats) for own in settings.values()}
    partial = {label for label, own in settings.items() if any(own.repeats < other for other in repeat_sets)}
    scores = {label: own.figures[by.name] for label, own in settings.items()}
    sign = -1 if by.goal == "maximize" else 1
    ranked = sorted(settings, key=lambda label: (label in partial, sign * fmean(scores[label])))
    if any(own.trials > 1 for own in settings.values()):
        _print_means({label: settings[label] for label in ranked}, by.name, " or ".join(sorted(splits)))
    if not metric:
        return
    if len(splits) > 1:
        log.warning("Some trials were scored on validation images and some on test images, so none is named the best.")
        return

    def described(label: str) -> str:
        mean = f", the mean of {len(scores[label])} runs" if len(scores[label]) > 1 else ""
        return f"{printable(label)}, with {fmean(scores[label]):.4g} on the {min(splits)} images{mean}."

    print(f"Best by {by.name} ({by.goal}): {described(ranked[0])}")
    best_for: dict[str, str] = {}
    for label in (label for label in ranked if label not in partial):
        best_for.setdefault(settings[label].method, label)
    if 1 < len(best_for) < len(settings):
        for method, label in best_for.items():
            print(f"Best for {printable(method)}: {described(label)}")
    if partial:
        log.warning(f"{len(partial)} setting(s) lack seeds or orders that others have, and cannot be named the best.")
    if len({frozenset(settings[label].repeats) for label in settings.keys() - partial}) > 1:
        log.warning("The settings ran with different seeds or class orders, which may explain their differences.")
    if splits == {"test"} and len(settings) > 1:
        log.warning("That choice is tuned on the test set. With data.validation_per_class=auto, images are held out.")


def print_outdated(trials: Sequence[Trial]) -> None:
    for change, count in Counter(trial.outdated for trial in trials if trial.outdated).items():
        print(f"{count} trial(s) run again, since their {change} changed. The earlier runs are kept.", flush=True)


def _tflop(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_plan(
    trials: Sequence[Trial], forecasts: Mapping[Path, Forecast | None], out: Path, preflight: Preflight
) -> None:
    """The table of a dry run."""
    rows, saved = [], savings(trials, forecasts, out, preflight)
    for trial in trials:
        expected = forecasts[trial.folder]
        state = f"{trial.outdated} changed" if trial.outdated else "new"
        if read_results(trial.folder):
            state = "complete" if finished_results(trial.folder) else "begun"
        cost = [f"{expected.steps:,}", _tflop(expected.tflop)] if expected else ["", ""]
        reused = saved[trial.folder].steps if trial.folder in saved else 0
        rows.append([trial.label, state, *cost, f"{reused:,}" if reused else "", trial.folder.name])
    print_table(["trial", "state", "steps", "TFLOP", "reused steps", "folder"], rows, str.ljust)
    left = [forecasts[trial.folder] for trial in unfinished(trials)]
    known = [expected for expected in left if expected]
    steps, work = sum(expected.steps for expected in known), sum(expected.tflop or 0 for expected in known)
    is_priced = all(expected.tflop is not None for expected in known)
    cost_left = f": {steps:,} steps, and {'' if is_priced else 'over '}{_tflop(work)} TFLOP" if known else ""
    print(f"{len(trials)} trials, {len(left)} to run{cost_left}.")
    print_outdated(unfinished(trials))
    if saved_steps := sum(saving.steps for saving in saved.values()):
        saved_work = sum(saving.tflop or 0 for saving in saved.values())
        share = f", and save {saved_work / work:.0%} of the arithmetic" if work else ""
        print(f"In this order they reuse {saved_steps:,} of those steps{share}.")
        work -= saved_work

    done = [(finished_results(folder), expected) for folder, expected in forecasts.items()]
    timed = [(sum(results["seconds"].values()), own.tflop) for results, own in done if results and own and own.tflop]
    if timed and known and is_priced:
        hours = work * sum(seconds for seconds, _ in timed) / sum(work for _, work in timed) / 3600
        print(f"At the speed of the finished trials that is {hours:.2f} hours, one at a time.")


def print_outcome(trials: Sequence[Trial], states: Mapping[Path, str], metric: Metric | None) -> None:
    rows = []
    for trial in trials:
        if results := finished_results(trial.folder):
            state = "outdated" if states.get(trial.folder) == "outdated" else "complete"
            figures = [state, f"{results['avg']:.2f}", f"{results['last']:.2f}", results["evaluated_on"]]
        else:
            figures = [states.get(trial.folder, "waiting"), "", "", ""]
        rows.append([trial.label, *figures, trial.folder.name])
    print()
    print_table(["trial", "state", "avg", "last", "split", "folder"], rows, str.ljust)
    if "outdated" not in states.values():
        print_ranking(trials, metric)
