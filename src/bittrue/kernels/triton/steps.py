"""One step of each kind of datapath, for a tile of accumulators.

`a` and `ea` point at a column of the tile's rows, and `b` and `eb` at a row of its columns, in the step's first slot.

The aligned steps add in float64, where every finite product is exact and infinity and NaN act as in the hardware. The
sum starts from 1.5 * 2^52 units, so that float64's own rounding falls on the unit. No input needs another path.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from bittrue.kernels.triton import ptx
from bittrue.kernels.triton.launch import known
from bittrue.kernels.triton.numbers import INF, from_high_word, high_word, power_of_two, round_float
from bittrue.kernels.triton.panels import LIVE


@triton.jit
def alignment(c: tensor, c_emin: tensor, products: tensor, dp: constexpr) -> tensor:
    """E + 1023, from the largest exponent of a live product, likewise biased, and a float64 c."""
    field = high_word(c) >> 20 & 0x7FF  # 0 for a zero, and otherwise above half of any biased emin
    top = tl.maximum(tl.maximum(field, tl.minimum(field + field, c_emin + 1023)), dp.floor + 1023)
    return tl.maximum(products, top)


@triton.jit
def origin(top: tensor, dp: constexpr) -> tensor:
    """The high word of 1.5 * 2^52 units. Where c is not finite it wraps, but to some finite number."""
    return top * (1 << 20) + ((52 - dp.align_bits << 20) + (1 << 19))


@triton.jit
def finish(total: tensor, dp: constexpr) -> tensor:
    """A step's exact sum as its float32 result. A zero is always +0."""
    if dp.rounding == "toward_zero" and dp.result.cut_float32:
        cut = ptx.cut_to_float32(total) & -(1 << 23 - dp.result_bits)
        d = tl.fma(cut.to(tl.float32, bitcast=True), tl.where(tl.abs(total) >= 2.0**128, INF, 1.0), 0.0)
    else:
        d = round_float(total, known(dp.result), known(dp.rounding), dp.result_bits) + 0.0
    return d


@triton.jit
def fused(
    c: tensor, c_emin: tensor, a: tensor, b: tensor, ea: tensor, eb: tensor, dp: constexpr, sm: constexpr
) -> tensor:
    """One fma for each term adds its floor. The hardware cuts toward zero, which gives one unit more wherever a
    product is negative and has a bit below the unit. Those are counted apart, since the places of last bits add.
    """
    height: constexpr = a.shape[-2]
    width: constexpr = b.shape[-1]
    pairs: constexpr = dp.run // 2
    tops = tl.zeros(c.shape, tl.int32)
    for first in range(0, dp.slots // 2, pairs):
        x, y = ea + first * height, eb + first * width
        for i in tl.static_range(pairs):
            tops = ptx.add_max(tl.load(x + i * height), tl.load(y + i * width), tops, sm)
    wide = c.to(tl.float64)
    top = alignment(wide, c_emin, (tl.maximum(tops, tops << 16) >> 16) + (1023 - 2 * LIVE), dp)

    # A carry from the lower half may add 1 to the upper, so places count in twos, and the limit lies between them.
    limits = top * -0x20002 + ((0x8000 + 2 * LIVE + 1 + 2 * (dp.align_bits + 1023)) * 0x10001 - (1 << 32))
    masks = tl.zeros(c.shape, tl.int32)
    for first in range(dp.slots // 2, dp.slots, pairs):
        x, y = ea + first * height, eb + first * width
        for i in tl.static_range(pairs):
            masks -= ptx.above(tl.load(x + i * height) + tl.load(y + i * width), limits)
    raised = masks * 0x20001 >> 16  # The lower half holds its own count, and the upper its count less that.

    start = origin(top, dp)
    total = ptx.add_cut(wide, (start.to(tl.int64) << 32 | raised.to(tl.uint32)).to(tl.float64, bitcast=True))
    for first in range(0, dp.slots, dp.run):
        x, y = a + first * height, b + first * width
        for i in tl.static_range(2 * pairs):
            left = tl.load(x + i * height)
            more = ptx.add_floor(left, tl.load(y + i * width), total)
            total = tl.where(high_word(left) == -0x80000000, total, more) if dp.sparse_group > 0 else more
    return finish(total - from_high_word(start), dp)


@triton.jit
def run_of(a: tensor, b: tensor, first: tensor, dp: constexpr) -> tuple[tensor, tensor]:
    """The operands of one tl.dot."""
    k = first + tl.arange(0, dp.run)
    return tl.load(a + k[None, :] * a.shape[-2]), tl.load(b + k[:, None] * b.shape[-1])


@triton.jit
def grouped(c: tensor, c_emin: tensor, a: tensor, b: tensor, ea: tensor, eb: tensor, dp: constexpr) -> tensor:
    """A group's products share their scales and span under 20 bits, so any real tensor core adds them exactly."""
    height: constexpr = a.shape[-2]
    width: constexpr = b.shape[-1]
    top = tl.zeros(c.shape, tl.int32)
    for group in tl.static_range(known(dp.words)):
        x, y = run_of(a, b, group * dp.run, dp)
        live = tl.dot(tl.abs(x), tl.abs(y)).to(tl.int32, bitcast=True)  # 0, or above every exponent
        top = tl.maximum(top, tl.minimum(live, (tl.load(ea + group * height) + 1023) + tl.load(eb + group * width)))
    wide = c.to(tl.float64)
    top = tl.minimum(alignment(wide, c_emin, top, dp), 1023 + 300)  # which only a c that is not finite exceeds
    # The terms shrink by 2^-512 and then by `down`, which makes the unit the least subnormal float64.
    down = from_high_word((2 * 1023 + dp.align_bits - 1074 + 512 << 20) - top * (1 << 20))
    total = ptx.multiply_cut(wide * 2.0**-512, down)
    for group in tl.static_range(known(dp.words)):
        x, y = run_of(a, b, group * dp.run, dp)
        term = tl.dot(x, y).to(tl.float64)
        if dp.scale.mantissa_bits == 0:
            term *= power_of_two(tl.load(ea + group * height) - 512)
            term *= power_of_two(tl.load(eb + group * width))
        else:  # Any other scale is all in the values.
            term *= 2.0**-512
        total += ptx.multiply_cut(term, down)
    return finish(total * 2.0**512 * from_high_word(top * (1 << 20) + (1074 - 512 - dp.align_bits << 20)), dp)


@triton.jit
def integer(c: tensor, a: tensor, b: tensor, dp: constexpr) -> tensor:
    """A run's sum is a whole number below 2^22, which a real tensor core's float32 holds exactly."""
    total = tl.zeros(c.shape, tl.int32)
    for first in range(0, dp.slots, dp.run):
        x, y = run_of(a, b, first, dp)
        total += tl.dot(x, y).to(tl.int32)
    if dp.saturate:
        total = tl.minimum(tl.maximum(c.to(tl.int64) + total, -0x80000000), 0x7FFFFFFF).to(tl.int32)
    else:
        total += c
    return total


@triton.jit
def serial(c: tensor, a: tensor, b: tensor, dp: constexpr) -> tensor:
    for first in range(0, dp.slots, dp.run):
        for i in tl.static_range(known(dp.run)):
            x, y = tl.load(a + (first + i) * a.shape[-2]), tl.load(b + (first + i) * b.shape[-1])
            c = tl.fma(tl.broadcast_to(x, c.shape), tl.broadcast_to(y, c.shape), c)
    return c
