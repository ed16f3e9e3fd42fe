"""Results as frozen records, and as JSON."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, ClassVar

VERSION = 1  # of every result's layout
UNLISTED = {"json": False}  # the metadata of a field that stays out of the JSON


class Record:
    """A frozen dataclass that is part of what a command prints."""

    _header: ClassVar[Mapping[str, Any]] = {}

    def to_json(self) -> dict[str, Any]:
        """As `--json` prints it: plain dicts and lists, with None for NaN and infinity."""
        found: dict[str, Any] = as_json(self)
        return found

    def as_dict(self) -> dict[str, Any]:
        """The same keys, one level deep, and with the values as they are."""
        listed = (field for field in fields(self) if field.metadata.get("json", True))  # type: ignore[arg-type]
        return {**self._header, **{field.name: getattr(self, field.name) for field in listed}}


class Result(Record):
    """All that a command prints."""

    _header: ClassVar[Mapping[str, Any]] = {"version": VERSION}


def as_json(data: Any, finite: bool = True) -> Any:
    """Without `finite`, NaN and infinity stay, for a table to show."""
    if isinstance(data, Record):
        data = data.as_dict()
    elif is_dataclass(data):
        data = {field.name: getattr(data, field.name) for field in fields(data)}
    if isinstance(data, Mapping):
        return {key: as_json(value, finite) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [as_json(value, finite) for value in data]
    return None if finite and isinstance(data, float) and not math.isfinite(data) else data


def digest(*parts: Any) -> str:
    """A key for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
