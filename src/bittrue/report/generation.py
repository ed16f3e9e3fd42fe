"""The two columns of `bittrue generate`."""

import sys
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from bittrue.report.comparison import about_reference
from bittrue.report.output import plain, say


def print_generation(result: dict[str, Any]) -> None:
    original = result["reference"]
    say(f"Prompt: {result['prompt']}")
    for row in result["rows"]:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, expand=True)
        for header in ("float32", f"{row['recipe']} on {row['gpu']} ({row['evidence']})"):
            table.add_column(plain(header), ratio=1, overflow="fold")
        table.add_row(plain(original["text"]), plain(row["text"]))
        say("")
        Console(width=None if sys.stdout.isatty() else 80).print(table)
        same = row["ids"] == original["ids"]
        say("\nEvery token is the same." if same else f"\nThey part at token {row['same_tokens'] + 1}.", "dim")
        for note in row["notes"]:
            say(note)
    if remark := about_reference(result):
        say(remark, "dim")
