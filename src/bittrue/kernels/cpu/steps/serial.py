"""Datapaths that need no alignment: IEEE fused multiply-adds in order, and exact integer sums."""

from dataclasses import dataclass

from bittrue.formats.elements import FP64, Format
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.kernels.cpu import numbers
from bittrue.kernels.cpu.panels import WIDTH, Panel, Patch
from bittrue.kernels.cpu.storage import RUN
from bittrue.kernels.cpu.tile import Tile
from bittrue.kernels.llvm.code import Code
from bittrue.kernels.llvm.values import F32, F64, I16, I32, I64, Type, Value


@dataclass(frozen=True)
class PlainLayout:
    fmt: Format
    bits: int  # of each float; 16 keeps the upper half of a float32

    @property
    def planes(self) -> dict[str, tuple[Type, int]]:
        return {"values": ({16: I16, 32: F32, 64: F64}[self.bits], self.bits // 8 * WIDTH)}

    def pack(self, code: Code, panel: Panel, patch: Patch) -> None:
        values = panel.plane("values")
        with code.loop(0, RUN) as k:
            x = numbers.decode(patch.at(k), self.fmt)
            values[(patch.k + k) * WIDTH + patch.row] = (x.bits >> 16 if self.bits == 16 else x).to(values.element)


def needs_float64(dp: Datapath) -> bool:
    """Integers are multiplied as floats too, which is exact while a step's sum fits the significand."""
    if dp.kind == "integer":
        return dp.terms << dp.inputs[0].bits + dp.inputs[1].bits > 1 << 24
    return dp.accumulate == FP64


def layouts(dp: Datapath) -> list[PlainLayout]:
    """Each row of a sparse A loads its own elements of B, so those are halved where that loses nothing."""
    a, b = dp.inputs
    bits = 64 if needs_float64(dp) else 32
    return [
        PlainLayout(a, bits),
        PlainLayout(b, 16 if dp.sparsity and bits == 32 and dp.kind == "integer" and b.bits <= 8 else bits),
    ]


def chain(tile: Tile, start: Value, stop: Value, c_emin: Value, has_c: Value) -> None:
    code, dp = tile.code, tile.dp
    a, b = tile.a.plane("values"), tile.b.plane("values")
    height, lanes = tile.height(4), code.target.lanes * (1 if needs_float64(dp) else 2)
    from_zero = dp.kind == "integer" or dp.c_last
    run = dp.terms if from_zero else 128  # short enough for both panels to stay in the first-level cache
    with code.loop(start, stop, run) as first, tile.blocks(height, lanes) as (row, column):
        acc, zero = tile.at(row, column), code.constant(0, a.element, lanes)
        sums = [code.variable(zero if from_zero else acc.load(i * WIDTH, lanes)) for i in range(height)]
        with code.loop(first, (first + run).min(stop)) as k:
            at = k * WIDTH
            for i, total in enumerate(sums):
                left, right = (a + (at + row))[i], (b + column).load(tile.partner(at, row, i), lanes)
                if b.element == I16:  # the even lanes, then the odd ones
                    words = right.view(I32)
                    right = (words << 16).shuffle(range(lanes), words & -(1 << 16)).view(F32)
                total.value = left.call("fmuladd" if dp.kind == "integer" else "fma", right, total.value)
        for i, total in enumerate(sums):
            if b.element == I16:
                total.value = total.value.shuffle([lane // 2 + lane % 2 * lanes // 2 for lane in range(lanes)])
            acc[i * WIDTH] = _add(total.value, acc.load(i * WIDTH, lanes), dp) if from_zero else total.value


def _add(step: Value, c: Value, dp: Datapath) -> Value:
    return add_whole(step.to(I64 if step.element == F64 else I32), c, dp) if dp.kind == "integer" else step + c


def add_whole(whole: Value, c: Value, dp: Datapath) -> Value:
    if not dp.saturate:
        return whole.to(I32) + c
    return (whole.to(I64) + c.to(I64)).max(-(2**31)).min(2**31 - 1).to(I32)
