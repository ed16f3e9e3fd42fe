"""The results of `explain`: for a number, a dot product and a tensor."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from bittrue.base.results import Record, Result

Plain = Mapping[str, Any]  # as analysis/ gives it


@dataclass(frozen=True, kw_only=True)
class NumberRow(Record):
    """A format that has no NaN leaves all but the note empty for one."""

    format: str
    code: int | None
    bits: str = ""  # sign, exponent and mantissa, with spaces between
    value: float | None = None
    below: float | None = None  # the format's next values, if it has any
    above: float | None = None
    error: float | None = None
    relative_error: float | None = None
    note: str


@dataclass(frozen=True)
class NumberExplanation(Result):
    kind: Literal["number"] = field(default="number", init=False)
    value: float
    rows: tuple[NumberRow, ...]

    @classmethod
    def of(cls, found: Plain) -> Self:
        return cls(found["value"], tuple(NumberRow(**row) for row in found["rows"]))


@dataclass(frozen=True, kw_only=True)
class Term(Record):
    k: str  # a place along K, a range of them that is summed first, or "c"
    a: float | None = None
    b: float | None = None
    value: float
    exponent: int | None
    shift: int | None = None  # these three only where the step aligns its terms
    kept: float | None = None
    bits_cut: str = ""


@dataclass(frozen=True)
class Step(Record):
    exponent: int | None  # which the terms are aligned to
    terms: tuple[Term, ...]
    sum: float


@dataclass(frozen=True)
class Trace(Record):
    gpu: str
    format: str
    kind: str
    terms: int
    align_bits: int | None
    scaled_after: bool  # the steps work on the codes' values, and float32 scales and c come after them
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class DotRow(Record):
    gpu: str
    format: str
    result: float
    code: int
    error: float
    relative_error: float | None
    energy_pj: float  # an estimate, at 45 nm
    evidence: str


@dataclass(frozen=True)
class DotExplanation(Result):
    kind: Literal["dot"] = field(default="dot", init=False)
    exact: float
    trace: Trace  # of the first row
    rows: tuple[DotRow, ...]
    missing: Mapping[str, tuple[str, ...]]  # for each format, the GPUs that lack it

    @classmethod
    def of(cls, found: Plain) -> Self:
        steps = tuple(
            Step(step["exponent"], tuple(Term(**term) for term in step["terms"]), step["sum"])
            for step in found["trace"]["steps"]
        )
        rows = tuple(DotRow(**row) for row in found["rows"])
        missing = {name: tuple(gpus) for name, gpus in found["missing"].items()}
        return cls(found["exact"], Trace(**found["trace"] | {"steps": steps}), rows, missing)


@dataclass(frozen=True)
class Histogram(Record):
    """Of the values after scaling, in equal bins from -reach to reach. The end bins take all that lies beyond."""

    reach: float
    grid: tuple[float, ...]  # the format's values, if it has 8 bits or fewer
    clip: tuple[float, float]
    counts: tuple[int, ...]


@dataclass(frozen=True)
class TensorRow(Record):
    scheme: str
    bits: float  # for each element, scales included
    sqnr_db: float
    clipped: float  # shares of the elements
    flushed: float
    entropy_bits: float
    histogram: Histogram


@dataclass(frozen=True)
class TensorExplanation(Result):
    kind: Literal["tensor"] = field(default="tensor", init=False)
    tensors: tuple[str, ...]
    elements: int
    rows: tuple[TensorRow, ...]

    @classmethod
    def of(cls, found: Plain) -> Self:
        def histogram(plain: Plain) -> Histogram:
            return Histogram(plain["reach"], tuple(plain["grid"]), tuple(plain["clip"]), tuple(plain["counts"]))

        rows = (TensorRow(**row | {"histogram": histogram(row["histogram"])}) for row in found["rows"])
        return cls(tuple(found["tensors"]), found["elements"], tuple(rows))


Explanation = NumberExplanation | DotExplanation | TensorExplanation
