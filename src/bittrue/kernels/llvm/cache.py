"""Built kernels on disk.

An entry is one file, named by a digest of everything that went into it, put in place by a rename and checked when it
is read. So processes need no lock, and a damaged entry is merely built again.
"""

import hashlib
import os
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite

from bittrue.base.errors import BittrueWarning

_DIGEST_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("BITTRUE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "bittrue"


@cache
def _sources() -> bytes:
    """A digest of the kernels, and of the records whose properties they read."""
    package = Path(__file__).parents[2]
    paths = sorted(path for part in ("kernels", "formats", "hardware") for path in (package / part).rglob("*.py"))
    return hashlib.sha256(llvmlite.__version__.encode() + b"".join(path.read_bytes() for path in paths)).digest()


def _path(key: str) -> Path:
    return folder() / f"{hashlib.sha256(_sources() + key.encode()).hexdigest()[:40]}.kernel"


def read(key: str) -> bytes | None:
    try:
        entry = _path(key).read_bytes()
    except OSError:
        return None
    content = entry[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == entry[:_DIGEST_BYTES] else None


def write(key: str, content: bytes) -> None:
    path, partial = _path(key), None
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
            partial = file.name
            file.write(hashlib.sha256(content).digest() + content)
        os.replace(partial, path)
    except OSError as error:
        if partial:
            with suppress(OSError):
                os.unlink(partial)
        message = f"Kernels cannot be cached in {path.parent} ({error.strerror}), so each run builds them again."
        warnings.warn(f"{message} Set BITTRUE_CACHE_DIR to a folder you can write.", BittrueWarning, stacklevel=1)
