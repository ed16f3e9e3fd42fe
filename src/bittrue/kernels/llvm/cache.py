"""Built kernels on disk, each named by a digest of everything that went into it."""

import hashlib
import warnings
from functools import cache
from pathlib import Path

import llvmlite

from bittrue.base import cache as disk
from bittrue.base.errors import BittrueWarning


@cache
def _sources() -> bytes:
    """A digest of the kernels, and of the records whose properties they read."""
    package = Path(__file__).parents[2]
    paths = sorted(path for part in ("kernels", "formats", "hardware") for path in (package / part).rglob("*.py"))
    return hashlib.sha256(llvmlite.__version__.encode() + b"".join(path.read_bytes() for path in paths)).digest()


def _path(key: str) -> Path:
    return disk.folder() / f"{hashlib.sha256(_sources() + key.encode()).hexdigest()[:40]}.kernel"


def read(key: str) -> bytes | None:
    return disk.read(_path(key), key)


def write(key: str, content: bytes) -> None:
    try:
        disk.write(_path(key), key, content)
    except OSError as error:
        message = f"Kernels cannot be cached in {disk.folder()} ({error.strerror}), so each run builds them again."
        warnings.warn(f"{message} Set BITTRUE_CACHE_DIR to a folder you can write.", BittrueWarning, stacklevel=1)
