"""Text, JSON and TOML, read as people save them: UTF-8, -16, -32 or Windows-1252, with any line ending."""

import io
import json
import os
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from bittrue.base import names
from bittrue.base.errors import BittrueError, check_count
from bittrue.base.files import path_of

_ENCODINGS = (
    "ascii",
    "cp1252",
    "utf-8",
    "utf-8-sig",
    *(f"utf-{n}{order}" for n in (16, 32) for order in ("", "-le", "-be")),
)
_HEAD = 8 << 20  # bytes that an encoding is told from
_LARGEST_JSON = 64 << 20  # characters; an index of 100,000 tensors has a sixth of that
_LARGEST_TOML = 4 << 20  # characters


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    import chardet  # Most runs read no text, and it takes a tenth of a second to import.

    try:
        # The extra byte shows chardet that the file goes on, so that a character cut in two is no error.
        with io.BufferedReader(io.FileIO(path_of(path)), _HEAD + 1) as raw:
            found = chardet.detect(raw.peek(), max_bytes=_HEAD, include_encodings=_ENCODINGS, no_match_encoding=None)
            if (encoding := found["encoding"]) is None:
                raise BittrueError(f"{path} holds binary data, or text in an unknown encoding; save it as UTF-8.")
            yield io.TextIOWrapper(raw, encoding.replace("ascii", "utf-8"))  # which ASCII is the start of
    except UnicodeDecodeError:
        raise BittrueError(f"{path} is not in one encoding throughout; save it as UTF-8.") from None
    except OSError as error:
        raise BittrueError(f"Cannot read {path}: {error.strerror}. Give the path of a text file.") from None


def read_json(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        text = file.read(_LARGEST_JSON + 1)
    if len(text) > _LARGEST_JSON:
        raise BittrueError(f"{path} is longer than the limit of {_LARGEST_JSON} characters; is it the right file?")
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BittrueError(f"{path} is not valid JSON: {error}. Mend it, or fetch it again.") from None
    if not isinstance(found, dict):
        raise BittrueError(f"{path} holds no JSON object; fetch it again.")
    return found


def is_toml_path(name: object) -> bool:
    return isinstance(name, os.PathLike) or (isinstance(name, str) and name.lower().endswith(".toml"))


@contextmanager
def read_toml(path: Path, version: int) -> Iterator[dict[str, Any]]:
    """The file's table, less its version. A refusal raised inside the block gains the file's name."""
    with open_text(path) as file:
        text = file.read(_LARGEST_TOML + 1)
    with located(str(path)):
        if len(text) > _LARGEST_TOML:
            raise BittrueError(f"it is longer than the limit of {_LARGEST_TOML} characters; is it the right file?")
        try:
            table = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise BittrueError(f"it is not valid TOML: {error}.") from None
        check_version(next((table.pop(key) for key in list(table) if names.fold(key) == "version"), 1), version)
        yield table


def check_version(found: object, version: int) -> None:
    check_count("version", found)
    if found != version:
        raise BittrueError(f"it has version {found!r}, and this bittrue reads version {version}; upgrade bittrue.")


@contextmanager
def located(place: str) -> Iterator[None]:
    try:
        yield
    except BittrueError as error:
        raise BittrueError(f"{place}: {error}") from None


def known_keys(table: object, allowed: Collection[str]) -> dict[str, Any]:
    """`table` with each key in its proper spelling. A key that means nothing is refused."""
    if not isinstance(table, Mapping):
        raise BittrueError(f"expected a table with keys among {', '.join(allowed)}, not {table!r}.")
    found = {names.choose("key", key, allowed): value for key, value in table.items()}
    if len(found) < len(table):
        raise BittrueError(f"two of the keys {', '.join(table)} mean the same; remove one.")
    return found


@contextmanager
def understood(place: str) -> Iterator[None]:
    """As `located`. Beyond that, a setting or a tensor of the wrong kind becomes a refusal."""
    with located(place):
        try:
            yield
        except BittrueError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
            raise BittrueError(f"it is malformed ({type(error).__name__}: {error}); fetch it again.") from error
