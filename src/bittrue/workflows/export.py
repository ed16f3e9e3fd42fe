"""`bittrue export`: `quantize_model` and then `qm.export`, with all that can be refused before any weight is loaded."""

from pathlib import Path

from bittrue.base.files import path_of
from bittrue.calibration.driver import Progress
from bittrue.checkpoints.snapshot import Snapshot
from bittrue.checkpoints.writing import checked_pieces
from bittrue.models.exporting import Export, Target
from bittrue.models.hub import Hub
from bittrue.models.quantizing import from_files
from bittrue.plans.plan import resolve
from bittrue.plans.structure.layers import Structure
from bittrue.recipes.recipe import Recipe
from bittrue.tasks.causal import CausalLM
from bittrue.tasks.data.text import CALIBRATION, check_readable


def export_model(
    model: str,
    recipe: Recipe,
    target: Target,
    calibration: Path | None,
    stream: bool | None,
    trust_remote_code: bool,
    progress: Progress,
) -> Export:
    checked_pieces(None, resolve(recipe, Structure({}, (), 0), None), target.dialect)
    check_readable(text := path_of(calibration or CALIBRATION))
    source = Hub.plain(model, trust_remote_code)
    plan = resolve(recipe, CausalLM().scope(source.structure), None)
    checked_pieces(source.skeleton, plan, target.dialect)
    _ = source.tokenizer  # which a checkpoint to serve must have
    target.check_room(plan)
    quantized = from_files(source, plan, text, stream, progress)
    progress("writing", 0, 1)
    result = target.write(Snapshot(quantized.interceptor.session), quantized.origin)
    progress("done", 1, 1)
    return result
