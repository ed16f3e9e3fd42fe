"""The fused step: align every product to the largest exponent, cut it, add exactly, and round once.

Each step of each tile takes one of two paths. The general one works in float64, and is right for every input. The
quick one works in float32 and int32, at two multiplies, a convert and an add for a vector of terms. It runs whenever
the exponents that were noted at packing prove it exact.
"""

import math
import operator
from collections.abc import Iterator
from functools import reduce

from bittrue.formats.elements import FP32
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.kernels.cpu import numbers
from bittrue.kernels.cpu.panels import WIDTH
from bittrue.kernels.cpu.steps.aligning import Tops, floors_terms, position
from bittrue.kernels.cpu.steps.aligning import layouts as layouts
from bittrue.kernels.cpu.steps.floored import Floored
from bittrue.kernels.cpu.storage import RUN
from bittrue.kernels.cpu.tile import DEAD, Tile, convert, cut, top_exponent
from bittrue.kernels.llvm.code import Code, Memory
from bittrue.kernels.llvm.values import BOOL, F32, F64, I32, Value, joined, typed

HIGHEST = 90  # Below 2^90, the quick path's sums stop growing before float32 overflows.
_TOWARD_ZERO = 11  # as AVX-512 names it in an instruction


def has_quick_path(dp: Datapath) -> bool:
    """Products must be exact in float32, a few cut terms, each below 2^(F+2), must add up in an int32, and a step must
    hold whole sparse groups."""
    whole_groups = dp.terms % (layouts(dp)[0].group // 2 or 1) == 0
    return _product_bits(dp) <= 24 and dp.align_bits <= 27 and (dp.floor or 0) <= HIGHEST and whole_groups


def lowest_exponent(dp: Datapath) -> int:
    """From here up, 2^(F - E), 2^(E - F) and every bit of a product are normal float32 numbers."""
    return max(dp.align_bits + 1, _product_bits(dp)) - 126


def _product_bits(dp: Datapath) -> int:
    return sum(layout.fmt.mantissa_bits + 1 for layout in layouts(dp))


def chain(tile: Tile, start: Value, stop: Value, c_emin: Value, has_c: Value) -> None:
    code, dp = tile.code, tile.dp
    steps = _Steps(tile, code.array(F32, WIDTH * WIDTH) if dp.c_last else tile.acc)
    steps.c_emin.value, steps.wild.value = c_emin, has_c & c_emin.ne(dp.sum_format.emin)
    with code.when(has_c), code.loop(0, tile.rows) as row:
        steps.note(tile.acc.load(row * WIDTH, WIDTH))
    with code.loop(start, stop, dp.k) as k:
        if dp.c_last:
            with code.loop(0, WIDTH * WIDTH, RUN) as i:
                steps.acc[i] = code.constant(0, F32, RUN)
            steps.wild.value = code.constant(0, BOOL)
        with code.loop(0, dp.interleave) as turn:
            steps.run(k, turn * 2)
        if dp.c_last:
            with code.loop(0, tile.rows * WIDTH, RUN) as i:
                total = steps.acc.load(i, RUN).to(F64) + tile.acc.load(i, RUN).to(F64)
                tile.acc[i] = numbers.round_float(total, dp.sum_format).to(F32)


class _Steps:
    def __init__(self, tile: Tile, acc: Memory) -> None:
        self.tile, self.code, self.dp, self.acc = tile, tile.code, tile.dp, acc
        self.wild = self.code.variable(self.code.constant(0, BOOL))  # some c may be beyond the quick path's range
        self.c_emin = self.code.variable(self.code.constant(0, I32))
        self.lowest = lowest_exponent(self.dp)

    def run(self, k: Value, offset: Value) -> None:
        if not has_quick_path(self.dp):
            self.general(k + offset)
            return
        least, greatest = self.tile.exponent_range(k)
        exact = (least >= self.lowest) & (greatest <= HIGHEST) & ~self.wild.value
        with self.code.either(exact) as (quick, general):
            with quick:
                self.quick(k + offset)
            with general:
                self.general(k + offset)

    def note(self, c: Value) -> None:
        tame = c.eq(0) | (abs(c) >= 2.0**self.lowest) & (abs(c) < 2.0**HIGHEST)
        self.wild.value |= (~tame).any()

    def general(self, k: Value) -> None:
        code, dp, tile, lanes = self.code, self.dp, self.tile, self.code.target.lanes
        left, right = layouts(dp)
        self.wild.value = code.constant(0, BOOL)
        with tile.blocks(1, lanes) as (row, column):

            def product(term: Value) -> tuple[Value, Value]:
                at = (k + position(dp, term)) * WIDTH
                a, b = left.element(tile.a, at + row, 0), right.element(tile.b, tile.partner(at, row) + column, lanes)
                return a[0] * b[0], a[1] + b[1]

            largest = code.variable(code.constant(DEAD, I32, lanes))
            with code.loop(0, dp.terms) as term:
                largest.value = largest.value.max(product(term)[1])
            acc = self.acc + (row * WIDTH + column)
            c = acc.load(0, lanes)
            top = top_exponent(largest.value, c, self.c_emin.value, dp)
            scale = numbers.power_of_two(dp.align_bits - top, F64)
            total = code.variable(cut(c, scale))
            with code.loop(0, dp.terms) as term:
                total.value += cut(product(term)[0], scale)
            acc[0] = d = convert(total.value * numbers.power_of_two(top - dp.align_bits, F64), dp)
            self.note(d)
        self.c_emin.value = code.constant(dp.sum_format.emin, I32)

    def quick(self, k: Value) -> None:
        dp, target, tops = self.dp, self.code.target, Tops(self.tile)
        height, lanes = self.tile.height(target.registers // 8), 2 * target.lanes
        # Raising the floor to `lowest` changes nothing: only c can lie below it, and then has no bit to lose.
        floor = self.lowest if dp.floor is None else max(dp.floor, self.lowest)
        tops.find(k, floor)

        def powers(row: Value, column: Value) -> Iterator[Value]:
            """The bits of 2^E, for each row of a block."""
            self.tile.prefetch(k, row, height, ("values", "gaps", "ranges", *["signs"] * floors_terms(dp)))
            for i, products in enumerate(tops.powers(row, column, height, lanes)):
                c = (self.acc + (row * WIDTH + column)).load(i * WIDTH, lanes)
                top = products.max(c.bits & 0x7F800000)
                yield top.where(c.ne(0), top.max(dp.sum_format.emin + 127 << 23)) if dp.sum_format.emin > floor else top

        if floors_terms(dp) and (target.arm or (target.x86 and target.lanes > 4)):
            step = Floored(self.tile, k)
            with self.code.toward_zero(), self.tile.blocks(height, lanes) as (row, column):
                step.block(self.acc + (row * WIDTH + column), row, column, list(powers(row, column)))
            return
        with self.tile.blocks(height, lanes) as (row, column):
            acc = self.acc + (row * WIDTH + column)
            scales = [((254 + dp.align_bits << 23) - top).view(F32) for top in powers(row, column)]
            run = 1 << 29 - dp.align_bits  # terms that one int32 can hold
            parts = [self.sums(k, at, min(at + run, dp.terms), row, column, scales) for at in range(0, dp.terms, run)]
            self.store(acc, parts, scales)

    def sums(self, k: Value, first: int, stop: int, row: Value, column: Value, scales: list[Value]) -> list[Value]:
        code, tile, lanes = self.code, self.tile, scales[0].lanes
        sums = [code.variable(code.constant(0, I32, lanes)) for _ in scales]
        unroll = math.gcd(stop - first, 8 // len(scales))
        with code.loop(first, stop, unroll) as term:
            for later in range(unroll):
                at = (k + position(self.dp, term, later)) * WIDTH
                a, b = tile.a.plane("values") + (at + row), tile.b.plane("values") + column
                for i, (total, scale) in enumerate(zip(sums, scales, strict=True)):
                    total.value += (a[i] * b.load(tile.partner(at, row, i), lanes) * scale).to(I32)
        return [total.value for total in sums]

    def store(self, acc: Memory, parts: list[list[Value]], scales: list[Value]) -> None:
        """Add up each row's parts and its c, which may need more than 32 bits, and round."""
        dp, lanes = self.dp, scales[0].lanes

        def finish(wide: bool) -> None:
            for i, scale in enumerate(scales):
                sums = [*(part[i] for part in parts), (acc.load(i * WIDTH, lanes) * scale).to(I32)]
                unit = ((254 << 23) - scale.bits).view(F32)
                if wide:
                    d = convert(reduce(operator.add, (part.to(F64) for part in sums)) * unit.to(F64), dp)
                    self.wild.value |= abs(d).eq(math.inf).any()
                else:
                    d = _toward_zero(self.code, reduce(operator.add, sums), dp) * unit
                acc[i * WIDTH] = d

        if dp.rounding != "toward_zero" or dp.accumulate != FP32:
            finish(wide=True)
        elif 4 * dp.terms + 2 << dp.align_bits <= 1 << 31:
            finish(wide=False)
        else:  # Products seldom agree in sign and size for long enough to fill an int32.
            limit = 1 << 30 - (len(parts) - 1).bit_length()
            outside = reduce(operator.or_, (part + limit for row in parts for part in row)) & -2 * limit
            with self.code.either(outside.ne(0).any()) as (large, small):
                with small:
                    finish(wide=False)
                with large:
                    finish(wide=True)


def _toward_zero(code: Code, total: Value, dp: Datapath) -> Value:
    """An int32 as a float32, cut to the result's width."""
    if 4 * dp.terms + 2 << dp.align_bits <= 1 << 24:
        rounded = total.to(F32).bits
    elif code.target.lanes == 16:
        name, mode = "llvm.x86.avx512.sitofp.round.v16f32.v16i32", code.constant(_TOWARD_ZERO, I32)
        halves = (total.shuffle(range(at, at + 16)) for at in (0, 16))
        rounded = joined([total.intrinsic(name, typed(F32, 16), [half, mode]) for half in halves]).bits
    else:  # With the first bit that will not fit cleared, the nearest float is the one below.
        size = abs(total)
        rounded = (size & ~size.lshr(24)).to(F32).bits | total & -1 << 31
    return (rounded if dp.result_bits is None else rounded & -1 << 23 - dp.result_bits).view(F32)
