"""From a path to a dataset: recognise its layout, choose the splits, read them, and name the classes.

A folder has one reading, several or none. Several are refused by name. The reader that is chosen reads or refuses, and
never hands over to another.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from sharding.dataset import Reading, Split
from sharding.errors import InputError, some
from sharding.files.transport import is_remote
from sharding.sources import arrays, betons, cifar, folders, imagenet, lists, shards, sheets, splits
from sharding.sources.file_names import ARCHIVES, canonical, is_numbered
from sharding.sources.folders import Folder
from sharding.sources.rows import Layout, Rows, Splits, name_classes
from sharding.sources.source import Source
from sharding.sources.webdataset_adapter import expand_braces

LAYOUTS = (
    "Expected are class folders (under train/ and val/, or with no split), images with a label file (.txt or .csv), "
    "Parquet or Arrow, .npz, CIFAR, ImageNet's tars, WebDataset shards, FFCV files, or the output of `cil pack`. "
    "data.download=true fetches CIFAR-100."
)
TABLES = (".parquet", ".arrow")
FilesBySplit = Mapping[str, Sequence[Path]]


def open_source(path: str, reading: Reading, download: bool = False) -> Source:
    layout = find_layout(path, reading, download)
    chosen = splits.choose(layout.splits, reading, path)
    train = _rows(layout, chosen["train"], path)
    source = None
    if "test" in chosen and reading.test == "unused":
        # A sound test split stays part of the identity, so that the same data has the same one in every run.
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
    source.layout, source.unused_files = str(layout), tuple(layout.unused)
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
    of_kind = f" for data.layout={reading.layout}" if reading.layout else ""
    raise InputError(f"{path} holds no dataset{of_kind}: it has {root.described()}. {remedy}")


def _of_folder(root: Folder, reading: Reading) -> Layout | None:
    """The one reading of the best rank, or None. It names the other readings and label files as not used."""
    found, wanted = list(_named(root, reading)), reading.layout or reading.earlier_layout
    if not any(own.kind == wanted if wanted else own.kind != "arrays" or own.has_both_splits for own in found):
        found += _unnamed(root, reading)
    of_kind = [own for own in found if own.kind == wanted]
    if not of_kind and (wanted or not found) and (inner := root.wrapped()) and (own := _of_folder(inner, reading)):
        of_kind = [own] if own.kind == wanted or not found else []
    possible = of_kind or ([] if reading.layout else found or list(_unlikely(root, reading)))
    if not possible:
        return None
    best, *rivals = (own for own in possible if own.rank == min(other.rank for other in possible))
    if rivals and not reading.accepted:
        kinds = [f"data.layout={kind}" for kind in dict.fromkeys(own.kind for own in (best, *rivals))]
        choice = f"Choose with {' or '.join(kinds)}" if kinds[1:] else "Give the folder or the file of one as data.path"
        raise InputError(f"{root.path} can be read as {', or as '.join(map(str, (best, *rivals)))}. {choice}.")
    others = [path for own in found if own.kind != "folder" for path in own.files] + _label_files_in(root)
    return replace(best, unused=[path for path in dict.fromkeys([*best.unused, *others]) if path not in best.files])


def _named(root: Folder, reading: Reading) -> Iterator[Layout]:
    """The readings that the names of files and folders show."""
    if layout := cifar.layout(root.path):
        yield replace(layout, doubt=-1)  # it is fetched into folders that hold other datasets
    if (root.path / imagenet.TRAIN_TAR).exists() and not {"train", "val"} <= set(map(str.lower, root.folders)):
        yield shards.ilsvrc_layout(root.path)
    kaggle = imagenet.kaggle_images(root.path)
    loose = _loose_layout(Folder(kaggle) if kaggle else root, reading)
    yield from filter(None, [loose, lists.cub_layout(root)])
    for endings in (*zip(TABLES), *zip(shards.ENDINGS), betons.ENDINGS, *zip(arrays.ENDINGS)):
        for files, is_nested in root.split_files(endings, _is_own_file):
            if _is_dataset(files, root, reading, beside_images=loose is not None):
                layout = _of_files(files, root, reading, whole=True)
                may_be_features = loose is not None and layout.kind == "arrays"
                yield replace(layout, doubt=int(is_nested or splits.UNSPLIT in files or may_be_features))


def _is_own_file(path: Path) -> bool:
    """Not what Hugging Face's `map` leaves, or img2dataset's description of a shard."""
    return path.suffix not in TABLES or not (path.name.startswith("cache-") or path.with_suffix(".tar").exists())


def _is_dataset(files: FilesBySplit, root: Folder, reading: Reading, beside_images: bool) -> bool:
    """False for a table without images, for archives that were unpacked, and for arrays that lie beside folders."""
    first, is_split = next(iter(files.values()))[0], splits.UNSPLIT not in files
    if first.name.lower().endswith(TABLES):
        from sharding.sources import parquet

        return parquet.has_images(first)
    if first.name.lower().endswith(shards.ENDINGS):
        return (
            is_split and not first.name.startswith("ILSVRC2012_img") and (not beside_images or shards.is_shard(first))
        )
    return is_split or first.suffix.lower() != ".npy" or not root.folders


def _unnamed(root: Folder, reading: Reading) -> Iterator[Layout]:
    """The readings with no split in any name. A sheet that says that it has labels goes before class folders."""
    paths, has_classes = _label_files_in(root), folders.holds_classes(root, reading.earlier_layout == "folder")
    if has_classes and not paths:
        paths = root.files(sheets.SPREADSHEETS) + [own for own in root.files((".csv", ".tsv")) if root.is_named_in(own)]
    if paths:
        is_sure = not has_classes or reading.label_column or any(map(sheets.names_labels, paths))
        yield replace(_list_layout(_by_split(paths), root, reading), doubt=0 if is_sure else 1)
    if has_classes:
        rows: Splits = {splits.UNSPLIT: partial(folders.class_folder_rows, root)}
        yield Layout("folder", rows, files=[own.path for own in root.folders.values()], doubt=1)
    if not root.folders and (tars := [path for path in root.files(shards.ENDINGS) if is_numbered(path.name)]):
        yield replace(_of_files({splits.UNSPLIT: tars}, root, reading, whole=True), doubt=1)


def _unlikely(root: Folder, reading: Reading) -> Iterator[Layout]:
    """Where nothing looks like a dataset, the first kind of table. Its reader can say what it lacks."""
    lists_of_splits = [path for path in root.files((".txt",)) if splits.word_of(path.name)]
    for paths in (root.files(TABLES), root.files((".csv", ".tsv")), lists_of_splits, root.files(sheets.SPREADSHEETS)):
        if paths:
            yield _of_files(_by_split(paths), root, reading)
            return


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


def _of_files(files: FilesBySplit, root: Folder, reading: Reading, whole: bool = False) -> Layout:
    """Files of one kind, by split. If `whole`, they were found and not named, so no shard may be missing."""
    paths = [path for own in files.values() for path in own]
    name = paths[0].name.lower()
    if name.endswith((*sheets.ENDINGS, *sheets.SPREADSHEETS)):
        layout = _list_layout(files, root, reading)
    elif name.endswith(TABLES):
        from sharding.sources import parquet

        layout = parquet.layout(files, root, reading)
    elif name.endswith(arrays.ENDINGS):
        layout = arrays.layout(files, reading)
    elif name.endswith(betons.ENDINGS):
        layout = betons.layout(files, reading)
    elif name.endswith(shards.ENDINGS):
        layout = shards.layout(files, reading, whole)
    else:
        remedy = "Unpack it into a folder of your own, and give that." if name.endswith(ARCHIVES) else LAYOUTS
        raise InputError(f"{paths[0]} is a file of no kind that holds a dataset. {remedy}")
    return replace(layout, files=paths)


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
    return Layout(found[0].kind, rows, found[0].source, [path for own in found for path in own.files])


def _of_half(name: str, paths: list[Path], reading: Reading) -> Layout:
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"{some(missing)} does not exist.")
    root = Folder(paths[0].parent)
    if not paths[0].is_dir():
        return _of_files({name: paths}, root, reading)
    folder = Folder(paths[0]).unwrapped()
    if not folder.folders and (layout := _of_folder(folder, reading)):
        return layout
    return Layout("folder", {name: partial(_folder_rows, folder)}, files=[folder.path])


def _own_split(layout: Layout, name: str) -> str:
    if len(layout.splits) > 1:
        raise InputError(f"The {name} half of data.path has the splits {some(layout.splits)}. Give it alone.")
    return next(iter(layout.splits))


def _loose_layout(root: Folder, reading: Reading) -> Layout | None:
    """Image files, with class folders or a label file for each split. None unless there is a training split."""
    of_splits = {name: folder.unwrapped() for name, folder in root.folders.items() if splits.word_of(name)}
    classes = {canonical(c) for name in splits.training_names(of_splits) for c in of_splits[name].folders}
    is_sorted = any(_is_sorted(of_splits[name], classes) for name in splits.held_out_names(of_splits))
    label_files, wanted = _label_files(root), reading.layout or reading.earlier_layout
    if not is_sorted and len(classes) < 2 and not label_files and folders.holds_classes(root):
        return None  # one of the classes is called `train`
    found: Splits = {}
    for name, folder in of_splits.items():
        kind = splits.kind_of(name)
        is_listed = any(splits.kind_of(word) == kind for word in label_files)
        in_folders = _is_sorted(folder, classes) and (kind != "train" or is_sorted or wanted == "folder")
        if not is_listed or (in_folders and reading.layout != "list"):
            found[name] = partial(_folder_rows, folder)
    used = {word: own for word, own in label_files.items() if splits.kind_of(word) not in map(splits.kind_of, found)}
    if not classes and not splits.training_names(used):
        return None
    listed, kind = _list_layout(used, root, reading), "list" if splits.training_names(used) else "folder"
    files = [*(of_splits[name].path for name in found), *listed.files]
    return Layout(kind, listed.splits | found, files=files, unused=list(chain(*label_files.values())))


def _label_files(root: Folder) -> FilesBySplit:
    """Those that are for one split. They lie in `root`, in their split's folder, or in another such as `meta`."""
    found = (own for own, _ in root.split_files(sheets.ENDINGS, sheets.is_label_file) if splits.UNSPLIT not in own)
    apart = (
        _by_split(
            [own for own in folder.files(sheets.ENDINGS) if splits.word_of(own.name) and sheets.is_label_file(own)]
        )
        for name, folder in root.folders.items()
        if not splits.word_of(name)
    )
    return next(filter(None, chain(found, apart)), {})


def _label_files_in(folder: Folder) -> list[Path]:
    return list(filter(sheets.is_label_file, folder.files(sheets.ENDINGS)))


def _is_sorted(folder: Folder, classes: set[str]) -> bool:
    """Whether a held-out folder has labels without a label file."""
    if not folder.is_readable:  # refused if it is used
        return True
    image = folder.contents.image
    if image and image.startswith("ILSVRC2012_val_") and imagenet.has_labels(folder.path.parent):
        return True
    return len(classes) > 1 and any(canonical(name) in classes for name in folder.folders)


def _folder_rows(folder: Folder) -> Rows:
    if classes := imagenet.flat_validation(folder.path):
        return folders.sorted_rows(folder.path, sorted(classes), (classes[name] for name in sorted(classes)))
    return folders.class_folder_rows(folder)


def _list_layout(files: FilesBySplit, root: Folder, reading: Reading) -> Layout:
    def refuse(paths: Sequence[Path]) -> Rows:
        raise InputError(f"{some(paths)} could each be the label file. Give one as data.path, or two as TRAIN::TEST.")

    found: Splits = {}
    for word, own in files.items():
        found = ({word: partial(refuse, own)} if own[1:] else lists.file_splits(own[0], root, word, reading)) | found
    return Layout("list", found, files=list(chain(*files.values())))


def _by_split(paths: Sequence[Path]) -> FilesBySplit:
    """Files of one folder, by the split that their names give."""
    groups = splits.by_split(path.name for path in paths)
    return {word: [path for path in paths if path.name in names] for word, names in groups.items()}
