"""bittrue export"""

import re
from pathlib import Path
from typing import Annotated

import typer

from bittrue.base.errors import BittrueError
from bittrue.cli.model_options import Calibration, Stream, TrustRemoteCode
from bittrue.cli.options import Json
from bittrue.recipes.files import get_recipe
from bittrue.report.export import print_export
from bittrue.report.output import print_json, progress_bar


def export(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    recipe: Annotated[str, typer.Option(help="A name such as nvfp4+gptq, or a .toml file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to make.")],
    calibration: Calibration = None,
    shard_size: Annotated[str, typer.Option(help="The most that one file of weights holds.")] = "5GB",
    overwrite: Annotated[bool, typer.Option("--force", help="Replace an earlier export.")] = False,
    stream: Stream = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Write a compressed-tensors checkpoint with the weights that compare evaluates."""
    chosen, limit, target = get_recipe(recipe), _bytes(shard_size), output.expanduser().resolve()

    from bittrue.checkpoints.holding import check_recipe
    from bittrue.checkpoints.shards import check_target
    from bittrue.models import export as exporting
    from bittrue.models.sources import Source, quieten
    from bittrue.tasks.data.text import CALIBRATION, check_readable

    quieten()
    check_recipe(chosen)
    check_target(target, overwrite)
    check_readable(text := calibration or CALIBRATION)
    with progress_bar() as progress:
        source = Source(model, trust_remote_code)
        result = exporting.export(source, chosen, text, target, overwrite, limit, progress, stream)
    (print_json if as_json else print_export)(result)


def _bytes(size: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*([kmgt])(i?)b?\s*", size.lower())
    if not (match and float(match[1])):
        raise BittrueError(f"--shard-size {size!r} is not allowed; give a size such as 500MB or 2GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (1 + "kmgt".index(match[2])))
