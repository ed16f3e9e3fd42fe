"""From codes to values, in any format."""

from bittrue.formats.elements import FloatFormat, IntFormat
from bittrue.kernels.cpu import numbers, tables
from bittrue.kernels.cpu.dots import looked_up
from bittrue.kernels.cpu.tables import Table
from bittrue.kernels.llvm.code import Code
from bittrue.kernels.llvm.values import F32, I8, I32, Value, joined

Record = FloatFormat | IntFormat | Table


class Decoder:
    """Make one outside the loops. It keeps a 4-bit format's 16 values in registers, and looks them up if it can."""

    def __init__(self, code: Code, fmt: Record) -> None:
        self.code, self.fmt = code, fmt
        ordinary = not isinstance(fmt, FloatFormat) or (fmt.fits_float32 and fmt.emin > -120)
        self.table = self._computed(code.vector(list(range(16)), I32)) if fmt.bits == 4 and ordinary else None

    def values(self, words: Value) -> Value:
        """Of the lowest code in each word."""
        lanes = self.code.target.lanes
        if self.table is None or lanes == 4:
            return self._computed(words & (1 << self.fmt.bits) - 1 if self.fmt.bits < 32 else words)
        parts = (words.shuffle(range(at, at + lanes)) for at in range(0, words.lanes, lanes))
        return joined([_permuted(self.table, part) for part in parts])

    def all_values(self, words: Value) -> list[Value]:
        """Of every code in a register of words, the lowest of each word first."""
        if self.table is None or isinstance(self.fmt, Table) or not (words.lanes == 8 or self.code.target.arm):
            return [self.values(words.lshr(shift)) for shift in range(0, 32, self.fmt.bits)]
        # Only the upper two bytes of these floats are not zero, and bytes are quicker to look up than words. Bytes
        # move within runs of 16: each word's first two go to the first half, so that interleaving brings them back.
        size = 4 * words.lanes
        dealt = words.view(I8).shuffle([i // 16 * 16 + i % 8 // 2 * 4 + i % 16 // 8 * 2 + i % 2 for i in range(size)])
        planes = [self.table.view(I8).shuffle(range(byte, 64, 4)) for byte in (2, 3)]
        found = {}
        for nibble in (0, 1):
            codes = dealt.lshr(4) if nibble else dealt & 15
            low, high = (looked_up(self.code, plane, codes) for plane in planes)
            for half in (0, 1):
                order = [i // 16 * 16 + half * 8 + i % 16 // 2 + i % 2 * size for i in range(size)]
                pairs = low.shuffle(order, high).view(I32)
                found[4 * half + nibble], found[4 * half + 2 + nibble] = pairs << 16, pairs & -1 << 16
        return [found[turn].view(F32) for turn in range(8)]

    def _computed(self, codes: Value) -> Value:
        fmt = self.fmt
        return tables.decode(self.code, codes, fmt) if isinstance(fmt, Table) else numbers.decode(codes, fmt)


def _permuted(table: Value, words: Value) -> Value:
    """x86's permutes read only as many bits of each word as they need."""
    if words.lanes == 16:
        return words.intrinsic("llvm.x86.avx512.permvar.sf.512", table.ir.type, [table, words])
    halves = (table.shuffle(range(at, at + 8)) for at in (0, 8))
    low, high = (words.intrinsic("llvm.x86.avx2.permps", half.ir.type, [half, words]) for half in halves)
    return low.where(words << 28 < 0, high)
