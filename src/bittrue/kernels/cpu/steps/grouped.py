"""The packed FP4 step: a group of 16 products is an exact dot product of bytes, and only whole groups are aligned."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from bittrue.formats.elements import E2M1, FP32
from bittrue.hardware.arithmetic.datapath import GROUP, Datapath
from bittrue.kernels.cpu import numbers
from bittrue.kernels.cpu.dots import byte_dot
from bittrue.kernels.cpu.panels import WIDTH, Panel, Patch
from bittrue.kernels.cpu.tile import DEAD, RANGES, WILD, Tile, convert, cut, cut_to_result, note_range, top_exponent
from bittrue.kernels.llvm.code import Code
from bittrue.kernels.llvm.values import F32, F64, I8, I32, I64, Type, Value

_WORDS = GROUP // 4
_CHOICES = [(i, j) for j in range(4) for i in range(j)]  # of two pairs among four
RANGE = 110  # The quick path keeps to exponents within this, where a step's sum is a normal float32.
LIFT = 12  # An element is held as twice its value. B's are lifted by this, as x86 multiplies unsigned by signed.


@dataclass(frozen=True)
class GroupedLayout:
    """Four elements to a word. For each group: its scale, that scale's exponent, and which elements are not zero.

    Under 4:8 sparsity a word of A is the two pairs that it keeps of eight elements. B then holds a word for each of the
    six ways to choose them, and A says which is its partner.
    """

    side: str
    sparse: bool

    @property
    def planes(self) -> dict[str, tuple[Type, int]]:
        per_group = dict.fromkeys(("exponents", "live", "offsets"), (I32, 4 * WIDTH // GROUP))
        words = {"bytes": (I32, WIDTH * (3 if self.sparse and self.side == "b" else 1))}
        partners = {"partners": (I32, WIDTH)} if self.sparse and self.side == "a" else {}
        return {**words, **partners, "scales": (F32, 4 * WIDTH // GROUP), **per_group, "ranges": RANGES}

    def pack(self, code: Code, panel: Panel, patch: Patch) -> None:
        assert patch.scale
        wholes = [doubled(patch.four(k).view(I8)) for k in range(0, GROUP, 4)]
        words = [(whole + LIFT if self.side == "b" else whole).view(I32) for whole in wholes]
        if self.sparse and self.side == "b":
            pairs = [pair for word in words for pair in (word & 0xFFFF, word.lshr(16))]
            words = [pairs[eight + i] | pairs[eight + j] << 16 for eight in (0, 4) for i, j in _CHOICES]
        for i, word in enumerate(words):
            panel.plane("bytes")[(patch.k // GROUP * len(words) + i) * WIDTH + patch.row] = word
        flags = [whole.call("umin", 1).view(I32) for whole in wholes]
        if self.sparse and self.side == "a":
            positions = [patch.positions.load(k * GROUP, GROUP) for k in range(GROUP)]
            bits = [(flags[k // 4] >> k % 4 * 8 & 1) << position + k // 4 * 8 for k, position in enumerate(positions)]
            for i in range(_WORDS):
                low, high, word_number = positions[4 * i] >> 1, positions[4 * i + 2] >> 1, patch.k // 4 + i
                choice = (high * (high - 1) >> 1) + low + word_number.to(I32) * len(_CHOICES)
                panel.plane("partners")[word_number * WIDTH + patch.row] = choice * WIDTH
        else:  # The multiply gathers a word's four flags in its top byte.
            bits = [(flag * 0x01020408).lshr(24) << 4 * i for i, flag in enumerate(flags)]
        live = reduce(operator.or_, bits)
        significand, e = patch.scale
        at = patch.k // GROUP * WIDTH + patch.row
        panel.plane("scales")[at] = numbers.scaled(significand, e - 1)
        panel.plane("exponents")[at] = e
        panel.plane("live")[at] = live = live.where(significand.eq(0), 0)
        note_range(
            panel, patch, e.where(live.eq(0), -DEAD), e.where(live.eq(0), DEAD).where(significand.ne(significand), WILD)
        )
        if self.side == "a":  # This takes B's lift out of a dot product.
            four = reduce(operator.add, wholes).view(I32)
            panel.plane("offsets")[at] = reduce(operator.add, (four << 8 * i >> 24 for i in range(4))) * -LIFT


def doubled(codes: Value) -> Value:
    """Twice the value of E2M1 codes, a byte each: 0, 1, 2, 3, 4, 6, 8 or 12, with a sign."""
    size = codes & 7
    size += size.call("usub.sat", 4) + size.call("usub.sat", 6) * 2
    return size.where((codes & 8).ne(0), -size)


def layouts(dp: Datapath) -> list[GroupedLayout]:
    return [GroupedLayout(side, bool(dp.sparsity)) for side in "ab"]


def chain(tile: Tile, start: Value, stop: Value, c_emin: Value, has_c: Value) -> None:
    """Each step takes the quick path if two running bounds prove that its alignment would cut nothing."""
    code, dp = tile.code, tile.dp
    assert dp.scale
    if dp.rounding != "toward_zero" or dp.accumulate != FP32:
        with code.loop(start, stop, dp.terms) as k:
            _Step(tile, k // GROUP * WIDTH).general(c_emin.where(k > start, dp.sum_format.emin))
        return
    size = code.variable(code.constant(0, F64))  # No sum so far is larger,
    last_bit = code.variable(code.constant(-DEAD, I32))  # and each is a multiple of 2^last_bit.
    with code.when(has_c):  # A c of a narrower type may be aligned by a larger exponent than its value shows.
        size.value, last_bit.value = _largest_sum(tile), _last_bit(tile).where(c_emin.ne(dp.sum_format.emin), DEAD)
    with code.loop(start, stop, dp.terms) as k:
        step, emin = _Step(tile, k // GROUP * WIDTH), c_emin.where(k > start, dp.sum_format.emin)
        least, greatest = tile.exponent_range(k)
        own_bit = least - 2 * (E2M1.mantissa_bits + dp.scale.mantissa_bits)
        top = greatest.max(DEAD if dp.floor is None else dp.floor)
        with code.when((top - dp.align_bits > last_bit.value) & (k > start)):  # The low bits of a c are soon cut.
            last_bit.value = _last_bit(tile)
        last_bit.value = last_bit.value.min(own_bit)
        # A sum that sets the alignment loses no bit of its own, so it need only spare this step's terms.
        largest = ((own_bit if dp.align_bits >= FP32.mantissa_bits else last_bit.value) + dp.align_bits).min(RANGE)
        with code.when(numbers.exponent(size.value).to(I32) > largest):
            size.value = _largest_sum(tile)
        exact = (top - dp.align_bits <= last_bit.value) & (last_bit.value > -RANGE) & (top <= RANGE)
        with code.either(exact & (numbers.exponent(size.value).to(I32) <= largest)) as (quick, general):
            with quick:
                step.quick()
            with general:
                step.general(emin)
        size.value += numbers.power_of_two(greatest.max(-500).min(500), F64) * (dp.terms * (2 * E2M1.max) ** 2)


def _largest_sum(tile: Tile) -> Value:
    """NaN, if there is one."""
    bits = tile.code.variable(tile.code.constant(0, I32, WIDTH))
    with tile.code.loop(0, tile.rows) as row:
        bits.value = bits.value.max(abs(tile.acc.load(row * WIDTH, WIDTH)).bits)
    return bits.value.reduce("smax").view(F32).to(F64)


def _last_bit(tile: Tile) -> Value:
    """The exponent of the lowest bit that is set in any sum. A subnormal, or -0, gives one below the quick range."""
    least = tile.code.variable(tile.code.constant(-DEAD, I32, WIDTH))
    with tile.code.loop(0, tile.rows) as row:
        bits = tile.acc.load(row * WIDTH, WIDTH).bits
        significand = bits | 1 << 23
        zeros = ((significand & -significand).to(F32).bits >> 23) - 127
        least.value = least.value.min(((bits >> 23 & 0xFF) - 150 + zeros).where(bits.eq(0), -DEAD))
    return least.value.reduce("smin")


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

    def term(self, row: Value, column: Value, groups: range) -> tuple[Value, Value, Value]:
        """The dot product of groups that share their scales, and those two scales."""
        dot, pairs = reduce(Value.__add__, (self.of_a("offsets", row, group) for group in groups)), []
        for word in range(groups.start * _WORDS, groups.stop * _WORDS):
            if self.dp.sparsity:
                partner = self.of_a("partners", row, word, _WORDS).to(I64, unsigned=True)
                right = (self.tile.b.plane("bytes") + column).load(partner, self.lanes)
            else:
                right = self.of_b("bytes", column, word, _WORDS)
            pairs.append((right, self.of_a("bytes", row, word, _WORDS).spread(self.lanes)))
        scales = self.of_a("scales", row, groups.start), self.of_b("scales", column, groups.start * self.span)
        return byte_dot(self.tile.code, dot.spread(self.lanes), pairs), *scales

    def quick(self) -> None:
        """The exact sum, cut to the result's width. The products' own sum nearly always fits a float32."""
        code, dp, acc = self.tile.code, self.dp, self.tile.acc
        if not code.target.x86:
            self.wide()
            return
        sums = code.array(F32, WIDTH * WIDTH)
        with code.exactness() as exact:
            self.sums(F32, lambda row, column, total: sums.__setitem__(row * WIDTH + column, total))
        with code.either(exact.value) as (narrow, wide):
            with narrow, code.toward_zero(), code.loop(0, self.tile.rows * WIDTH, WIDTH) as i:
                acc[i] = cut_to_result(code.load_some(sums + i, self.tile.columns, WIDTH) + acc.load(i, WIDTH), dp)
            with wide:
                self.wide()

    def wide(self) -> None:
        def add(row: Value, column: Value, total: Value) -> None:
            acc = self.tile.at(row, column)
            acc[0] = cut_to_result(total + acc.load(0, self.lanes).to(F64), self.dp).to(F32)

        self.sums(F64, add)

    def sums(self, element: Type, take: Callable[[Value, Value, Value], None]) -> None:
        dp, code = self.dp, self.tile.code
        height = self.tile.height(code.target.registers // (8 if element == F32 else 16))
        together = 2 if dp.block % 32 == dp.terms % 32 == 0 else 1
        with self.tile.blocks(height, 2 * self.lanes) as (top, left):
            self.tile.prefetch(self.first // WIDTH * GROUP, top, height, ("bytes", "scales", "offsets", "ranges"))
            spots = [(top + i, left + j * self.lanes) for i in range(height) for j in range(2)]
            totals = [code.variable(code.constant(0, element, self.lanes)) for _ in spots]
            with code.loop(0, dp.terms // GROUP * WIDTH, together * WIDTH) as later:
                step = _Step(self.tile, self.first + later)
                for total, spot in zip(totals, spots, strict=True):
                    dot, of_a, of_b = (x.to(element) for x in step.term(*spot, range(together)))
                    total.value = (dot * of_b).call("fmuladd", of_a, total.value)
            for spot, total in zip(spots, totals, strict=True):
                take(*spot, total.value)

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
                dot, of_a, of_b = (x.to(F64) for x in self.term(row, column, range(group, group + 1)))
                total += cut(dot * (of_a * of_b), scale)
            self.tile.at(row, column)[0] = convert(total * numbers.power_of_two(top - dp.align_bits, F64), dp)
