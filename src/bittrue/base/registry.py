"""Things of one kind, by name. Built-ins and other packages' entry points fill a registry alike."""

import pkgutil
from collections.abc import Mapping
from functools import cached_property
from typing import Generic, TypeVar, cast

from bittrue.base import names
from bittrue.base.errors import BittrueError

T = TypeVar("T")


class Registry(Generic[T]):
    """An entry is the thing itself, or "module:attribute", which is imported on first use."""

    def __init__(self, kind: str, what: str, built_in: Mapping[str, T | str]) -> None:
        """Entry points are in the group `bittrue.<kind>`. A refusal calls an entry `what`."""
        self.kind, self._what, self._entries, self._built_in = kind, what, dict(built_in), set(built_in)

    def register(self, name: str, entry: T | str) -> None:
        if not (isinstance(name, str) and name and "+" not in name):
            raise BittrueError(f"{name!r} cannot name a {self._what}; give a word.")
        if (taken := names.find(name, self._entries)) is None:
            self._entries[name] = entry
        elif taken != entry:
            raise BittrueError(f"There is a {self._what} named {name!r} already; rename or remove the plug-in.")

    def names(self) -> list[str]:
        """In the order that they were registered."""
        return list(self._installed)

    def find(self, name: object) -> str | None:
        """The proper spelling. Looking through the installed packages is slow, so a known name does not."""
        known = names.find(name, {each: each for each in self._entries})
        return known or names.find(name, {each: each for each in self._installed})

    def is_built_in(self, name: object) -> bool:
        return self.find(name) in self._built_in

    def choose(self, name: object) -> str:
        if (found := self.find(name)) is None:
            raise names.unknown(self._what, name, self.names())
        return found

    def __getitem__(self, name: object) -> T:
        entry = self._entries[spelt := self.choose(name)]
        return cast(T, imported(entry, f"{self._what} {spelt!r}"))

    @cached_property
    def _installed(self) -> dict[str, T | str]:
        from importlib.metadata import entry_points

        for point in entry_points(group=f"bittrue.{self.kind}"):
            self.register(point.name, point.value)
        return self._entries


def imported(entry: object, what: str) -> object:
    """What "module:attribute" names. Anything else is itself."""
    if not isinstance(entry, str):
        return entry
    try:
        return pkgutil.resolve_name(entry)
    except (ImportError, AttributeError, ValueError) as error:
        raise BittrueError(f"The {what} cannot be imported from {entry} ({error}); mend or remove it.") from error
