"""A class or function that is passed from Python, as the text by which a run records it."""

import ast
import logging
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.config import plugins
from harness.config.own_code import read_again
from sharding.errors import InputError

log = logging.getLogger(__name__)


def reference_to(thing: Any) -> str:
    """This process then gets the very object for it. Another one imports its file or module."""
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
        reference = plugins.absolute(f"{file if is_loose else dotted}:{name}")
    if source := plugins.plugin_file(reference):
        read_again(source)  # the module may have been edited and reloaded
    plugins.passed[reference] = thing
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
