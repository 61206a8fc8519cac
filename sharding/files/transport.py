"""Reading a file at an address: a path, an http(s) URL, or `pipe:` and a shell command that prints it."""

import hashlib
import http.client
import io
import os
import select
import signal
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from sharding.errors import InputError
from sharding.files.notes import digest, remembered

T = TypeVar("T")
Chunks = Generator[bytes, None, None]

CHUNK_BYTES = 2**20
SILENCE_SECONDS = 60.0
RETRY_PAUSES = (0.2, 1.0, 5.0, 20.0)


@dataclass(frozen=True)
class StoredFile:
    address: str
    size: int
    sha256: str


def is_url(address: str) -> bool:
    return address.startswith(("http://", "https://"))


def is_remote(address: str) -> bool:
    return is_url(address) or address.startswith("pipe:")


def retrying(address: str, attempt: Callable[[], T]) -> T:
    """The result of `attempt`, which is made again after a failure of the network or of the command."""
    pauses = iter(RETRY_PAUSES if is_remote(address) else ())
    while True:
        try:
            return attempt()
        except (OSError, http.client.HTTPException) as error:
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code not in (408, 429)
            pause = next(pauses, None)
            if refused or pause is None:
                raise InputError(f"Cannot read {address} ({error}). Check that it is there and whole.") from error
            time.sleep(pause)


def chunks(address: str) -> Chunks:
    """A whole file, in order. A transfer that breaks off raises OSError; it never just ends."""
    if address.startswith("pipe:"):
        yield from _command_output(address.removeprefix("pipe:"))
    elif is_url(address):
        with urllib.request.urlopen(address, timeout=SILENCE_SECONDS) as response:
            yield from iter(lambda: response.read(CHUNK_BYTES), b"")
            if response.length:
                raise OSError(f"the connection dropped with {response.length:,} bytes to go")
    else:
        with Path(address).open("rb", buffering=0) as file:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")


def verified_chunks(file: StoredFile) -> Chunks:
    """`chunks`, and an OSError by the end unless they are the expected ones."""
    checksum, size = hashlib.sha256(), 0
    with closing(chunks(file.address)) as stream:
        for chunk in stream:
            size += len(chunk)
            if size > file.size:
                raise OSError(f"it is longer than the expected {file.size:,} bytes")
            checksum.update(chunk)
            yield chunk
    if size < file.size:
        raise OSError(f"it is truncated: {size:,} of {file.size:,} bytes")
    if checksum.hexdigest() != file.sha256:
        raise OSError("its checksum is wrong")


def read_whole(file: StoredFile) -> bytes:
    def attempt() -> bytes:
        buffer = io.BytesIO()  # unlike `join`, it never holds the file twice
        buffer.writelines(verified_chunks(file))
        return buffer.getvalue()

    return retrying(file.address, attempt)


class Download:
    """What a remote address holds now. It is fetched to find out, unless the caller or the server vouches for it."""

    def __init__(self, address: str, sha256: str | None = None) -> None:
        self.address, self._fetched = address, ""
        self._copy = tempfile.NamedTemporaryFile(prefix="cil-shard-")  # noqa: SIM115 - until `close`
        self.sha256 = sha256 or remembered("etags", self._version(), lambda: self._fetch().encode()).decode()

    def path(self) -> str:
        """Of a temporary copy."""
        if (self._fetched or self._fetch()) != self.sha256:
            raise InputError(f"{self.address} changed while it was being read. Start again once it is in place.")
        return self._copy.name

    def close(self) -> None:
        with suppress(OSError):  # a full disk, which `_fetch` has reported
            self._copy.close()

    def _version(self) -> str | None:
        """A key made of the server's strong ETag, which promises the same bytes."""
        if is_url(self.address):
            request = urllib.request.Request(self.address, method="HEAD")
            with suppress(OSError, http.client.HTTPException), urllib.request.urlopen(request, None, 10) as response:
                if (tag := response.headers.get("ETag", "")).startswith('"'):
                    return digest(self.address, tag, *map(response.headers.get, ("Content-Length", "Last-Modified")))
        return None

    def _fetch(self) -> str:
        def attempt() -> str:
            self._copy.seek(0)
            self._copy.truncate()
            checksum = hashlib.sha256()
            with closing(chunks(self.address)) as stream:
                for chunk in stream:
                    checksum.update(chunk)
                    try:
                        self._copy.write(chunk)
                        self._copy.flush()
                    except OSError as error:
                        raise InputError(
                            f"Cannot copy {self.address} to {self._copy.name} ({error.strerror}). Set TMPDIR to a "
                            "folder with room for four shards."
                        ) from error
            return checksum.hexdigest()

        self._fetched = retrying(self.address, attempt)
        return self._fetched


def read_range(address: str, offset: int, size: int) -> bytes | None:
    """Part of a file, or None where only whole files are served."""
    if not is_remote(address):
        with io.FileIO(address) as file:
            return os.pread(file.fileno(), size, offset)
    if not is_url(address):
        return None
    request = urllib.request.Request(address, headers={"Range": f"bytes={offset}-{offset + size - 1}"})
    with urllib.request.urlopen(request, timeout=SILENCE_SECONDS) as response:
        return response.read(size) if response.status == http.client.PARTIAL_CONTENT else None


def require_size(file: StoredFile) -> None:
    """Refuse a local file that is missing or truncated. A remote one is verified as it is copied."""
    if not is_remote(file.address):
        size = retrying(file.address, Path(file.address).stat).st_size
        if size != file.size:
            problem = "is truncated" if size < file.size else "has changed"
            raise InputError(f"{file.address} {problem}: {size:,} bytes instead of {file.size:,}. Copy it again.")


def _command_output(command: str) -> Chunks:
    # The command is the user's own. It gets a process group, so that the whole of a pipeline can be ended.
    with subprocess.Popen(
        command, shell=True, bufsize=0, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, process_group=0
    ) as process:
        assert process.stdout is not None
        poll = select.poll()
        poll.register(process.stdout, select.POLLIN)
        try:
            while poll.poll(SILENCE_SECONDS * 1000):
                chunk = process.stdout.read(CHUNK_BYTES)
                if not chunk:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(SILENCE_SECONDS)
                    break
                yield chunk
            if process.returncode is None:
                raise OSError(f"the command sent nothing for {SILENCE_SECONDS:g} s")
            if process.returncode:
                raise OSError(f"the command exited with status {process.returncode}")
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
