"""Options of the commands that run a language model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bittrue.report.output import say
from bittrue.workflows.runs.workers import Team

if TYPE_CHECKING:
    from bittrue.workflows.runs.scheduler import Work

Calibration = Annotated[
    Path | None, typer.Option(help="Text for static scales and options such as +gptq. Default: built in.")
]
Dtype = Annotated[str | None, typer.Option(help="For what a recipe leaves wide. Default: bf16, or fp16 before Ampere.")]
Reference = Annotated[str | None, typer.Option(help="The original of a quantised checkpoint: a hub name or a folder.")]
Device = Annotated[str, typer.Option(help="Where the model runs: cpu, or cuda. Under torchrun, each worker's own GPU.")]
Stream = Annotated[
    bool | None,
    typer.Option("--stream/--no-stream", help="Hold one block of weights at a time. Default: if they would not fit."),
]
Stored = Annotated[
    bool, typer.Option("--store/--no-store", help="Keep finished work in the cache, and resume from it.")
]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]


@contextmanager
def working(team: Team, device: str, stream: bool | None, stored: bool) -> Iterator["Work"]:
    from bittrue.models.memory import Placement
    from bittrue.workflows.runs.scheduler import Work

    work = Work(team, Placement.chosen(device, stream), stored)
    yield work
    if work.reused:
        say(
            f"{work.reused} of {work.total} results came from the store; --no-store computes them all.",
            "dim",
            error=True,
        )
