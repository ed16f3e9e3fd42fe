"""The steps of AMD's matrix cores, in float64 lanes."""

import math
from collections.abc import Callable
from functools import partial, reduce

from bittrue.formats.elements import FP32, FloatFormat
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.kernels.cpu.numbers import exponent, power_of_two
from bittrue.kernels.cpu.panels import WIDTH
from bittrue.kernels.cpu.steps.serial import PlainLayout
from bittrue.kernels.cpu.tile import Tile
from bittrue.kernels.llvm.values import F32, F64, I64, Value

_Pairs = list[tuple[Value, Value]]
_NONE = -600  # the exponent of a sum with no live product


def layouts(dp: Datapath) -> list[PlainLayout]:
    return [PlainLayout(fmt, 64) for fmt in dp.inputs]


def chain(tile: Tile, start: Value, stop: Value, c_emin: Value, has_c: Value) -> None:
    code, dp, lanes = tile.code, tile.dp, tile.code.target.lanes // 2
    with code.loop(start, stop, dp.terms) as k, tile.blocks(1, lanes) as (row, column):
        a, b = tile.a.plane("values") + (k * WIDTH + row), tile.b.plane("values") + (k * WIDTH + column)
        pairs = [(a[term * WIDTH], b.load(term * WIDTH, lanes)) for term in range(dp.terms)]
        tile.at(row, column)[0] = _STEPS[dp.kind](pairs, tile.at(row, column).load(0, lanes), dp)


def _emins(dp: Datapath) -> list[int]:
    return [fmt.emin for fmt in dp.inputs if isinstance(fmt, FloatFormat)]


def _two_sum(x: Value, y: Value) -> tuple[Value, Value]:
    """The rounded sum and its error."""
    total = x + y
    share = total - x
    return total, (x - (total - share)) + (y - share)


def _exact(pairs: _Pairs, c: Value, dp: Datapath) -> Value:
    """Keep the sum as floats that do not overlap (Shewchuk's expansion), then round it to odd on the way to float32."""
    parts, plain = [c.to(F64)], c.to(F64)
    for x, y in pairs:
        carry = x * y
        plain += carry
        for i, part in enumerate(parts):
            carry, parts[i] = _two_sum(carry, part)
        parts.append(carry)
    total, error = parts[-1], plain.like(0)
    for part in reversed(parts[:-1]):  # The first error decides: all that follows is smaller than its last bit.
        added, lost = _two_sum(total, part)
        total, error = total.where(error.eq(0), added), error.where(error.eq(0), lost)
    inward = (error.bits ^ total.bits) < 0
    odd = (total.bits - inward.to(I64) | 1).view(F64)
    return (total + 0.0).where(error.ne(0), odd).where(~(abs(plain) < math.inf), plain).to(F32)


def _pairwise(pairs: _Pairs, c: Value, dp: Datapath) -> Value:
    def entering(x: Value, emin: int) -> Value:
        return x.where(abs(x) < 2.0**emin, 0)

    def flushed(x: Value) -> Value:
        return x.where(abs(x) < 2.0**FP32.emin, x * 0.0)

    of_a, of_b = _emins(dp)
    sums, c = [flushed((entering(x, of_a) * entering(y, of_b)).to(F32)) for x, y in pairs], entering(c, FP32.emin)
    while len(sums) > dp.terms // dp.tree:
        sums = [flushed(x + y) for x, y in zip(sums[::2], sums[1::2], strict=True)]
    return reduce(lambda total, part: flushed(total + part), sums, c)


def _staged(pairs: _Pairs, c: Value, dp: Datapath, *, ways: int) -> Value:
    (of_a, of_b), c = _emins(dp), c.to(F64)
    products = [x * y for x, y in pairs]
    special = reduce(Value.__add__, (p.where(abs(p) >= 2.0**128, p * math.inf) for p in products), c)
    exponents = [(exponent(x).max(of_a) + exponent(y).max(of_b)).where((x * y).eq(0), _NONE) for x, y in pairs]
    sums, tops = [], []
    for way in range(min(ways, len(pairs))):
        tops.append(reduce(Value.max, exponents[way::ways]))
        sums.append(reduce(Value.__add__, (_rounded(p, tops[-1] - 24, "trunc") for p in products[way::ways])))
    of_products, of_c = reduce(Value.max, tops), exponent(c).max(FP32.emin)
    total, top = reduce(Value.__add__, (_rounded(part, of_products - 24) for part in sums)), of_products.max(of_c)
    total = _rounded(total, top - 32) + _rounded(c.where(of_c < top - 25, 0) if ways > 1 else c, top - 24) + 0.0
    total = _rounded(total, exponent(total).max(FP32.emin) - 31)
    return total.where(~(abs(special) < math.inf), special).to(F32)


def _rounded(x: Value, unit: Value, how: str = "floor") -> Value:
    """To a multiple of 2^unit."""
    return (x * power_of_two(-unit, F64)).call(how) * power_of_two(unit, F64)


_STEPS: dict[str, Callable[..., Value]] = {
    "exact": _exact,
    "pairwise": _pairwise,
    "staged": partial(_staged, ways=1),
    "staged_split": partial(_staged, ways=2),
}
