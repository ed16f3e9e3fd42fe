"""From codes to values, in any format."""

from bittrue.formats.elements import E2M1, FloatFormat, IntFormat
from bittrue.kernels import numbers, tables
from bittrue.kernels.code import Code
from bittrue.kernels.tables import Table
from bittrue.kernels.values import F32, I32, Value, joined

Record = FloatFormat | IntFormat | Table


class Decoder:
    """Make one outside the loops. On x86 it keeps a 4-bit format's 16 values in registers, and looks them up."""

    def __init__(self, code: Code, fmt: Record) -> None:
        self.code, self.fmt, self.table = code, fmt, None
        lanes = code.target.lanes
        if fmt.bits == 4 and lanes > (8 if isinstance(fmt, IntFormat) else 4):
            table = self._computed(code.vector(list(range(16)), I32))
            self.table = table if table.element == F32 else None

    def values(self, words: Value) -> Value:
        """Of the lowest code in each word."""
        lanes = self.code.target.lanes
        if self.table is None:
            return self._computed(words & (1 << self.fmt.bits) - 1 if self.fmt.bits < 32 else words)
        parts = (words.shuffle(range(at, at + lanes)) for at in range(0, words.lanes, lanes))
        return joined([self._looked_up(self.table, part) for part in parts])

    def _looked_up(self, table: Value, words: Value) -> Value:
        def permuted(values: Value) -> Value:
            name = "llvm.x86.avx512.permvar.sf.512" if words.lanes == 16 else "llvm.x86.avx2.permps"
            return words.intrinsic(name, values.ir.type, [values, words])

        if words.lanes == 16:
            return permuted(table)
        low, high = table.shuffle(range(8)), table.shuffle(range(8, 16))
        if self.fmt != E2M1:
            return permuted(low).where(words << 28 < 0, permuted(high))
        # The shift brings the sign, and three more bits, which the table takes out again.
        marked = low.bits ^ self.code.vector(list(range(8)), I32) << 28
        return (permuted(marked.view(F32)).bits ^ words << 28).view(F32)

    def _computed(self, codes: Value) -> Value:
        fmt = self.fmt
        return tables.decode(self.code, codes, fmt) if isinstance(fmt, Table) else numbers.decode(codes, fmt)
