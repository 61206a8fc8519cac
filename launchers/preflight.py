"""Find what would be refused later, before a run waits in a queue or behind other trials."""

import logging
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from harness.benchmark.data import SIZES, Results, StandIn, benchmark_on, configured_dataset, reading
from harness.benchmark.notices import doubts, notices
from harness.benchmark.protocol import Benchmark
from harness.config import Config, experiment_settings
from harness.config.pretrained import stored_in
from harness.experiment.forecast import Forecast, forecast
from harness.storage.backbone import backbone_summary
from harness.storage.folder import recorded_results
from harness.storage.identity import check_same_data, check_same_experiment
from sharding.dataset import Dataset, Reading
from sharding.errors import InputError

log = logging.getLogger(__name__)
SIZING_KEYS = ("protocol.", "data.")  # their numbers, such as a budget, decide how many steps there are


def print_notices(config: Config, benchmark: Benchmark, known: Collection[str] = ()) -> set[str]:
    """Print what the run will say of its data at its start, except for the `known` lines. Returns them all."""
    chosen, doubtful = notices(config, benchmark), doubts(config, benchmark)
    for line in chosen:
        if line not in known:
            print(line, file=sys.stderr)
    for line in doubtful:
        if line not in known:
            log.warning(line)
    return {*chosen, *doubtful}


class Preflight:
    """Opens each dataset once, however many runs use it.

    For a dry run the data may be left out. Data that only the compute nodes can see is not opened at all.
    """

    def __init__(self, dry_run: bool = False, open_data: bool = True) -> None:
        self.dry_run, self.open_data = dry_run, open_data
        self.datasets: dict[tuple[str | None, Reading], Dataset] = {}
        self.forecasts: dict[str, Forecast] = {}
        self.said: set[str] = set()

    def dataset(self, config: Config, begun: Results | None = None) -> Dataset | None:
        path = config.data.path
        if path is None and self.dry_run and config.protocol.dataset in SIZES:
            return None
        if path is not None and not self.open_data:
            return None
        key = path, reading(config, begun)
        if key not in self.datasets:
            self.datasets[key] = configured_dataset(config, begun)
        return self.datasets[key]

    def data_at_hand(self, config: Config, out: Path) -> Dataset | None:
        """The data of the run in `out`, or None if it cannot be opened: results outlive their data."""
        with suppress(InputError):
            return self.dataset(config, recorded_results(out))
        return None

    def check(self, config: Config, out: Path) -> Forecast | None:
        """Raise what the run would refuse. Returns its forecast, if the data or its published size is known."""
        with stored_in(out):
            check_same_experiment(out, config)
            backbone_summary(config)  # fetched now, because a compute node may have no network
            return self._forecast(config, out)

    def _forecast(self, config: Config, out: Path) -> Forecast | None:
        begun = recorded_results(out)
        dataset = self.dataset(config, begun)
        if dataset:
            check_same_data(out, dataset)
        elif config.protocol.dataset in SIZES and self.dry_run:
            dataset = StandIn(*SIZES[config.protocol.dataset])
        else:
            return None
        # Trials that differ only in seeds, weights and rates take the same steps, and a forecast builds every network.
        settings = experiment_settings(config) | {"seed": None, "data": id(dataset) if config.data.path else None}
        rates = [key for key in settings if isinstance(settings[key], float) and not key.startswith(SIZING_KEYS)]
        shape = repr(settings | {key: bool(settings[key]) for key in rates})
        if shape not in self.forecasts:
            benchmark = benchmark_on(config, dataset, begun, planning=True)
            self.forecasts[shape] = forecast(config, benchmark)
            self.said |= print_notices(config, benchmark, self.said)
        return self.forecasts[shape]
