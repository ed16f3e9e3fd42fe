"""bittrue explain"""

from typing import Annotated

import typer

import bittrue as bt
from bittrue.cli.options import Force, Html, Json, Output, listed
from bittrue.report.views import view_of


def explain(
    what: Annotated[
        str | None, typer.Argument(help="A number (0.1, 1/3, 2^-12), or a .npy or safetensors file.")
    ] = None,
    a: Annotated[str | None, typer.Option(help="One side of a dot product: numbers, with commas between.")] = None,
    b: Annotated[str | None, typer.Option(help="The other side.")] = None,
    c: Annotated[str | None, typer.Option(help="The number that the sum starts from.")] = None,
    gpu: Annotated[list[str], typer.Option(help="For a dot product. Default: h100,v100,a100,rtx4090,b200.")] = [],
    formats: Annotated[
        list[str],
        typer.Option("--formats", "--schemes", help="Formats, schemes (int4+octav), or a .toml file of them."),
    ] = [],
    tensor: Annotated[
        str | None, typer.Option(help="Which tensors of the file, as a glob. Default: every matrix.")
    ] = None,
    axis: Annotated[int | None, typer.Option(help="The axis that a tensor's blocks run along. Default: -1.")] = None,
    as_json: Json = False,
    html: Html = None,
    force: Force = False,
) -> None:
    """Show what formats do to a number or a tensor, or what GPUs do to a dot product."""
    output = Output(as_json, html, force, [what, *gpu, *formats])
    gpus, chosen = (
        listed(option, names) if names else None for option, names in (("--gpu", gpu), ("--formats", formats))
    )
    result = bt.explain(what, a=a, b=b, c=c, gpu=gpus, formats=chosen, tensor=tensor, axis=axis)
    view = view_of(result)
    output.give(what or view.title, result, view.show, view.chart)
