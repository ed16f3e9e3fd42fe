"""Each recipe on each GPU against the float32 model, one window at a time."""

import math
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from bittrue.cost.summary import INPUT_LEN, OUTPUT_LEN, speed_on_one_gpu
from bittrue.errors import BittrueError
from bittrue.models import text
from bittrue.models.calibrating import Progress, calibration_windows
from bittrue.models.lineup import Candidate, Lineup
from bittrue.models.loading import Source
from bittrue.models.metrics import Tally
from bittrue.nn.emulate import Emulation, needs_calibration
from bittrue.recipes.recipe import Recipe

VERSION = 1  # of the result's layout
TOKENS, WINDOW = 2048, 512


@dataclass(frozen=True)
class Sample:
    """Which text to read, and how much. None takes the default, or as much of it as there is."""

    evaluation: Path = text.EVALUATION
    calibration: Path = text.CALIBRATION
    tokens: int | None = None
    window: int | None = None


def compare(
    source: Source, candidates: list[Candidate], sample: Sample, progress: Progress, original: Source | None = None
) -> dict[str, Any]:
    lineup, (tokens, window) = Lineup(source, candidates, original), sample_sizes(source, sample)
    lineup.load(sample.calibration, window, progress)
    done, passes = 0, -(-(tokens - 1) // window) * (1 + len(candidates))

    def logits_of(model: Any, ids: list[int], what: str) -> Any:
        nonlocal done
        progress(what, done, passes)
        done += 1
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]

    reference = Tally()
    with torch.no_grad():
        for ids in text.windows(sample.evaluation, source.tokenizer, tokens, window):
            source.check_ids(ids)
            expected, targets = logits_of(lineup.original, ids, "float32"), torch.tensor(ids)
            reference.add(expected, expected, targets)
            if not math.isfinite(reference.surprise):
                raise BittrueError(f"{lineup.reference.name} predicts NaN even in float32; use a sound checkpoint.")
            for candidate in candidates:
                with candidate.running() as model:
                    logits = logits_of(model, ids, str(candidate))
                candidate.tally.add(logits, expected, targets)
                del logits
    progress("done", passes, passes)
    return {
        "version": VERSION,
        "model": source.name,
        "tokens": reference.predictions + reference.windows,
        "windows": reference.windows,
        "reference": lineup.about_reference()
        | {"perplexity": reference.perplexity, "weight_bytes": 4 * lineup.reference.parameters},
        "rows": [_row(candidate) for candidate in candidates],
    }


def check_apart(source: Source, recipes: list[Recipe], sample: Sample) -> None:
    """Refuse to calibrate on the text that is evaluated."""
    if any(map(needs_calibration, recipes)):
        evaluation = text.windows(sample.evaluation, source.tokenizer, *sample_sizes(source, sample))
        text.check_unseen(calibration_windows(source, sample.calibration), evaluation)


def sample_sizes(source: Source, sample: Sample) -> tuple[int, int]:
    longest = source.longest_window
    if sample.window and longest and sample.window > longest:
        raise BittrueError(f"{source.name} reads at most {longest} tokens at once; lower --window.")
    wanted = sample.tokens or max(TOKENS, sample.window or 0)
    window = min(sample.window or min(WINDOW, longest or WINDOW), wanted)
    found = sum(1 for _ in islice(text.tokens(sample.evaluation, source.tokenizer), wanted))
    name = "The built-in text" if sample.evaluation == text.EVALUATION else sample.evaluation
    if found < (sample.tokens or window):
        needed = f"--tokens {wanted}" if sample.tokens else f"one window of {window}"
        raise BittrueError(f"{name} has {found} tokens, too few for {needed}; give a longer --text, or lower --tokens.")
    return found, window


def _row(candidate: Candidate) -> dict[str, Any]:
    model, emulation, tally = candidate.model, candidate.emulation, candidate.tally
    run, notes = emulation.run, candidate.notes
    if not math.isfinite(tally.surprise):
        notes.append("The logits hold NaN or infinity: something overflowed.")
    layers = [weight for weight in run.weights.values() if weight.op == "linear"] or list(run.weights.values())
    return {
        "recipe": candidate.recipe.name,
        "gpu": candidate.gpu_name,
        "dtype": candidate.dtype.name,
        "perplexity": tally.perplexity,
        "kl": tally.kl,
        "kl_ci95": tally.kl_ci95,
        "top1": tally.top1,
        "bits_per_weight": sum(w.elements * w.bits for w in layers) / max(1, sum(w.elements for w in layers)),
        "weight_bytes": _weight_bytes(model, candidate, emulation),
        "evidence": run.evidence,
        "weight_only": any(note.startswith("weight-only") for note in run.notes),
        "emulated": run.emulated,
        "escaped": run.escaped.total(),
        "notes": notes,
        "estimate": _estimate(model, candidate) if emulation.gpu else None,
    }


def _estimate(model: Any, candidate: Candidate) -> dict[str, Any]:
    """Speed and energy on the real GPU; or, under "refusal", why the cost model cannot say."""
    try:
        speed = speed_on_one_gpu(
            model.config.to_dict(), candidate.gpu, replace(candidate.recipe, dtype=candidate.dtype)
        )
    except BittrueError as error:
        return {"refusal": str(error)}
    return asdict(speed) | {"input_len": INPUT_LEN, "output_len": OUTPUT_LEN}


def _weight_bytes(model: Any, candidate: Candidate, emulation: Emulation) -> int:
    """The whole model as it would be stored. A quantised head that is tied to the embedding is a second copy."""
    wide, bits = 16 if candidate.dtype.bits == 16 else 32, 0.0
    for name, parameter in model.named_parameters():
        each = stored.bits if (stored := emulation.run.weights.get(name)) else wide
        tied = each != wide and parameter is model.get_input_embeddings().weight
        bits += parameter.numel() * (each + wide * tied)
    return round(bits / 8)
