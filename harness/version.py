"""Which cil-harness this is: its version, and a hash that tells any two states of its source apart."""

import functools
import hashlib
from pathlib import Path

__version__ = "0.1.0"
PACKAGES = ("sharding", "harness", "launchers", "configs")


@functools.cache
def code_hash() -> str:
    """Of the source and presets that this process imports."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    files = [path for package in PACKAGES for path in (root / package).rglob("*") if path.suffix in (".py", ".yaml")]
    for path in sorted(files):
        digest.update(f"{path.relative_to(root).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]
