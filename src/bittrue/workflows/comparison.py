"""Each recipe on each GPU against the float32 model, one window at a time."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bittrue.base.errors import BittrueError, BittrueWarning
from bittrue.models.calibrating import Calibrator, Progress, calibration_windows
from bittrue.models.emulate import needs_calibration
from bittrue.models.sources import Source, inputs_for
from bittrue.recipes.recipe import Recipe
from bittrue.tasks.data import text
from bittrue.tasks.scores import Expected
from bittrue.workflows.lineup import Candidate, Lineup
from bittrue.workflows.records import distinct, row_of, take_record, tally_of
from bittrue.workflows.runs.scheduler import Result, Work
from bittrue.workflows.runs.store import digest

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
    source: Source,
    candidates: list[Candidate],
    sample: Sample,
    work: Work,
    progress: Progress,
    original: Source | None = None,
) -> dict[str, Any]:
    lineup, (tokens, window) = Lineup(source, candidates, original), sample_sizes(source, sample)
    calibrator = lineup.prepare(sample.calibration, window, work.placement)
    read = partial(text.windows, sample.evaluation, source.tokenizer, tokens, window)
    windows = [digest(source.check_ids(ids)) for ids in read()]
    own, both = work.key([lineup.reference], "float32"), (source, lineup.reference)
    heads = {each: work.key(both, each.identity, calibrator.identity(each.recipe)) for each in candidates}
    keys = {each: [digest(head, ids) for ids in windows] for each, head in heads.items()}
    own_keys = [digest(own, ids) for ids in windows]

    def compute(mine: set[str]) -> Iterator[tuple[str, Result]]:
        yield from _evaluate(lineup, calibrator, read(), own_keys, keys, mine, work.watched(progress))

    results = work.share(_in_order(keys), compute, also=own_keys)
    reference = tally_of([results[key] for key in own_keys])
    records = {each: [results[key] for key in keys[each]] for each in candidates}
    for message in distinct([found[0] for found in records.values()], "warnings"):
        warnings.warn(message, BittrueWarning, stacklevel=2)
    return {
        "version": VERSION,
        "model": source.name,
        "tokens": reference.predictions + reference.windows,
        "windows": reference.windows,
        "reference": lineup.about_reference()
        | {"perplexity": reference.perplexity, "weight_bytes": 4 * lineup.reference.parameters},
        "rows": [row_of(each, records[each], source) for each in candidates],
    }


def _in_order(keys: dict[Candidate, list[str]]) -> Iterator[str]:
    """Neighbours go to one worker. So a window's tasks lie together, to share the reference's pass; but a recipe with
    a method such as GPTQ lies apart, so that few workers calibrate it."""
    groups: dict[Recipe | None, list[list[str]]] = {}
    for candidate, own in keys.items():
        tuned = any(rule.methods for rule in candidate.recipe.rules)
        groups.setdefault(candidate.recipe if tuned else None, []).append(own)
    return (key for group in groups.values() for window in zip(*group, strict=True) for key in window)


def _evaluate(
    lineup: Lineup,
    calibrator: Calibrator,
    windows: Iterator[list[int]],
    own_keys: list[str],
    keys: dict[Candidate, list[str]],
    mine: set[str],
    progress: Progress,
) -> Iterator[tuple[str, Result]]:
    """The results of the keys in `mine`, and the reference's own in the windows that those need."""
    tasks: dict[int, list[Candidate]] = {}  # by window
    for place, own in enumerate(own_keys):
        due = {keys[each][place]: each for each in keys if keys[each][place] in mine}
        if due or own in mine:
            tasks[place] = list(due.values())
            mine -= {own, *due}  # A text may repeat itself.
    lineup.attach([each for each in keys if any(each in due for due in tasks.values())], calibrator, progress)
    done, passes = 0, sum(1 + len(due) for due in tasks.values())

    @torch.no_grad()
    def logits_of(model: Any, ids: list[int], what: str) -> Tensor:
        nonlocal done
        progress(what, done, passes)
        done += 1
        logits: Tensor = model(**inputs_for(model, ids)).logits[0]
        return logits

    for place, ids in enumerate(windows):
        if place not in tasks:
            continue
        expected = Expected(logits_of(lineup.original, ids, "float32"), torch.tensor(ids))
        if not math.isfinite(expected.own_score[1]):
            raise BittrueError(f"{lineup.reference.name} predicts NaN even in float32; use a sound checkpoint.")
        yield own_keys[place], {"score": expected.own_score}
        for candidate in tasks[place]:
            with candidate.running() as model:
                logits = logits_of(model, ids, str(candidate))
            yield keys[candidate][place], take_record(candidate, expected.score(logits), lineup.source)
            del logits
        del expected
    progress("done", passes, passes)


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
