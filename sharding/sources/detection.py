"""From a path to a dataset: recognise its layout, choose the splits, read them, and name the classes.

A folder has one reading, several or none. Several are refused by name. The reader that is chosen reads or refuses, and
never hands over to another.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from sharding.dataset import Reading, Split
from sharding.errors import InputError, some
from sharding.files.transport import is_remote
from sharding.sources import arrays, betons, cifar, folders, imagenet, lists, shards, sheets, splits
from sharding.sources.file_names import ARCHIVES, canonical, is_numbered
from sharding.sources.folders import WRAPPERS, Folder
from sharding.sources.rows import Layout, Rows, Splits, name_classes
from sharding.sources.source import Source
from sharding.sources.webdataset_adapter import expand_braces


def open_source(path: str, reading: Reading, download: bool = False) -> Source:
    layout = find_layout(path, reading, download)
    chosen = splits.choose(layout.splits, reading, path)
    train = _rows(layout, chosen["train"], path)
    source = None
    if "test" in chosen and reading.test == "unused":
        # A sound test split stays part of the fingerprint, so that the same data has the same one in every run.
        with suppress(InputError, OSError):
            test = _rows(layout, chosen["test"], path)
            class_names, _ = name_classes({"train": train.labels, "test": test.labels}, path)
            if len(class_names) == len(train.labels.values):  # it brings no classes of its own
                source = _source(layout, {"train": train, "test": test}, path)
    elif "test" in chosen:
        try:
            source = _source(layout, {"train": train, "test": _rows(layout, chosen["test"], path)}, path)
        except InputError as error:
            raise InputError(f"{error}\n{_alternatives(layout, chosen, reading)}") from error
    if source is None:
        source = _source(layout, {"train": train}, path)
    else:
        source.test_split = chosen["test"]
    source.unused_splits = tuple(name for name in layout.splits if name not in (chosen["train"], source.test_split))
    source.notices += tuple(layout.notices)
    return source


def _rows(layout: Layout, name: str, path: str) -> Rows:
    rows = layout.splits[name]()
    if not len(rows.labels.codes):
        raise InputError(f"{path} has no images{f' in its split {name}' if name else ''}, where some are expected.")
    return rows


def _source(layout: Layout, rows: dict[Split, Rows], path: str) -> Source:
    class_names, labels = name_classes({split: own.labels for split, own in rows.items()}, path)
    return layout.source(layout.kind, class_names, labels, {split: own.images for split, own in rows.items()})


def _alternatives(layout: Layout, chosen: dict[Split, str], reading: Reading) -> str:
    if reading.test == "wanted":
        return f"To do without the split {chosen['test']}, give only the training split's folder or files."
    others = [name for name in splits.held_out_names(layout.splits) if name != chosen["test"]]
    another = f"data.test_split={others[0]} scores on that split instead. " if others else ""
    return f"That concerns the test split, {chosen['test']}. {another}{splits.WITHOUT_TEST}"


LAYOUTS = (
    "Expected are class folders (under train/ and val/, or with no split), images with a label file (.txt or .csv), "
    "Parquet or Arrow, .npz, CIFAR, ImageNet's tars, WebDataset shards, FFCV files, or the output of `cil pack`. "
    "data.download=true fetches CIFAR-100."
)
TABLES = (".parquet", ".arrow")


def find_layout(path: str, reading: Reading, download: bool = False) -> Layout:
    if not path:
        raise InputError(f"The dataset's path is empty. {LAYOUTS}")
    if path == "demo":
        return arrays.demo_layout()
    local = Path(path).expanduser().absolute()
    if is_remote(path) or (("{" in path or "::" in path) and not local.exists()):
        return _of_pattern(path, reading)
    if local.is_file():
        return _of_file(local, reading)
    if download and not (local.exists() and any(own.has_both_splits for own in _named(Folder(local), reading))):
        cifar.download(local)
    if not local.exists():
        raise InputError(f"{path} does not exist. {LAYOUTS}")
    root = Folder(local)
    if layout := _of_folder(root, reading):
        return layout
    archives = [archive.name for archive in root.files(ARCHIVES)]
    remedy = f"Unpack {some(archives)} into a folder of your own, and give that." if archives else LAYOUTS
    raise InputError(f"{path} holds no dataset: it has {root.described()}. {remedy}")


def _of_folder(root: Folder, reading: Reading) -> Layout | None:
    """The first layout that has a training and a held-out split, or else the first of any."""
    first = None
    for layout in _named(root, reading):
        if layout.has_both_splits:
            return layout
        first = first or layout
    return first or next(_guessed(root, reading), None)


def _named(root: Folder, reading: Reading) -> Iterator[Layout]:
    """The layouts that the names of files and folders show, from the surest."""
    if layout := cifar.layout(root.path):
        yield layout
    if (root.path / imagenet.TRAIN_TAR).exists() and not {"train", "val"} <= set(map(str.lower, root.folders)):
        yield shards.ilsvrc_layout(root.path)
    for ending in TABLES:
        for files in root.split_files((ending,), _is_own_table):
            from sharding.sources import parquet

            if parquet.has_images(next(iter(files.values()))[0]):
                yield parquet.layout(files, root, reading)
    kaggle = imagenet.kaggle_images(root.path)
    loose = partial(_loose_layout, Folder(kaggle) if kaggle else root, reading)
    # Unpacking can leave tars beside the class folders that came out of them.
    is_unpacked = kaggle or any(root.folders[name].folders for name in splits.training_names(root.folders))
    if is_unpacked and (layout := loose()):
        yield layout
    for ending in shards.ENDINGS:
        for files in root.split_files((ending,)):
            if splits.UNSPLIT not in files:
                yield shards.layout(files, reading, whole=True)
    if layout := lists.cub_layout(root):
        yield layout
    for files in root.split_files(betons.ENDINGS):
        yield betons.layout(files, reading)
    if not is_unpacked and (layout := loose()):
        yield layout
    for files in root.split_files((".npz",)):
        yield arrays.layout(files, reading)
    for files in root.split_files((".npy",)):
        if splits.UNSPLIT not in files or not root.folders:
            yield arrays.layout(files, reading)


def _is_own_table(path: Path) -> bool:
    """Not what Hugging Face's `map` leaves, or img2dataset's description of a shard."""
    return not path.name.startswith("cache-") and not path.with_suffix(".tar").exists()


def _guessed(root: Folder, reading: Reading) -> Iterator[Layout]:
    """Datasets with no split in any name, and then whatever gives the most telling refusal."""
    yield from unsplit_layouts(root, reading)
    if tars := [path for path in root.files(shards.ENDINGS) if is_numbered(path.name) and not root.folders]:
        yield shards.layout({splits.UNSPLIT: tars}, reading, whole=True)
    inner = [folder for name, folder in root.folders.items() if len(root.folders) == 1 or name.lower() in WRAPPERS]
    if len(inner) == 1 and (layout := _of_folder(inner[0], reading)):  # as an archive unpacks
        yield layout
    for endings in (TABLES, (".csv", ".tsv"), (".txt",)):
        paths = [path for path in root.files(endings) if endings != (".txt",) or splits.word_of(path.name)]
        if paths:
            yield _of_files(splits_of(paths), root, reading)


def _of_file(path: Path, reading: Reading) -> Layout:
    """A file that is named for its split brings its like with it: train.txt brings val.txt."""
    root, word = Folder(path.parent), splits.word_of(path.name)
    if path.name.lower().endswith(shards.ENDINGS) and not (reading.label_column or shards.is_shard(path)):
        raise InputError(
            f"{path} does not start with images and their .cls or .json files, as a shard does. If it is an archive, "
            "unpack it into a folder of your own, and give that."
        )
    files = {word or splits.UNSPLIT: [path]}
    if splits.kind_of(path.name) == "train" and word:
        for other in root.files((path.suffix.lower(),)):
            own = splits.word_of(other.name)
            if own and own != word and other.name.lower() == path.name.lower().replace(word, own):
                files[own] = [other]
    return _of_files(files, root, reading)


def _of_files(files: Mapping[str, Sequence[Path]], root: Folder, reading: Reading) -> Layout:
    path = next(iter(files.values()))[0]
    name = path.name.lower()
    if name.endswith(sheets.ENDINGS):
        return list_layout(files, root, reading)
    if name.endswith(TABLES):
        from sharding.sources import parquet

        return parquet.layout(files, root, reading)
    if name.endswith(arrays.ENDINGS):
        return arrays.layout(files, reading)
    if name.endswith(betons.ENDINGS):
        return betons.layout(files, reading)
    if name.endswith(shards.ENDINGS):
        return shards.layout(files, reading, whole=False)
    remedy = "Unpack it into a folder of your own, and give that." if name.endswith(ARCHIVES) else LAYOUTS
    raise InputError(f"{path} is a file of no kind that holds a dataset. {remedy}")


def _of_pattern(pattern: str, reading: Reading) -> Layout:
    """`TRAIN::TEST`, each a path or a brace pattern; or one pattern whose names say the split."""
    halves = [expand_braces(half) for half in pattern.split("::")]
    addresses = [address for half in halves for address in half]
    groups = dict(zip(("train", "test"), halves, strict=True)) if len(halves) == 2 else splits.by_split(addresses)
    known = (*sheets.ENDINGS, *TABLES, *arrays.ENDINGS, *betons.ENDINGS)
    is_shard = [is_remote(own) or not (own.lower().endswith(known) or Path(own).is_dir()) for own in addresses]
    if all(is_shard):
        return shards.layout(groups, reading, whole=False)
    found = [_of_half(name, [Path(own).absolute() for own in half], reading) for name, half in groups.items()]
    kinds = {"list" if layout.kind == "folder" else layout.kind for layout in found}
    if len(kinds) > 1 or any(is_remote(address) for address in addresses):
        raise InputError(f"{pattern} mixes {some(layout.kind for layout in found)}. Give local files of one kind.")
    rows = {name: layout.splits[_own_split(layout, name)] for name, layout in zip(groups, found, strict=True)}
    return Layout(found[0].kind, rows, found[0].source)


def _of_half(name: str, paths: list[Path], reading: Reading) -> Layout:
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"{some(missing)} does not exist.")
    root = Folder(paths[0].parent)
    if not paths[0].is_dir():
        return _of_files({name: paths}, root, reading)
    folder = Folder(paths[0]).unwrapped()
    if not folder.folders and (layout := _of_folder(folder, reading)):
        return layout
    return Layout("folder", {name: partial(folder_rows, folder, root)})


def _own_split(layout: Layout, name: str) -> str:
    if len(layout.splits) > 1:
        raise InputError(f"The {name} half of data.path has the splits {some(layout.splits)}. Give it alone.")
    return next(iter(layout.splits))


def _loose_layout(root: Folder, reading: Reading) -> Layout | None:
    """None unless `root` has a training split, as a folder or as a label file."""
    of_splits = {name: folder.unwrapped() for name, folder in root.folders.items() if splits.word_of(name)}
    classes = {canonical(c) for name in splits.training_names(of_splits) for c in of_splits[name].folders}
    held_out = [of_splits[name] for name in splits.held_out_names(of_splits)]
    is_sorted = any(_is_sorted(folder, classes) for folder in held_out)
    label_files = _label_files(root)
    if not is_sorted and len(classes) < 2 and not label_files and folders.holds_classes(root):
        return None  # one of the classes is called `train`
    found: Splits = {}
    for name, folder in of_splits.items():
        kind = splits.kind_of(name)
        is_listed = any(splits.kind_of(word) == kind for word in label_files)
        in_folders = _is_sorted(folder, classes) if kind != "train" else is_sorted and len(classes) > 1
        if in_folders or not is_listed:
            found[name] = partial(folder_rows, folder, root)
    kinds = {splits.kind_of(name) for name in found}
    used = {word: paths for word, paths in label_files.items() if splits.kind_of(word) not in kinds}
    if not classes and not splits.training_names(used):
        return None
    unused = [path.name for word, paths in label_files.items() if word not in used for path in paths]
    notice = f"The class folders are used, and not {some(unused)}. For label files, give data.path=TRAIN::TEST."
    kind = "list" if splits.training_names(used) else "folder"
    return Layout(kind, _listed(used, root, reading) | found, notices=[notice] * bool(unused))


def _label_files(root: Folder) -> dict[str, list[Path]]:
    """Those that are for one split. They lie in `root`, in their split's folder, or in another such as `meta`."""
    found = next((own for own in root.split_files(sheets.ENDINGS, _names_images) if splits.UNSPLIT not in own), None)
    others = [folder for name, folder in root.folders.items() if not splits.word_of(name)]
    apart = (
        [path for path in folder.files(sheets.ENDINGS) if splits.word_of(path.name) and _names_images(path)]
        for folder in others
    )
    return found or splits_of(next(filter(None, apart), []))


def _is_sorted(folder: Folder, classes: set[str]) -> bool:
    """Whether a held-out folder has labels without a label file."""
    if not folder.is_readable:  # refused if it is used
        return True
    image = folder.listed.image
    if image and image.startswith("ILSVRC2012_val_") and imagenet.has_labels(folder.path.parent):
        return True
    return len(classes) > 1 and any(canonical(name) in classes for name in folder.folders)


def _names_images(path: Path) -> bool:
    return not path.name.startswith("LOC_") and "submission" not in path.name.lower() and sheets.is_label_file(path)


def folder_rows(folder: Folder, root: Folder) -> Rows:
    if classes := imagenet.flat_validation(folder.path):
        return folders.sorted_rows(folder.path, sorted(classes), (classes[name] for name in sorted(classes)))
    if folder.listed.image:
        for path in root.files(sheets.ENDINGS):
            if splits.kind_of(path.name) == splits.kind_of(folder.name):
                sheets.Sheet(path)  # says so if this is the label file, and is not readable
    return folders.class_folder_rows(folder)


def _listed(files: Mapping[str, Sequence[Path]], root: Folder, reading: Reading) -> Splits:
    found: Splits = {}
    for word, paths in files.items():
        if len(paths) > 1:
            found[word] = _refusal(
                f"{some(paths)} could each be the label file. Give one as data.path, or two as data.path=TRAIN::TEST."
            )
        else:
            found = lists.file_splits(paths[0], root, word, reading) | found
    return found


def _refusal(message: str) -> Callable[[], Rows]:
    def refuse() -> Rows:
        raise InputError(message)

    return refuse


def list_layout(files: Mapping[str, Sequence[Path]], root: Folder, reading: Reading) -> Layout:
    return Layout("list", _listed(files, root, reading))


def unsplit_layouts(root: Folder, reading: Reading) -> Iterator[Layout]:
    """One label file for all images, or else class folders. Beside those, a table may be of captions or sizes."""
    paths, has_classes = list(filter(_names_images, root.files(sheets.ENDINGS))), folders.holds_classes(root)
    if paths and (not has_classes or reading.label_column or any(map(sheets.names_labels, paths))):
        yield list_layout(splits_of(paths), root, reading)
    if has_classes:
        names = some(path.name for path in paths)
        notice = f"The class folders are used, and not {names}. For labels from a file, give it as data.path."
        rows: Splits = {splits.UNSPLIT: partial(folders.class_folder_rows, root)}
        yield Layout("folder", rows, notices=[notice] * bool(paths))


def splits_of(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Files of one folder, by the split that their names give."""
    groups = splits.by_split(path.name for path in paths)
    return {word: [path for path in paths if path.name in names] for word, names in groups.items()}
