"""Vector code for number formats: rounding, and the way between values and codes."""

import math

from bittrue.formats.elements import BF16, E8M0, FloatFormat, Format, IntFormat
from bittrue.kernels.llvm.values import F32, F64, I32, I64, Type, Value

_LAYOUT = {F32: (I32, 23, 127), F64: (I64, 52, 1023)}  # integer twin, mantissa bits, bias


def float_type(fmt: Format) -> Type:
    return F32 if fmt.fits_float32 else F64


def exponent(x: Value) -> Value:
    """floor(log2 |x|) for a normal x; less than any of those for the others, and more for infinity and NaN."""
    _, mantissa_bits, bias = _LAYOUT[x.element]
    return (x.bits.lshr(mantissa_bits) & 2 * bias + 1) - bias


def power_of_two(n: Value, element: Type) -> Value:
    """2^n, which must be a normal number."""
    whole, mantissa_bits, bias = _LAYOUT[element]
    return ((n + bias).to(whole) << mantissa_bits).view(element)


def scaled(x: Value, n: Value) -> Value:
    """x * 2^n, where 2^n itself may be out of range."""
    return x * power_of_two(n >> 1, x.element) * power_of_two(n - (n >> 1), x.element)


def round_whole(x: Value, rounding: str, noise: Value | None = None) -> Value:
    """A float rounded to a whole number. `noise` is uniform in (0, 1), for stochastic rounding."""
    if name := {"nearest_even": "rint", "toward_zero": "trunc", "up": "ceil", "down": "floor"}.get(rounding):
        return x.call(name)
    cut = x.call("trunc")
    away = abs(x - cut) >= 0.5 if noise is None else abs(x - cut) > noise.to(x.element)
    return cut.where(away, cut + x.like(1).call("copysign", x))


def round_float(x: Value, fmt: FloatFormat, rounding: str = "nearest_even", bits: int | None = None) -> Value:
    """Float64 lanes rounded once to `fmt`, or to `bits` fraction bits. Overflow gives infinity."""
    unit = exponent(x).max(fmt.emin).min(fmt.emax + 1) - (fmt.mantissa_bits if bits is None else bits)
    y = round_whole(x * power_of_two(-unit, F64), rounding) * power_of_two(unit, F64)
    return y.where(abs(y) > fmt.max, y * math.inf)


def noise_at(index: Value, seed: Value) -> Value:
    """Uniform in (0, 1), from the seed and the index alone: the top 23 bits of SplitMix64's output at that place."""
    z = seed + (index + 1) * 0x9E3779B97F4A7C15
    z = (z ^ z.lshr(30)) * 0xBF58476D1CE4E5B9
    z = (z ^ z.lshr(27)) * 0x94D049BB133111EB
    return (z.lshr(41).to(I32).to(F32) + 0.5) * 2.0**-23


def encode(x: Value, fmt: FloatFormat | IntFormat, rounding: str, overflow: str, noise: Value | None) -> Value:
    """32-bit codes.

    `overflow` is "ieee", "saturate", "keep_infinity" (which saturates finite values only) or "symmetric" (which also
    keeps integers off their most negative code).
    """
    if isinstance(fmt, IntFormat):
        x = x if fmt.fits_float32 else x.to(F64)
        least = max(fmt.min, -fmt.max) if overflow == "symmetric" else fmt.min
        whole = round_whole(x.where(x.ne(x), 0).max(least).min(fmt.max) * (1 / fmt.smallest), rounding, noise)
        return whole.to(_LAYOUT[x.element][0]).to(I32) & (1 << fmt.bits) - 1
    if (fmt, x.element, rounding, overflow) == (BF16, F32, "nearest_even", "ieee"):  # the upper half, with a carry
        upper = x.bits.lshr(16)
        return (x.bits + (upper & 1) + 0x7FFF).lshr(16).where(x.ne(x), upper & 0x8000 | (fmt.nan_code or 0))
    if not (-100 < fmt.emin <= fmt.mantissa_bits < 23 and fmt.emax < 100):  # else float32 holds every step
        x = x.to(F64)
    whole_type = _LAYOUT[x.element][0]
    negative, nan = x.bits < 0, x.ne(x)
    size = abs(x).where(~(abs(x) < 2.0 ** (fmt.emax + 1)), 2.0 ** (fmt.emax + 1))
    e = exponent(size).max(fmt.emin)
    steps = size * power_of_two(fmt.mantissa_bits - e, x.element)
    if fmt.emin > fmt.mantissa_bits:  # scaling down could flush the least float64, which "up" must not
        steps = steps.where(steps.eq(0) & size.ne(0), 2.0**-1000)
    if rounding in ("up", "down"):
        steps = steps.call("copysign", x)
    whole = round_whole(steps, rounding, noise)
    if not fmt.subnormals:  # below the least normal number, the only other choice is zero
        one = 2.0**fmt.mantissa_bits
        share = (steps / one).where((steps / one).eq(0), steps)
        whole = whole.where(abs(steps) < one, round_whole(share, rounding, noise) * one)
    code = (e - fmt.emin << fmt.mantissa_bits) + abs(whole).to(whole_type)
    if not fmt.zero:
        code = (code - (1 << fmt.mantissa_bits)).max(0)

    infinite, beyond = abs(x).eq(math.inf), fmt.inf_code or fmt.nan_code
    if overflow == "ieee" and beyond:  # as in IEEE 754, a finite value that rounds toward zero stops at the largest
        outward = {"toward_zero": infinite, "up": ~negative | infinite, "down": negative | infinite}.get(rounding)
        over = code > fmt.max_code
        code = code.min(fmt.max_code).where(over if outward is None else over & outward, beyond)
        if not fmt.zero:
            nan |= x.eq(0)
    else:
        code = code.min(fmt.max_code)
        if overflow == "keep_infinity" and fmt.inf_code:
            code = code.where(infinite, fmt.inf_code)
    if not fmt.signed:
        code, nan = code.where(x < 0, 0), nan | (x < 0)
    code = code.where(nan, fmt.nan_code or 0)
    if fmt.signed:
        negative &= code.ne(0) if fmt.specials == "fnuz" else negative
        code |= negative.to(whole_type) << fmt.magnitude_bits
    return code.to(I32)


def split(code: Value, fmt: FloatFormat) -> tuple[Value, Value]:
    """The float32 significand of each code (or infinity, or NaN), and its exponent. Subnormals are not normalised."""
    magnitude = code & (1 << fmt.magnitude_bits) - 1
    field = magnitude.lshr(fmt.mantissa_bits).max(int(fmt.zero))
    digits = magnitude - (field - 1 << fmt.mantissa_bits)
    if not fmt.subnormals:
        digits = digits.where(magnitude < 1 << fmt.mantissa_bits, 0)
    return _finished(digits.to(F32) * 2.0**-fmt.mantissa_bits, code, fmt), field + (fmt.emin - fmt.zero)


def _finished(size: Value, code: Value, fmt: FloatFormat) -> Value:
    """`size` with the code's sign, or the infinity or NaN that the code stands for."""
    magnitude = code & (1 << fmt.magnitude_bits) - 1
    if fmt.specials == "fnuz":
        size = size.where((code & (2 << fmt.magnitude_bits) - 1).eq(1 << fmt.magnitude_bits), math.nan)
    elif fmt.nan_code:
        size = size.where(magnitude > fmt.max_code, math.nan)
    if fmt.inf_code:
        size = size.where(magnitude.eq(fmt.inf_code), math.inf)
    return (size.bits | code.lshr(fmt.magnitude_bits) << 31).view(F32) if fmt.signed else size


def decode(code: Value, fmt: Format) -> Value:
    """The value of each code, as float32 if that holds the format and otherwise as float64."""
    if isinstance(fmt, IntFormat):
        spare = 32 - fmt.bits
        whole = code << spare >> spare if fmt.signed else code
        return whole.to(float_type(fmt), unsigned=not fmt.signed and fmt.bits == 32) * fmt.smallest
    assert isinstance(fmt, FloatFormat)
    if fmt.bits == 64:
        return code.view(F64)
    if (fmt.exponent_bits, fmt.emin, fmt.specials, fmt.signed, fmt.subnormals) == (8, -126, "ieee", True, True):
        return (code << 23 - fmt.mantissa_bits).view(F32)
    if fmt == E8M0:  # whose least value is subnormal in float32
        return _finished(((code & 0xFF) << 23).max(1 << 22).view(F32), code, fmt)
    if fmt.subnormals and fmt.zero and fmt.emin > -100 and fmt.emax < 100:
        # Read as if it were normal, a subnormal s comes out as x = (s + 2^emin) / 2.
        x = (((code & (1 << fmt.magnitude_bits) - 1) << 23 - fmt.mantissa_bits) + (fmt.emin + 126 << 23)).view(F32)
        return _finished(x.min(x.call("fmuladd", 2, -(2.0**fmt.emin))), code, fmt)
    significand, e = split(code, fmt)
    return significand * power_of_two(e, F32) if fmt.emin >= -126 else scaled(significand, e)
