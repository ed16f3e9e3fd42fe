"""`compare`: each recipe on each GPU against the float32 model, one window at a time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from bittrue.base.errors import BittrueError, check_count, warn
from bittrue.base.files import PathLike, path_of
from bittrue.base.results import UNLISTED, Record, Result, digest
from bittrue.calibration.driver import Progress, silent
from bittrue.formats.elements import Format
from bittrue.hardware.devices import GpuLike
from bittrue.models.calibrating import Calibrator, ids_of
from bittrue.models.hub import check_plain, source_of
from bittrue.models.memory import Placement
from bittrue.models.sources import Source
from bittrue.plans.units import hardware
from bittrue.recipes.files import RecipeLike, get_recipe
from bittrue.recipes.recipe import USUAL_RECIPES, Recipe, wide_format
from bittrue.tasks.data import text as texts
from bittrue.tasks.task import TASKS, USUAL, Batch, Data, on_device, plain
from bittrue.workflows.lineup import Candidate, Lineup
from bittrue.workflows.records import Row, distinct, row_of, take_record, tally_of
from bittrue.workflows.runs.scheduler import Outcome, Work
from bittrue.workflows.several import several

TOKENS, WINDOW = 2048, 512


@dataclass(frozen=True)
class Reference(Record):
    model: str
    dequantized: bool  # It is a checkpoint's own weights, expanded.
    perplexity: float
    weight_bytes: int


@dataclass(frozen=True)
class Comparison(Result):
    model: str
    tokens: int
    windows: int
    reference: Reference
    rows: tuple[Row, ...]
    reused: tuple[int, int] = field(metadata=UNLISTED, compare=False, repr=False)  # from the store, and in all


@dataclass(frozen=True)
class Sample:
    """Which text to read, and how much. None takes the default, or as much of it as there is."""

    evaluation: Path
    calibration: Path
    tokens: int | None
    window: int | None

    @classmethod
    def checked(
        cls, text: PathLike | None, calibration: PathLike | None, tokens: int | None, window: int | None
    ) -> "Sample":
        for option, count in (("tokens", tokens), ("window", window)):
            if count is not None:
                check_count(option, count, 2, 1 << 40)
        evaluation = texts.EVALUATION if text is None else path_of(text)
        texts.check_readable(evaluation, other := texts.CALIBRATION if calibration is None else path_of(calibration))
        return cls(evaluation, other, tokens, window)

    def data(self, source: Source) -> Data:
        longest = source.longest_window
        if self.window and longest and self.window > longest:
            raise BittrueError(f"{source.name} reads at most {longest} tokens at once; lower --window.")
        wanted = self.tokens or max(TOKENS, self.window or 0)
        window = min(self.window or min(WINDOW, longest or WINDOW), wanted)
        found = sum(1 for _ in islice(texts.tokens(self.evaluation, source.tokenizer), wanted))
        name = "The built-in text" if self.evaluation == texts.EVALUATION else self.evaluation
        if found < (self.tokens or window):
            needed = f"--tokens {wanted}" if self.tokens else f"one window of {window}"
            raise BittrueError(
                f"{name} has {found} tokens, too few for {needed}; give a longer --text, or lower --tokens."
            )
        return Data(self.evaluation, found, window)


def compare(
    model: torch.nn.Module | PathLike,
    recipes: RecipeLike | Iterable[RecipeLike] | None = None,
    *,
    gpu: GpuLike | Iterable[GpuLike],
    text: PathLike | None = None,
    calibration: PathLike | None = None,
    reference: torch.nn.Module | PathLike | None = None,
    tokens: int | None = None,
    window: int | None = None,
    dtype: Format | str | None = None,
    device: str | None = None,
    stream: bool | None = None,
    store: bool = True,
    trust_remote_code: bool = False,
    tokenizer: Any = None,
    task: str = USUAL,
    progress: Progress | None = None,
) -> Comparison:
    """What `bittrue compare` prints, whose options are these keywords. A live model needs its `tokenizer`.

    `progress` is called with what is happening, the steps done and the steps in all.

    >>> found = compare("HuggingFaceTB/SmolLM2-135M", ["fp8", "nvfp4"], gpu="b200")  # doctest: +SKIP
    >>> [(row.recipe, row.bits_per_weight) for row in found.rows]  # doctest: +SKIP
    [('fp8', 8.0...), ('nvfp4', 4.5...)]
    """
    chosen = [] if recipes is None else list(map(get_recipe, several("recipes", recipes)))
    gpus, wide = list(map(hardware, several("gpu", gpu))), None if dtype is None else wide_format(dtype)
    sample, placement = Sample.checked(text, calibration, tokens, window), Placement.chosen(device, stream)
    lineup = lineup_of(model, reference, trust_remote_code, tokenizer, task)
    candidates = lineup.candidates(
        chosen or ([] if lineup.source.stored else list(map(get_recipe, USUAL_RECIPES))), gpus, wide
    )
    data, calibrator = sample.data(lineup.source), lineup.calibrator(candidates, sample.calibration)
    if calibrator.batches:
        evaluation = lineup.task.batches(data, lineup.source.tokenizer)
        texts.check_unseen(list(map(ids_of, calibrator.batches)), map(ids_of, evaluation))
    known = TASKS.is_built_in(task) and not any(each.uses_plugins for each in candidates)  # No key covers their code.
    work = Work(placement, store and known, [lineup.source, lineup.reference])
    return measure(lineup, candidates, data, calibrator, work, progress or silent)


def lineup_of(model: Any, reference: Any, trust_remote_code: bool, tokenizer: Any, task: str = USUAL) -> Lineup:
    job, source = TASKS[task](), source_of(model, trust_remote_code, tokenizer)
    if reference is None:
        return Lineup(source, None, job)
    own = source.tokenizer if isinstance(reference, torch.nn.Module) else tokenizer
    check_plain(original := source_of(reference, trust_remote_code, own))
    return Lineup(source, original, job)


def measure(
    lineup: Lineup, candidates: list[Candidate], data: Data, calibrator: Calibrator, work: Work, progress: Progress
) -> Comparison:
    source, task = lineup.source, type(lineup.task).__qualname__
    lineup.place(candidates, data.window, work.placement)
    read = partial(lineup.task.batches, data, source.tokenizer)
    windows, tokens = [], 0
    for batch in read():
        windows.append(digest(plain(batch)))
        tokens += len(source.check_ids(ids_of(batch)))
    own, both = work.key([lineup.reference], task, "float32"), (source, lineup.reference)
    heads = {c: work.key(both, task, c.identity, [] if c.stored else calibrator.identity(c.plan)) for c in candidates}
    # A checkpoint's estimate is kept with its first window.
    keys = {c: [digest(head, ids, c.stored and ids == windows[0]) for ids in windows] for c, head in heads.items()}
    own_keys = [digest(own, ids) for ids in windows]

    def compute(mine: set[str]) -> Iterator[tuple[str, Outcome]]:
        yield from _evaluate(lineup, calibrator, read(), own_keys, keys, mine, work.watched(progress))

    results = work.share(_in_order(keys), compute, also=own_keys)
    tally = tally_of([results[key] for key in own_keys])
    records = {each: [results[key] for key in keys[each]] for each in candidates}
    for message in distinct([found[0] for found in records.values()], "warnings"):
        if message not in lineup.warnings:  # which loading has given
            warn(message)
    original = lineup.reference
    reference = Reference(original.name, original.expanded, tally.perplexity, 4 * original.parameters)
    rows = tuple(row_of(each, records[each]) for each in candidates)
    return Comparison(source.name, tokens, tally.windows, reference, rows, (work.reused, work.total))


def _in_order(keys: dict[Candidate, list[str]]) -> Iterator[str]:
    """Neighbours go to one worker. So a window's tasks lie together, to share the reference's pass; but a recipe with
    a method such as GPTQ lies apart, so that few workers calibrate it."""
    groups: dict[Recipe | None, list[list[str]]] = {}
    for candidate, own in keys.items():
        groups.setdefault(candidate.plan.recipe if candidate.plan.methods else None, []).append(own)
    return (key for group in groups.values() for window in zip(*group, strict=True) for key in window)


def _evaluate(
    lineup: Lineup,
    calibrator: Calibrator,
    batches: Iterator[Batch],
    own_keys: list[str],
    keys: dict[Candidate, list[str]],
    mine: set[str],
    progress: Progress,
) -> Iterator[tuple[str, Outcome]]:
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
    def output_of(model: Any, batch: Batch, what: str) -> Any:
        nonlocal done
        progress(what, done, passes)
        done += 1
        return model(**on_device(batch, model.device))

    for place, batch in enumerate(batches):
        if place not in tasks:
            continue
        expected = output_of(lineup.original, batch, "float32")
        if not math.isfinite((score := lineup.task.score(batch, expected, expected)).surprise):
            raise BittrueError(f"{lineup.reference.name} predicts NaN even in float32; use a sound checkpoint.")
        yield own_keys[place], {"score": score}
        for candidate in tasks[place]:
            with candidate.running() as model:
                found = output_of(model, batch, str(candidate))
            key, score = keys[candidate][place], lineup.task.score(batch, expected, found)
            del found
            yield key, take_record(candidate, score, lineup.warnings, first=key == keys[candidate][0])
        del expected
    progress("done", passes, passes)
