"""What every estimate shares: its record, the fitted constants, and where those came from."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, TypeAlias

from bittrue.base.errors import check_count
from bittrue.hardware.chips.rates import ARCHITECTURES, CHIPS, Chip

FITTED, EXTRAPOLATED = "fitted", "extrapolated"
STREAMING_EFFICIENCY = 0.8  # assumed, for a pass over memory that nobody timed
LARGEST = 1 << 40  # of any size

Number: TypeAlias = Any  # a float, or an array of them: one formula serves a call, a search and the fit
Constants = Mapping[str, float]
Table = dict[str, dict[str, dict[str, dict[str, float]]]]  # model, GPU, kernel, constant


@dataclass(frozen=True, kw_only=True)
class Estimate:
    seconds: float
    bound: str  # the resource that takes the most time
    gpu: str
    basis: str  # "fitted" to timings of this GPU and format, or "extrapolated"
    notes: tuple[str, ...]  # what was borrowed or assumed


@dataclass(frozen=True)
class Fit:
    constants: Constants
    notes: tuple[str, ...] = ()  # why these constants are an extrapolation; none if they are not


@cache
def fitted_table() -> Table:
    table: Table = json.loads(files(__package__).joinpath("fitted.json").read_text("utf-8"))["constants"]
    return table


@lru_cache(maxsize=1024)
def fit_for(model: str, chip: Chip, kernels: tuple[str, ...]) -> Fit:
    """The constants of the first of `kernels` on `chip`, or else those of the nearest stand-in."""
    return borrow(fitted_table()[model], model, chip, kernels)


def borrow(table: Mapping[str, Mapping[str, Constants]], model: str, chip: Chip, kernels: Sequence[str]) -> Fit:
    def distance(choice: tuple[str, str]) -> float:
        other, kernel = CHIPS[choice[0]], choice[1]
        design = abs(ARCHITECTURES[other.architecture][0] - ARCHITECTURES[chip.architecture][0])
        links = 100 * (model == "collective" and bool(other.nvlink_gbps) != bool(chip.nvlink_gbps))
        size = abs(math.log(other.memory_gbps / like.memory_gbps)) + abs(math.log(other.watts / like.watts))
        return links + design + 0.4 * kernels.index(kernel) + 0.01 * size

    like = CHIPS.get(chip.base, chip)  # so that changing a figure in a file does not change the constants too
    gpu, kernel = min(((gpu, kernel) for gpu in table for kernel in kernels if kernel in table[gpu]), key=distance)
    if chip.base or chip.name not in fitted_table()["gemm"]:
        return Fit(table[gpu][kernel], (f"{chip} has no timings, and borrows constants from {gpu}.",))
    if (gpu, kernel) == (chip.name, kernels[0]):
        return Fit(table[gpu][kernel])
    lender = gpu if kernel == kernels[0] else f"{kernel} on {gpu}"
    return Fit(table[gpu][kernel], (f"{chip} borrows its {model} constants ({kernels[0]}) from {lender}.",))


def labels(chip: Chip, doubts: Iterable[str], remarks: Iterable[str] = ()) -> dict[str, Any]:
    """The fields that say how far to trust an estimate. Any doubt makes it an extrapolation."""
    doubts = [*([f"{chip} is announced: its figures are preliminary."] * chip.announced), *doubts]
    notes = tuple(dict.fromkeys([*doubts, *remarks]))
    return {"gpu": chip.name, "basis": EXTRAPOLATED if doubts else FITTED, "notes": notes}


def check_sizes(least: int = 1, **sizes: int) -> None:
    for name, size in sizes.items():
        check_count(name, size, least, LARGEST)


def overlapped(first: Number, second: Number, overlap: float) -> Number:
    """The time of two jobs that run together: their sum at overlap 1, nearing the longer as it grows."""
    return (first**overlap + second**overlap) ** (1 / overlap)


def largest(times: Mapping[str, Number]) -> str:
    return max(times, key=lambda name: float(times[name]))
