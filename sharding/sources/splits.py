"""Which split a name stands for, and which splits are trained and scored on."""

import re
from collections.abc import Collection, Iterable

from sharding.dataset import Reading, Split
from sharding.errors import InputError, some

# Each word with its kind, in order of preference: beside a `val`, as in ImageNet, `test` often has no labels.
KINDS = {
    **{"train": "train", "training": "train", "trainval": "train"},
    **{"val": "val", "validation": "val", "valid": "val", "test": "test", "testing": "test"},
    **{"eval": "val", "evaluation": "val", "dev": "val", "holdout": "test"},
}
# These win over the other words, in a name and among names.
PLAIN = ("train", "val", "validation", "valid", "test")
UNSPLIT = ""  # the name of the one split of a dataset that has none
_JOINED = re.compile(f"({'|'.join(KINDS)})(?:set|data|dataset|images?|imgs|labels?|list|split)?")
WITHOUT_TEST = (
    "data.test_fraction=0.2 sets a share of the training images aside for testing, and data.validation_per_class=N "
    "scores on N of each class."
)


def word_of(name: str) -> str | None:
    """The last word of `name` that stands for a split: `Training`, `seg_train` and `TrainImages` each have one."""
    plain = [word for word in re.findall("[a-z]+", name.lower()) if word in PLAIN]
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    found = plain or [match[1] for word in words if (match := _JOINED.fullmatch(word))]
    return found[-1] if found else None


def kind_of(name: str) -> str | None:
    """One of "train", "val" and "test", or None."""
    return KINDS.get(word_of(name) or "")


def by_split(names: Iterable[str]) -> dict[str, list[str]]:
    """Paths under the word for their split. Those with no such word count only if none has one."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(word_of(name) or UNSPLIT, []).append(name)
    if len(groups) > 1:
        groups.pop(UNSPLIT, None)
    return groups


def training_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if kind_of(name) == "train"]


def held_out_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if kind_of(name) in ("val", "test")]


def has_both(names: Collection[str]) -> bool:
    return bool(training_names(names) and held_out_names(names))


def choose(names: Collection[str], reading: Reading, where: str) -> dict[Split, str]:
    """The names of the split to train on, and of the one to score on if there is one."""
    found = f"{where} has no splits" if set(names) == {UNSPLIT} else f"{where} has the split(s) {some(names)}"
    training = list(names) if len(names) == 1 else training_names(names)
    if not training:
        raise InputError(f"{found}, and none is called train or training. Give data.path=TRAIN::TEST.")
    chosen: dict[Split, str] = {"train": _preferred(training, where)}
    others = [name for name in names if name != chosen["train"]]
    held_out = _called(reading.test_split, others) if reading.test_split else held_out_names(others)
    if held_out:
        chosen["test"] = _preferred(held_out, where)
    elif reading.test_split:
        raise InputError(f"{found}, so data.test_split={reading.test_split} names none that can be scored.")
    elif reading.test == "required" and held_out_names(training):
        raise InputError(f"{found}, and no training split (train, training ...): it is missing, or holds no images.")
    elif reading.test == "required":
        raise InputError(f"{found}, and so no test split (test, val, valid ...). {WITHOUT_TEST}")
    return chosen


def _called(wanted: str, names: list[str]) -> list[str]:
    exact = [name for name in names if name.lower() == wanted.lower()]
    return exact or [name for name in names if wanted.lower() in KINDS and kind_of(name) == kind_of(wanted)]


def _preferred(names: list[str], where: str) -> str:
    def rank(name: str) -> tuple[bool, int]:
        word = word_of(name)
        return name.lower() not in PLAIN, list(KINDS).index(word) if word else 0

    best = sorted(name for name in names if rank(name) == min(map(rank, names)))
    if len({name.lower() for name in best}) > 1:
        raise InputError(f"In {where}, {some(best)} could each be the same split. Give data.path=TRAIN::TEST.")
    return best[-1]
