"""bittrue gpus"""

from typing import Annotated

import typer

import bittrue as bt
from bittrue.cli.options import Json, Output
from bittrue.report.catalogue import print_gpus, print_instructions


def gpus(
    gpu: Annotated[str | None, typer.Argument(help="Show this GPU's instructions and their arithmetic.")] = None,
    as_json: Json = False,
) -> None:
    """List the GPUs, and the formats that each multiplies."""
    Output(as_json).print(bt.list_gpus(gpu), print_gpus if gpu is None else print_instructions)
