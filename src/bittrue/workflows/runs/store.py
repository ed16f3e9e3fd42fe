"""Finished results on disk: compressed JSON, by key."""

import json
import zlib
from pathlib import Path
from typing import Any

from bittrue.base import cache

VERSION = 1


class Store:
    def __init__(self) -> None:
        self.folder = cache.folder() / "results" / f"v{VERSION}"
        self.trouble = ""  # why an entry could not be written

    def get(self, key: str) -> Any:
        """None unless the entry is there and whole."""
        content = cache.read(self._path(key), key)
        return None if content is None else json.loads(zlib.decompress(content))

    def put(self, key: str, value: Any) -> None:
        try:
            cache.write(self._path(key), key, zlib.compress(json.dumps(value).encode()))
        except OSError as error:
            self.trouble = self.trouble or error.strerror or str(error)

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key[2:]}.result"
