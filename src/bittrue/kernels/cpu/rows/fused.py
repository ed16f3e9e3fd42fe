"""The fused step for one row. Exponents are compared in the codes' own bytes, several terms to a lane."""

import operator
from functools import reduce

from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.kernels.cpu import numbers
from bittrue.kernels.cpu.rows.strips import CHUNK, ScaleCodes, width_of
from bittrue.kernels.cpu.steps.fused import HIGHEST, has_quick_path, lowest_exponent
from bittrue.kernels.cpu.storage import RUN
from bittrue.kernels.cpu.tile import DEAD, cut_to_result
from bittrue.kernels.llvm.code import Code, Memory
from bittrue.kernels.llvm.values import BOOL, F16, F32, F64, I16, I32, Value, integer

_FORMATS = el.BF16, el.FP16, el.E4M3, el.E5M2


def covers(dp: Datapath) -> bool:
    a, b = dp.inputs
    if not (a in _FORMATS and b in _FORMATS and a.bits == b.bits and has_quick_path(dp)):
        return False
    nested = dp.terms * b.bits % 32 == 8 * CHUNK % (dp.terms * b.bits) == 0
    scalable = not dp.scale or (b.bits, dp.block) == (8, CHUNK)
    return nested and scalable and not (dp.widen or dp.c_last) and dp.interleave == 1 and _gaps_fit(dp)


def _formats(dp: Datapath) -> list[FloatFormat]:
    return [fmt for fmt in dp.inputs if isinstance(fmt, FloatFormat)]


def _gaps_fit(dp: Datapath) -> bool:
    a, b = _formats(dp)
    return a.exponent_bits <= b.exponent_bits


class Row:
    """A row of A: its values, how far each exponent lies below the format's largest, and its scales' exponents."""

    BYTES = 8  # for each k

    def __init__(self, base: Memory, depth: Value, dp: Datapath) -> None:
        self.dp, self.values = dp, base.view(F32)
        self.gaps, self.scales = (base + depth * 4).view(integer(dp.inputs[1].bits)), (base + depth * 6).view(I32)

    def write(self, k: Value, codes: Value, scale: Value | None = None) -> Value:
        """RUN codes. Says whether any is not finite."""
        (a, b), x = _formats(self.dp), numbers.decode(codes, self.dp.inputs[0])
        gaps = (a.emax - numbers.exponent(x).max(a.emin) << b.mantissa_bits).where(x.eq(0), -1)
        self.gaps[k] = gaps.to(self.gaps.element)
        self.values[k] = x if b.bits == 16 else (x * 2.0 ** (b.emin - el.FP16.emin)).shuffle(_even_first(RUN))
        wild = (numbers.exponent(x) > a.emax).any()
        if scale is not None:
            self.scales[k // CHUNK] = scale - 127
            wild |= scale.eq(0xFF)
        return wild


def _even_first(lanes: int) -> list[int]:
    return [lane & -4 | (0, 2, 1, 3)[lane % 4] for lane in range(lanes)]


def factors(word: Value, row: Row, k: Value) -> list[tuple[Value, Value]]:
    """The float32 operands of a word's products. Where a vector is twice as long, neighbouring lanes are one row's."""
    fmt, a = _formats(row.dp)[1], row.values + k
    if fmt == el.BF16:
        return [(a[0], (word << 16).view(F32)), (a[1], (word & -1 << 16).view(F32))]
    halves = [word.view(I16)]
    if fmt.bits == 8:  # As FP16, which is exact for subnormals too, it lacks only a power of two.
        shift = 5 - fmt.exponent_bits
        halves = [each >> shift & (0x8000 | 0x7F00 >> shift) for each in (halves[0] << 8, halves[0])]
    pairs = (a.view(F64)[i].spread(word.lanes).view(F32) for i in range(len(halves)))
    return [(pair, each.view(F16).to(F32)) for pair, each in zip(pairs, halves, strict=True)]


def by_row(sums: Value, lanes: int) -> list[Value]:
    each = sums.lanes // lanes
    return [sums.shuffle(range(i, sums.lanes, each)) for i in range(each)]


class Chain:
    def __init__(self, code: Code, row: Row, c: Value) -> None:
        self.code, self.row, self.dp, self.fmt = code, row, row.dp, _formats(row.dp)[1]
        self.lanes, self.narrow, self.lowest = width_of(code.target), row.gaps.element, lowest_exponent(row.dp)
        self.sum = code.variable(c)
        self._largest = code.variable(code.constant(0, I32, self.lanes).view(self.narrow))  # magnitude in B
        self._outside = code.variable(code.constant(0, BOOL, self.lanes))

    def doubtful(self) -> Value:
        return self._outside.value.any() | (self._largest.value > self.fmt.max_code).any()

    def add(self, words: list[Value], k: Value, scales: ScaleCodes | None = None) -> None:
        each, shift = self.dp.terms * self.fmt.bits // 32, None
        if scales:
            shift = scales[k // CHUNK] - 127
            self._outside.value |= shift > 127
            shift += self.row.scales[k // CHUNK]
        for first in range(0, len(words), each):
            self._step(words[first : first + each], k + first * 32 // self.fmt.bits, shift)

    def _step(self, words: list[Value], k: Value, shift: Value | None) -> None:
        dp, c, share = self.dp, self.sum.value, 32 // self.fmt.bits
        top = self._top(words, k, shift).max(numbers.exponent(c).where(c.eq(0), DEAD))
        self._outside.value |= (top > HIGHEST) | (top < self.lowest) & (top > DEAD)
        top = top.max(self.lowest if dp.floor is None else max(dp.floor, self.lowest))
        scale = of_c = numbers.power_of_two(dp.align_bits - top, F32)
        if shift is not None:
            scale = numbers.power_of_two((dp.align_bits - top + shift).max(-126).min(127), F32)
        products = [x * y for i, word in enumerate(words) for x, y in factors(word, self.row, k + i * share)]
        scale = scale.shuffle([lane * self.lanes // products[0].lanes for lane in range(products[0].lanes)])
        terms, run = [(each * scale).to(I32) for each in products], 1 << 29 - dp.align_bits
        sums = [reduce(operator.add, terms[first : first + run]) for first in range(0, len(terms), run)]
        parts = [(c * of_c).to(I32), *(part for each in sums for part in by_row(each, self.lanes))]
        if 4 * dp.terms + 2 << dp.align_bits <= 1 << 24:
            total = reduce(operator.add, parts).to(F32)
        else:
            total = reduce(operator.add, (part.to(F64) for part in parts))
        self.sum.value = cut_to_result(total, dp).to(F32) * numbers.power_of_two(top - dp.align_bits, F32)

    def _top(self, words: list[Value], k: Value, shift: Value | None) -> Value:
        """The largest exponent of a live product. The sign's bit is room for B's exponent field to sink by A's gap."""
        (a, b), found, sign = _formats(self.dp), [], 1 << self.fmt.bits - 1
        for i, word in enumerate(words):
            size = word.view(self.narrow) & sign - 1
            self._largest.value = self._largest.value.max(size)
            field = (word.view(self.narrow) | -sign).call("umax", -sign | 1 << b.mantissa_bits).where(size.eq(0), 0)
            gaps = (self.row.gaps + k).view(I32)[i].spread(self.lanes).view(self.narrow)
            found.append(field.call("usub.sat", gaps))
        most = reduce(lambda x, y: x.call("umax", y), found)
        for bits in (16, 8)[: 16 // b.bits]:
            most = most.call("umax", (most.view(I32) << bits).view(self.narrow))
        field = most.view(I32).lshr(32 - b.bits + b.mantissa_bits)
        top = field + (a.emax + b.emin - 1 - (1 << b.exponent_bits))
        return (top if shift is None else top + shift).where(field.eq(0), DEAD)
