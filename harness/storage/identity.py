"""What makes two runs the same experiment. Resuming, `--from`, sweeps and reports all ask here.

An identity is the settings, the images, the pretrained weights, the user's code, and what was inherited from earlier
work. All are known by their contents, and never by a path. A part that is not known is no difference.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.benchmark.stored import rows_of
from harness.config import Config, resolve
from harness.config.hub import is_pretrained
from harness.config.plugins import source_hashes
from harness.config.pretrained import current_source
from harness.config.stored import as_started
from harness.storage.entries import Damaged
from harness.storage.folder import Results, check_own_files, has_begun, read_config, recorded_results, run_in
from harness.storage.images import read_images
from harness.terminal import command
from sharding.dataset import Dataset, Split
from sharding.errors import InputError
from sharding.files.notes import digest
from sharding.plan import Ids

Listed = tuple[Split, Ids, NDArray[np.uint32]]  # some images, with the CRC-32 of each
PARTS = ("data", "weights", "code", "inherited", "copies")  # of an identity, beside its settings


@dataclass(frozen=True, eq=False)
class Data:
    """A dataset's images and labels.

    The releases recorded no `content`, in runs or in packs. Those are compared by their fingerprint, which reads a
    sample of the files, and by the checksum of every image that the run has listed.
    """

    content: str | None
    fingerprint: str
    details: dict[str, Any]
    dataset: Dataset | None = None  # if it is at hand
    listed: Callable[[], Iterator[Listed]] = lambda: iter(())

    @property
    def name(self) -> str:
        resized = f", resized to {side}" if (side := self.details.get("max_side")) else ""
        return (self.content or self.fingerprint)[:12] + resized

    def is_same(self, other: "Data") -> bool:
        if self.content and other.content:
            return self.content == other.content
        if (self.fingerprint, self.details.get("max_side")) != (other.fingerprint, other.details.get("max_side")):
            return False
        if self.details.get("format") != other.details.get("format"):  # its checksums are of other bytes
            return True
        run, rest = (other, self) if self.dataset else (self, other)
        return all(rest._agrees_with(*listed) for listed in run.listed())

    def _agrees_with(self, split: Split, ids: Ids, checksums: NDArray[np.uint32]) -> bool:
        if self.dataset:
            return np.array_equal(self.dataset.checksums(split, ids), checksums)
        for own_split, own_ids, own in self.listed():
            rows = rows_of(ids, own_ids)
            if own_split == split and not np.array_equal(own[rows[rows >= 0]], checksums[rows >= 0]):
                return False
        return True


@dataclass(frozen=True)
class Weights:
    """A pretrained backbone's."""

    sha256: str
    settings: str | None  # the hash of a folder's config.json and image processor. The releases recorded none.


@dataclass(frozen=True, eq=False)
class Identity:
    config: Config
    data: Data | None
    weights: Weights | None
    # By the name of the file and class, the hash of each piece of the user's code. A plan also has the hash that a
    # release would have recorded for it.
    code: dict[str, tuple[str, ...]]
    inherited: dict[str, Any] = field(default_factory=dict)  # images kept from another run, and code since edited
    left_out: int = 0  # test images that are not scored, being copies of training images


def data_of(dataset: Dataset) -> Data:
    return Data(dataset.content, dataset.fingerprint, dataset.details, dataset)


def planned_identity(config: Config, dataset: Dataset | None = None) -> Identity:
    """The identity of a run that would start now. Without `dataset`, its data is not known."""
    code = {}
    for reference in config.own_code:
        with suppress(InputError):  # results outlive their code
            code[resolve.placeless(reference)] = source_hashes(reference)
    weights = _of_backbone(current_source(config.model).summary()) if is_pretrained(config.model.backbone) else None
    return Identity(config, data_of(dataset) if dataset else None, weights, code)


def _of_backbone(summary: dict[str, Any]) -> Weights:
    return Weights(summary["sha256"], summary.get("settings_sha256"))


def stored_identity(folder: Path, config: Config, results: Results) -> Identity:
    """The identity of the run in `folder`, from its `read_config` and `recorded_results`. It executes nothing."""
    held_out: Split = "train" if config.data.validation_per_class or config.data.test_fraction else "test"

    def listed() -> Iterator[Listed]:
        with suppress(Damaged):  # the first release kept no list
            tasks = read_images(folder, results)
            for role in tasks[0]:
                ids = np.concatenate([task[role].ids for task in tasks])
                checksums = np.concatenate([task[role].checksums for task in tasks])
                yield "train" if role == "train" else held_out, ids, checksums

    recorded = results["dataset"]
    data = Data(recorded.get("content"), recorded["fingerprint"], recorded, listed=listed)
    hashes = results.get("plugin_hashes", {})
    code: dict[str, tuple[str, ...]] = {resolve.placeless(name): (own,) for name, own in hashes.items() if own}
    inherited = {"images": results.get("images")} if results.get("kept_tasks") else {}
    inherited |= {"code": results["earlier_code"]} if results.get("earlier_code") else {}
    names = results["class_names"]
    if config.is_from_first_release and all(map(str.isdecimal, names)) and sorted(names) != sorted(names, key=int):
        inherited["class order"] = "as text"
    weights = _of_backbone(results["backbone"]) if results.get("backbone") else None
    return Identity(config, data, weights, code, inherited, results.get("copies", {}).get("left_out", 0))


def identity_in(folder: Path) -> Identity | None:
    """`stored_identity`, or None if no run has started in the folder."""
    results = recorded_results(folder)
    return stored_identity(folder, read_config(folder), results) if results else None


def differences(old: Identity, new: Identity) -> dict[str, str]:
    """What keeps the plan `new` from being the run `old`: a phrase for each config key, and each of `PARTS`."""
    found = {key: f"{was} -> {became}" for key, (was, became) in resolve.differences(old.config, new.config).items()}
    if old.data and new.data and not old.data.is_same(new.data):
        found["data"] = "its images or labels differ"
    if (then := old.weights) and (now := new.weights):
        if then.sha256 != now.sha256:
            found["weights"] = f"their SHA-256 begins with {now.sha256[:12]}, and was {then.sha256[:12]}"
        elif then.settings and now.settings and then.settings != now.settings:
            found["weights"] = "its config.json or its image processor's settings have changed"
    if edited := [name for name, [own, *_] in old.code.items() if new.code.get(name) and own not in new.code[name]]:
        found["code"] = f"{edited[0].rpartition(':')[0]} has changed"
    return found


def named_parts(runs: Sequence[Identity]) -> list[dict[str, str | None]]:
    """For each run, a short name for each of `PARTS`, or None. Those that agree in a part have the same name for it."""
    kinds: dict[str, Data] = {}
    names: dict[Identity, str] = {}
    for run in sorted((run for run in runs if run.data), key=lambda run: not (run.data and run.data.content)):
        assert run.data is not None
        alike = [name for name, data in kinds.items() if run.data.is_same(data)]
        if len(alike) > 1:  # a release's run that could have had either
            alike = [name for name in alike if not kinds[name].content]
        name = alike[0] if alike else run.data.name + (f" ({len(kinds) + 1})" if run.data.name in kinds else "")
        kinds.setdefault(name, run.data)
        names[run] = name
    with_copies = {names[run] for run in names if run.left_out}
    transparent = {names[run] for run in names if run.data and run.data.details.get("transparent")}
    ignoring = {run for run in names if names[run] in transparent and "dropped-alpha" in run.config.kept_rules}
    return [
        {
            "data": f"{names[run]}, transparency ignored" if run in ignoring else names.get(run),
            "weights": _name_among(run.weights, runs) if run.weights else None,
            "code": " ".join(own[0][:8] for own in run.code.values() if own) or None,
            "inherited": digest(run.inherited)[:8] if run.inherited else None,
            "copies": "scored" if names.get(run) in with_copies and "scored-copies" in run.config.kept_rules else None,
        }
        for run in runs
    ]


def _name_among(weights: Weights, runs: Sequence[Identity]) -> str:
    known = {run.weights.settings for run in runs if run.weights and run.weights.sha256 == weights.sha256} - {None}
    settings = f" with settings {weights.settings[:8]}" if weights.settings and len(known) > 1 else ""
    return weights.sha256[:8] + settings


def check_same_experiment(folder: Path, config: Config, dataset: Dataset | None = None) -> None:
    """Refuse a folder that holds anything but this experiment, and say what differs. Writes nothing."""
    if not (stored := run_in(folder)):
        return
    config, afresh = as_started(config, stored), "To delete it and start afresh, add --overwrite."
    if changed := resolve.differences(stored, config):
        listed = "".join(f"\n  {key}: {was} -> {now}" for key, (was, now) in changed.items())
        go_on = command("cil", "run", folder / "config.yaml", "--out", folder)
        raise InputError(
            f"{folder} holds another experiment. These settings differ:{listed}\n"
            f"Choose another --out, or continue that one with: {go_on}\n{afresh}"
        )
    check_own_files(folder, stored)
    if not (results := recorded_results(folder)):
        return
    found = differences(stored_identity(folder, stored, results), planned_identity(config, dataset))
    if "data" in found:
        raise _other_data(folder)
    if "weights" in found:
        raise InputError(
            f"{config.model.weights or config.model.backbone} has other weights than {folder} was started with: "
            f"{found['weights']}. Put those back, or choose another --out."
        )
    is_finished = results["status"] == "complete"
    if "code" in found and has_begun(folder) and (is_finished or not config.checkpoint.accept_edits):
        go_on = "\nIf the edit leaves the finished steps as they were, go on with checkpoint.accept_edits=true."
        go_on = "" if is_finished else go_on
        raise InputError(
            f"{found['code']} since {folder} was started, so that run is another experiment. Choose another --out, or "
            f"put back the earlier code, which is kept in {folder / 'own-code'}.{go_on}\n{afresh}"
        )


def check_same_data(folder: Path, dataset: Dataset) -> None:
    """Refuse data that the run in `folder` was not started on."""
    if (run := identity_in(folder)) and run.data and not run.data.is_same(data_of(dataset)):
        raise _other_data(folder)


def _other_data(folder: Path) -> InputError:
    return InputError(
        f"The data differs from what {folder} was started on: an image or a label has changed, gone or been added. "
        "Point data.path at the same data, or choose another --out. "
        f"If classes were added, {command('--from', folder)} builds on this run."
    )
