"""The dot product of a matrix unit, one stage of the hardware at a time.

Python floats carry the operands, and their products and group sums, which a float64 holds exactly. Everything that
could round is done in integers and fractions.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

from bittrue.formats import elements as el
from bittrue.hardware.datapath import GROUP, Datapath
from bittrue.reference.numbers import exponent_of, fma, round_float

# A value and the exponent that it aligns by. An operand's value includes its block scale.
Term = tuple[float, int]


def aligned_sum(terms: list[Term], c: float, c_emin: int, dp: Datapath) -> float:
    """Align the live terms and c to the largest exponent, cut each toward zero, add exactly, and round once."""
    if c:
        terms = [*terms, (c, exponent_of(c, c_emin))]
    if not math.isfinite(special := sum(value for value, _ in terms)):
        return special  # NaN from a NaN or from opposite infinities; otherwise the infinity
    top = max((exponent for _, exponent in terms), default=0)
    unit = (top if dp.floor is None else max(top, dp.floor)) - dp.align_bits
    total = sum(math.trunc(math.ldexp(value, -unit)) for value, _ in terms)
    return round_float(total * Fraction(2) ** unit, dp.sum_format, dp.rounding, dp.result_bits) + 0.0  # never -0


def products(a: Sequence[Term], b: Sequence[Term]) -> list[Term]:
    """The exact products. One that is zero has no say in the alignment."""
    return [(x * y, ex + ey) for (x, ex), (y, ey) in zip(a, b, strict=True) if x * y]


def step(a: Sequence[Term], b: Sequence[Term], c: float, c_emin: int, dp: Datapath) -> float:
    if dp.kind == "fused":
        return aligned_sum(products(a, b), c, c_emin, dp)
    if dp.kind == "grouped":  # Operands carry their scale's exponent. A group that cancels to zero is still live.
        groups = [products(a[k : k + GROUP], b[k : k + GROUP]) for k in range(0, len(a), GROUP)]
        return aligned_sum(
            [(sum(value for value, _ in group), group[0][1]) for group in groups if group], c, c_emin, dp
        )
    if dp.kind == "integer":
        total = int(c) + sum(int(value) for value, _ in products(a, b))
        return min(max(total, -(2**31)), 2**31 - 1) if dp.saturate else (total + 2**31) % 2**32 - 2**31
    for (x, _), (y, _) in zip(a, b, strict=True):
        c = fma(x, y, c, dp.sum_format)
    return c


def chain(a: Sequence[Term], b: Sequence[Term], c: float, c_emin: int, dp: Datapath) -> float:
    """Run the instructions, lowest k first. `c_emin` belongs to the type that the first c is stored in."""
    emin = 0 if dp.kind == "integer" else dp.sum_format.emin
    turns = [[k for k in range(dp.k) if k // 2 % dp.interleave == turn] for turn in range(dp.interleave)]
    for start in range(0, len(a), dp.k):
        d = 0.0 if dp.c_last else c
        for turn in turns:
            d = step([a[start + k] for k in turn], [b[start + k] for k in turn], d, c_emin, dp)
            c_emin = emin
        c = fma(d, 1.0, c, dp.sum_format) if dp.c_last else d
    return c


def promoted(
    a: Sequence[Term], b: Sequence[Term], c: float, dp: Datapath, every: int, scales: Sequence[tuple[float, float]]
) -> float:
    """Start a new chain every `every` k, and add each, times its two scales, into a float32 total."""
    for start, (scale_a, scale_b) in zip(range(0, len(a), every), scales, strict=True):
        part = chain(a[start : start + every], b[start : start + every], 0.0, 0, dp)
        c = fma(fma(scale_a, scale_b, -0.0, el.FP32), fma(part, 1.0, -0.0, el.FP32), c, el.FP32)
    return c
