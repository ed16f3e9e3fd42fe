"""Number formats in Triton: rounding, and the way between values and codes."""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from bittrue.formats.elements import FloatFormat, IntFormat

INF = tl.constexpr(float("inf"))


@dataclass(frozen=True)
class Element:
    """A format, as the plain fields that a kernel can be specialised on. An integer is mantissa * 2^emin."""

    bits: int
    signed: bool
    emin: int
    emax: int
    max_code: int
    is_float: bool = False
    mantissa_bits: int = 0
    magnitude_bits: int = 0
    inf_code: int = 0  # 0: it has none
    nan_code: int = 0
    fnuz: bool = False
    zero: int = 1
    subnormals: bool = True
    cut_float32: bool = False  # a code is the upper bits of a float32


@cache
def element(fmt: FloatFormat | IntFormat) -> Element:
    if isinstance(fmt, IntFormat):
        return Element(fmt.bits, fmt.signed, -fmt.fraction_bits, fmt.emax, fmt.max_code)
    upper = (fmt.exponent_bits, fmt.emin, fmt.specials, fmt.signed, fmt.subnormals) == (8, -126, "ieee", True, True)
    return Element(
        *(fmt.bits, fmt.signed, fmt.emin, fmt.emax, fmt.max_code, True, fmt.mantissa_bits, fmt.magnitude_bits),
        *(fmt.inf_code or 0, fmt.nan_code or 0, fmt.specials == "fnuz", int(fmt.zero), fmt.subnormals, upper),
    )


@triton.jit
def high_word(x: tensor) -> tensor:
    return (x.to(tl.int64, bitcast=True) >> 32).to(tl.int32)


@triton.jit
def from_high_word(word: tensor) -> tensor:
    return (word.to(tl.int64) << 32).to(tl.float64, bitcast=True)


@triton.jit
def exponent(x: tensor) -> tensor:
    """floor(log2 |x|) for a normal float64; less than any of those for the others, and more for infinity and NaN."""
    return (high_word(x) >> 20 & 0x7FF) - 1023


@triton.jit
def power_of_two(n: tensor) -> tensor:
    """2^n, which must be a normal float64."""
    return from_high_word((n + 1023) << 20)


@triton.jit
def with_sign(size: tensor, x: tensor) -> tensor:
    """A float64 that is not negative, with the sign of x."""
    sign = (high_word(x) & -0x80000000).to(tl.int64) << 32
    return (size.to(tl.int64, bitcast=True) | sign).to(tl.float64, bitcast=True)


@triton.jit
def round_size(size: tensor, negative: tensor, rounding: constexpr, noise: tensor) -> tensor:
    """A float64 magnitude below 2^52, rounded to a whole number. `noise` is uniform in (0, 1)."""
    if rounding == "nearest_even":
        whole = (size + 2.0**52) - 2.0**52
    else:
        whole = tl.floor(size)
        if rounding == "nearest_away":
            whole += (size - whole >= 0.5).to(tl.float64)
        elif rounding == "stochastic":
            whole += (size - whole > noise).to(tl.float64)
        elif rounding != "toward_zero":
            whole += ((size > whole) & (negative == (rounding == "down"))).to(tl.float64)
    return whole


@triton.jit
def round_float(x: tensor, fmt: constexpr, rounding: constexpr, bits: constexpr) -> tensor:
    """A float64 rounded once to `bits` fraction bits in `fmt`'s range, as float32. Overflow gives infinity."""
    if rounding == "nearest_even" and bits == 23:
        y = x.to(tl.float32)
    else:
        unit = tl.minimum(tl.maximum(exponent(x), fmt.emin), fmt.emax + 1) - bits
        size = round_size(tl.abs(x) * power_of_two(-unit), x < 0, rounding, None) * power_of_two(unit)
        y = with_sign(tl.where(size >= 2.0 ** (fmt.emax + 1), INF, size), x).to(tl.float32)
    return y


@triton.jit
def load_codes(row: tensor, k: tensor, step: tensor, mask: tensor, bits: constexpr) -> tensor:
    """Codes `step` apart, or zero outside the mask. Those below 8 bits are a stream, the first lowest."""
    if bits >= 8:
        code = tl.load(row + k * step, mask, 0)
        if bits < 32:
            code = code.to(tl.int32) & (1 << bits) - 1
    else:
        byte, shift = row + (k * bits >> 3) * step, (k * bits & 7).to(tl.int32)
        code = tl.load(byte, mask, 0).to(tl.int32)
        if 8 % bits != 0:
            code |= tl.load(byte + step, mask & (shift + bits > 8), 0).to(tl.int32) << 8
        code = code >> shift & (1 << bits) - 1
    return code


@triton.jit
def split(code: tensor, fmt: constexpr) -> tuple[tensor, tensor]:
    """The float32 significand of each code (or infinity, or NaN), and its exponent. Subnormals are not normalised."""
    magnitude = code & (1 << fmt.magnitude_bits) - 1
    field = tl.maximum(magnitude >> fmt.mantissa_bits, fmt.zero)
    digits = magnitude - (field - 1 << fmt.mantissa_bits)
    if not fmt.subnormals:
        digits = tl.where(magnitude < 1 << fmt.mantissa_bits, 0, digits)
    word = (digits.to(tl.float32) * 2.0**-fmt.mantissa_bits).to(tl.int32, bitcast=True)
    negative = code >> fmt.magnitude_bits & 1
    if fmt.fnuz:
        word = tl.where((magnitude == 0) & (negative == 1), 0x7FC00000, word)
    elif fmt.nan_code != 0:
        word = tl.where(magnitude > fmt.max_code, 0x7FC00000, word)
    if fmt.inf_code != 0:
        word = tl.where(magnitude == fmt.inf_code, 0x7F800000, word)
    if fmt.signed:
        word |= negative << 31
    return word.to(tl.float32, bitcast=True), field + (fmt.emin - fmt.zero)


@triton.jit
def decode(code: tensor, fmt: constexpr) -> tensor:
    """The value of each code, as float32 if that holds the format and otherwise as float64."""
    if fmt.bits == 64:
        x = code.to(tl.float64, bitcast=True)
    elif not fmt.is_float:
        whole = code << 32 - fmt.bits >> 32 - fmt.bits if fmt.signed else code.to(tl.uint32, bitcast=True)
        x = whole.to(tl.float32 if fmt.bits <= 24 else tl.float64) * 2.0**fmt.emin
    elif fmt.cut_float32:
        x = (code << 23 - fmt.mantissa_bits).to(tl.float32, bitcast=True)
    else:  # Either half of the exponent is normal. A GPU's multiply would lose the sign of a NaN.
        significand, e = split(code, fmt)
        x = significand * ((e >> 1) + 127 << 23).to(tl.float32, bitcast=True)
        x *= (e - (e >> 1) + 127 << 23).to(tl.float32, bitcast=True)
        x = tl.where(significand != significand, significand, x)
    return x


@triton.jit
def noise_at(index: tensor, seed_high: tensor, seed_low: tensor) -> tensor:
    """Uniform in (0, 1), from the seed and the index alone: the top 23 bits of SplitMix64's output at that place."""
    seed = (seed_high.to(tl.int64) << 32 | seed_low.to(tl.int64) & 0xFFFFFFFF).to(tl.uint64, bitcast=True)
    z = seed + (index + 1).to(tl.uint64, bitcast=True) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return ((z >> 41).to(tl.int32).to(tl.float64) + 0.5) * 2.0**-23


@triton.jit
def encode(x: tensor, fmt: constexpr, rounding: constexpr, overflow: constexpr, noise: tensor) -> tensor:
    """32-bit codes of float32 or float64 values. kernels/cpu/numbers.py says what each `overflow` means."""
    negative = x.to(tl.int32 if x.dtype == tl.float32 else tl.int64, bitcast=True) < 0
    nan, size = x != x, tl.abs(x.to(tl.float64))
    if not fmt.is_float:
        lowest: constexpr = (fmt.max_code + (overflow != "symmetric")) * fmt.signed
        steps = tl.where(nan, 0, tl.minimum(size * 2.0**-fmt.emin, 2.0**40))
        whole = round_size(steps, negative, rounding, noise).to(tl.int64)
        whole = tl.where(negative, -tl.minimum(whole, lowest), tl.minimum(whole, fmt.max_code))
        code = (whole & (1 << fmt.bits) - 1).to(tl.int32)
    else:
        infinite, size = size == INF, tl.where(size < 2.0 ** (fmt.emax + 1), size, 2.0 ** (fmt.emax + 1))
        size = tl.where((size < 2.0**-500) & (size != 0), 2.0**-500, size)  # which no scaling below can flush
        e, one = tl.maximum(exponent(size), fmt.emin), 2.0**fmt.mantissa_bits
        steps = size * power_of_two(fmt.mantissa_bits - e)
        whole = round_size(steps, negative, rounding, noise)
        if not fmt.subnormals:  # below the least normal number, the only other choice is zero
            whole = tl.where(steps < one, round_size(steps * (1 / one), negative, rounding, noise) * one, whole)
        code = ((e - fmt.emin).to(tl.int64) << fmt.mantissa_bits) + whole.to(tl.int32)
        if not fmt.zero:
            code = tl.maximum(code - (1 << fmt.mantissa_bits), 0)
        over, code = code > fmt.max_code, tl.minimum(code, fmt.max_code)
        if overflow == "ieee" and fmt.nan_code != 0:  # A finite value that rounds toward zero stops at the largest.
            if rounding == "toward_zero":
                over &= infinite
            elif rounding == "up" or rounding == "down":
                over &= infinite | (negative == (rounding == "down"))
            code = tl.where(over, fmt.inf_code if fmt.inf_code != 0 else fmt.nan_code, code)
            if not fmt.zero:
                nan |= x == 0
        elif overflow == "keep_infinity" and fmt.inf_code != 0:
            code = tl.where(infinite, fmt.inf_code, code)
        code = tl.where(nan if fmt.signed else nan | (x < 0), fmt.nan_code, code)
        if fmt.signed:
            code |= (negative & (code != 0) if fmt.fnuz else negative).to(tl.int64) << fmt.magnitude_bits
        code = code.to(tl.int32)
    return code
