"""Options of the commands that run a language model."""

from pathlib import Path
from typing import Annotated

import typer

Calibration = Annotated[
    Path | None, typer.Option(help="Text for static scales and options such as +gptq. Default: built in.")
]
Dtype = Annotated[str | None, typer.Option(help="For what a recipe leaves wide. Default: bf16, or fp16 before Ampere.")]
Reference = Annotated[str | None, typer.Option(help="The original of a quantised checkpoint: a hub name or a folder.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]
