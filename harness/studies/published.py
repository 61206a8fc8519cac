"""The published figures that belong beside a run, and each way in which the run departs from them."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from harness.benchmark.notices import data_departures
from harness.config import Config, experiment_settings, load_config, read_yaml
from harness.config.files import CONFIGS, dotted, shipped_names
from harness.config.recipes import recipe
from harness.studies.study import Row, Study, load_study

Results = Mapping[str, Any]
TEST_IMAGES = {"cifar100": 10_000, "imagenet100": 5_000, "imagenet1000": 50_000}
# A run may differ in these and still be the published experiment. Those that matter are flagged.
TOLERATED = (
    *("data.test_split", "data.layout", "data.image_column", "data.label_column", "seed", "protocol.order"),
    *("train.precision", "train.frozen_precision", "method.view_bank", "model.batch_norm"),
)
DER_CIFAR_ORDERS = ("der-1", "der-2", "der-3")


@dataclass(frozen=True)
class Published:
    label: str
    source: str
    figures: Mapping[Any, str]  # by metric, as printed
    departures: list[str]


@dataclass(frozen=True)
class Curve:
    top: int  # 1 or 5
    accuracy: list[float]
    departures: list[str]


def published_figures(config: Config, results: Results, orders: Collection[Any] = ()) -> list[Published]:
    """What was published for this very experiment. `orders` are those of a mean, when the run is one of several."""
    found: list[Published] = []
    for study, label, row, preset in _printed(config, results):
        settings = dotted(study.settings, row.model_extra or {})
        if settings["method.name"] != config.method.name:
            continue
        theirs, figures = load_config(preset, settings), row.published[preset]
        flags = _protocol_departures(config, results, orders, theirs, row.orders or study.orders)
        if flags is None or _settings(config) != _settings(theirs):
            continue
        if not any(figures.items() <= earlier.figures.items() for earlier in found):  # some tables repeat a row
            flags += _method_departures(config, results, preset) + ([row.note] if row.note else [])
            found.append(Published(label, study.source or study.name, figures, flags))
    return found


def der_curve(config: Config, results: Results, orders: Collection[Any] = ()) -> Curve | None:
    """DER's published accuracy after each task of this run's protocol."""
    curves = read_yaml(CONFIGS / "published-curves.yaml") if _on_whole_test_set(config, results) else {}
    for preset, curve in curves.items():
        their_orders = DER_CIFAR_ORDERS if config.protocol.dataset == "cifar100" else ()
        flags = _protocol_departures(config, results, orders, load_config(preset), their_orders)
        if flags is not None:
            flags += [curve["note"]] if "note" in curve else []
            return Curve(int(curve["top"]), [float(value) for value in curve["accuracy"]], flags)
    return None


def _on_whole_test_set(config: Config, results: Results) -> bool:
    missing = TEST_IMAGES.get(config.protocol.dataset, 0) - sum(results["test_images_per_task"])
    if results.get("kept_tasks"):  # its first tasks had an earlier run's images
        return False
    return results["evaluated_on"] == "test" and 0 <= missing <= results["dataset"].get("skipped", 0)


def _printed(config: Config, results: Results) -> Iterator[tuple[Study, str, Row, str]]:
    """Each row of figures in the shipped studies, with its preset, in the paper's order."""
    if results["status"] == "complete" and _on_whole_test_set(config, results):
        for study in map(load_study, sorted(shipped_names("studies"), key=lambda name: (len(name), name))):
            for label, row in study.rows.items():
                yield from ((study, label, row, preset) for preset in row.published)


def _settings(config: Config, sections: tuple[str, ...] = ("",)) -> dict[str, Any]:
    return {k: v for k, v in experiment_settings(config).items() if k.startswith(sections) and k not in TOLERATED}


def _protocol_departures(
    config: Config, results: Results, orders: Collection[Any], theirs: Config, their_orders: Collection[Any]
) -> list[str] | None:
    """How the run's protocol departs from the published one. None if it is another protocol altogether."""
    ours = {str(order) for order in orders or [config.protocol.order]}
    published = {str(order) for order in their_orders or [theirs.protocol.order]}
    sections = ("protocol.", "data.")
    if not ours <= published or _settings(config, sections) != _settings(theirs, sections):
        return None
    flags, dataset = data_departures(config, results), results["dataset"]
    if ours != published:
        flags.append(f"The published figure is a mean over {len(published)} class orders, and ours covers {len(ours)}.")
    if dataset.get("max_side"):
        flags.append(f"Our images were resized to at most {dataset['max_side']} pixels a side when they were packed.")
    if dataset.get("skipped"):
        flags.append(f"Our data lacks {dataset['skipped']} unreadable image(s).")
    return flags


def _method_departures(config: Config, results: Results, preset: str) -> list[str]:
    flags = []
    if results.get("frozen_precision") == "int8":
        flags.append("Our frozen extractors ran in int8 during training.")
    if views := getattr(config.method, "view_bank", 0):
        flags.append(f"We trained on a view bank of {views} fixed views per image, in place of fresh ones.")
    if config.model.batch_norm == "per-rank":
        flags.append("Our BatchNorm statistics are per rank, so they depend on the number of ranks.")
    if recipe(preset, config.method.name).assumed:
        flags.append("No schedule was published for this protocol, so ours is assumed.")
    return flags
