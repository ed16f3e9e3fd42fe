"""Integers of up to 16 bits, in pairs, which one instruction multiplies and adds."""

from dataclasses import dataclass

from bittrue.formats.elements import IntFormat
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.kernels.cpu.dots import short_dot
from bittrue.kernels.cpu.panels import WIDTH, Panel, Patch
from bittrue.kernels.cpu.steps.serial import add_whole
from bittrue.kernels.cpu.storage import RUN
from bittrue.kernels.cpu.tile import Tile
from bittrue.kernels.llvm.code import Code
from bittrue.kernels.llvm.values import I32, Type, Value

_RUN = 128  # of k: short enough for both panels to stay in the first-level cache


def covers(dp: Datapath) -> bool:
    """A sum that saturates must first fit 32 bits, where one that wraps need not."""
    fits = not dp.saturate or dp.terms << dp.inputs[0].bits + dp.inputs[1].bits <= 1 << 31
    short = all(fmt.max < 1 << 15 for fmt in dp.inputs)
    return dp.kind == "integer" and fits and short and not dp.sparsity and dp.terms % 2 == 0


@dataclass(frozen=True)
class PairLayout:
    fmt: IntFormat

    @property
    def planes(self) -> dict[str, tuple[Type, int]]:
        return {"pairs": (I32, 2 * WIDTH)}

    def pack(self, code: Code, panel: Panel, patch: Patch) -> None:
        spare = 32 - self.fmt.bits if self.fmt.signed else 0
        for k in range(0, RUN, 2):
            low, high = (patch.at(k + i) << spare >> spare for i in range(2))
            panel.plane("pairs")[(patch.k + k) // 2 * WIDTH + patch.row] = low & 0xFFFF | high << 16


def layouts(dp: Datapath) -> list[PairLayout]:
    return [PairLayout(fmt) for fmt in dp.inputs if isinstance(fmt, IntFormat)]


def chain(tile: Tile, start: Value, stop: Value, c_emin: Value, has_c: Value) -> None:
    code, dp, lanes = tile.code, tile.dp, tile.code.target.lanes
    height, run = tile.height(code.target.registers // 4), dp.terms if dp.saturate else _RUN
    spots = [(i, j * lanes) for i in range(height) for j in range(2)]
    with code.loop(start, stop, run) as first, tile.blocks(height, 2 * lanes) as (row, column):
        sums = [code.variable(code.constant(0, I32, lanes)) for _ in spots]
        with code.loop(first // 2 * WIDTH, (first + run).min(stop) // 2 * WIDTH, WIDTH) as at:
            a, b = tile.a.plane("pairs") + (at + row), tile.b.plane("pairs") + (at + column)
            for (i, j), total in zip(spots, sums, strict=True):
                total.value = short_dot(code, total.value, b.load(j, lanes), a[i].spread(lanes))
        acc = tile.at(row, column)
        for (i, j), total in zip(spots, sums, strict=True):
            acc[i * WIDTH + j] = add_whole(total.value, acc.load(i * WIDTH + j, lanes), dp)
