"""bittrue probe"""

from typing import Annotated

import typer

from bittrue.cli.options import Json, listed
from bittrue.report.explanation import print_survey
from bittrue.report.output import print_json


def probe(
    function: Annotated[
        str | None, typer.Argument(help="FILE.py:NAME or MODULE:NAME, computing a @ b + c. Default: the CUDA GPU.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(help="The record to compare a function with; alone, probe that.")] = None,
    inputs: Annotated[list[str], typer.Option(help="Input formats, with commas between.")] = [],
    as_json: Json = False,
) -> None:
    """Find the arithmetic of this machine's GPU, or of any matmul. Exits 1 if none fits, or our record differs."""
    from bittrue.analysis.survey import survey

    result = survey(function, gpu, listed("--inputs", inputs) if inputs else None)
    (print_json if as_json else print_survey)(result)
    if any(row["datapath"] is None or row["matches"] == [] for row in result["rows"]):
        raise typer.Exit(1)
