"""Printing safely: users' text cannot command the terminal, and a reader that has gone cannot end a run."""

import errno
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO


def printable(text: str) -> str:
    """With control characters spelled out, so that a user's names cannot break a line or command the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def command(*words: object) -> str:
    """A command for a message, quoted so that it can be pasted into a shell."""
    return shlex.join(map(str, words))


class _Outliving:
    """A stream that goes to /dev/null from the moment its reader is gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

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
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def outliving_readers() -> Iterator[None]:
    out: Any = _Outliving(sys.stdout)
    err: Any = _Outliving(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:  # or Python would flush at exit, and fail there
            out.flush()
            err.flush()
