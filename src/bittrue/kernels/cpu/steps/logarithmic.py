"""The logarithmic datapath: a product adds two exponents, and joins the bin of the sum's remainder.

A bin is a sum of powers of two, exact in float64 for as long as `longest_chain` says.
"""

from dataclasses import dataclass

from bittrue.formats.tables import LogFormat
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.kernels.cpu import numbers
from bittrue.kernels.cpu.panels import WIDTH, Panel, Patch
from bittrue.kernels.cpu.storage import RUN
from bittrue.kernels.cpu.tile import Tile
from bittrue.kernels.llvm.code import Code
from bittrue.kernels.llvm.values import F64, I64, Type, Value

_LIFT = 256  # octaves, to make every exponent positive


@dataclass(frozen=True)
class LogLayout:
    """Each element as plus or minus 2^(e // gamma), and e % gamma."""

    fmt: LogFormat

    @property
    def planes(self) -> dict[str, tuple[Type, int]]:
        return {"powers": (F64, 8 * WIDTH), "remainders": (I64, 8 * WIDTH)}

    def pack(self, code: Code, panel: Panel, patch: Patch) -> None:
        fmt, gamma = self.fmt, int(self.fmt.gamma)
        with code.loop(0, RUN) as k:
            codes, at = patch.at(k), (patch.k + k) * WIDTH + patch.row
            e = (codes & fmt.max_code) + (fmt.exponent(0) + _LIFT * gamma)
            power = numbers.power_of_two(e // gamma - _LIFT, F64).where((codes & fmt.max_code).eq(0), 0)
            panel.plane("powers")[at] = power.where(codes > fmt.max_code, -power)
            panel.plane("remainders")[at] = (e % gamma).to(I64)


def layouts(dp: Datapath) -> list[LogLayout]:
    return [LogLayout(fmt) for fmt in dp.inputs if isinstance(fmt, LogFormat)]


def longest_chain(dp: Datapath) -> int:
    formats = [layout.fmt for layout in layouts(dp)]
    least, greatest = (sum(fmt.exponent(fmt.max_code if top else 1) for fmt in formats) for top in (False, True))
    return (1 << 53) >> int(greatest // formats[0].gamma - least // formats[0].gamma)


def chain(tile: Tile, start: Value, stop: Value, c_emin: Value, has_c: Value) -> None:
    code, gamma, lanes = tile.code, int(layouts(tile.dp)[0].fmt.gamma), tile.code.target.lanes // 2
    with tile.blocks(1, lanes) as (row, column):
        bins = [code.variable(code.constant(0, F64, lanes)) for _ in range(gamma)]
        with code.loop(start * WIDTH, stop * WIDTH, WIDTH) as at:
            partner = tile.partner(at, row) + column
            power = tile.a.plane("powers")[at + row] * tile.b.plane("powers").load(partner, lanes)
            remainder = tile.a.plane("remainders")[at + row] + tile.b.plane("remainders").load(partner, lanes)
            carry = remainder >= gamma
            power, remainder = power.where(carry, power + power), remainder.where(carry, remainder - gamma)
            for r, total in enumerate(bins):
                total.value = total.value.where(remainder.eq(r), total.value + power)
        d = tile.at(row, column).load(0, lanes).to(F64)
        for r, total in enumerate(bins):
            d = total.value.call("fma", 2 ** (r / gamma), d)
        tile.at(row, column)[0] = d.to(tile.acc.element)
