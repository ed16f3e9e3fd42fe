"""The dot product of a matrix unit, one stage of the hardware at a time.

Python floats carry the operands, and their products and group sums, which a float64 holds exactly. Everything that
could round is done in integers and fractions.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from bittrue.formats import elements as el
from bittrue.formats.tables import LogFormat
from bittrue.hardware.arithmetic.datapath import ALIGNED, GROUP, Datapath
from bittrue.reference import amd
from bittrue.reference.numbers import Term, exponent_of, fma, round_float

Observer = Callable[[list[int], float, int, float], None]  # told each step's k, c, c's emin and result


def alignment(terms: list[Term], c: float, c_emin: int, dp: Datapath) -> int:
    """E: the largest exponent of a live term or of a c that is not zero, but at least the floor."""
    exponents = [exponent for _, exponent in terms] + [exponent_of(c, c_emin)] * bool(c)
    return max(exponents + ([] if dp.floor is None else [dp.floor]), default=0)


def aligned_sum(terms: list[Term], c: float, c_emin: int, dp: Datapath) -> float:
    """Align the live terms and c, cut each toward zero, add exactly, and round once."""
    values = [c, *(value for value, _ in terms)]
    if not math.isfinite(special := sum(values)):
        return special  # NaN from a NaN or from opposite infinities; otherwise the infinity
    unit = alignment(terms, c, c_emin, dp) - dp.align_bits
    total = sum(math.trunc(math.ldexp(value, -unit)) for value in values)
    return round_float(total * Fraction(2) ** unit, dp.sum_format, dp.rounding, dp.result_bits) + 0.0  # never -0


def products(a: Sequence[Term], b: Sequence[Term]) -> list[Term]:
    """The exact products. One that is zero has no say in the alignment."""
    return [(x * y, ex + ey) for (x, ex), (y, ey) in zip(a, b, strict=True) if x * y]


def live_terms(a: Sequence[Term], b: Sequence[Term], dp: Datapath) -> list[Term]:
    if dp.kind == "fused":
        return products(a, b)
    # These operands carry their scale's exponent. A group that cancels to zero is still live.
    groups = [products(a[k : k + GROUP], b[k : k + GROUP]) for k in range(0, len(a), GROUP)]
    return [(sum(value for value, _ in group), group[0][1]) for group in groups if group]


def step(a: Sequence[Term], b: Sequence[Term], c: float, c_emin: int, dp: Datapath) -> float:
    if dp.kind in ALIGNED:
        return aligned_sum(live_terms(a, b, dp), c, c_emin, dp)
    if dp.kind in amd.STEPS:
        return amd.STEPS[dp.kind](a, b, c, dp)
    if dp.kind == "integer":
        total = int(c) + sum(int(value) for value, _ in products(a, b))
        return min(max(total, -(2**31)), 2**31 - 1) if dp.saturate else (total + 2**31) % 2**32 - 2**31
    for (x, _), (y, _) in zip(a, b, strict=True):
        c = fma(x, y, c, dp.sum_format)
    return c


def binned_sum(a: Sequence[Term], b: Sequence[Term], c: float, gamma: int, dp: Datapath) -> float:
    """Logarithmic operands, each a sign and a whole exponent. Products go exactly into one bin for each remainder."""
    bins = [Fraction(0)] * gamma
    for sign, exponent in products(a, b):
        bins[exponent % gamma] += int(sign) * Fraction(2) ** (exponent // gamma)
    for remainder, total in enumerate(bins):
        c = fma(float(total), 2 ** (remainder / gamma), c, el.FP64)
    return fma(c, 1.0, -0.0, dp.sum_format)


def chain(
    a: Sequence[Term], b: Sequence[Term], c: float, c_emin: int, dp: Datapath, observe: Observer | None = None
) -> float:
    """Run the instructions, lowest k first. `c_emin` belongs to the type that the first c is stored in."""
    if isinstance(fmt := dp.inputs[0], LogFormat):
        return binned_sum(a, b, c, int(fmt.gamma), dp)
    emin = 0 if dp.kind == "integer" else dp.sum_format.emin
    turns = [[k for k in range(dp.k) if k // 2 % dp.interleave == turn] for turn in range(dp.interleave)]
    for start in range(0, len(a), dp.k):
        d = 0.0 if dp.c_last else c
        for turn in turns:
            ks = [start + k for k in turn]
            result = step([a[k] for k in ks], [b[k] for k in ks], d, c_emin, dp)
            if observe:
                observe(ks, d, c_emin, result)
            d, c_emin = result, emin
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
