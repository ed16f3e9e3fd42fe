"""What several commands share."""

from typing import Annotated

import typer

from bittrue.errors import BittrueError

Json = Annotated[bool, typer.Option("--json", help="Print JSON for programs, not a table.")]


def listed(option: str, given: list[str]) -> list[str]:
    """The names of an option that may be repeated, and may hold several with commas between."""
    found = list(dict.fromkeys(name.strip() for value in given for name in value.split(",") if name.strip()))
    if not found:
        raise BittrueError(f"{option} is empty; give one name or more, with commas between.")
    return found
