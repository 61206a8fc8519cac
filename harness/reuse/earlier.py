"""An earlier run, as far as choosing what to reuse goes. Nothing here writes in its folder."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

from harness.benchmark.data import benchmark_on
from harness.config import Config, flatten
from harness.config.files import Settings
from harness.config.resolve import CODE_KEYS, FREE_KEYS, placeless, resolved_config
from harness.config.trust import check_commands
from harness.reuse.prefix import Classes, from_the_start
from harness.storage.entries import Damaged
from harness.storage.folder import Results, check_own_files, read_config, recorded_results
from harness.storage.identity import Identity, data_of, differences, planned_identity, stored_identity
from harness.storage.images import TaskImages, images_of, known_images, read_images
from sharding.dataset import Dataset
from sharding.errors import InputError

LABEL_KEYS = ("wandb.", "preset", "format", "kept_rules")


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
    def identity(self) -> Identity:
        return stored_identity(self.folder, self.config, self.results)

    @cached_property
    def images(self) -> list[TaskImages] | None:
        """Each task's images. The first release kept no list, so one is made while its data is still in its place."""
        try:
            check_commands(self.config)
        except InputError:  # so its data is not opened
            return known_images(self.folder, self.config.changed("data", path=None), self.results)
        return known_images(self.folder, self.config, self.results)

    def images_in(self, dataset: Dataset) -> list[TaskImages] | None:
        """Its list of images, or if that is lost, the same from `dataset`, provided that this is the run's data."""
        with suppress(Damaged):
            return read_images(self.folder, self.results)
        if self.results.get("kept_tasks") or not self.has_data(dataset):
            return None
        return images_of(benchmark_on(self.config, dataset, self.results))

    def has_data(self, dataset: Dataset) -> bool:
        return self.identity.data is not None and self.identity.data.is_same(data_of(dataset))

    def with_code_of(self, config: Config) -> "Earlier | None":
        """This run with `config`'s own copy of the user's code, or None if that is not the code that it ran.

        Its settings can then be examined without executing anything of the run's.
        """
        own = {placeless(reference): reference for reference in config.own_code}
        if own.keys() != set(map(placeless, self.config.own_code)) or self.results.get("earlier_code"):
            return None
        if not own:
            return self
        if "code" in differences(self.identity, planned_identity(config)):
            return None
        settings = flatten(self.config.as_dict())
        moved = {key: own.get(placeless(name), name) for key, name in settings.items() if key.endswith(CODE_KEYS)}
        return Earlier(self.folder, resolved_config(settings | moved), self.results)


def is_run(folder: Path) -> bool:
    return (folder / "config.yaml").exists() or (folder / "checkpoints").exists()


def open_run(folder: Path) -> Earlier | None:
    """The run in `folder`, or None if it has not started."""
    config, results = read_config(folder), recorded_results(folder)
    check_own_files(folder, config)
    return Earlier(folder, config, results) if results else None


def runs_under(sweep: Path) -> list[Earlier]:
    """The runs in a sweep's folder. Take `with_code_of` of each before asking for its `sweep_settings`."""
    found = []
    for path in sorted(sweep.glob("*/checkpoints")):
        with suppress(InputError):  # another program's folder, or a run that is damaged
            if results := recorded_results(path.parent):
                found.append(Earlier(path.parent, read_config(path.parent), results))
    return found


def check_source(source: Path, out: Path) -> Config | None:
    """Refuse what `--from` cannot name. Returns the settings of a run, and None for a folder of runs."""
    if source.resolve() == out.resolve():
        raise InputError(f"--from and --out are both {out}. To continue that run, leave out --from.")
    if is_run(source):
        if source.resolve() in out.resolve().parents:
            raise InputError(f"--out lies inside {source}, which --from never changes. Choose a folder beside it.")
        return old.config if (old := open_run(source)) else None
    if source.resolve() != out.resolve().parent and not any(source.glob("*/config.yaml")):
        raise InputError(f"--from {source} holds no run. Give the --out of an earlier `cil run` or `cil sweep`.")
    return None
