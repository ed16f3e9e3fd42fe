"""bittrue plan"""

import math
from pathlib import Path
from typing import Annotated

import typer

from bittrue.base.errors import BittrueError
from bittrue.base.files import writable_file, write_text
from bittrue.base.text import is_toml_path
from bittrue.cli.model_options import Device, Stored, TrustRemoteCode, working
from bittrue.cli.options import Force, Html, Json, Output, check_sample, listed
from bittrue.hardware.chips.lookup import get_chip
from bittrue.hardware.devices import real_gpu
from bittrue.report.output import progress_bar
from bittrue.report.plan import print_plan
from bittrue.workflows.runs.workers import together


def plan(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    gpu: Annotated[str, typer.Option(help="A name or a .toml file.")],
    max_kl: Annotated[float | None, typer.Option(help="Find the fastest plan within this KL, in nats a token.")] = None,
    bits: Annotated[float | None, typer.Option(help="Or the most accurate within these bits per weight.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The recipe file to write.")] = Path("recipe.toml"),
    recipes: Annotated[
        list[str] | None, typer.Option(help="To choose from, with commas between. Default: 16, 8 and 4 bits.")
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="Text or JSON Lines to search on. Default: built in.")
    ] = None,
    text: Annotated[Path | None, typer.Option(help="Other text, to confirm the plan on. Default: built in.")] = None,
    tokens: Annotated[int | None, typer.Option(help="Tokens to confirm on. Default: up to 2048.")] = None,
    window: Annotated[int | None, typer.Option(help="Tokens in each forward pass. Default: 512.")] = None,
    device: Device = "cpu",
    stored: Stored = True,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
    html: Html = None,
    force: Force = False,
) -> None:
    """Choose each layer's precision by measurement, and write the choice as a recipe."""
    with together() as team:
        budgets = {option: value for option, value in (("--max-kl", max_kl), ("--bits", bits)) if value is not None}
        if len(budgets) != 1:
            raise BittrueError("Give one budget: either --max-kl, such as 0.1, or --bits, such as 6.")
        for option, budget in budgets.items():
            if not 0 < budget < math.inf:
                raise BittrueError(f"{option} {budget:g} is not allowed; give a number above 0.")
        check_sample(tokens, window)
        chip, output = real_gpu(gpu), output.expanduser()
        get_chip(gpu)
        if not is_toml_path(str(output)):
            raise BittrueError(f"{output} cannot be a recipe; give -o the name of a file that ends in .toml.")
        if not team.rank:
            writable_file(output, force)
            outlet = Output(as_json, html, force)

        from bittrue.models import sources as loading
        from bittrue.tasks.data.text import CALIBRATION, EVALUATION, check_readable
        from bittrue.workflows.comparison import Sample
        from bittrue.workflows.search import options as plan_options
        from bittrue.workflows.search import searching as planning

        loading.quieten()
        choices = plan_options.candidates(chip, listed("--recipes", recipes) if recipes else None)
        sample = Sample(text or EVALUATION, calibration or CALIBRATION, tokens, window)
        check_readable(sample.evaluation, sample.calibration)
        with working(team, device, None, stored) as work, progress_bar() as progress:
            source = loading.Source(model, trust_remote_code)
            result = planning.plan(source, planning.Request(gpu, choices, max_kl, bits), sample, work, progress)
    if not team.rank:
        write_text(output, planning.plan_text(result), force)
        outlet.give(f"A plan for {model}", result | {"output": str(output)}, print_plan, "plan")
