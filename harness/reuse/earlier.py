"""An earlier run, as far as choosing what to reuse goes. Nothing here writes in its folder."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

from harness.benchmark.data import checked_benchmark
from harness.config import Config, flatten
from harness.config.begun import with_frozen_path_of
from harness.config.files import Settings
from harness.config.resolve import FREE_KEYS
from harness.reuse.prefix import Classes, from_the_start
from harness.storage.entries import Damaged
from harness.storage.folder import Results, check_own_files, read_config, recorded_results
from harness.storage.images import TaskImages, images_of, read_images
from sharding.errors import InputError

LABEL_KEYS = ("wandb.", "preset", "format")


def by_task(names: list[str], sizes: list[int]) -> Classes:
    return [names[start:end] for start, end in pairwise([0, *accumulate(sizes)])]


def sweep_settings(config: Config) -> Settings:
    """What a trial shares with any run that it starts from. A sweep may be about where and how its trials run."""
    settings = flatten(config.as_dict())
    free = {key: value for key, value in settings.items() if key.startswith(FREE_KEYS)}
    return from_the_start(config) | {key: value for key, value in free.items() if not key.startswith(LABEL_KEYS)}


@dataclass(eq=False)
class Earlier:
    folder: Path
    config: Config
    results: Results

    @property
    def classes(self) -> Classes:
        return by_task(self.results["class_names"], self.results["classes_per_task"])

    @cached_property
    def sweep_settings(self) -> Settings:
        return sweep_settings(self.config)

    @cached_property
    def images(self) -> list[TaskImages] | None:
        """The first release kept no list of them. It can be made again while the run's data is still in its place."""
        with suppress(Damaged):
            return read_images(self.folder, self.results)
        with suppress(InputError):
            benchmark = checked_benchmark(self.config, self.results)
            is_same = benchmark.dataset.fingerprint == self.results["dataset"]["fingerprint"]
            return images_of(benchmark) if is_same and not self.results.get("kept_tasks") else None
        return None


def building_on(source: Path, config: Config) -> Config:
    """`config` for a run that starts from `source`, which a default that is newer than it must not set apart."""
    old = open_run(source) if is_run(source) else None
    return with_frozen_path_of(config, old.config) if old else config


def is_run(folder: Path) -> bool:
    return (folder / "config.yaml").exists() or (folder / "checkpoints").exists()


def open_run(folder: Path) -> Earlier | None:
    """None if it has not started."""
    config, results = read_config(folder), recorded_results(folder)
    check_own_files(folder, config)
    return Earlier(folder, config, results) if results else None


def runs_under(sweep: Path) -> list[Earlier]:
    found = []
    for path in sorted(sweep.glob("*/checkpoints")):
        with suppress(InputError):  # another program's folder, or a run that is damaged or whose method is gone
            if results := recorded_results(path.parent):
                found.append(Earlier(path.parent, read_config(path.parent), results))
    return found


def check_source(source: Path, out: Path) -> None:
    """What `--from` names: a run, or a folder of runs such as a sweep's."""
    if source.resolve() == out.resolve():
        raise InputError(f"--from and --out are both {out}. To continue that run, leave out --from.")
    if is_run(source):
        if source.resolve() in out.resolve().parents:
            raise InputError(f"--out lies inside {source}, which --from never changes. Choose a folder beside it.")
        open_run(source)
    elif source.resolve() != out.resolve().parent and not any(source.glob("*/config.yaml")):
        raise InputError(f"--from {source} holds no run. Give the --out of an earlier `cil run` or `cil sweep`.")
