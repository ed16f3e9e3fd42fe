"""A training run's health as a page."""

import math
from collections import defaultdict
from typing import Any

from bittrue.base.errors import BittrueError
from bittrue.base.files import PathLike, write_text
from bittrue.nn.run import Run
from bittrue.report.output import print_table, say
from bittrue.report.page import page


def write_health(run: Run, path: PathLike, *, force: bool = False) -> None:
    """Each operand's amax, shares flushed and saturated, and SQNR over the steps. `force` replaces a file."""
    if not (isinstance(run, Run) and run.health):
        raise BittrueError("There are no readings; give the run of emulate(..., health=1), after a backward pass.")
    series = defaultdict(list)
    for reading in run.health:
        series[reading.layer or "model", reading.product, reading.operand].append(reading)
    result = {"series": series, "widened": run.widened, "evidence": run.evidence}
    text = page(f"Health of training in {run.training.recipe}", result, _show, "health", command=False)
    write_text(path, text, force)


def _show(result: dict[str, Any]) -> None:
    for change in result["widened"]:
        say(change)
    say("The worst reading of each operand:")
    rows = []
    for key, readings in sorted(result["series"].items()):
        sqnr = min(each.sqnr_db for each in readings)
        rows.append(
            [
                *key,
                " > ".join(dict.fromkeys(each.format for each in readings)),
                f"{max(each.amax for each in readings):.3g}",
                f"{max(each.flushed for each in readings):.1%}",
                f"{max(each.saturated for each in readings):.1%}",
                "exact" if sqnr == math.inf else "overflow" if sqnr == -math.inf else f"{sqnr:.1f}",
            ]
        )
    print_table(["layer", "product", "operand", "format", ">amax", ">flushed", ">saturated", ">SQNR, dB"], rows)
