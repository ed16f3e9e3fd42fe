"""bittrue explain"""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from bittrue.base.errors import BittrueError
from bittrue.cli.options import Force, Html, Json, Output, listed
from bittrue.formats.schemes import Encoding, element_of
from bittrue.hardware.devices import real_gpu
from bittrue.recipes.files import get_encodings
from bittrue.report.explanation import print_dot, print_number, print_tensors

_FOR_NUMBERS = "fp32,tf32,bf16,fp16,e5m2,e4m3,e3m2,e2m3,e2m1"
_FOR_PRODUCTS = "fp16,bf16,e4m3"
_FOR_TENSORS = "bf16,fp8,mxfp8,int8,mxfp6,mxfp4,nvfp4,int4,nf4"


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
    axis: Annotated[int, typer.Option(help="The axis that a tensor's blocks run along.")] = -1,
    as_json: Json = False,
    html: Html = None,
    force: Force = False,
) -> None:
    """Show what formats do to a number or a tensor, or what GPUs do to a dot product."""
    from bittrue.analysis.explain import explain_dot, explain_number, parse_number
    from bittrue.analysis.tensors import explain_tensors

    def chosen(default: str, *, scaled: bool) -> list[Encoding]:
        return [
            e for name in listed("--formats", formats or [default]) for e in get_encodings(name, integers_scaled=scaled)
        ]

    def numbers(option: str, text: str) -> list[Any]:
        words = [word for word in re.split(r"[,;\s]+", text.strip("[]() ")) if word]
        if bad := [word for word in words if parse_number(word) is None]:
            raise BittrueError(f"{option} holds {bad[0]!r}, which is not a number; write it like 1.5, 1/3 or 2^-12.")
        return [parse_number(word) for word in words]

    output = Output(as_json, html, force)
    if what is None and a is not None and b is not None:
        if len(start := numbers("--c", c or "0")) != 1:
            raise BittrueError("--c takes one number.")
        gpus = [real_gpu(name) for name in listed("--gpu", gpu or ["h100,v100,a100,rtx4090,b200"])]
        result = explain_dot(numbers("--a", a), numbers("--b", b), start[0], gpus, chosen(_FOR_PRODUCTS, scaled=False))
    elif what is None or gpu or any(option is not None for option in (a, b, c)):
        raise BittrueError("Give a number, or a file, or else --a and --b (with --c and --gpu) for a dot product.")
    elif (number := parse_number(what)) is not None:
        result = explain_number(number, [element_of(e) for e in chosen(_FOR_NUMBERS, scaled=False)])
    else:
        result = explain_tensors(Path(what).expanduser(), tensor, chosen(_FOR_TENSORS, scaled=True), axis)
    show = {"number": print_number, "dot": print_dot, "tensor": print_tensors}[result["kind"]]
    output.give(what or "A dot product", result, show, "explanation")
