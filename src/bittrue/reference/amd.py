"""One step of each of AMD's matrix cores."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial

from bittrue.formats.elements import FP32, FloatFormat
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.reference.numbers import Term, exponent_of, fma, log2_floor, round_float


def exact(a: Sequence[Term], b: Sequence[Term], c: float, dp: Datapath) -> float:
    """CDNA1: the exact sum, rounded once."""
    values = [c, *(x * y for (x, _), (y, _) in zip(a, b, strict=True))]
    return round_float(sum(map(Fraction, values), Fraction(0)), FP32) if math.isfinite(sum(values)) else sum(values)


def pairwise(a: Sequence[Term], b: Sequence[Term], c: float, dp: Datapath) -> float:
    """CDNA2: float32 operations in a tree, with no subnormal going in or coming out."""

    def entering(x: float, fmt: object) -> float:
        assert isinstance(fmt, FloatFormat)
        return 0.0 if abs(x) < 2.0**fmt.emin else x

    def operation(x: float, y: float, z: float) -> float:
        result = fma(x, y, z, FP32)
        return result * 0.0 if abs(result) < 2.0**FP32.emin else result

    def tree(values: list[float]) -> float:
        half = len(values) // 2
        return operation(tree(values[:half]), 1.0, tree(values[half:])) if half else values[0]

    pairs = ((entering(x, dp.inputs[0]), entering(y, dp.inputs[1])) for (x, _), (y, _) in zip(a, b, strict=True))
    products, c = [operation(x, y, -0.0) for x, y in pairs], entering(c, FP32)
    for k in range(0, dp.terms, dp.tree):
        c = operation(c, 1.0, tree(products[k : k + dp.tree]))
    return c


def staged(a: Sequence[Term], b: Sequence[Term], c: float, dp: Datapath, *, ways: int) -> float:
    """CDNA3: the products are aligned and added on their own (FP8: even and odd k apart), and only then meet c."""
    products = [(x * y, ex + ey) for (x, ex), (y, ey) in zip(a, b, strict=True)]
    special = c + sum(value * math.inf if abs(value) >= 2.0**128 else value for value, _ in products)
    if not math.isfinite(special):
        return special
    sums = []
    for way in range(ways):
        if live := [(Fraction(value), exponent) for value, exponent in products[way::ways] if value]:
            top = max(exponent for _, exponent in live)
            unit = Fraction(2) ** (top - 24)
            sums.append((unit * sum(math.trunc(value / unit) for value, _ in live), top))
    of_products = max((top for _, top in sums), default=-1000)
    total = sum((_down(part, of_products - 24) for part, _ in sums), Fraction(0))
    of_c = exponent_of(c, FP32.emin) if c else FP32.emin
    top = max(of_products, of_c)
    total = _down(total, top - 32) + (0 if ways > 1 and of_c < top - 25 else _down(Fraction(c), top - 24))
    return round_float(_down(total, max(log2_floor(total), FP32.emin) - 31), FP32)


def _down(x: Fraction, exponent: int) -> Fraction:
    unit = Fraction(2) ** exponent
    return math.floor(x / unit) * unit


STEPS: dict[str, Callable[..., float]] = {
    "exact": exact,
    "pairwise": pairwise,
    "staged": partial(staged, ways=1),
    "staged_split": partial(staged, ways=2),
}
