"""What several commands share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from bittrue.base.errors import BittrueError, check_count
from bittrue.base.text import check_writable, write_text
from bittrue.report.output import print_json

Json = Annotated[bool, typer.Option("--json", help="Print JSON for programs, not a table.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page of charts, which opens offline.")]
Force = Annotated[bool, typer.Option("--force", help="Replace a file that exists.")]


@dataclass
class Output:
    """Where a result goes. Make it before the work, so that a file that cannot be written is refused at once."""

    as_json: bool
    html: Path | None = None
    force: bool = False

    def __post_init__(self) -> None:
        if self.html:
            self.html = self.html.expanduser()
            check_writable(self.html, self.force)

    def give(self, title: str, result: dict[str, Any], show: Callable[[Any], None], chart: str) -> None:
        """`show` prints the tables, and `chart` names a function of report.charts."""
        (print_json if self.as_json else show)(result)
        if self.html:
            from bittrue.report.page import page

            write_text(self.html, page(title, result, show, chart), self.force)


def listed(option: str, given: list[str]) -> list[str]:
    """The names of an option that may be repeated, and may hold several with commas between."""
    found = list(dict.fromkeys(name.strip() for value in given for name in value.split(",") if name.strip()))
    if not found:
        raise BittrueError(f"{option} is empty; give one name or more, with commas between.")
    return found


def check_sample(tokens: int | None, window: int | None) -> None:
    for option, count in (("--tokens", tokens), ("--window", window)):
        if count is not None:
            check_count(option, count, 2, 1 << 40)
