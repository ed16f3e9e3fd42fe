"""The packed FP4 step for one row: exact sums, and two bounds that show afterwards that alignment would cut nothing."""

import math

from bittrue.formats.elements import FP32
from bittrue.hardware.arithmetic.datapath import GROUP, Datapath
from bittrue.kernels.cpu import numbers
from bittrue.kernels.cpu.dots import byte_dot, looked_up
from bittrue.kernels.cpu.rows.strips import CHUNK, ScaleCodes, width_of
from bittrue.kernels.cpu.steps.grouped import LIFT, RANGE, doubled
from bittrue.kernels.cpu.tile import cut_to_result
from bittrue.kernels.llvm.code import Code, Memory
from bittrue.kernels.llvm.values import F32, F64, I8, I32, Value


def covers(dp: Datapath) -> bool:
    return dp.terms == 2 * CHUNK and dp.block in (GROUP, 2 * GROUP)


class Row:
    """A row of A: twice its values, the even k of each eight first; and each group's scale and offset."""

    BYTES = 2  # for each k

    def __init__(self, base: Memory, depth: Value, dp: Datapath) -> None:
        self.dp, self.bytes = dp, base
        self.scales, self.offsets = (base + depth).view(F32), (base + (depth + depth // 2)).view(I32)

    def write(self, k: Value, codes: Value, scale: Value | None = None) -> Value:
        """One group. Says whether its scale is NaN."""
        assert self.dp.scale
        assert scale is not None
        wholes, factor = doubled(codes.to(I8)), numbers.decode(scale, self.dp.scale)
        self.bytes[k] = wholes.shuffle([lane & 8 | lane % 4 * 2 | lane % 8 // 4 for lane in range(GROUP)])
        self.scales[k // GROUP] = factor * 0.25  # for the doubling of both operands
        self.offsets[k // GROUP] = wholes.to(I32).reduce("add") * -LIFT
        return factor.ne(factor)


class Chain:
    """It starts from zero."""

    def __init__(self, code: Code, row: Row, c: Value) -> None:
        self.code, self.row, self.dp, self.lanes = code, row, row.dp, width_of(code.target)
        self.sum = code.variable(c)
        self._table = doubled(code.vector(list(range(16)), I8)) + LIFT
        # As bits, which order as sizes do, with NaN above all: of sums, of scales, and of the scales of live terms.
        self._sums, self._scales = (code.variable(code.constant(0, I32, self.lanes)) for _ in range(2))
        self._least = code.variable(code.constant(math.inf, F32, self.lanes).bits)

    def doubtful(self) -> Value:
        dp, fmt = self.dp, self.dp.scale
        assert fmt
        sums, scales, least = (numbers.exponent(x.value.view(F32)) for x in (self._sums, self._scales, self._least))
        # A subnormal scale is aligned by more than its value shows, and each product here is a quarter of the true one.
        top = sums.max(scales + 2 + 2 * fmt.mantissa_bits).max(FP32.emin if dp.floor is None else dp.floor)
        last_bit = least - (2 * fmt.mantissa_bits + bool(fmt.mantissa_bits))
        return ((top - dp.align_bits > last_bit) | (top > RANGE) | (last_bit < -RANGE)).any()

    def add(self, words: list[Value], k: Value, scales: ScaleCodes | None = None) -> None:
        dp, row, each = self.dp, self.row, self.dp.block // 8
        assert dp.scale
        assert scales
        self._sums.value = self._sums.value.max(abs(self.sum.value).bits)
        total, first, a = self.sum.value.to(F64), k // GROUP, (row.bytes + k).view(I32)
        for block in range(len(words) // each):
            groups, pairs = range(block * each // 2, (block + 1) * each // 2), []
            for i in range(block * each, (block + 1) * each):
                for half, nibbles in enumerate((words[i], words[i].lshr(4))):
                    lifted = looked_up(self.code, self._table, nibbles.view(I8) & 15)
                    pairs.append((lifted.view(I32), a[2 * i + half].spread(self.lanes)))
            offset = sum(((row.offsets + first)[group] for group in groups), self.code.constant(0, I32))
            dot = byte_dot(self.code, offset.spread(self.lanes), pairs)
            scale = numbers.decode(scales[k // dp.block + block], dp.scale) * (row.scales + first)[groups.start]
            term = dot.to(F32) * scale
            self._scales.value = self._scales.value.max(abs(scale).bits)
            live = term.ne(0) if dp.scale.zero else dot.ne(0)  # A power of two may have underflowed.
            self._least.value = self._least.value.where(live, self._least.value.min(scale.bits))
            total += term.to(F64)
        self.sum.value = cut_to_result(total, dp).to(F32)
