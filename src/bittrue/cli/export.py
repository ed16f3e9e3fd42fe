"""bittrue export"""

from pathlib import Path
from typing import Annotated

import typer

from bittrue.cli.model_options import Calibration, Stream, TrustRemoteCode, working
from bittrue.cli.options import Json, Output
from bittrue.recipes.files import get_recipe
from bittrue.report.export import print_export


def export(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    recipe: Annotated[str, typer.Option(help="A name such as nvfp4+gptq, or a .toml file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to make.")],
    calibration: Calibration = None,
    dialect: Annotated[str, typer.Option("--format", help="Or the name of a plug-in.")] = "compressed-tensors",
    shard_size: Annotated[str, typer.Option(help="The most that one file of weights holds.")] = "5GB",
    overwrite: Annotated[bool, typer.Option("--force", help="Replace an earlier export.")] = False,
    stream: Stream = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Write a checkpoint to serve, with the weights that compare evaluates."""
    chosen = get_recipe(recipe)
    with working() as progress:
        from bittrue.models.exporting import Target
        from bittrue.workflows.export import export_model

        target = Target(output, dialect, shard_size, overwrite, (model, recipe, calibration))
        result = export_model(model, chosen, target, calibration, stream, trust_remote_code, progress)
    Output(as_json).print(result, print_export)
