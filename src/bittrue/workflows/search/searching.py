"""Choosing each layer's precision: estimate, solve, and confirm on text that the search did not see."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from bittrue.base.errors import BittrueError
from bittrue.calibration.sensitivity import Meter, Sensitivity
from bittrue.hardware.chips.lookup import get_chip
from bittrue.hardware.gpus import IDEAL
from bittrue.models.calibrating import Progress, calibration_windows
from bittrue.models.memory import Placement
from bittrue.models.sources import Source, inputs_for
from bittrue.recipes.recipe import Recipe
from bittrue.recipes.writing import mixed_recipe, recipe_text
from bittrue.tasks.data import text
from bittrue.workflows.comparison import Sample, compare, sample_sizes
from bittrue.workflows.lineup import Candidate
from bittrue.workflows.runs.scheduler import Result, Work
from bittrue.workflows.runs.store import digest
from bittrue.workflows.search import options as plan_options
from bittrue.workflows.search.options import Group, Option
from bittrue.workflows.search.solver import assign, least, total

VERSION = 1  # of the result's layout
_KL, _BITS, _SECONDS = map(attrgetter, ("kl", "bits", "seconds"))
_MARGIN = 0.9  # of --max-kl, that the search aims for, since other text gives another KL
_CLOSE = 0.85  # of that aim, which is near enough
_TRIALS = 4


@dataclass(frozen=True)
class Request:
    gpu: str
    recipes: dict[str, Recipe]  # to choose from
    max_kl: float | None
    bits: float | None


def plan(source: Source, request: Request, sample: Sample, work: Work, progress: Progress) -> dict[str, Any]:
    tokens, window = sample_sizes(source, sample)
    search = calibration_windows(source, sample.calibration, window)
    text.check_unseen(search, list(text.windows(sample.evaluation, source.tokenizer, tokens, window)))
    groups = _survey(source, request, search, work, work.watched(progress))

    def solve(*problem: Any) -> list[str]:
        """The solver has a time limit, so every worker takes the first one's answer."""
        choices: list[str] = work.team.gather(None if work.team.rank else assign(*problem))[0]
        return choices

    def measure(choices: list[str], gpu: str, on: Sample, what: str) -> dict[str, Any]:
        recipe = mixed_recipe("plan", _modules_by_recipe(_layers(groups, choices)))
        candidates = [Candidate(recipe, gpu, None)]
        return compare(source, candidates, on, work, lambda _, done, steps: progress(what, done, steps))

    def trial(choices: list[str]) -> float:
        seen = replace(sample, evaluation=sample.calibration, tokens=min(tokens, sum(map(len, search))), window=window)
        kl: float = measure(choices, IDEAL, seen, "trying a plan")["rows"][0]["kl"]
        return kl

    parameters = sum(group.parameters for group in groups)
    if request.max_kl is None:
        choices = solve(groups, _KL, _BITS, (request.bits or 0) * parameters)
    else:
        choices = _fastest(groups, request.max_kl, trial, solve)
    confirmed = measure(choices, request.gpu, sample, "confirming")
    (row,) = confirmed["rows"]
    if request.max_kl is not None and not row["kl"] <= request.max_kl and choices == least(groups, _KL):
        raise BittrueError(
            f"No plan reaches a KL of {request.max_kl:g}. The best reachable is {row['kl']:.3g}, with every layer at "
            f"its most accurate, at {row['bits_per_weight']:.2f} bits per weight; raise --max-kl."
        )
    return {
        "version": VERSION,
        "model": source.name,
        "budget": {"max_kl": request.max_kl, "bits": request.bits},
        "met": request.max_kl is None or row["kl"] <= request.max_kl,
        "recipes": list(request.recipes),
        "search_tokens": sum(map(len, search)),
        "estimated_kl": total(groups, choices, _KL),
        **{key: confirmed[key] for key in ("tokens", "windows", "reference")},
        **{key: value for key, value in row.items() if key != "recipe"},
        "layers": _layers(groups, choices),
    }


def plan_text(result: dict[str, Any]) -> str:
    """The recipe file of a plan."""
    budget = " ".join(f"--{key.replace('_', '-')} {value:g}" for key, value in result["budget"].items() if value)
    comments = (
        f"bittrue plan {result['model']} --gpu {result['gpu']} {budget} --recipes {','.join(result['recipes'])}",
        f"KL {result['kl']:.3g} on {result['tokens']} unseen tokens, {result['bits_per_weight']:.2f} bits per weight",
    )
    return recipe_text(_modules_by_recipe(result["layers"]), comments)


def _modules_by_recipe(layers: list[dict[str, Any]]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for layer in layers:
        found.setdefault(layer["choice"], []).extend(layer["modules"])
    return found


def _survey(source: Source, request: Request, windows: list[list[int]], work: Work, progress: Progress) -> list[Group]:
    _check_memory(source, len(windows[0]), work.placement)
    chip, head = get_chip(request.gpu), work.key([source], "sensitivity", repr(request.recipes))
    # The windows before one decide which random numbers it gets.
    keys = [digest(head, ids, [len(before) for before in windows[:place]]) for place, ids in enumerate(windows)]

    def groups_from(results: list[Result]) -> list[Group]:
        found = Sensitivity(source.skeleton)
        for result in results:
            found.add(result)
        groups = plan_options.groups(found, chip, request.recipes)
        if request.bits is not None:
            _check_bits(groups, request.bits)
        return groups

    def compute(mine: set[str]) -> Iterator[tuple[str, Result]]:
        model = source.load(work.placement.device).requires_grad_(False)
        meter, done = Meter(model, request.recipes), 0
        vocabulary = model(**inputs_for(model, windows[0][:2])).logits.shape[-1] if len(mine) < len(keys) else 0
        for key, ids in zip(keys, windows, strict=True):
            if key in mine:
                progress("measuring sensitivity", done, len(mine))
                result, done = meter.measure(inputs_for(model, ids)), done + 1
                yield key, result
                if key == keys[0]:
                    groups_from([result])  # so that a budget that cannot be met is refused early
            elif done < len(mine):
                meter.skip(len(ids), vocabulary)

    results = work.share(keys, compute)
    groups: list[Group] = work.team.gather(groups_from([results[key] for key in keys]))[0]
    if not all(math.isfinite(option.kl) for group in groups for option in group.options.values()):
        raise BittrueError(f"The gradients of {source.name} hold NaN or infinity; use a sound checkpoint.")
    return groups


def _check_memory(source: Source, window: int, placement: Placement) -> None:
    """The backward pass keeps some 50 hidden states for each block, and there are three copies of the logits."""
    config = source.config.get_text_config()
    states = 50 * getattr(config, "hidden_size", 0) * getattr(config, "num_hidden_layers", 0)
    needed = 4 * (source.parameters + window * (states + 3 * getattr(config, "vocab_size", 0)))
    if needed > (free := placement.free()):
        raise BittrueError(
            f"Planning {source.name} needs about {needed / 1e9:.0f} GB, and {free / 1e9:.0f} GB is free. "
            "Lower --window, or choose a smaller model."
        )


def _check_bits(groups: list[Group], bits: float) -> None:
    fewest = total(groups, least(groups, _BITS), _BITS) / sum(group.parameters for group in groups)
    if bits < fewest:
        raise BittrueError(
            f"No plan fits in {bits:g} bits per weight. The best reachable is {math.ceil(fewest * 1000) / 1000:g}, "
            "scales included, with every layer at its narrowest; raise --bits."
        )


def _fastest(
    groups: list[Group], max_kl: float, trial: Callable[[list[str]], float], solve: Callable[..., list[str]] = assign
) -> list[str]:
    """The estimates rank layers well, but their sum is only near the KL, so trials correct the solver's budget."""
    safest, aim = least(groups, _KL), _MARGIN * max_kl
    per_bit = 1e-3 * total(groups, safest, _SECONDS) / total(groups, safest, _BITS)

    def cost(option: Option) -> float:
        """Between two that are as fast, the smaller."""
        return option.seconds + per_bit * option.bits

    tried: dict[tuple[str, ...], float] = {}
    budget = aim
    for _ in range(_TRIALS):
        choices = solve(groups, cost, _KL, budget)
        if tuple(choices) in tried or choices == safest:
            break
        kl = tried[tuple(choices)] = trial(choices)
        if _CLOSE * aim <= kl <= aim:
            break
        ratio = (1 + _CLOSE) / 2 * aim / kl if 0 < kl < math.inf else 0.5
        budget = total(groups, choices, _KL) * ratio
    passed = [list(choices) for choices, kl in tried.items() if kl <= aim]
    return min([safest, *passed], key=lambda choices: total(groups, choices, cost))


def _layers(groups: list[Group], choices: list[str]) -> list[dict[str, Any]]:
    return [
        {
            "name": group.name,
            "modules": list(group.modules),
            "parameters": group.parameters,
            "outlier_ratio": group.outlier,
            "sensitivity": {name: option.kl for name, option in group.options.items()},
            "bits": {name: option.bits / group.parameters for name, option in group.options.items()},
            "seconds": {name: option.seconds for name, option in group.options.items()},
            "choice": choice,
        }
        for group, choice in zip(groups, choices, strict=True)
    ]
