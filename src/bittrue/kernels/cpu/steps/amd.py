"""The steps of AMD's matrix cores. Each has a general form that is right for every input, and a quick one."""

import math
from collections.abc import Callable
from functools import partial, reduce

from bittrue.formats.elements import FP32, FloatFormat
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.kernels.cpu.numbers import exponent, power_of_two
from bittrue.kernels.cpu.panels import WIDTH
from bittrue.kernels.cpu.steps.aligning import Tops
from bittrue.kernels.cpu.steps.aligning import layouts as layouts
from bittrue.kernels.cpu.steps.fused import HIGHEST, lowest_exponent
from bittrue.kernels.cpu.tile import Tile
from bittrue.kernels.llvm.values import BOOL, F32, F64, I32, I64, Value

_Pairs = list[tuple[Value, Value]]
_NONE = -600  # the exponent of a sum with no live product


def chain(tile: Tile, start: Value, stop: Value, c_emin: Value, has_c: Value) -> None:
    code, dp, (general, quick) = tile.code, tile.dp, _STEPS[tile.dp.kind]
    with code.loop(start, stop, dp.terms) as k:
        least, greatest = tile.exponent_range(k)
        done = code.variable(code.constant(0, BOOL))
        with code.when((least >= lowest_exponent(dp)) & (greatest <= HIGHEST)):
            done.value = quick(tile, k)
        with code.when(~done.value), tile.blocks(1, lanes := code.target.lanes // 2) as (row, column):
            pairs = [(x.to(F64), y.to(F64)) for x, y in _pairs(tile, k, row, column, lanes)]
            tile.at(row, column)[0] = general(pairs, tile.at(row, column).load(0, lanes), dp)


def _pairs(tile: Tile, k: Value, row: Value, column: Value, lanes: int) -> _Pairs:
    a, b = tile.a.plane("values") + (k * WIDTH + row), tile.b.plane("values") + (k * WIDTH + column)
    return [(a[term * WIDTH], b.load(term * WIDTH, lanes)) for term in range(tile.dp.terms)]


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


def _exact_quickly(tile: Tile, k: Value) -> Value:
    """The sum nearly always fits a float64."""
    code, lanes = tile.code, tile.code.target.lanes
    if not code.target.x86:
        return code.constant(0, BOOL)
    sums = code.array(F64, WIDTH * WIDTH)
    with code.exactness() as exact, tile.blocks(1, lanes) as (row, column):
        total = tile.at(row, column).load(0, lanes).to(F64)
        for x, y in _pairs(tile, k, row, column, lanes):
            total = y.to(F64).call("fmuladd", x.to(F64), total)
        sums[row * WIDTH + column] = total
    with code.when(exact.value), tile.blocks(1, lanes) as (row, column):
        tile.at(row, column)[0] = (sums.load(row * WIDTH + column, lanes) + 0.0).to(F32)
    return exact.value


def _flushed(x: Value) -> Value:
    return x.where(abs(x) < 2.0**FP32.emin, x * 0.0)


def _pairwise(pairs: _Pairs, c: Value, dp: Datapath, in_tree: Callable[[Value], Value] = _flushed) -> Value:
    """The operands were flushed as they were packed."""
    sums, c = [in_tree((x * y).to(F32)) for x, y in pairs], c.where(abs(c) < 2.0**FP32.emin, 0)
    while len(sums) > dp.terms // dp.tree:
        sums = [in_tree(x + y) for x, y in zip(sums[::2], sums[1::2], strict=True)]
    return reduce(lambda total, part: _flushed(total + part), sums, c)


def _pairwise_quickly(tile: Tile, k: Value) -> Value:
    """No sum of products can be subnormal."""
    with tile.blocks(1, lanes := tile.code.target.lanes) as (row, column):
        acc = tile.at(row, column)
        acc[0] = _pairwise(_pairs(tile, k, row, column, lanes), acc.load(0, lanes), tile.dp, lambda x: x)
    return tile.code.constant(1, BOOL)


def _staged(pairs: _Pairs, c: Value, dp: Datapath, *, ways: int) -> Value:
    (of_a, of_b), c = _emins(dp), c.to(F64)
    products = [x * y for x, y in pairs]
    special = reduce(Value.__add__, (p.where(abs(p) >= 2.0**128, p * math.inf) for p in products), c)
    exponents = [(exponent(x).max(of_a) + exponent(y).max(of_b)).where((x * y).eq(0), _NONE) for x, y in pairs]
    sums, tops = [], []
    for way in range(min(ways, len(pairs))):
        tops.append(reduce(Value.max, exponents[way::ways]))
        sums.append(reduce(Value.__add__, (_rounded(p, tops[-1] - 24, "trunc") for p in products[way::ways])))
    of_products = reduce(Value.max, tops)
    total = reduce(Value.__add__, (_rounded(part, of_products - 24) for part in sums))
    return _with_c(total, of_products, c, ways).where(~(abs(special) < math.inf), special).to(F32)


def _staged_quickly(tile: Tile, k: Value, *, ways: int) -> Value:
    """The products are aligned and added as on the fused step's quick path."""
    code, dp, lanes = tile.code, tile.dp, tile.code.target.lanes
    if dp.terms % ways:
        return code.constant(0, BOOL)
    floor, found = lowest_exponent(dp) - 1, [Tops(tile) for _ in range(ways)]
    for way, tops in enumerate(found):
        tops.find(k + way, floor, ways)
    with tile.blocks(1, lanes) as (row, column):
        products = [x * y for x, y in _pairs(tile, k, row, column, lanes)]
        powers = [tops.powers(row, column, 1, lanes)[0] for tops in found]
        top, total = reduce(Value.max, powers), code.constant(0, I32, lanes)
        for way, power in enumerate(powers):
            part = reduce(
                Value.__add__, ((p * ((254 + 24 << 23) - power).view(F32)).to(I32) for p in products[way::ways])
            )
            total += part >> (top - power >> 23).min(31) if ways > 1 else part
        of_products, c = (top >> 23) - 127, tile.at(row, column).load(0, lanes).to(F64)
        wide = total.to(F64) * power_of_two(of_products - 24, F64)
        d = _with_c(wide, of_products.where(of_products.eq(floor), _NONE).to(I64), c, ways)
        tile.at(row, column)[0] = d.where(~(abs(c) < math.inf), c).to(F32)
    return code.constant(1, BOOL)


def _with_c(total: Value, of_products: Value, c: Value, ways: int) -> Value:
    top = of_products.max(of_c := exponent(c).max(FP32.emin))
    total = _rounded(total, top - 32) + _rounded(c.where(of_c < top - 25, 0) if ways > 1 else c, top - 24) + 0.0
    return _rounded(total, exponent(total).max(FP32.emin) - 31)


def _rounded(x: Value, unit: Value, how: str = "floor") -> Value:
    """To a multiple of 2^unit."""
    return (x * power_of_two(-unit, F64)).call(how) * power_of_two(unit, F64)


# The quick form says whether it has done the step.
_STEPS: dict[str, tuple[Callable[..., Value], Callable[[Tile, Value], Value]]] = {
    "exact": (_exact, _exact_quickly),
    "pairwise": (_pairwise, _pairwise_quickly),
    "staged": (partial(_staged, ways=1), partial(_staged_quickly, ways=1)),
    "staged_split": (partial(_staged, ways=2), partial(_staged_quickly, ways=2)),
}
