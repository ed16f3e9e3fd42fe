"""The packed FP4 step: a group of 16 products is an exact dot product of bytes, and only whole groups are aligned."""

from dataclasses import dataclass

from bittrue.formats.elements import E2M1
from bittrue.hardware.datapath import GROUP, Datapath
from bittrue.kernels import numbers
from bittrue.kernels.code import Code
from bittrue.kernels.panels import WIDTH, Panel, Patch
from bittrue.kernels.tile import DEAD, Tile, convert, cut, top_exponent
from bittrue.kernels.values import F32, F64, I8, I16, I32, Type, Value, typed

_WORDS = GROUP // 4
_LIFT = 12  # An element is held as twice its value. B's are lifted by this, as x86 multiplies unsigned by signed.


@dataclass(frozen=True)
class GroupedLayout:
    """Four elements to a word. For each group: its scale, that scale's exponent, and which elements are not zero."""

    lifted: bool

    @property
    def planes(self) -> dict[str, tuple[Type, int]]:
        word = I32, 4 * WIDTH // GROUP
        scales = F64, 8 * WIDTH // GROUP
        return {"bytes": (I32, WIDTH), "scales": scales, "exponents": word, "live": word, "offsets": word}

    def pack(self, code: Code, panel: Panel, patch: Patch) -> None:
        assert patch.scale
        live = total = zero = code.constant(0, I32, GROUP)
        for word in range(_WORDS):
            packed = zero
            for byte in range(4):
                k = 4 * word + byte
                whole = (numbers.decode(patch.at(k), E2M1) * 2).to(I32)
                packed |= (whole + _LIFT * self.lifted & 0xFF) << 8 * byte
                live, total = live | whole.ne(0).to(I32) << k, total + whole
            panel.plane("bytes")[(patch.k // 4 + word) * WIDTH + patch.row] = packed
        significand, e = patch.scale
        at = patch.k // GROUP * WIDTH + patch.row
        panel.plane("scales")[at] = significand.to(F64) * numbers.power_of_two(e - 1, F64)
        panel.plane("exponents")[at] = e
        panel.plane("live")[at] = live.where(significand.eq(0), 0)
        panel.plane("offsets")[at] = total * -_LIFT  # takes the other side's lift out of a dot product


def layouts(dp: Datapath) -> list[GroupedLayout]:
    return [GroupedLayout(lifted=False), GroupedLayout(lifted=True)]


def chain(tile: Tile, start: Value, stop: Value, c_emin: Value, has_c: Value) -> None:
    code, dp, a, b, lanes = tile.code, tile.dp, tile.a, tile.b, tile.code.target.lanes
    with code.loop(start, stop, dp.terms) as k, tile.blocks(1, lanes) as (row, column):
        groups = [(k // GROUP + group) * WIDTH for group in range(dp.terms // GROUP)]
        top = code.constant(DEAD, I32, lanes)
        for at in groups:
            live = (a.plane("live")[at + row] & b.plane("live").load(at + column, lanes)).ne(0)
            e = a.plane("exponents")[at + row] + b.plane("exponents").load(at + column, lanes)
            top = top.where(live, top.max(e))
        c = tile.at(row, column).load(0, lanes)
        top = top_exponent(top, c, c_emin.where(k > start, dp.sum_format.emin), dp)
        scale = numbers.power_of_two(dp.align_bits - top, F64)
        total = cut(c, scale)
        for at in groups:
            words = [at * _WORDS + word * WIDTH for word in range(_WORDS)]
            left = [a.plane("bytes")[word + row].spread(lanes) for word in words]
            right = [b.plane("bytes").load(word + column, lanes) for word in words]
            dot = _byte_dot(code, a.plane("offsets")[at + row].spread(lanes), right, left)
            scales = a.plane("scales")[at + row] * b.plane("scales").load(at + column, lanes)
            total += cut(dot.to(F64) * scales, scale)
        tile.at(row, column)[0] = convert(total * numbers.power_of_two(top - dp.align_bits, F64), dp).to(F32)


def _byte_dot(code: Code, total: Value, unsigned: list[Value], signed: list[Value]) -> Value:
    """`total` plus, in each 32-bit lane, the products of all the bytes that the words hold there."""
    lanes, features = total.lanes, code.target.features
    pairs = list(zip(unsigned, signed, strict=True))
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
    even, odd = (halves.shuffle(range(at, 2 * lanes, 2)).to(I32) for at in range(2))
    return total + (even + odd)
