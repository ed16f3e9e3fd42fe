"""`bittrue export`: check everything, calibrate as `compare` does, and write the folder."""

import shutil
from pathlib import Path
from typing import Any

from bittrue.base.errors import BittrueError
from bittrue.checkpoints import shards as files
from bittrue.checkpoints.holding import Formats, quantised_layers
from bittrue.checkpoints.writing import Writer
from bittrue.models.calibrating import WINDOW, Calibrator, Progress, working_bytes
from bittrue.models.memory import Placement
from bittrue.models.sources import Source
from bittrue.recipes.recipe import Recipe

VERSION = 1  # of the result's layout


def export(
    source: Source,
    recipe: Recipe,
    calibration: Path,
    target: Path,
    overwrite: bool,
    shard_bytes: int,
    progress: Progress,
    stream: bool | None = None,
) -> dict[str, Any]:
    if any(Path(given).expanduser().resolve().is_relative_to(target) for given in (source.name, calibration)):
        raise BittrueError(f"{target} holds this command's own input; give -o a new folder.")
    chosen = quantised_layers(source.skeleton, recipe)
    tokenizer, calibrator = source.tokenizer, Calibrator(source, calibration, [recipe])
    streamed = Placement(stream=stream).streams([source], WINDOW, 1, 1 + working_bytes(recipe))
    _check_room(source, chosen, target, shard_bytes)
    model = source.load(streamed=streamed)
    writer = Writer(model, calibrator.with_weights(model, recipe, progress), chosen, source.saved_as)
    progress("writing", 0, 1)
    with files.staged(target, overwrite) as folder:
        writer.write(folder, shard_bytes)
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:  # tokenizers reports a full disk as a bare Exception
            raise OSError(str(error)) from error
        sizes = {path.name: path.stat().st_size for path in sorted(folder.iterdir()) if path.is_file()}
    progress("done", 1, 1)
    return {
        "version": VERSION,
        "model": source.name,
        "recipe": recipe.name,
        "folder": str(target),
        "format": writer.quantization_config()["format"],
        "groups": writer.summary(),
        "kv_cache": recipe.kv_cache and recipe.kv_cache.name,
        "files": sizes,
    }


def _check_room(source: Source, chosen: dict[str, Formats], target: Path, shard_bytes: int) -> None:
    weights = source.skeleton.named_parameters()
    least = sum(w.numel() * (chosen[key][0].bits_per_element if key in chosen else 16) / 8 for key, w in weights)
    least += min(least, shard_bytes)  # A shard is on the disk twice while it is put in order.
    free = shutil.disk_usage(next(folder for folder in target.parents if folder.exists())).free
    if least > free:
        raise BittrueError(
            f"{target} needs {least / 1e6:.1f} MB or more, and its disk has {free / 1e6:.1f} MB free; "
            "make room, or give -o another place."
        )
