"""bittrue gpus"""

from typing import Annotated

import typer

from bittrue.cli.options import Json
from bittrue.report.catalogue import VERSION, gpu_rows, instruction_rows, print_gpus, print_instructions
from bittrue.report.output import print_json


def gpus(
    gpu: Annotated[str | None, typer.Argument(help="Show this GPU's instructions and their arithmetic.")] = None,
    as_json: Json = False,
) -> None:
    """List the GPUs, and the formats that each multiplies."""
    if gpu is None:
        rows, show = gpu_rows(), print_gpus
    else:
        rows, show = instruction_rows(gpu), print_instructions
    if as_json:
        print_json({"version": VERSION, "rows": rows})
    else:
        show(rows)
