"""The record, in a study's `--out`, of which row each run belongs to.

It names a run by its settings and not by its folder, which may be renamed, or overwritten with another experiment.
"""

import hashlib
import json
import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import TypeAdapter

from harness.config import Config, experiment_settings
from harness.config.released import RENAMED
from sharding.errors import InputError, RunError
from sharding.files.atomic import make_folder
from sharding.files.records import Record

log = logging.getLogger(__name__)
FORMAT = 1
SUFFIX = ".rows.json"  # each study has a file of its own, since several may share a folder and start at once
REMEDY = "Delete it, and run the study's `cil sweep` again."


@dataclass(frozen=True)
class RowLabel:
    study: str
    text: str


@dataclass(frozen=True)
class Winner:
    """The settings that a study's tuning chose for a row."""

    values: str  # as key=value words
    metric: str
    score: float  # on validation images
    finished: int  # of the settings that were tried
    trials: int


@dataclass(frozen=True)
class Listing:
    """That a study lists the run with this digest under this label."""

    label: RowLabel
    digest: str
    winner: Winner | None = None
    folder: str | None = None  # that `winner` holds for. Other code or data had a tuning of its own


def digest(config: Config) -> str:
    settings = experiment_settings(config)
    if "released-recipes" in config.kept_rules:  # a release listed it under its method's name of that time
        released_names = {now: then for then, now in RENAMED.items()}
        if config.method.name in released_names:
            settings["method.name"] = released_names[config.method.name]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def _listing(study: str, entry: dict[str, Any]) -> Listing:
    label, own = RowLabel(study, str(entry["row"])), str(entry["digest"])
    winner = TypeAdapter(Winner).validate_python(entry["winner"]) if "winner" in entry else None
    return Listing(label, own, winner, entry.get("folder"))


def _entry(listing: Listing) -> dict[str, Any]:
    tuned = {"winner": asdict(listing.winner), "folder": listing.folder} if listing.winner else {}
    return {"row": listing.label.text, "digest": listing.digest} | tuned


def _read(path: Path) -> list[Listing]:
    if (fields := Record(path.name, FORMAT, REMEDY).read(path.parent)) is None:
        return []
    try:
        return [_listing(str(fields["study"]), run) for run in fields["runs"]]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged, or not cil's. {REMEDY}") from None


def read_listings(folder: Path) -> list[Listing]:
    """Those of every study that has run in `folder`, each in its own order."""
    return [listing for path in sorted(folder.glob(f"*{SUFFIX}")) for listing in _read(path)]


def record_labels(out: Path, runs: Iterable[Listing]) -> None:
    """Record a study's rows. Runs that it listed earlier keep their labels, and a failure stops no training."""
    listings = list(dict.fromkeys(runs))
    if not listings:
        return
    study, digests = listings[0].label.study, {listing.digest for listing in listings}
    path = out / (quote(study, safe="") + SUFFIX)
    try:
        stored = _read(path)
        listings += [listing for listing in stored if listing.digest not in digests]
        if listings != stored:
            make_folder(out, "Choose another --out.")
            Record(path.name, FORMAT, REMEDY).write(out, {"study": study, "runs": list(map(_entry, listings))})
    except (InputError, RunError) as error:
        log.warning(f"The study's row labels were not saved for its report. {error}")
