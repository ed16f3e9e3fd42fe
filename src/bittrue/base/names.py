"""Looking things up by name, forgivingly."""

import difflib
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from bittrue.base.errors import BittrueError

T = TypeVar("T")


def fold(name: str) -> str:
    """The spelling that names are compared in: no case, hyphens, underscores or spaces."""
    return re.sub(r"[-_\s]", "", name).lower()


def find(name: object, table: Mapping[str, T]) -> T | None:
    """The entry that `name` spells, if there is one."""
    if not isinstance(name, str):
        return None
    if name in table:
        return table[name]
    folded = fold(name)
    return next((entry for key, entry in table.items() if fold(key) == folded), None)


def matches(dotted: str, glob: str) -> bool:
    """Whether `glob` matches any run of the parts of a module's or tensor's name."""
    return fnmatchcase(f".{dotted}.", f"*.{glob}.*")


def unknown(kind: str, name: object, choices: Iterable[str], hint: str = "") -> BittrueError:
    """The refusal for a name that is none of `choices`."""
    listed = list(choices)
    close = difflib.get_close_matches(str(name).lower(), listed, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return BittrueError(f"Unknown {kind} {name!r}.{guess} Choose from: {', '.join(listed)}{hint}.")


def choose(kind: str, name: object, choices: Iterable[str]) -> str:
    """The one of `choices` that `name` spells."""
    table = {choice: choice for choice in choices}
    if (choice := find(name, table)) is None:
        raise unknown(kind, name, table)
    return choice
