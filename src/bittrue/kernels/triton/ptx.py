"""Instructions that Triton has no name for, each beside a twin in plain Triton, which the interpreter runs."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from bittrue.kernels.triton.launch import INTERPRETED

_ADD_CUT = constexpr("{.reg .pred p; setp.lt.s32 p, $3, 0; @p add.rp.f64 $0, $1, $2; @!p add.rm.f64 $0, $1, $2;}")
_ADD_MAX = constexpr("{.reg .b32 t; add.s16x2 t, $1, $2; max.s16x2 $0, t, $3;}")


@triton.jit
def add_floor(x: tensor, y: tensor, total: tensor) -> tensor:
    """total + x * y in float64, rounded down. The product is exact, and leaves the total positive and in its binade."""
    if INTERPRETED:
        nearest = total + x * y
        over = nearest - total > x * y
        total = (nearest.to(tl.int64, bitcast=True) - over.to(tl.int64)).to(tl.float64, bitcast=True)
    else:
        total = tl.inline_asm_elementwise("fma.rm.f64 $0, $1, $2, $3;", "=d,d,d,d", [x, y, total], tl.float64, True, 1)
    return total


@triton.jit
def add_cut(x: tensor, total: tensor) -> tensor:
    """As `add_floor`, but what is added is x cut toward zero."""
    if INTERPRETED:
        nearest = total + x
        over = tl.where(tl.abs(nearest - total) > tl.abs(x), tl.where(x < 0, -1, 1), 0)
        total = (nearest.to(tl.int64, bitcast=True) - over).to(tl.float64, bitcast=True)
    else:
        high = (x.to(tl.int64, bitcast=True) >> 32).to(tl.int32)
        total = tl.inline_asm_elementwise(_ADD_CUT, "=&d,d,d,r", [x, total, high], tl.float64, True, 1)
    return total


@triton.jit
def multiply_cut(x: tensor, y: tensor) -> tensor:
    """x * y in float64, rounded toward zero. y is a power of two, and the product is subnormal, or not finite."""
    if INTERPRETED:
        nearest = x * y
        over = tl.abs(nearest / y) > tl.abs(x)
        product = (nearest.to(tl.int64, bitcast=True) - over.to(tl.int64)).to(tl.float64, bitcast=True)
    else:
        product = tl.inline_asm_elementwise("mul.rz.f64 $0, $1, $2;", "=d,d,d", [x, y], tl.float64, True, 1)
    return product


@triton.jit
def add_max(x: tensor, y: tensor, top: tensor, sm: constexpr) -> tensor:
    """max(x + y, top) in each half of a word. Every half lies from 0 to 0x7BFF, where float16 orders as its bits."""
    if INTERPRETED:
        top = tl.maximum(x + y >> 16, top >> 16) << 16 | tl.maximum(x + y & 0xFFFF, top & 0xFFFF)
    elif sm >= 90:
        top = tl.inline_asm_elementwise(_ADD_MAX, "=r,r,r,r", [x, y, top], tl.int32, True, 1)
    else:
        top = tl.inline_asm_elementwise("max.f16x2 $0, $1, $2;", "=r,r,r", [x + y, top], tl.int32, True, 1)
    return top


@triton.jit
def above(x: tensor, limit: tensor) -> tensor:
    """0xFFFF in each half of a word where x is the greater, unsigned. The limits are negative, finite float16."""
    if INTERPRETED:
        mask = tl.where(x & 0xFFFF > limit & 0xFFFF, 0xFFFF, 0)
        mask |= tl.where(x >> 16 & 0xFFFF > limit >> 16 & 0xFFFF, -0x10000, 0)
    else:
        mask = tl.inline_asm_elementwise("set.lt.u32.f16x2 $0, $1, $2;", "=r,r,r", [x, limit], tl.int32, True, 1)
    return mask


@triton.jit
def prefetch(start: tensor, count: constexpr, line: constexpr) -> None:
    """Ask for `count` elements, `line` to a cache line. An address beyond the array does no harm."""
    if not INTERPRETED:
        addresses = (start + tl.arange(0, 128) * line % count).to(tl.int64)
        tl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [addresses], tl.int32, False, 1)


@triton.jit
def cut_to_float32(x: tensor) -> tensor:
    """The bits of a float64 rounded toward zero, which stops at the largest float32."""
    if INTERPRETED:
        nearest = x.to(tl.float32)
        bits = nearest.to(tl.int32, bitcast=True) - (tl.abs(nearest.to(tl.float64)) > tl.abs(x)).to(tl.int32)
    else:
        bits = tl.inline_asm_elementwise("cvt.rz.f32.f64 $0, $1;", "=r,d", [x], tl.int32, True, 1)
    return bits
