"""Printing safely: users' text cannot command the terminal, and a reader that has gone cannot end a run."""

import errno
import os
import re
import shlex
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from sharding.errors import RunError

# All but tabs and line ends. A carriage return may also begin a write, which is how a user's own progress bar redraws.
CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|(?<!\A)\r(?!\n)")


def printable(text: str) -> str:
    """With control characters spelled out, so that a user's names cannot break a line or command the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def command(*words: object) -> str:
    """A command for a message, quoted so that it can be pasted into a shell."""
    return " ".join(_quoted(str(word)) for word in words)


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(map(_shell_escape, word)) + "'"


def _shell_escape(character: str) -> str:
    if character.isprintable() and character not in "\\'":
        return character
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))


class _Outliving:
    """A stream that goes to /dev/null from the moment it cannot be written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None  # unless the reader has merely gone

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            descriptor = self._stream.fileno()
            if error.errno not in (errno.EPIPE, errno.EIO) or stat.S_ISREG(os.fstat(descriptor).st_mode):
                self.failure = error
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), descriptor)


class _Escaping:
    """A stream that spells out control characters."""

    def __init__(self, stream: TextIO) -> None:
        self.rich_proxied_file = stream  # Rich draws its help and its bars on the stream of this name

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rich_proxied_file, name)

    def write(self, text: str) -> int:
        self.rich_proxied_file.write(CONTROLS.sub(lambda found: printable(found[0]), text))
        return len(text)


def unescaped(stream: TextIO) -> TextIO:
    """The stream beneath `escaping_controls`, for drawing a progress bar or for data."""
    return getattr(stream, "rich_proxied_file", stream)


def print_data(text: str) -> None:
    """Print text that a program will read. A file or a pipe gets it exactly, and a terminal gets it escaped."""
    (sys.stdout if sys.stdout.isatty() else unescaped(sys.stdout)).write(text)


@contextmanager
def outliving_readers() -> Iterator[None]:
    """Within it, printing raises nothing. `check_printed` says whether any output was lost."""
    out: Any = _Outliving(sys.stdout)
    err: Any = _Outliving(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:  # or Python would flush at exit, and fail there
            out.flush()
            err.flush()


def check_printed() -> None:
    sys.stdout.flush()
    if failure := getattr(sys.stdout, "failure", None):
        raise RunError(f"Cannot write to standard output: {failure.strerror}. What it received is incomplete.")


@contextmanager
def escaping_controls() -> Iterator[None]:
    """Within it, no print, warning or error can carry a control character from a path or a name to the terminal."""
    out: Any = _Escaping(sys.stdout)
    err: Any = _Escaping(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        yield
