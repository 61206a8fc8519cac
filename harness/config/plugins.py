"""Find a class or function from a reference, `package.module:Name` or `path/to/file.py:Name`, and the reverse."""

import ast
import functools
import hashlib
import importlib
import linecache
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.config.own_code import OUR_PACKAGES, OWN_CODE, Code, code_of, read_again, read_code
from harness.config.schema import Config
from sharding.errors import InputError
from sharding.randomness import make_key

log = logging.getLogger(__name__)
passed: dict[str, Any] = {}  # what was given as an object from Python, by the reference that stands for it
_users_modules: set[str] = set()  # top-level names
_users_folders: set[Path] = set()
_executed: set[Path] = set()


def plugin_file(reference: str) -> Path | None:
    """The file that a reference names, if it names one."""
    source = reference.rpartition(":")[0]
    return Path(os.path.normpath(Path(source).expanduser().absolute())) if source.endswith(".py") else None


def plugin_files(config: Config) -> list[Path]:
    return [file for reference in config.own_code if (file := plugin_file(reference))]


def absolute(reference: str) -> str:
    """The same reference, valid from any working directory."""
    file = plugin_file(reference)
    return reference if file is None else f"{file}:{reference.rpartition(':')[2]}"


def _is_namesake(name: str, code: Code) -> bool:
    """Whether a loaded module has the name of one of `code`'s, and comes from another user's folder."""
    if name.partition(".")[0] not in code.siblings:
        return False
    module = sys.modules[name]
    place = Path(next(iter(getattr(module, "__path__", ())), None) or getattr(module, "__file__", None) or "")
    home = place.parents[name.count(".")] if len(place.parents) > name.count(".") else None
    return home != code.file.parent and home in _users_folders


@contextmanager
def _importing_from_folder_of(code: Code) -> Iterator[None]:
    """Imports look in the file's folder first, as a script's do. Those inside functions look there last."""
    folder, wrote_none = str(code.file.parent), sys.dont_write_bytecode
    namesakes = {name: module for name, module in list(sys.modules.items()) if _is_namesake(name, code)}
    for name in namesakes:
        del sys.modules[name]
    importlib.invalidate_caches()
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True  # the folder may be a run's
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_none or bool(code.siblings and OWN_CODE in code.file.parts)
        sys.path.remove(folder)
        sys.path += [folder] if code.siblings and folder not in sys.path else []
        sys.modules.update(namesakes)


@functools.cache
def _execute(code: Code) -> ModuleType:
    name = f"cil_plugin_{make_key(str(code.file), _digest(code)):016x}"
    _users_modules.update([name, *code.siblings])
    if code.file in _executed:  # it has been edited since, and so may the modules that it imported
        for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] in code.siblings]:
            del sys.modules[loaded]
    _executed.add(code.file)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(code.file)
    with _importing_from_folder_of(code):
        exec(compile(code.sources[0][1], code.file, "exec"), vars(module))
    return module


def _import(reference: str) -> ModuleType:
    source, file = reference.rpartition(":")[0], plugin_file(reference)
    try:
        if file is None:
            _users_modules.add(source.partition(".")[0])
            return importlib.import_module(source)
        code = code_of(file)
        _users_folders.update([file.parent, code.file.parent])
        return _execute(code)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot import {source}: {type(error).__name__}: {error}{failing_line(error)}") from error


def failing_line(error: BaseException | None) -> str:
    """Lines to add to a message: the deepest place in a user's code that the error, or its cause, came through."""
    if error is None:
        return ""
    found = ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        module, file = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_filename
        if module in _users_modules and module not in OUR_PACKAGES:
            found = f"\nIt came from {file}, line {number}:\n    {linecache.getline(file, number).strip()}"
    return failing_line(error.__cause__) or found


def _digest(code: Code) -> str:
    return hashlib.sha256(b"\0".join(source for _, source in code.sources)).hexdigest()[:16]


def source_hashes(reference: str) -> tuple[str, ...]:
    """The hash of a user's code with their modules that it imports, then that of its one file, as releases recorded.

    An installed package counts by that one file alone. There is none for our own code, or where there is no file.
    """
    file = plugin_file(reference)
    code = code_of(file) if file else _module_code(reference.rpartition(":")[0])
    return (_digest(code), _digest(Code(code.file, code.sources[:1]))) if code else ()


@functools.cache  # as the import is
def _module_code(name: str) -> Code | None:
    module = None if name.partition(".")[0] in OUR_PACKAGES else _import(f"{name}:")
    if not (file := Path(getattr(module, "__file__", None) or "")).is_file():
        return None
    if {"site-packages", "dist-packages"} & set(file.parts):
        return Code(file, ((file.name, file.read_bytes()),))
    return read_code(file, root=file.parents[name.count(".") + (file.name == "__init__.py")])


def load_object(reference: str) -> Any:
    (source, _, name), file = reference.rpartition(":"), plugin_file(reference)
    if reference in passed and (file is None or code_of(file).file == file):
        return passed[reference]
    module = _import(reference)
    if not hasattr(module, name):
        raise InputError(f"{source} defines no {name}. Check the name after the colon in {reference}.")
    return getattr(module, name)


def reference_to(thing: Any) -> str:
    """The reference for a class or function. This process gets the very object for it, and another imports it."""
    name, module = getattr(thing, "__qualname__", None), sys.modules.get(getattr(thing, "__module__", ""))
    if name is None or module is None or not callable(thing):
        raise InputError(
            f"A {type(thing).__name__} is no method, backbone or optimiser. Pass its class, or a function that "
            "makes it."
        )
    file = Path(getattr(module, "__file__", None) or "")
    dotted = module.__spec__.name if module.__spec__ else module.__name__
    if not file.is_file() or getattr(module, name, None) is not thing:
        reference = f"{module.__name__}:{name}"
        log.warning(
            f"{name} is not defined at the top level of a file, so only this process can open the run. Move it into "
            "a file, if you want to load the model or write a report later."
        )
    else:
        _require_guard(module, file, name)
        is_loose = file.suffix == ".py" and "." not in dotted and not hasattr(module, "__path__")
        reference = absolute(f"{file if is_loose else dotted}:{name}")
    if source := plugin_file(reference):
        read_again(source)  # the module may have been edited and reloaded
    passed[reference] = thing
    return reference


def _require_guard(module: ModuleType, file: Path, name: str) -> None:
    """Loading the run imports that file, which must not start the experiment again."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(module) and frame.f_code.co_name == "<module>":
            branches = [node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.If)]
            guards = [node for node in branches if "__name__" in ast.unparse(node.test)]
            if not any(node.lineno <= line <= (node.end_lineno or 0) for node in guards):
                raise InputError(
                    f"Loading this run will import {file} to find {name}, and so run line {line} again. Put that "
                    'line, and whatever else should run only once, under `if __name__ == "__main__":`.'
                )
