"""A fused step with few fraction bits, at one fused multiply-add for a vector of terms.

The sum starts from a number so large that its last bit is the step's unit. Rounding it toward zero then floors each
product as it is added. The step wants them cut toward zero instead, which differs for negative ones. So each value of A
is made larger by its own last bit: a positive product's floor stays, a negative one's is always one too low, and the
count of negative products makes that good.
"""

from bittrue.kernels.cpu.panels import WIDTH
from bittrue.kernels.cpu.storage import RUN
from bittrue.kernels.cpu.tile import Tile, cut_to_result
from bittrue.kernels.llvm.code import Memory
from bittrue.kernels.llvm.values import F32, I32, Value


class Floored:
    def __init__(self, tile: Tile, k: Value) -> None:
        self.tile, self.k, code = tile, k, tile.code
        self.a, self.b = code.array(F32, tile.dp.terms * WIDTH), tile.b.plane("values") + k * WIDTH
        with code.loop(0, tile.dp.terms * WIDTH, WIDTH) as i:
            x = (tile.a.plane("values") + k * WIDTH).load(i, WIDTH)
            self.a[i] = (x.bits | 1).view(F32).where(x.eq(0), 0)

    def block(self, acc: Memory, row: Value, column: Value, tops: list[Value]) -> None:
        """`tops` has the bits of 2^E for each row."""
        tile, code, dp, lanes = self.tile, self.tile.code, self.tile.dp, tops[0].lanes
        starts, sums = [], []
        for i, top in enumerate(tops):
            units = (acc.load(i * WIDTH, lanes) * ((254 + dp.align_bits << 23) - top).view(F32)).to(I32)
            for patch in range(dp.terms // RUN):
                a, b = (side.plane("signs") + (self.k // RUN + patch) * WIDTH for side in (tile.a, tile.b))
                units += (b.load(column, lanes) & (a + row)[i]).call("ctpop")
            starts.append((top + ((23 - dp.align_bits << 23) + (1 << 22))).view(F32))
            sums.append(code.variable((starts[-1].bits + units).view(F32)))
        with code.loop(0, dp.terms * WIDTH, 2 * WIDTH) as at:
            for later in (0, WIDTH):
                of_b = (self.b + (at + column)).load(later, lanes)
                for i, total in enumerate(sums):
                    total.value = of_b.call("fma", (self.a + (at + row))[later + i], total.value)
        for i, (total, start) in enumerate(zip(sums, starts, strict=True)):
            acc[i * WIDTH] = cut_to_result(total.value - start, dp)
