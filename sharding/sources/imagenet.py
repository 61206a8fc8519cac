"""The labels of ImageNet's validation images, which come apart from the images: from Kaggle, or in the devkit."""

import csv
import io
import re
import tarfile
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

from sharding.errors import InputError
from sharding.sources import folders

TRAIN_TAR, VAL_TAR = "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar"
DEVKIT, SOLUTION = "ILSVRC2012_devkit_t12.tar.gz", "LOC_val_solution.csv"
KAGGLE_IMAGES, KAGGLE_BOXES = Path("ILSVRC/Data/CLS-LOC"), Path("ILSVRC/Annotations/CLS-LOC/val")


def validation_classes(folder: Path) -> dict[str, str] | None:
    """The wnid of each validation image, by its file's stem. None if `folder` has no labels."""
    kaggle_root = folder.resolve().parents[2] if folder.resolve().parts[-3:] == KAGGLE_IMAGES.parts else folder
    for path in (folder / SOLUTION, kaggle_root / SOLUTION):
        if path.is_file():
            return read_solution(path)
    for path in (folder / DEVKIT, folder / DEVKIT.removesuffix(".tar.gz")):
        if path.exists():
            return _read_devkit(path)
    return {path.stem: _annotated_class(path) for path in (kaggle_root / KAGGLE_BOXES).glob("*.xml")} or None


def has_labels(folder: Path) -> bool:
    """Whether `validation_classes` has something to read."""
    beside = (folder / name for name in (SOLUTION, DEVKIT, DEVKIT.removesuffix(".tar.gz")))
    return folder.resolve().parts[-3:] == KAGGLE_IMAGES.parts or any(path.exists() for path in beside)


def kaggle_images(folder: Path) -> Path | None:
    """The folder with train/ and val/, from Kaggle's download or from any folder on the way down to it."""
    below = (folder.joinpath(*KAGGLE_IMAGES.parts[depth:]) for depth in range(3))
    return next((path for path in below if path.is_dir()), None)


def _annotated_class(path: Path) -> str:
    try:
        wnids = {name.text for name in ElementTree.parse(path).iterfind("object/name") if name.text}
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not readable XML ({error}). Download it again.") from error
    if len(wnids) != 1:
        raise InputError(f"{path} gives its image {len(wnids)} classes, where one is expected. Download it again.")
    return wnids.pop()


def read_solution(path: Path) -> dict[str, str]:
    """Kaggle's table of ImageId and PredictionString. Cells are told by their form, so their order is free."""
    found: dict[str, str] = {}
    text = path.read_text("utf-8-sig", errors="replace")
    try:
        rows = list(csv.reader(io.StringIO(re.sub("[;\t|]", ",", text)), skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file ({error}). Download it again.") from error
    for line, row in enumerate(rows, 1):
        cells = " ".join(row)
        image = re.search(r"ILSVRC2012_val_\d+", cells, re.IGNORECASE)
        wnids = {wnid.lower() for wnid in re.findall(r"\bn\d{8}\b", cells, re.IGNORECASE)}
        if not image and not wnids:  # a heading, or empty
            continue
        if not image or len(wnids) != 1:
            raise InputError(f"Line {line} of {path} does not give one image one class. Download the file again.")
        stem, wnid = f"ILSVRC2012_val_{image[0].rpartition('_')[2]}", wnids.pop()
        if found.setdefault(stem, wnid) != wnid:
            raise InputError(f"Line {line} of {path} gives {stem} a second class. Download the file again.")
    if not found:
        raise InputError(f"{path} has no rows like `ILSVRC2012_val_00000001,n01751748 ...`. Save it as UTF-8 CSV.")
    return found


def _read_devkit(path: Path) -> dict[str, str]:
    from scipy.io import loadmat

    try:
        meta, truth = (_devkit_file(path, name) for name in ("meta.mat", "ILSVRC2012_validation_ground_truth.txt"))
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        # The devkit's class numbers are not in wnid order.
        wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        return {f"ILSVRC2012_val_{image:08d}": wnids[int(number)] for image, number in enumerate(truth.split(), 1)}
    except Exception as error:  # tar, gzip and MATLAB files each fail in their own ways
        raise InputError(f"{path} is not a readable ILSVRC2012 devkit ({error}). Download it again.") from error


def _devkit_file(devkit: Path, name: str) -> bytes:
    if devkit.is_dir():
        return (devkit / "data" / name).read_bytes()
    with tarfile.open(devkit) as tar:
        for member in tar:
            if member.name.endswith(f"data/{name}") and (file := tar.extractfile(member)):
                return file.read()
    raise FileNotFoundError(f"it has no data/{name}")


def require_all_present(solution: dict[str, str], stems: Iterable[str], where: Path) -> None:
    if missing := solution.keys() - set(stems):
        raise InputError(f"{where} lacks {len(missing):,} labelled images, such as {min(missing)}. Copy it again.")


def flat_validation(folder: Path) -> dict[str, list[folders.File]] | None:
    """The files of each class, if `folder` holds the validation images unsorted and their labels are beside it."""
    if not any(folder.glob("ILSVRC2012_val_*.[Jj]*")) or not (solution := validation_classes(folder.parent)):
        return None
    classes: dict[str, list[folders.File]] = {}
    files = {file: Path(file[0]).stem for file in folders.walk(folder)}
    for file, stem in files.items():
        if stem not in solution:
            raise InputError(f"{folder / file[0]} has no label in {SOLUTION} or the devkit. Download that again.")
        classes.setdefault(solution[stem], []).append(file)
    require_all_present(solution, files.values(), folder)
    return classes
