"""Finished results on disk.

An entry is one file, named by its key, put in place by a rename and checked when it is read. So writers need no lock,
and a damaged entry is merely computed again.
"""

import hashlib
import json
import os
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from bittrue.kernels.llvm import cache

VERSION = 1
_DIGEST_BYTES = 32


def digest(*parts: Any) -> str:
    """A key for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class Store:
    def __init__(self) -> None:
        self.folder = cache.folder() / "results" / f"v{VERSION}"
        self.trouble = ""  # why an entry could not be written

    def get(self, key: str) -> Any:
        """None unless the entry is there and whole."""
        try:
            entry = self._path(key).read_bytes()
        except OSError:
            return None
        content = entry[_DIGEST_BYTES:]
        return json.loads(zlib.decompress(content)) if entry[:_DIGEST_BYTES] == _seal(key, content) else None

    def put(self, key: str, value: Any) -> None:
        content, path, partial = zlib.compress(json.dumps(value).encode()), self._path(key), None
        try:
            cache.folder().mkdir(parents=True, exist_ok=True, mode=0o700)
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
                partial = file.name
                file.write(_seal(key, content) + content)
            os.replace(partial, path)
        except OSError as error:
            self.trouble = self.trouble or error.strerror or str(error)
            if partial:
                with suppress(OSError):
                    os.unlink(partial)

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key[2:]}.result"


def _seal(key: str, content: bytes) -> bytes:
    """It covers the key, so that an entry under another's name is damaged too."""
    return hashlib.sha256(key.encode() + content).digest()
