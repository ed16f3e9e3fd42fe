"""What one candidate did in one window, as plain data, and the row of a comparison that such records add up to.

Every row is made this way, so it cannot matter which process ran a window, or when.
"""

import json
import math
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

from bittrue.base.errors import BittrueError
from bittrue.cost.serving.summary import INPUT_LEN, OUTPUT_LEN, speed_on_one_gpu
from bittrue.hardware.arithmetic.datapath import weakest
from bittrue.hardware.gpus import IDEAL
from bittrue.models.sources import Source
from bittrue.nn.run import escape_notes
from bittrue.tasks.scores import Score, Tally
from bittrue.workflows.lineup import Candidate
from bittrue.workflows.runs.scheduler import Result


def take_record(candidate: Candidate, score: Score, source: Source) -> Result:
    """Of the window that has just run. The candidate's counts start again."""
    model, run, table = candidate.model, candidate.emulation.run, candidate.model.get_input_embeddings().weight
    escaped = dict(run.escaped)
    run.escaped.clear()
    weights = {name: (weight.op, weight.elements, weight.bits) for name, weight in run.weights.items()}
    parameters = {name: (parameter.numel(), parameter is table) for name, parameter in model.named_parameters()}
    record = {
        "score": score,
        "emulated": run.emulated,
        "escaped": escaped,
        "evidence": run.evidence,
        "notes": list(run.notes),
        "caveats": candidate.emulation.caveats(),
        "warnings": candidate.warnings,
        "sizes": json.dumps([weights, parameters]),  # as text, which windows can share
    }
    run.emulated = 0
    run.notes.clear()
    run.datapaths.clear()
    # A checkpoint's recipe is known only while it is loaded.
    return record | ({"estimate": _estimate(source, candidate)} if candidate.stored else {})


def tally_of(records: list[Result]) -> Tally:
    tally = Tally()
    for record in records:
        tally.add(record["score"])
    return tally


def distinct(records: list[Result], field: str) -> list[str]:
    return list(dict.fromkeys(entry for record in records for entry in record[field]))


def row_of(candidate: Candidate, records: list[Result], source: Source) -> dict[str, Any]:
    tally, escaped, weights = tally_of(records), Counter[str](), dict[str, Any]()
    for record in records:
        escaped.update(record["escaped"])
    for sizes in dict.fromkeys(record["sizes"] for record in records):
        met, parameters = json.loads(sizes)
        weights |= met
    notes = distinct(records, "notes") + distinct(records, "caveats") + escape_notes(escaped)
    if not math.isfinite(tally.surprise):
        notes.append("The logits hold NaN or infinity: something overflowed.")
    layers = [weight for weight in weights.values() if weight[0] == "linear"] or list(weights.values())
    evidence = {record["evidence"] for record in records} - {IDEAL}
    return {
        "recipe": candidate.name,
        "gpu": candidate.gpu_name,
        "dtype": candidate.dtype.name,
        "perplexity": tally.perplexity,
        "kl": tally.kl,
        "kl_ci95": tally.kl_ci95,
        "top1": tally.top1,
        "bits_per_weight": math.fsum(n * bits for _, n, bits in layers) / max(1, sum(n for _, n, _ in layers)),
        "weight_bytes": _weight_bytes(parameters, weights, 16 if candidate.dtype.bits == 16 else 32),
        "evidence": weakest(*evidence) if evidence else IDEAL,
        "weight_only": any(note.startswith("weight-only") for note in notes),
        "emulated": sum(record["emulated"] for record in records),
        "escaped": escaped.total(),
        "notes": notes,
        "estimate": records[0]["estimate"] if candidate.stored else _estimate(source, candidate),
    }


def _estimate(source: Source, candidate: Candidate) -> dict[str, Any] | None:
    """Speed and energy on the real GPU; or, under "refusal", why the cost model cannot say."""
    if candidate.chip is None:
        return None
    try:
        speed = speed_on_one_gpu(
            source.skeleton.config.to_dict(), candidate.gpu, replace(candidate.recipe, dtype=candidate.dtype)
        )
    except BittrueError as error:
        return {"refusal": str(error)}
    return asdict(speed) | {"input_len": INPUT_LEN, "output_len": OUTPUT_LEN}


def _weight_bytes(parameters: dict[str, Any], weights: dict[str, Any], wide: int) -> int:
    """The whole model as it would be stored. A quantised head that is tied to the embedding is a second copy."""
    bits = 0.0
    for name, (elements, is_embedding) in parameters.items():
        each = weights[name][2] if name in weights else wide
        bits += elements * (each + wide * (is_embedding and each != wide))
    return round(bits / 8)
