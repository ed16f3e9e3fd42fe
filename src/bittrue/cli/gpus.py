"""bittrue gpus"""

from typing import Annotated

import typer

from bittrue.cli.options import Json
from bittrue.report.catalogue import gpu_rows, instruction_rows, print_gpus, print_instructions
from bittrue.report.output import print_json


def gpus(
    gpu: Annotated[str | None, typer.Argument(help="Show this GPU's instructions and their arithmetic.")] = None,
    as_json: Json = False,
) -> None:
    """List the GPUs, and the formats that each multiplies."""
    if gpu is None:
        (print_json if as_json else print_gpus)(gpu_rows())
    else:
        (print_json if as_json else print_instructions)(instruction_rows(gpu))
