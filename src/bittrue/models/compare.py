"""Each recipe on each GPU against the float32 model, one window at a time."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from bittrue.cost.summary import INPUT_LEN, OUTPUT_LEN, speed_on_one_gpu
from bittrue.errors import BittrueError
from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.formats.schemes import Scheme, element_of
from bittrue.hardware.devices import get_device
from bittrue.hardware.lookup import supports
from bittrue.models import text
from bittrue.models.loading import Source, free_memory
from bittrue.models.metrics import Tally
from bittrue.nn.emulate import Emulation, calibrate
from bittrue.nn.routes import route, usual_dtype
from bittrue.recipes.recipe import Recipe, Rule
from bittrue.textfiles import is_toml_path

VERSION = 1  # of the result's layout
TOKENS, WINDOW, CALIBRATION_TOKENS = 2048, 512, 4096
_AUTOCAST: dict[Format, torch.dtype] = {el.BF16: torch.bfloat16, el.FP16: torch.float16}

Progress = Callable[[str, int, int], None]  # what is happening, passes done, passes in all


@dataclass(frozen=True)
class Sample:
    """Which text to read, and how much. None takes the default, or as much of it as there is."""

    evaluation: Path = text.EVALUATION
    calibration: Path = text.CALIBRATION
    tokens: int | None = None
    window: int | None = None


class Candidate:
    def __init__(self, recipe: Recipe, gpu: str, dtype: Format | None) -> None:
        chip = get_device(gpu)
        self.recipe, self.gpu, self.tally = recipe, gpu, Tally()
        self.gpu_name = Path(gpu).stem if is_toml_path(gpu) else gpu
        self.dtype = dtype or recipe.dtype or usual_dtype(chip)
        if not (dtype or chip is None or supports(chip, (self.dtype, self.dtype))):
            self.dtype = usual_dtype(chip)
        self.routes = [route(rule, chip, self.dtype, fallback=True) for rule in (*recipe.rules, Rule())]

    @property
    def needs_calibration(self) -> bool:
        return any(isinstance(way.stored[0], Scheme) and way.stored[0].uses_tensor_amax for way in self.routes)

    @property
    def bytes_per_parameter(self) -> float:
        """Roughly, for its copy of the weights."""
        return max(element_of(way.stored[1]).bits for way in self.routes[:-1]) / 8 + 0.5


def compare(source: Source, candidates: list[Candidate], sample: Sample, progress: Progress) -> dict[str, Any]:
    tokens, window = _sizes(source, sample)
    calibration = _calibration(source, sample, window) if any(c.needs_calibration for c in candidates) else []
    _check_memory(source, candidates, window)
    model = source.load()
    done, passes = 0, len(calibration) + -(-(tokens - 1) // window) * (1 + len(candidates))

    def starting(what: str) -> None:
        nonlocal done
        progress(what, done, passes)
        done += 1

    def inputs(ids: list[int], what: str) -> dict[str, Any]:
        if max(ids) >= model.get_input_embeddings().num_embeddings:
            raise BittrueError(f"The tokenizer of {source.name} has more tokens than the model; save the right one.")
        starting(what)
        return {"input_ids": torch.tensor([ids]), "use_cache": False}

    batches = (inputs(ids, "calibrating") for ids in calibration)
    amax = calibrate(model, candidates[0].recipe, batches).input_amax if calibration else {}
    emulations = [Emulation(model, c.recipe, c.gpu, c.dtype, fallback=True) for c in candidates]
    reference = Tally()
    with torch.no_grad():
        for ids in text.windows(sample.evaluation, source.tokenizer, tokens, window):
            expected, targets = model(**inputs(ids, "float32")).logits[0], torch.tensor(ids)
            reference.add(expected, expected, targets)
            if not math.isfinite(reference.surprise):
                raise BittrueError(f"{source.name} predicts NaN even in float32; use a sound checkpoint.")
            for candidate, emulation in zip(candidates, emulations, strict=True):
                emulation.products.fixed.input_amax, narrow = amax, _AUTOCAST.get(candidate.dtype)
                with emulation.active(), torch.autocast("cpu", narrow, enabled=narrow is not None):
                    logits = model(**inputs(ids, f"{candidate.recipe.name} on {candidate.gpu_name}")).logits[0]
                candidate.tally.add(logits, expected, targets)
                del logits
                if emulation.run.unused_rules:
                    raise BittrueError(emulation.unused_rules()[0])
    progress("done", passes, passes)
    return {
        "version": VERSION,
        "model": source.name,
        "tokens": reference.predictions + reference.windows,
        "windows": reference.windows,
        "reference": {"perplexity": reference.perplexity, "weight_bytes": 4 * source.parameters},
        "rows": [_row(model, *pair) for pair in zip(candidates, emulations, strict=True)],
    }


def _sizes(source: Source, sample: Sample) -> tuple[int, int]:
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


def _calibration(source: Source, sample: Sample, window: int) -> list[list[int]]:
    found = list(text.windows(sample.calibration, source.tokenizer, CALIBRATION_TOKENS, window))
    if sum(map(len, found)) < min(window, WINDOW):
        raise BittrueError(
            f"{sample.calibration} is too short; give --calibration {min(window, WINDOW)} tokens or more."
        )
    return found


def _check_memory(source: Source, candidates: list[Candidate], window: int) -> None:
    config = source.config.get_text_config()
    working = (
        4 * window * (3 * getattr(config, "vocab_size", 0) + 3 * window * getattr(config, "num_attention_heads", 0))
    )
    needed = source.parameters * (4 + sum(c.bytes_per_parameter for c in candidates)) + working
    if needed > (free := free_memory()):
        raise BittrueError(
            f"{source.name} will not fit in memory: its {source.parameters / 1e9:.3g} billion parameters need about "
            f"{needed / 1e9:.0f} GB for this comparison, and {free / 1e9:.0f} GB is free. "
            "Compare fewer recipes at a time, lower --window, or choose a smaller model."
        )


def _row(model: Any, candidate: Candidate, emulation: Emulation) -> dict[str, Any]:
    tally, run = candidate.tally, emulation.run
    notes = run.notes + emulation.caveats()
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
