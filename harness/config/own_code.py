"""A user's Python file with the modules beside it, and the copies that runs and queued jobs keep."""

import ast
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from sharding.errors import InputError
from sharding.files.atomic import reading
from sharding.randomness import make_key

OWN_CODE = "own-code"  # in a run's folder
SNAPSHOT_VARIABLE = "CIL_PLUGIN_SNAPSHOT"  # names the same kind of folder, for a queued job
OUR_PACKAGES = ("harness", "sharding", "launchers")  # a user's file may well lie beside them


@dataclass(frozen=True)
class Code:
    file: Path
    sources: tuple[tuple[str, bytes], ...]  # by their paths from the file's folder, the file first

    @property
    def siblings(self) -> set[str]:
        """The top-level names of the other modules."""
        return {name.partition("/")[0].removesuffix(".py") for name, _ in self.sources[1:]}


Copies = dict[str, Code]  # by `snapshot_name`
_originals: dict[Path, Code] = {}  # a process goes on with the code that it first read
_stand_ins: Copies = {}  # for originals that are gone
_opened: ContextVar[Copies | None] = ContextVar("opened", default=None)  # of the run in `copies_of`


def snapshot_name(file: Path) -> str:
    """The place of `file`'s copy in a folder of copies. Files that lie together stay together."""
    return f"{make_key(str(file.parent)):016x}/{file.name}"


def _imports(name: str, source: bytes) -> Iterator[tuple[str, ...]]:
    """Each dotted name that a module imports, also inside functions."""
    try:
        nodes, package = ast.walk(ast.parse(source)), PurePosixPath(name).parent.parts
    except (SyntaxError, ValueError):  # importing it will say where
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ((*start, *module, alias.name) for alias in node.names)


def read_code(file: Path, root: Path | None = None) -> Code:
    """The file, and all under `root`, or else its own folder, that it imports directly or through the others."""
    root, sources = root or file.parent, dict[str, bytes]()
    pending = [file.relative_to(root).as_posix()]
    while pending:
        name = pending.pop(0)
        if name in sources or not (root / name).is_file():
            continue
        with reading(root / name):
            sources[name] = (root / name).read_bytes()
        for parts in _imports(name, sources[name]):
            if parts and parts[0] not in OUR_PACKAGES:
                stems = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
                pending += [stem + ending for stem in stems for ending in (".py", "/__init__.py")]
    return Code(file, tuple(sources.items()))


def _original(file: Path) -> Code | None:
    if file not in _originals:
        queued = [Path(os.environ[SNAPSHOT_VARIABLE], snapshot_name(file))] if SNAPSHOT_VARIABLE in os.environ else []
        if place := next((place for place in (*queued, file) if place.is_file()), None):
            _originals[file] = read_code(place)
    return _originals.get(file)


def read_again(file: Path) -> None:
    _originals.pop(file, None)
    _original(file)


def forget_originals() -> None:
    """A new experiment in this process takes the user's files as they are now."""
    _originals.clear()


def code_of(file: Path) -> Code:
    """What this process takes `file` to hold: the file itself, or a run's copy of it."""
    original, copy = _original(file), (_opened.get() or {}).get(snapshot_name(file))
    if original and copy and copy.sources != original.sources:
        return copy
    if found := original or copy or _stand_ins.get(snapshot_name(file)):
        return found
    raise InputError(f"{file} does not exist. Give the path of the Python file, as in my_method.py:MyMethod.")


def as_copied(file: Path, code: Code) -> dict[Path, bytes]:
    """`file`'s code by its paths in a folder of copies."""
    return {Path(snapshot_name(file)).parent / name: source for name, source in code.sources}


def _kept_by(run: Path) -> Copies:
    return {f"{path.parent.name}/{path.name}": read_code(path) for path in (run / OWN_CODE).absolute().glob("*/*.py")}


def fall_back_on(run: Path) -> None:
    """From now on, this run's copies stand in for files that are gone."""
    _stand_ins.update(_kept_by(run))


@contextmanager
def copies_of(run: Path) -> Iterator[None]:
    """Within it, the run's copies stand in for files that are gone or were edited."""
    token = _opened.set(_kept_by(run))
    try:
        yield
    finally:
        _opened.reset(token)
