"""What `--from` would reuse, found without writing anything."""

from collections.abc import Sequence
from pathlib import Path

from harness.benchmark.protocol import Benchmark
from harness.config import Config
from harness.experiment.forecast import forecast
from harness.reuse.choice import Choice, choose, classes_of
from harness.reuse.earlier import Earlier, is_run, open_run, runs_under, sweep_settings
from harness.reuse.grown import grown_from
from harness.reuse.prefix import START, from_the_start, parting
from harness.storage.folder import check_own_files
from harness.storage.images import images_of
from harness.version import code_hash
from sharding.dataset import Dataset
from sharding.errors import InputError


def plan_reuse(
    source: Path, config: Config, benchmark: Benchmark, out: Path | None, precision: str | None = None
) -> tuple[Choice | None, str]:
    """The choice, and a sentence on it. A trial that finds nothing among its own sweep's runs says nothing."""
    if not is_run(source):
        return _best_under(source, config, benchmark, out, precision)
    if (stored := open_run(source)) is None:
        return None, f"Reused nothing from {source}: it has not started."
    if (old := stored.with_code_of(config)) is None:
        return None, f"Reused nothing from {source}: the code of your method, backbone or optimiser differs."
    grown, has_other_data = None, not old.has_data(benchmark.dataset)
    if (has_other_data or old.results.get("kept_tasks")) and from_the_start(old.config) == from_the_start(config):
        grown = grown_from(old, config, benchmark)
        benchmark = grown.benchmark
    expected = forecast(config, benchmark)
    choice = choose(old, config, benchmark, images_of(benchmark), expected.outline, grown)
    sentence = choice.sentence(expected.outline, expected.steps)
    if choice.entry and grown and benchmark.class_names[len(old.results["class_names"]) :]:
        sentence += " Its classes come first, whatever their place in the data."
    if choice.entry and old.results.get("code_hash") != code_hash():
        sentence += " Another version of cil-harness trained them."
    return choice, sentence


def comparable(runs: Sequence[Earlier], config: Config, dataset: Dataset) -> list[Earlier]:
    """Those that a run may start from unasked. They had the same data, code and machinery."""
    ours = [old for old in runs if old.results.get("code_hash") == code_hash() and not old.results.get("kept_tasks")]
    alike, settings = filter(None, (old.with_code_of(config) for old in ours)), sweep_settings(config)
    return [old for old in alike if old.sweep_settings == settings and old.has_data(dataset)]


def _best_under(
    sweep: Path, config: Config, benchmark: Benchmark, out: Path | None, precision: str | None
) -> tuple[Choice | None, str]:
    runs = comparable(runs_under(sweep), config, benchmark.dataset)
    runs = [old for old in runs if precision in (None, old.results["precision"])]
    is_own_sweep = out is not None and out.resolve().parent == sweep.resolve()
    nothing = None, "" if is_own_sweep else f"Reused nothing from {sweep}: none of its runs begins as this one does."
    if not runs:
        return nothing
    expected, images, best = forecast(config, benchmark), images_of(benchmark), None
    limits = {old: parting(old.config, old.classes, config, classes_of(benchmark), expected.outline).at for old in runs}
    for old in sorted(runs, key=limits.__getitem__, reverse=True):
        if limits[old] <= (best.reaches if best else START):
            break
        try:
            check_own_files(old.folder, old.config)
            choice = choose(old, config, benchmark, images, expected.outline)
        except InputError:
            continue
        if choice.entry and (best is None or choice.steps > best.steps):
            best = choice
    return (best, best.sentence(expected.outline, expected.steps)) if best else nothing
