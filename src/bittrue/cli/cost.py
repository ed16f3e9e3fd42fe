"""bittrue cost"""

from dataclasses import replace
from typing import Annotated, Any

import typer

from bittrue.base.errors import BittrueError
from bittrue.base.text import is_toml_path
from bittrue.cli.options import Force, Html, Json, Output, listed
from bittrue.hardware.arithmetic import lookup
from bittrue.hardware.chips.lookup import get_chip
from bittrue.hardware.chips.rates import CHIPS
from bittrue.hardware.devices import datapath, real_gpu
from bittrue.recipes.files import get_encodings
from bittrue.report import cost as report
from bittrue.report import cost_energy
from bittrue.report.output import print_json

app = typer.Typer(help="Estimate what a format buys in time, memory, energy and area.", no_args_is_help=True)
_SIGNED = {"ignore_unknown_options": True}  # so that -5 is refused as a size, not as an option

Gpu = Annotated[str, typer.Option(help="A name, or a .toml file.")]
Gpus = Annotated[list[str], typer.Option("--gpu", help="Names or .toml files, with commas between.")]
Model = Annotated[str, typer.Argument(help="A hub name, a folder or a config.json. No weights are read.")]
Recipe = Annotated[str, typer.Option(help="A name, or a .toml file.")]
AllReduce = Annotated[str, typer.Option(help="ring, switch, or auto for the faster.")]
Tp = Annotated[int | None, typer.Option(help="GPUs that divide each layer.")]
Pp = Annotated[int | None, typer.Option(help="Pipeline stages.")]
Ep = Annotated[int | None, typer.Option(help="GPUs that divide the experts.")]
Dp = Annotated[int | None, typer.Option("--dp", "--attention-dp", help="Groups of --tp GPUs that divide the batch.")]


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _inputs(given: str) -> list[tuple[str, Any]]:
    if is_toml_path(given):
        return [(str(encoding), encoding) for encoding in get_encodings(given, integers_scaled=False)]
    return [(given, tuple(given.split(":")) if ":" in given else given)]


@app.command(context_settings=_SIGNED)
def gemm(
    m: Annotated[int, typer.Argument(help="Tokens: rows of the activation.")],
    n: Annotated[int, typer.Argument(help="Output features.")],
    k: Annotated[int, typer.Argument(help="Input features.")],
    gpus: Gpus = ["b200"],
    recipes: Annotated[list[str], typer.Option("--recipe", "--recipes", help="Names or .toml files, likewise.")] = [
        "bf16"
    ],
    layer: Annotated[str, typer.Option(help="The module name that a recipe's rules are matched to.")] = "linear",
    as_json: Json = False,
    html: Html = None,
    force: Force = False,
) -> None:
    """Time one linear layer."""
    from bittrue import cost

    output = Output(as_json, html, force)
    rows = [
        report.row(cost.gemm(m, n, k, gpu=gpu, recipe=recipe, layer=layer), recipe=recipe, sizes=(m, n, k))
        for gpu in listed("--gpu", gpus)
        for recipe in listed("--recipe", recipes)
    ]
    output.give(f"A {m} x {n} x {k} GEMM", report.result(rows), report.print_gemms, "gemms")


@app.command()
def attention(
    gpus: Gpus = ["b200"],
    batch: Annotated[int, typer.Option(help="Sequences.")] = 1,
    q_len: Annotated[int, typer.Option(help="New tokens in each; 1 to decode.")] = 8192,
    past_len: Annotated[int, typer.Option(help="Tokens already in the cache.")] = 0,
    heads: Annotated[int, typer.Option(help="Query heads on this GPU.")] = 32,
    kv_heads: Annotated[int | None, typer.Option(help="Key and value heads. Default: as many.")] = None,
    head_dim: Annotated[int, typer.Option(help="Width of a head.")] = 128,
    dtype: Annotated[str, typer.Option(help="bf16, fp16, fp8 or fp32.")] = "bf16",
    kv_dtype: Annotated[str | None, typer.Option(help="The cache's format. Default: --dtype.")] = None,
    window: Annotated[int, typer.Option(help="Tokens that a query sees; 0 for all.")] = 0,
    latent_dim: Annotated[int, typer.Option(help="For MLA, the width of the cached vector (DeepSeek: 512).")] = 0,
    rope_dim: Annotated[int, typer.Option(help="For MLA, the rotary values cached beside it.")] = 64,
    as_json: Json = False,
    html: Html = None,
    force: Force = False,
) -> None:
    """Time one layer's causal attention, fused and unfused."""
    from bittrue import cost

    output = Output(as_json, html, force)
    shape = _given(batch=batch, q_len=q_len, past_len=past_len, heads=heads, kv_heads=heads, head_dim=head_dim)
    shape |= _given(window=window, latent_dim=latent_dim, rope_dim=rope_dim, dtype=dtype, kv_dtype=dtype)
    shape |= _given(kv_heads=kv_heads, kv_dtype=kv_dtype)
    rows = [
        report.row(cost.attention(gpu=gpu, fused=fused, **shape), fused=fused)
        for gpu in listed("--gpu", gpus)
        for fused in (True, False)
    ]
    output.give("Attention", report.result(rows), report.print_attention, "times")


@app.command(context_settings=_SIGNED)
def collective(
    op: Annotated[str, typer.Argument(help="all_reduce, all_gather, reduce_scatter or all_to_all.")],
    nbytes: Annotated[int, typer.Argument(help="Bytes in the full buffer.")],
    gpu: Gpus = ["b200"],
    gpus: Annotated[int, typer.Option(help="How many take part.")] = 8,
    algorithm: AllReduce = "auto",
    as_json: Json = False,
    html: Html = None,
    force: Force = False,
) -> None:
    """Time one collective, inside a node or between nodes."""
    from bittrue import cost

    output = Output(as_json, html, force)
    found = [cost.collective(op, nbytes, gpu=name, gpus=gpus, algorithm=algorithm) for name in listed("--gpu", gpu)]
    output.give(f"{op} over {gpus} GPUs", report.result(map(report.row, found)), report.print_collectives, "times")


@app.command()
def serve(
    model: Model,
    gpu: Gpu = "b200",
    recipe: Recipe = "bf16",
    input_len: Annotated[int, typer.Option(help="Tokens in a prompt.")] = 1024,
    output_len: Annotated[int, typer.Option(help="Tokens in a reply.")] = 1024,
    gpus: Annotated[int | None, typer.Option(help="GPUs to search over. Default: one node.")] = None,
    prefill: Annotated[str | None, typer.Option(help="Search shared or separate prefill GPUs. Default: any.")] = None,
    concurrency: Annotated[int | None, typer.Option(help="Do not search: time one layout at this load.")] = None,
    tp: Tp = None,
    pp: Pp = None,
    ep: Ep = None,
    dp: Dp = None,
    prefill_gpus: Annotated[int | None, typer.Option(help="Further GPUs, which only prefill.")] = None,
    kv_dtype: Annotated[str | None, typer.Option(help="Default: fp8 if the recipe quantises activations.")] = None,
    all_reduce: AllReduce = "auto",
    as_json: Json = False,
    html: Html = None,
    force: Force = False,
) -> None:
    """Search the ways to serve a model, or time one of them."""
    from bittrue import cost

    output = Output(as_json, html, force)
    search, layout = _given(gpus=gpus, prefill=prefill), _given(tp=tp, pp=pp, ep=ep, attention_dp=dp)
    layout |= _given(prefill_gpus=prefill_gpus, concurrency=concurrency)
    if layout and (search or concurrency is None):
        raise BittrueError(
            "To time one layout, give --concurrency, with any of --tp, --pp, --ep, --dp and --prefill-gpus. "
            "To search, give none of those; --gpus and --prefill are for the search."
        )
    common = _given(gpu=gpu, recipe=recipe, input_len=input_len, output_len=output_len)
    common |= _given(kv_dtype=kv_dtype, all_reduce=all_reduce)
    found = [cost.serve(model, **common, **layout)] if layout else cost.frontier(model, **common, **search)
    show, chart = (report.print_server, "times") if layout else (report.print_frontier, "frontier")
    output.give(f"Serving {model}", report.result(map(report.row, found), model=model, **common), show, chart)


@app.command()
def train(
    model: Model,
    gpu: Gpu = "b200",
    recipe: Recipe = "bf16",
    seq_len: Annotated[int, typer.Option(help="Tokens in a sequence.")] = 4096,
    batch: Annotated[int, typer.Option(help="Sequences in a step, over all GPUs.")] = 64,
    micro_batch: Annotated[int, typer.Option(help="Sequences in one pass of one rank.")] = 1,
    tp: Tp = None,
    pp: Pp = None,
    ep: Ep = None,
    dp: Dp = None,
    recompute: Annotated[bool, typer.Option("--recompute", help="Keep only each layer's input.")] = False,
    all_reduce: AllReduce = "auto",
    as_json: Json = False,
    html: Html = None,
    force: Force = False,
) -> None:
    """Time one training step, and add up its memory."""
    from bittrue import cost

    output = Output(as_json, html, force)
    options = _given(gpu=gpu, recipe=recipe, seq_len=seq_len, batch=batch, micro_batch=micro_batch)
    options |= _given(tp=tp, pp=pp, ep=ep, dp=dp, recompute=recompute, all_reduce=all_reduce)
    result = report.result([report.row(cost.train(model, **options))], model=model, **options)
    output.give(f"Training {model}", result, report.print_training, "times")


@app.command()
def energy(
    formats: Annotated[
        list[str] | None, typer.Argument(help="Formats, schemes or .toml files; A:B for a mixed pair.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(help="Price this GPU's datapath, not a lone multiplier and adder.")] = None,
    accumulate: Annotated[str | None, typer.Option(help="The sum's format. Default: fp32, or int32.")] = None,
    terms: Annotated[int | None, typer.Option(help="Change the datapath's products in a step.")] = None,
    align_bits: Annotated[int | None, typer.Option(help="Change the bits that it keeps when it aligns.")] = None,
    sizes: Annotated[
        tuple[int, int, int] | None, typer.Option("--gemm", metavar="M N K", help="Add a GEMM's data movement.")
    ] = None,
    buffer_kib: Annotated[int, typer.Option(help="For --gemm, the chip-wide SRAM.")] = 1024,
    local_kib: Annotated[int, typer.Option(help="For --gemm, the SRAM beside the multipliers.")] = 8,
    as_json: Json = False,
    html: Html = None,
    force: Force = False,
) -> None:
    """Energy and area at 45 nm: of a multiply-add, an instruction, and a GEMM's data movement."""
    from bittrue import cost
    from bittrue.cost.silicon.mac import instructions

    output = Output(as_json, html, force)
    if (changes := _given(terms=terms, align_bits=align_bits)) and gpu is None:
        raise BittrueError("--terms and --align-bits change a GPU's datapath; give --gpu too.")
    usual = ["fp32", "fp16", "bf16", "e4m3", "mxfp8", "mxfp6", "mxfp4", "nvfp4", "int8", "int4"]
    if sizes or accumulate or changes:
        usual = ["fp16"]
    elif gpu is not None:
        usual = [name for name in usual if lookup.supports(real_gpu(gpu), lookup.get_pair(name))]
    rows = []
    for name, inputs in (pair for given in listed("FORMATS", formats or usual) for pair in _inputs(given)):
        unit = inputs if gpu is None else replace(datapath(gpu, inputs, accumulate), **changes)
        rows.append(report.row(cost.mac(unit, accumulate), inputs=name))
        if sizes:
            memory = {"buffer_kib": buffer_kib, "local_kib": local_kib}
            flows = cost.dataflows(*sizes, inputs=unit, accumulate=accumulate, **memory)
            rows[-1]["dataflows"] = [report.row(flow) for flow in flows]
    result = report.result(rows, gpu=gpu, gemm=sizes, instructions=[report.row(row) for row in instructions()])
    output.give("Energy and area", result, cost_energy.print_energy, "energy")


@app.command("gpus")
def chips(
    gpu: Annotated[str | None, typer.Argument(help="Show all the figures of this GPU, or .toml file.")] = None,
    as_json: Json = False,
) -> None:
    """List the GPUs that have cost figures."""
    rows = [report.chip_row(chip) for chip in (CHIPS.values() if gpu is None else [get_chip(gpu)])]
    (print_json if as_json else report.print_chips if gpu is None else report.print_chip)(report.result(rows))
