"""The packed FP4 step: a group of 16 products is an exact dot product of bytes, and only whole groups are aligned."""

from dataclasses import dataclass

from bittrue.formats.elements import E2M1
from bittrue.hardware.datapath import GROUP, Datapath
from bittrue.kernels import numbers
from bittrue.kernels.code import Code
from bittrue.kernels.panels import WIDTH, Panel, Patch
from bittrue.kernels.tile import DEAD, Tile, convert, cut, top_exponent
from bittrue.kernels.values import F64, I8, I16, I32, Type, Value, typed

_WORDS = GROUP // 4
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
        return {"bytes": (I32, WIDTH * self.span), "scales": scales, "exponents": word, "live": word, "offsets": word}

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
        panel.plane("live")[at] = live.where(significand.eq(0), 0)
        panel.plane("offsets")[at] = total * -_LIFT  # takes the other side's lift out of a dot product


def layouts(dp: Datapath) -> list[GroupedLayout]:
    return [GroupedLayout(lifted=False, span=2 if dp.sparsity else 1), GroupedLayout(lifted=True)]


def chain(tile: Tile, start: Value, stop: Value, c_emin: Value, has_c: Value) -> None:
    code, dp, lanes, span = tile.code, tile.dp, tile.code.target.lanes, 2 if tile.dp.sparsity else 1
    with code.loop(start, stop, dp.terms) as k, tile.blocks(1, lanes) as (row, column):
        first = k // GROUP * WIDTH

        def of_a(plane: str, index: int, stretch: int = 1) -> Value:
            return (tile.a.plane(plane) + (first * stretch + row))[index * WIDTH]

        def of_b(plane: str, index: int, stretch: int = 1) -> Value:
            return (tile.b.plane(plane) + (first * (stretch * span) + column)).load(index * WIDTH, lanes)

        top = code.constant(DEAD, I32, lanes)
        for group in range(dp.terms // GROUP):
            live = of_b("live", group) if span == 1 else of_b("live", 2 * group) | of_b("live", 2 * group + 1) << GROUP
            e = of_a("exponents", group) + of_b("exponents", group * span)
            top = top.where((of_a("live", group) & live).ne(0), top.max(e))
        c = tile.at(row, column).load(0, lanes)
        top = top_exponent(top, c, c_emin.where(k > start, dp.sum_format.emin), dp)
        scale = numbers.power_of_two(dp.align_bits - top, F64)
        total = cut(c, scale)
        for group in range(dp.terms // GROUP):
            words = range(group * _WORDS * span, (group + 1) * _WORDS * span)
            pairs = [(of_b("bytes", word, _WORDS), of_a("bytes", word, _WORDS * span).spread(lanes)) for word in words]
            dot = _byte_dot(code, of_a("offsets", group).spread(lanes), pairs)
            total += cut(dot.to(F64) * (of_a("scales", group) * of_b("scales", group * span)), scale)
        tile.at(row, column)[0] = convert(total * numbers.power_of_two(top - dp.align_bits, F64), dp)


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
