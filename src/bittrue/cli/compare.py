"""bittrue compare"""

from pathlib import Path
from typing import Annotated

import typer

from bittrue.cli.model_options import Calibration, Device, Dtype, Reference, Stored, Stream, TrustRemoteCode, working
from bittrue.cli.options import Force, Html, Json, Output, check_sample, listed
from bittrue.hardware.devices import get_device
from bittrue.recipes.files import get_recipe
from bittrue.recipes.recipe import wide_format
from bittrue.report.comparison import print_comparison
from bittrue.report.output import progress_bar
from bittrue.workflows.runs.workers import together

_USUAL = ("bf16", "fp8", "mxfp8", "mxfp4", "nvfp4")


def compare(
    model: Annotated[
        str, typer.Argument(help="A hub name or a folder, quantised or not.")
    ] = "HuggingFaceTB/SmolLM2-135M",
    gpu: Annotated[list[str], typer.Option(help="Names, ideal or .toml files, with commas between.")] = ["b200"],
    recipes: Annotated[
        list[str] | None,
        typer.Option(
            "--recipes",
            "--recipe",
            help=f"Names or .toml files, likewise. Default: {', '.join(_USUAL)}; for a quantised checkpoint, its own.",
        ),
    ] = None,
    reference: Reference = None,
    text: Annotated[Path | None, typer.Option(help="Text or JSON Lines to evaluate on. Default: built in.")] = None,
    calibration: Calibration = None,
    tokens: Annotated[int | None, typer.Option(help="Tokens to evaluate. Default: up to 2048.")] = None,
    window: Annotated[int | None, typer.Option(help="Tokens that the model sees at once. Default: 512.")] = None,
    dtype: Dtype = None,
    device: Device = "cpu",
    stream: Stream = None,
    stored: Stored = True,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
    html: Html = None,
    force: Force = False,
) -> None:
    """Measure what each recipe, on each GPU, does to a causal language model."""
    with together() as team:
        chosen = [get_recipe(name) for name in listed("--recipes", recipes)] if recipes else []
        output = None if team.rank else Output(as_json, html, force)
        chips = listed("--gpu", gpu)
        for name in chips:
            get_device(name)
        wide = None if dtype is None else wide_format(dtype)
        check_sample(tokens, window)

        from bittrue.models.sources import Source, quieten
        from bittrue.tasks.data.text import CALIBRATION, EVALUATION, check_readable
        from bittrue.workflows import comparison as comparing
        from bittrue.workflows.lineup import candidates_for

        quieten()
        sample = comparing.Sample(text or EVALUATION, calibration or CALIBRATION, tokens, window)
        check_readable(sample.evaluation, sample.calibration)
        source = Source(model, trust_remote_code, quantised=True)
        original = None if reference is None else Source(reference, trust_remote_code)
        chosen = chosen if chosen or source.dialect else list(map(get_recipe, _USUAL))
        candidates = candidates_for(source, chosen, chips, wide)
        comparing.check_apart(source, chosen, sample)
        with working(team, device, stream, stored) as work, progress_bar() as progress:
            result = comparing.compare(source, candidates, sample, work, progress, original)
    if output:
        output.give(model, result, print_comparison, "comparison")
