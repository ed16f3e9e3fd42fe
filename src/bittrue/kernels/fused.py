"""The fused step: align every product to the largest exponent, cut it, add exactly, and round once.

Each step of each tile takes one of two paths. The general one works in float64, and is right for every input. The
quick one works in float32 and int32, at two multiplies, a convert and an add for a vector of terms. It runs whenever
the exponents that were noted at packing prove it exact.
"""

import math
from dataclasses import dataclass

from bittrue.formats.elements import FP32, FloatFormat
from bittrue.hardware.datapath import Datapath
from bittrue.kernels import numbers
from bittrue.kernels.code import Code, Memory
from bittrue.kernels.panels import WIDTH, Panel, Patch
from bittrue.kernels.storage import RUN
from bittrue.kernels.tile import DEAD, RANGES, WILD, Tile, convert, cut, note_range, top_exponent
from bittrue.kernels.values import BOOL, F32, F64, I16, I32, Type, Value

_HELD = 100  # A panel's floats have their exponent clamped to plus or minus this; the true one lies beside them.
_HIGHEST = 90  # Below 2^90, the quick path's sums stop growing before float32 overflows.
_UNROLL = 4


@dataclass(frozen=True)
class FusedLayout:
    """Values as float32, exponents as int16, and each patch's least and greatest exponent.

    A's exponents are spread over the lanes a word at a time. So they are "paired", two k to a word on both sides; or,
    where the k of a step do not come in pairs, A's are "doubled" to fill a word and B's are "plain".
    """

    fmt: FloatFormat
    emin: int  # of the format that the datapath holds the operand in
    exponents: str

    @property
    def planes(self) -> dict[str, tuple[Type, int]]:
        exponents = {"paired": (I32, 2 * WIDTH), "doubled": (I32, 4 * WIDTH), "plain": (I16, 2 * WIDTH)}[self.exponents]
        return {"values": (F32, 4 * WIDTH), "exponents": exponents, "ranges": RANGES}

    def pack(self, code: Code, panel: Panel, patch: Patch) -> None:
        least, greatest = code.variable(code.constant(-DEAD, I32, RUN)), code.variable(code.constant(DEAD, I32, RUN))

        def element(k: Value) -> Value:
            significand, e = numbers.split(patch.at(k), self.fmt)
            if self.emin != self.fmt.emin:
                wide = (e + numbers.exponent(significand).min(0)).max(self.emin)
                significand, e = significand * numbers.power_of_two(e - wide, F32), wide
            if patch.scale:
                significand, e = significand * patch.scale[0], e + patch.scale[1]
            held, zero = e.max(-_HELD).min(_HELD), significand.eq(0)
            panel.plane("values")[(patch.k + k) * WIDTH + patch.row] = significand * numbers.power_of_two(held, F32)
            wild = held.ne(e) | ~(abs(significand) < math.inf)
            least.value = least.value.min(e.where(zero, -DEAD))
            greatest.value = greatest.value.max(e.where(wild, WILD).where(zero, DEAD))
            return e.where(zero, DEAD)

        share = 2 if self.exponents == "paired" else 1
        with code.loop(0, RUN, share) as k:
            e = element(k)
            stored = e.to(I16) if self.exponents == "plain" else e & 0xFFFF | (element(k + 1) if share > 1 else e) << 16
            panel.plane("exponents")[(patch.k + k) // share * WIDTH + patch.row] = stored
        note_range(panel, patch, least.value, greatest.value)


def layouts(dp: Datapath) -> list[FusedLayout]:
    formats = [fmt for fmt in dp.inputs if isinstance(fmt, FloatFormat)]
    ways = ("paired", "paired") if _paired(dp) else ("doubled", "plain")
    return [FusedLayout(fmt, (dp.widen or fmt).emin, way) for fmt, way in zip(formats, ways, strict=True)]


def _paired(dp: Datapath) -> bool:
    return dp.terms % 2 == 0 and not dp.sparsity


def has_quick_path(dp: Datapath) -> bool:
    """Products must be exact in float32, and a few cut terms, each below 2^(F+2), must add up in an int32."""
    return _product_bits(dp) <= 24 and dp.align_bits <= 27 and (dp.floor or 0) <= _HIGHEST


def _product_bits(dp: Datapath) -> int:
    return sum(layout.fmt.mantissa_bits + 1 for layout in layouts(dp))


def chain(tile: Tile, start: Value, stop: Value, c_emin: Value, has_c: Value) -> None:
    code, dp = tile.code, tile.dp
    steps = _Steps(tile, code.array(F32, WIDTH * WIDTH) if dp.c_last else tile.acc)
    steps.c_emin.value, steps.wild.value = c_emin, has_c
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
        self.paired = _paired(self.dp)
        self.wild = self.code.variable(self.code.constant(0, BOOL))  # some c may be beyond the quick path's range
        self.c_emin = self.code.variable(self.code.constant(0, I32))
        # From this exponent up, 2^(F - E), 2^(E - F) and every bit of a product are normal float32 numbers.
        self.lowest = max(self.dp.align_bits + 1, _product_bits(self.dp)) - 126

    def run(self, k: Value, offset: Value) -> None:
        if not has_quick_path(self.dp):
            self.general(k + offset)
            return
        least, greatest = self.tile.exponent_range(k)
        exact = (least >= self.lowest) & (greatest <= _HIGHEST) & ~self.wild.value
        with self.code.either(exact) as (quick, general):
            with quick:
                self.quick(k + offset)
            with general:
                self.general(k + offset)

    def position(self, k: Value, term: Value, later: int = 0) -> Value:
        """The k of a step's term number `term + later`. Interleaved steps take every so many pairs."""
        skip = self.dp.interleave - 1
        return k + term + (term & -2) * skip + (later + (later & -2) * skip)

    def exponents(self, k: Value, row: Value, column: Value, height: int, lanes: int) -> list[Value]:
        """For each of `height` rows, the largest exponent of a product."""
        code, share = self.code, 1 + self.paired
        tops = [code.variable(code.constant(2 * DEAD, I16, lanes * share)) for _ in range(height)]
        unroll = math.gcd(self.dp.terms, _UNROLL * share)
        with code.loop(0, self.dp.terms, unroll) as term:
            first = self.position(k, term) // share * WIDTH
            a, b = self.tile.a.plane("exponents") + (first + row), self.tile.b.plane("exponents") + column
            for word in range(unroll // share):
                at = word * self.dp.interleave * WIDTH
                for i, top in enumerate(tops):
                    of_b = b.load(self.tile.partner(first + at, row, i), lanes).view(I16)
                    top.value = top.value.max(a[at + i].spread(lanes * share // 2).view(I16) + of_b)
        if not self.paired:
            return [top.value.to(I32) for top in tops]
        return [top.value.max((top.value.view(I32) << 16).view(I16)).view(I32) >> 16 for top in tops]

    def general(self, k: Value) -> None:
        code, dp, lanes = self.code, self.dp, self.code.target.lanes
        self.wild.value = code.constant(0, BOOL)
        with self.tile.blocks(1, lanes) as (row, column):
            acc = self.acc + (row * WIDTH + column)
            c = acc.load(0, lanes)
            top = top_exponent(self.exponents(k, row, column, 1, lanes)[0], c, self.c_emin.value, dp)
            scale = numbers.power_of_two(dp.align_bits - top, F64)
            total = code.variable(cut(c, scale))
            with code.loop(0, dp.terms) as term:
                at = self.position(k, term)
                partner = self.tile.partner(at * WIDTH, row) // WIDTH
                product = self.exact(self.tile.a, at, row, 0) * self.exact(self.tile.b, partner, column, lanes)
                total.value += cut(product, scale)
            acc[0] = d = convert(total.value * numbers.power_of_two(top - dp.align_bits, F64), dp)
            tame = d.eq(0) | (abs(d) >= 2.0**self.lowest) & (abs(d) < 2.0**_HIGHEST)
            self.wild.value |= (~tame).any()
        self.c_emin.value = code.constant(dp.sum_format.emin, I32)

    def exact(self, panel: Panel, k: Value, row: Value, lanes: int) -> Value:
        """An operand's true value, as float64."""
        value = panel.plane("values").load(k * WIDTH + row, lanes).to(F64)
        e = panel.plane("exponents").load(k // (1 + self.paired) * WIDTH + row, lanes)
        e = e << ((~k & 1) * 16).to(I32) >> 16 if self.paired else e.to(I16).to(I32)
        return value * numbers.power_of_two((e - e.max(-_HELD).min(_HELD)).max(-500), F64)

    def quick(self, k: Value) -> None:
        dp, target = self.dp, self.code.target
        height, lanes = target.registers // 8, 2 * target.lanes
        # Raising the floor to `lowest` changes nothing: only c can lie below it, and then has no bit to lose.
        floor = self.lowest if dp.floor is None else max(dp.floor, self.lowest)
        with self.tile.blocks(height, lanes) as (row, column):
            acc = self.acc + (row * WIDTH + column)
            scales = []
            for i, products in enumerate(self.exponents(k, row, column, height, lanes)):
                c = acc.load(i * WIDTH, lanes)
                top = (products.max(floor) + 127 << 23).max(c.bits & 0x7F800000)  # 2^E
                if dp.sum_format.emin > floor:
                    top = top.where(c.ne(0), top.max(dp.sum_format.emin + 127 << 23))
                scales.append(((254 + dp.align_bits << 23) - top).view(F32))
            run = 1 << 29 - dp.align_bits  # terms that one int32 can hold
            parts = [self.sums(k, at, min(at + run, dp.terms), row, column, scales) for at in range(0, dp.terms, run)]
            for i, scale in enumerate(scales):
                sums = [part[i] for part in parts]
                c = (acc.load(i * WIDTH, lanes) * scale).to(I32)
                sums = [*sums[:-1], sums[-1] + c] if dp.terms % run else [*sums, c]
                acc[i * WIDTH] = self.result(sums, ((254 << 23) - scale.bits).view(F32))

    def sums(self, k: Value, first: int, stop: int, row: Value, column: Value, scales: list[Value]) -> list[Value]:
        code, lanes = self.code, scales[0].lanes
        sums = [code.variable(code.constant(0, I32, lanes)) for _ in scales]
        unroll = math.gcd(stop - first, _UNROLL)
        with code.loop(first, stop, unroll) as term:
            for later in range(unroll):
                at = self.position(k, term, later) * WIDTH
                a, b = self.tile.a.plane("values") + (at + row), self.tile.b.plane("values") + column
                for i, (total, scale) in enumerate(zip(sums, scales, strict=True)):
                    total.value += (a[i] * b.load(self.tile.partner(at, row, i), lanes) * scale).to(I32)
        return [total.value for total in sums]

    def result(self, sums: list[Value], unit: Value) -> Value:
        """The total of `sums`, which may need more than 32 bits, times `unit` and rounded."""
        dp = self.dp
        if dp.rounding != "toward_zero" or dp.accumulate != FP32:
            d = convert(sum((part.to(F64) for part in sums[1:]), sums[0].to(F64)) * unit.to(F64), dp)
            self.wild.value |= abs(d).eq(math.inf).any()
            return d
        total = sum(sums[1:], sums[0])
        if (dp.terms + 1) << dp.align_bits + 2 <= 1 << 24:
            rounded = total.to(F32).bits
        else:  # Split the total into two exact floats. Their sum's error tells if it was rounded away from zero.
            upper = sum((part >> 16 for part in sums[1:]), sums[0] >> 16)
            high, low = upper.to(F32) * 65536.0, (total - (upper << 16)).to(F32)
            nearest = high + low
            rounded = nearest.bits - ((low - (nearest - high)) * nearest < 0).to(I32)
        if dp.result_bits is not None:
            rounded &= -1 << 23 - dp.result_bits
        return rounded.view(F32) * unit
