"""The packed FP4 step: a group of 16 products is an exact dot product of bytes, and only whole groups are aligned."""

from dataclasses import dataclass

from bittrue.formats.elements import E2M1, FP32
from bittrue.hardware.datapath import GROUP, Datapath
from bittrue.kernels import numbers
from bittrue.kernels.code import Code
from bittrue.kernels.panels import WIDTH, Panel, Patch
from bittrue.kernels.tile import DEAD, RANGES, WILD, Tile, convert, cut, note_range, top_exponent
from bittrue.kernels.values import F32, F64, I8, I16, I32, Type, Value, typed

_WORDS = GROUP // 4
_RANGE = 120  # The quick path keeps to exponents within this, where float32 is normal.
_LIFT = 12  # An element is held as twice its value. B's are lifted by this, as x86 multiplies unsigned by signed.


@dataclass(frozen=True)
class GroupedLayout:
    """Four elements to a word. For each group: its scale, that scale's exponent, and which elements are not zero.

    A sparse operand gets its zeros back, so its groups are twice as long: the bytes cost less than the alignment.
    """

    lifted: bool
    span: int = 1

    @property
    def planes(self) -> dict[str, tuple[Type, int]]:
        word = I32, 4 * WIDTH // GROUP
        scales = F64, 8 * WIDTH // GROUP
        words = dict.fromkeys(("exponents", "live", "offsets"), word)
        return {"bytes": (I32, WIDTH * self.span), "scales": scales, **words, "ranges": RANGES}

    def pack(self, code: Code, panel: Panel, patch: Patch) -> None:
        assert patch.scale
        live = total = zero = code.constant(0, I32, GROUP)
        for quad in range(_WORDS):
            words = [zero] * self.span
            for k in range(4 * quad, 4 * quad + 4):
                whole = (numbers.decode(patch.at(k), E2M1) * 2).to(I32)
                place = patch.positions.load(k * GROUP, GROUP) if self.span > 1 else zero + k % 4
                byte = (whole + _LIFT * self.lifted & 0xFF) << (place & 3) * 8
                words = [word | byte.where((place >> 2).ne(i), 0) for i, word in enumerate(words)]
                live, total = live | whole.ne(0).to(I32) << place + 4 * quad * self.span, total + whole
            for i, word in enumerate(words):
                panel.plane("bytes")[((patch.k // 4 + quad) * self.span + i) * WIDTH + patch.row] = word
        significand, e = patch.scale
        at = patch.k // GROUP * WIDTH + patch.row
        panel.plane("scales")[at] = significand.to(F64) * numbers.power_of_two(e - 1, F64)
        panel.plane("exponents")[at] = e
        panel.plane("live")[at] = live = live.where(significand.eq(0), 0)
        note_range(
            panel, patch, e.where(live.eq(0), -DEAD), e.where(live.eq(0), DEAD).where(significand.ne(significand), WILD)
        )
        panel.plane("offsets")[at] = total * -_LIFT  # takes the other side's lift out of a dot product


def layouts(dp: Datapath) -> list[GroupedLayout]:
    return [GroupedLayout(lifted=False, span=2 if dp.sparsity else 1), GroupedLayout(lifted=True)]


def chain(tile: Tile, start: Value, stop: Value, c_emin: Value, has_c: Value) -> None:
    """Each step takes the quick path if two running bounds prove that its alignment would cut nothing."""
    code, dp = tile.code, tile.dp
    assert dp.scale
    size = code.variable(code.constant(0, F64))  # No sum so far is larger,
    last_bit = code.variable(code.constant(-DEAD, I32).where(has_c, DEAD))  # and each is a multiple of 2^last_bit.
    with code.loop(start, stop, dp.terms) as k:
        step, emin = _Step(tile, k // GROUP * WIDTH), c_emin.where(k > start, dp.sum_format.emin)
        if dp.rounding != "toward_zero" or dp.accumulate != FP32:
            step.general(emin)
        else:
            least, greatest = tile.exponent_range(k)
            last_bit.value = last_bit.value.min(least - 2 * (E2M1.mantissa_bits + dp.scale.mantissa_bits))
            size.value += numbers.power_of_two(greatest.max(-_RANGE * 2).min(_RANGE), F64) * (
                dp.terms * (2 * E2M1.max) ** 2
            )
            top = numbers.exponent(size.value).to(I32).max(DEAD if dp.floor is None else dp.floor)
            exact = (top - dp.align_bits <= last_bit.value) & (last_bit.value > -_RANGE) & (top < _RANGE)
            with code.either(exact) as (quick, general):
                with quick:
                    step.quick()
                with general:
                    step.general(emin)


@dataclass
class _Step:
    tile: Tile
    first: Value  # where its first group lies in A's planes

    def __post_init__(self) -> None:
        self.dp, self.lanes, self.span = self.tile.dp, self.tile.code.target.lanes, 2 if self.tile.dp.sparsity else 1

    def of_a(self, plane: str, row: Value, index: int, stretch: int = 1) -> Value:
        return (self.tile.a.plane(plane) + (self.first * stretch + row))[index * WIDTH]

    def of_b(self, plane: str, column: Value, index: int, stretch: int = 1) -> Value:
        at = self.tile.b.plane(plane) + (self.first * (stretch * self.span) + column)
        return at.load(index * WIDTH, self.lanes)

    def term(self, row: Value, column: Value, groups: range) -> tuple[Value, Value]:
        """The dot product of groups that share their scales, and the product of those scales."""
        dot, words = self.tile.code.constant(0, I32), _WORDS * self.span
        for group in groups:
            dot += self.of_a("offsets", row, group)
        pairs = [
            (self.of_b("bytes", column, word, _WORDS), self.of_a("bytes", row, word, words).spread(self.lanes))
            for word in range(groups.start * words, groups.stop * words)
        ]
        scales = self.of_a("scales", row, groups.start) * self.of_b("scales", column, groups.start * self.span)
        return _byte_dot(self.tile.code, dot.spread(self.lanes), pairs).to(F64), scales

    def quick(self) -> None:
        """The exact sum, cut to the result's width."""
        dp, height = self.dp, self.tile.code.target.registers // 8
        together = 2 if dp.block % 32 == dp.terms % 32 == 0 else 1
        dropped = 52 - (dp.result_bits or FP32.mantissa_bits)
        with self.tile.blocks(height, self.lanes) as (top, column):
            rows = [top + i for i in range(height)]
            totals = [self.tile.at(row, column).load(0, self.lanes).to(F64) for row in rows]
            for group in range(0, dp.terms // GROUP, together):
                for i, row in enumerate(rows):
                    dot, scales = self.term(row, column, range(group, group + together))
                    totals[i] = dot.call("fmuladd", scales, totals[i])
            for row, total in zip(rows, totals, strict=True):
                self.tile.at(row, column)[0] = (total.bits & -1 << dropped).view(F64).to(F32)

    def general(self, c_emin: Value) -> None:
        dp, span, groups = self.dp, self.span, range(self.dp.terms // GROUP)
        with self.tile.blocks(1, self.lanes) as (row, column):
            top = self.tile.code.constant(DEAD, I32, self.lanes)
            for group in groups:
                live = self.of_b("live", column, span * group)
                live = live if span == 1 else live | self.of_b("live", column, span * group + 1) << GROUP
                e = self.of_a("exponents", row, group) + self.of_b("exponents", column, group * span)
                top = top.where((self.of_a("live", row, group) & live).ne(0), top.max(e))
            c = self.tile.at(row, column).load(0, self.lanes)
            top = top_exponent(top, c, c_emin, dp)
            scale = numbers.power_of_two(dp.align_bits - top, F64)
            total = cut(c, scale)
            for group in groups:
                dot, scales = self.term(row, column, range(group, group + 1))
                total += cut(dot * scales, scale)
            self.tile.at(row, column)[0] = convert(total * numbers.power_of_two(top - dp.align_bits, F64), dp)


def _byte_dot(code: Code, total: Value, pairs: list[tuple[Value, Value]]) -> Value:
    """`total` plus, in each 32-bit lane, the products of the unsigned and the signed bytes of each pair of words."""
    lanes, features = total.lanes, code.target.features
    if ("avx512vnni" if lanes == 16 else "avxvnni") in features:
        for u, s in pairs:
            total = total.intrinsic(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total.ir.type, [total, u, s])
        return total
    halves = code.constant(0, I16, 2 * lanes)
    for u, s in pairs:
        if lanes > 4:
            name = "llvm.x86.avx512.pmaddubs.w.512" if lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
            halves += total.intrinsic(name, typed(I16, 2 * lanes), [u.view(I8), s.view(I8)])
        else:
            u, s = u.view(I16), s.view(I16)
            halves += (u & 0xFF) * (s << 8 >> 8) + u.lshr(8) * (s >> 8)
    summed = halves + (halves.view(I32) << 16).view(I16)
    return total + (summed.view(I32) >> 16)
