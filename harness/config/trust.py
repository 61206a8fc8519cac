"""Whether a run's code may be executed unasked: only if this user has run it before, or still has it.

A run folder may come from anyone, so nothing in it can vouch for itself. What the user has run is noted in their cache.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from harness.config.own_code import OWN_CODE, Code, code_of
from harness.config.plugins import plugin_file, plugin_files
from harness.config.schema import Config
from sharding.errors import InputError
from sharding.files.notes import digest, user_cache

ADVICE = "Read it, and if you trust it, add --trust-code, or trust_code=True in Python."


def _note(*what: object) -> Path:
    return user_cache() / "trusted-v1" / digest(*what)


def _commands(config: Config) -> list[str]:
    path = config.data.path or ""
    return [path] if "pipe:" in path else []


def note_as_run(config: Config) -> None:
    """The user has asked to run this config, with its code and its commands."""
    sources = [source for file in plugin_files(config) for source in code_of(file).sources]
    for what in (*sources, *((text,) for text in _commands(config))):
        with suppress(OSError):  # without a cache, they are asked later
            _note(*what).parent.mkdir(parents=True, exist_ok=True)
            _note(*what).touch()


def check_code(run: Path, config: Config) -> None:
    """Refuse to execute code of the run's that is not the user's. Call it inside `copies_of(run)`."""
    for reference in config.own_code:
        if (file := plugin_file(reference)) is None:  # a module that the user has installed
            continue
        code = code_of(file)
        if reference.startswith(str(code.file)) and _is_the_users(file, run):
            continue
        for name, source in _importable(code):
            if not os.path.exists(_note(name, source)):  # noqa: PTH110 - it never raises
                raise InputError(
                    f"Loading this model executes {code.file.parent / name}, which you have not run before. {ADVICE}"
                )


def check_commands(config: Config) -> None:
    """Refuse to read a run's data through a shell command that the user has never given."""
    for text in _commands(config):
        if not os.path.exists(_note(text)):  # noqa: PTH110
            raise InputError(f"Reading this run's data executes {text}, which you have not run before. {ADVICE}")


def _is_the_users(file: Path, run: Path) -> bool:
    """It is their own, and did not come with the run."""
    place = file.resolve()
    came_with_it = OWN_CODE in place.parts or run.resolve() in place.parents
    return not came_with_it and place.stat().st_uid == os.getuid()


def _importable(code: Code) -> Iterator[tuple[str, bytes]]:
    """Imports look in the code's folder first, so in a run's copy every file counts, imported by name or not."""
    yield from code.sources
    if OWN_CODE in code.file.parts:
        for path in sorted(code.file.parent.rglob("*")):
            if path.is_symlink() or path.is_file():
                yield path.relative_to(code.file.parent).as_posix(), b"" if path.is_symlink() else path.read_bytes()
