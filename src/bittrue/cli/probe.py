"""bittrue probe"""

from typing import Annotated

import typer

import bittrue as bt
from bittrue.cli.options import Json, Output, listed
from bittrue.report.explanation import print_survey


def probe(
    function: Annotated[
        str | None, typer.Argument(help="FILE.py:NAME or MODULE:NAME, computing a @ b + c. Default: the CUDA GPU.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(help="The record to compare a function with; alone, probe that.")] = None,
    inputs: Annotated[list[str], typer.Option(help="Input formats, with commas between.")] = [],
    as_json: Json = False,
) -> None:
    """Find the arithmetic of this machine's GPU, or of any matmul. Exits 1 if none fits, or our record differs."""
    result = bt.survey(function, gpu=gpu, inputs=listed("--inputs", inputs) if inputs else None)
    Output(as_json).print(result, print_survey)
    if not result.passed:
        raise typer.Exit(1)
