"""Opening whatever a path holds: one of our packs, or else a dataset as its user has it."""

from pathlib import Path

import numpy as np

from sharding.dataset import Dataset, Reading
from sharding.errors import InputError
from sharding.files import transport
from sharding.files.notes import digest
from sharding.packs.manifest import INDEX, MANIFEST, UNFINISHED, Manifest, read_index, read_manifest
from sharding.sources import splits
from sharding.sources.detection import open_source
from sharding.sources.file_names import is_clutter
from sharding.sources.levels import check_levels
from sharding.sources.shards import ShardSource
from sharding.sources.source import SPLITS, Source


def open_dataset(path: str, *, download: bool = False, reading: Reading | None = None) -> Dataset:
    reading = reading or Reading()
    try:
        manifest = _manifest_address(path)
        dataset = open_pack(manifest, reading) if manifest else open_source(path, reading, download)
        if reading.value_range:
            _scale(dataset, reading, path)
        if isinstance(dataset, Source):
            dataset.drops_alpha = reading.drops_alpha
            dataset.notices += tuple(check_levels(dataset, path, reading.accepted))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path} ({error.strerror}). Check its permissions.") from error
    return dataset


def _scale(dataset: Dataset, reading: Reading, path: str) -> None:
    wanted, packed = list(reading.value_range or ()), dataset.details.get("value_range")
    if packed == wanted:
        return
    if packed or not isinstance(dataset, Source):
        how = f"was scaled from {packed}" if packed else "has 8 bits"
        raise InputError(f"{path} is a pack that {how}, so data.value_range={wanted} cannot apply. Pack its source.")
    dataset.value_range, dataset.details["value_range"] = reading.value_range, wanted
    dataset.fingerprint = digest(dataset.fingerprint, [float(value) for value in wanted])


def _manifest_address(path: str) -> str | None:
    """None unless `path` names a pack."""
    if path in ("", "demo"):
        return None
    if transport.is_remote(path):
        if MANIFEST in path:
            return path
        is_folder = transport.is_url(path) and ".tar" not in path and "::" not in path
        return f"{path.rstrip('/')}/{MANIFEST}" if is_folder else None
    local = Path(path).expanduser().absolute()
    if local.name == MANIFEST and local.is_file():
        return str(local)
    if local.suffix == ".beton" and local.with_name(INDEX).exists():  # ours, which has both splits in one file
        local = local.parent
    if (local / MANIFEST).exists() and not _is_another_tools(local):
        return str(local / MANIFEST)
    if (local / UNFINISHED).exists():
        raise InputError(f"{local} is an unfinished pack. Run the same `cil pack` command again to finish it.")
    return None


def _is_another_tools(folder: Path) -> bool:
    """Other tools leave a manifest.json too. Our packs have no folders."""
    return not (folder / INDEX).exists() and any(not is_clutter(child.name) for child in folder.glob("*/"))


def open_pack(address: str, reading: Reading) -> Dataset:
    manifest = read_manifest(address)
    names = ["train", *([manifest.test_split or "test"] if manifest.counts["test"] else [])]
    if reading.test_split and manifest.test_split is None:
        raise InputError(
            f"{address} does not say which split it holds, so data.test_split cannot choose. Leave it out."
        )
    if reading.test_split or not manifest.counts["test"]:
        splits.choose(names, reading, address)
    dataset = _packed(address, manifest)
    dataset.test_split = names[1] if manifest.counts["test"] else None
    if reading.image_column or reading.label_column:  # a run that had them may go on with a pack of its data
        dataset.notices = ("The columns of a pack were chosen by `cil pack`, so the keys for them have no effect.",)
    dataset.layout = f"a pack ({manifest.format})"
    if manifest.transparent:
        dataset.details["transparent"] = True
    if manifest.value_range:
        dataset.details["value_range"] = manifest.value_range
    return dataset


def _packed(address: str, manifest: Manifest) -> Dataset:
    records, hashes = read_index(manifest.index.beside(address))
    files = [entry.beside(address) for entry in manifest.files]
    side = min(filter(None, (manifest.max_side, manifest.source_max_side)), default=None)
    details = {"format": manifest.format, "max_side": side, "skipped": len(manifest.skipped)}
    if manifest.format == "ffcv":
        from sharding.packs.beton import BetonDataset

        return BetonDataset(manifest, files[0], records, hashes, details)
    none = {split: np.empty(0, np.int64) for split in SPLITS}  # packing decoded every image
    source = ShardSource(manifest.class_names, files, records, hashes, manifest.fingerprint, details, suspects=none)
    source.unscaled_content = manifest.content
    return source
