"""What every kind of datapath works on: a 32 x 32 tile of accumulators, and the two panels that feed it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bittrue.hardware.arithmetic.datapath import LEAST_FLOOR, Datapath
from bittrue.kernels.cpu import numbers
from bittrue.kernels.cpu.panels import WIDTH, Panel, Patch
from bittrue.kernels.cpu.storage import RUN
from bittrue.kernels.llvm.code import Code, Memory
from bittrue.kernels.llvm.values import F32, F64, I8, I32, I64, Value

DEAD = -8192  # the exponent of a zero: no sum with it can set the alignment, and two of them fit 16 bits
WILD = 1 << 14  # a greatest exponent that marks a patch which only a general path can read
RANGES = I32, 4  # the plane that holds each patch's least and greatest exponent
_STEPS_AHEAD = 2
_LINE = 64  # bytes of a cache line


@dataclass
class Tile:
    code: Code
    dp: Datapath
    a: Panel
    b: Panel
    rows: Value  # how many are real; the rest are zero padding, and may be computed or skipped
    columns: Value
    acc: Memory
    one_row: bool

    def height(self, most: int) -> int:
        """Rows in a block of registers that has room for `most`."""
        return 1 if self.one_row else most

    @contextmanager
    def blocks(self, height: int, lanes: int) -> Iterator[tuple[Value, Value]]:
        """The row and column of each register-sized block."""
        with self.code.loop(0, self.columns, lanes) as column, self.code.loop(0, self.rows, height) as row:
            yield row, column

    def prefetch(self, k: Value, row: Value, height: int, planes: tuple[str, ...]) -> None:
        """A comes from far in memory, so each block of rows fetches its share of what a later step will read."""
        first = k + _STEPS_AHEAD * self.dp.k + row * self.dp.terms // WIDTH
        for name in planes:
            size = self.a.planes[name][1]
            for offset in range(0, -(-size * self.dp.terms * height // WIDTH), _LINE):
                self.code.prefetch(self.a.plane(name).view(I8) + (first * size + offset))

    def partner(self, at: Value, row: Value, i: int = 0) -> Value:
        """Where B's elements lie for those of A's row `row + i` at `at`, which is k * WIDTH."""
        return (self.a.plane("partners") + (at + row))[i].to(I64, unsigned=True) if self.dp.sparsity else at

    def exponent_range(self, k: Value) -> tuple[Value, Value]:
        """Bounds on the exponent of any live product in the instruction that starts at `k`."""
        bounds = []
        for panel, span in ((self.a, 1), (self.b, 2 if self.dp.sparsity else 1)):
            least, greatest = self.code.constant(-DEAD, I32), self.code.constant(DEAD, I32)
            length = self.dp.k * span  # A sparse group never straddles two patches.
            aligned = length % RUN == 0 or RUN % length == 0
            for at in (*range(0, length, RUN), *([] if aligned else [length - 1])):
                ranges = panel.plane("ranges") + (k * span + at) // RUN * RUN
                least, greatest = least.min(ranges[0]).min(ranges[2]), greatest.max(ranges[1]).max(ranges[3])
            bounds.append((least, greatest))
        return bounds[0][0] + bounds[1][0], bounds[0][1] + bounds[1][1]

    def at(self, row: Value, column: Value) -> Memory:
        return self.acc + (row * WIDTH + column)


def note_range(panel: Panel, patch: Patch, least: Value, greatest: Value) -> None:
    ranges = panel.plane("ranges") + (patch.k + patch.row // RUN * 2)
    ranges[0], ranges[1] = least.reduce("smin"), greatest.reduce("smax")


def top_exponent(products: Value, c: Value, c_emin: Value | int, dp: Datapath) -> Value:
    """E, from the largest exponent of a live product and a float32 c."""
    of_c = numbers.exponent(c).max(c_emin).where(c.eq(0), DEAD)
    return products.max(of_c).max(LEAST_FLOOR if dp.floor is None else dp.floor)


def convert(total: Value, dp: Datapath) -> Value:
    """A step's exact float64 sum as its float32 result. A zero is always +0."""
    return (numbers.round_float(total, dp.sum_format, dp.rounding, dp.result_bits) + 0.0).to(F32)


def cut(x: Value, scale: Value) -> Value:
    """Terms in units of 1 / scale, cut toward zero. Float64 carries infinity and NaN just as the hardware does."""
    return (x.to(F64) * scale).call("trunc")


def cut_to_result(total: Value, dp: Datapath) -> Value:
    """An exact sum in float32's normal range, rounded toward zero."""
    dropped = (52 if total.element == F64 else 23) - (dp.result_bits or dp.sum_format.mantissa_bits)
    return (total.bits & -1 << dropped).view(total.element)
