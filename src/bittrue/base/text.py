"""Text files: read as people save them (UTF-8, -16 or -32, any line ending), and written whole or not at all."""

import codecs
import io
import json
import os
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from bittrue.base import names
from bittrue.base.errors import BittrueError, check_count

_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_LARGEST_JSON = 64 << 20  # characters; an index of 100,000 tensors has a sixth of that
_LARGEST_TOML = 4 << 20  # characters


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.expanduser().open("rb") as raw:
            yield io.TextIOWrapper(raw, _encoding(raw.peek(4096)[:4096], path))
    except UnicodeError:
        raise BittrueError(f"{path} is neither UTF-8 nor UTF-16 text; save it as UTF-8.") from None
    except OSError as error:
        raise BittrueError(f"Cannot read {path}: {error.strerror}. Give the path of a text file.") from None


def _encoding(head: bytes, path: Path) -> str:
    for marks, encoding in _MARKS:
        if head.startswith(marks):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > 8 * min(even, odd) + 1:  # UTF-16 without a BOM: spaces and ASCII put zeros on one side
        return "utf-16-le" if odd > even else "utf-16-be"
    if even or odd:
        raise BittrueError(f"{path} holds binary data; give a text file.")
    return "utf-8-sig"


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
    return isinstance(name, Path) or (isinstance(name, str) and name.lower().endswith(".toml"))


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
        found = next((table.pop(key) for key in list(table) if names.fold(key) == "version"), 1)
        check_count("version", found)
        if found != version:
            raise BittrueError(f"it has version {found!r}, and this bittrue reads version {version}; upgrade bittrue.")
        yield table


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


def check_writable(path: Path, force: bool) -> None:
    if path.is_dir():
        raise BittrueError(f"{path} is a folder; give the name of a file.")
    if os.path.lexists(path) and not force:
        raise BittrueError(
            f"{path} exists already; choose another name, or pass --force (in Python, force=True) to replace it."
        )
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK | os.X_OK)):
        raise BittrueError(f"Cannot write in {path.parent}; give a path in a folder that exists and is writable.")


def write_text(path: Path, text: str, force: bool) -> None:
    """All of it or nothing."""
    check_writable(path, force)
    partial = path.with_name(f".{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise BittrueError(f"Cannot write {path}: {error.strerror}. Make room, or choose another path.") from None
    finally:
        partial.unlink(missing_ok=True)
