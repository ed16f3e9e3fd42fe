"""bittrue generate"""

from typing import Annotated

import typer

from bittrue.base.errors import BittrueError, check_count
from bittrue.cli.model_options import Calibration, Device, Dtype, Reference, TrustRemoteCode
from bittrue.cli.options import Json, listed
from bittrue.hardware.devices import get_device
from bittrue.recipes.files import get_recipe
from bittrue.recipes.recipe import wide_format
from bittrue.report.generation import print_generation
from bittrue.report.output import print_json, progress_bar


def generate(
    model: Annotated[str, typer.Argument(help="A hub name or a folder, quantised or not.")],
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    recipe: Annotated[
        list[str] | None,
        typer.Option("--recipe", "--recipes", help="Names or .toml files. A quantised checkpoint needs none."),
    ] = None,
    gpu: Annotated[str, typer.Option(help="A name, ideal or a .toml file.")] = "b200",
    tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 32,
    chat: Annotated[bool, typer.Option("--chat", help="Put the prompt in the model's chat template.")] = False,
    reference: Reference = None,
    calibration: Calibration = None,
    dtype: Dtype = None,
    device: Device = "cpu",
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Read what the quantised model says, beside the original."""
    chosen = [get_recipe(name) for name in listed("--recipe", recipe)] if recipe else []
    wide = None if dtype is None else wide_format(dtype)
    get_device(gpu)
    check_count("--tokens", tokens, 1, 1 << 20)
    if not prompt:
        raise BittrueError("--prompt is empty; give some text to continue.")

    from bittrue.models.memory import Placement
    from bittrue.models.sources import Source, quieten
    from bittrue.tasks.data.text import CALIBRATION, check_readable
    from bittrue.workflows import generation as generating
    from bittrue.workflows.lineup import Lineup, candidates_for

    quieten()
    placement = Placement.chosen(device, stream=False)
    check_readable(text := calibration or CALIBRATION)
    source = Source(model, trust_remote_code, quantised=True)
    if not (chosen or source.dialect):
        raise BittrueError(f"{model} is not quantised; say how to run it, as in --recipe nvfp4.")
    original = None if reference is None else Source(reference, trust_remote_code)
    lineup = Lineup(source, candidates_for(source, chosen, [gpu], wide), original)
    with progress_bar() as progress:
        result = generating.generate(lineup, prompt, chat, tokens, text, progress, placement)
    (print_json if as_json else print_generation)(result)
