"""What every kind of datapath works on: a 32 x 32 tile of accumulators, and the two panels that feed it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bittrue.hardware.datapath import Datapath
from bittrue.kernels import numbers
from bittrue.kernels.code import Code, Memory
from bittrue.kernels.panels import WIDTH, Panel
from bittrue.kernels.values import F32, F64, I64, Value

DEAD = -8192  # the exponent of a zero: no sum with it can set the alignment, and two of them fit 16 bits
_LEAST = -600  # below the exponent of every product, and far inside float64's range


@dataclass
class Tile:
    code: Code
    dp: Datapath
    a: Panel
    b: Panel
    rows: Value  # how many are real; the rest are zero padding, and may be computed or skipped
    columns: Value
    acc: Memory

    @contextmanager
    def blocks(self, height: int, lanes: int) -> Iterator[tuple[Value, Value]]:
        """The row and column of each register-sized block."""
        with self.code.loop(0, self.columns, lanes) as column, self.code.loop(0, self.rows, height) as row:
            yield row, column

    def partner(self, at: Value, row: Value, i: int = 0) -> Value:
        """Where B's elements lie for those of A's row `row + i` at `at`, which is k * WIDTH."""
        return (self.a.plane("partners") + (at + row))[i].to(I64, unsigned=True) if self.dp.sparsity else at

    def at(self, row: Value, column: Value) -> Memory:
        return self.acc + (row * WIDTH + column)


def top_exponent(products: Value, c: Value, c_emin: Value | int, dp: Datapath) -> Value:
    """E, from the largest exponent of a live product and a float32 c."""
    of_c = numbers.exponent(c).max(c_emin).where(c.eq(0), DEAD)
    return products.max(of_c).max(_LEAST if dp.floor is None else dp.floor)


def convert(total: Value, dp: Datapath) -> Value:
    """A step's exact float64 sum as its float32 result. A zero is always +0."""
    return (numbers.round_float(total, dp.sum_format, dp.rounding, dp.result_bits) + 0.0).to(F32)


def cut(x: Value, scale: Value) -> Value:
    """Terms in units of 1 / scale, cut toward zero. Float64 carries infinity and NaN just as the hardware does."""
    return (x.to(F64) * scale).call("trunc")
