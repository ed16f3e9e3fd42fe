"""One number at a time: what a code means, and how an exact value is rounded."""

import math
from fractions import Fraction

from bittrue.formats.elements import FloatFormat, Format, IntFormat
from bittrue.formats.tables import Codebook, LogFormat


def value_of(code: int, fmt: Format) -> float:
    if isinstance(fmt, IntFormat):
        return math.ldexp(code - (1 << fmt.bits) * (code > fmt.max_code), -fmt.fraction_bits)
    if isinstance(fmt, Codebook):
        return fmt.values[code]
    if isinstance(fmt, LogFormat):
        return fmt.levels[fmt.max_code + (code & fmt.max_code)] * (-1 if code > fmt.max_code else 1)
    negative = fmt.signed and code >> fmt.magnitude_bits & 1
    magnitude = code % (1 << fmt.magnitude_bits)
    exponent, mantissa = divmod(magnitude, 1 << fmt.mantissa_bits)
    if magnitude == fmt.inf_code:
        value = math.inf
    elif magnitude > fmt.max_code or (fmt.specials == "fnuz" and negative and magnitude == 0):
        value = math.nan
    elif exponent == 0 and fmt.zero:
        value = math.ldexp(mantissa * fmt.subnormals, fmt.emin - fmt.mantissa_bits)
    else:
        value = math.ldexp(mantissa + (1 << fmt.mantissa_bits), fmt.emin + exponent - fmt.zero - fmt.mantissa_bits)
    return -value if negative else value


def log2_floor(x: Fraction) -> int:
    exponent = x.numerator.bit_length() - x.denominator.bit_length()
    return exponent - (abs(x) < Fraction(2) ** exponent)


def exponent_of(value: float, emin: int) -> int:
    """floor(log2 |value|), except that subnormals are not normalised."""
    return max(math.frexp(value)[1] - 1, emin)


def round_whole(x: Fraction, rounding: str) -> int:
    if rounding == "nearest_away":
        return math.trunc(x + Fraction(1 if x > 0 else -1, 2))
    if rounding == "nearest_even":
        return round(x)
    return math.trunc(x) if rounding == "toward_zero" else math.ceil(x) if rounding == "up" else math.floor(x)


def round_float(x: Fraction, fmt: FloatFormat, rounding: str = "nearest_even", bits: int | None = None) -> float:
    """`x` rounded once to `fmt`, or to `bits` fraction bits. Overflow gives infinity, whatever the rounding."""
    step = Fraction(2) ** (max(log2_floor(x), fmt.emin) - (fmt.mantissa_bits if bits is None else bits))
    magnitude = abs(round_whole(x / step, rounding)) * step
    return math.copysign(math.inf if magnitude > fmt.max else float(magnitude), -1 if x < 0 else 1)


Term = tuple[float, int]  # a value and the exponent that it aligns by; an operand's value includes its block scale


def fma(a: float, b: float, c: float, fmt: FloatFormat) -> float:
    """IEEE 754's a * b + c."""
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    return round_float(exact, fmt) if exact else a * b + c  # the host gives an exact zero its sign
