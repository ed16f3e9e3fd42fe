"""Element formats: what one stored number means."""

import math
import re
from dataclasses import KW_ONLY, dataclass, field

from bittrue.base import names
from bittrue.base.errors import BittrueError, check_count, check_flags
from bittrue.formats import tables
from bittrue.formats.tables import Codebook, LogFormat

ROUNDINGS = ("nearest_even", "nearest_away", "toward_zero", "up", "down", "stochastic")
SPECIALS = ("ieee", "fn", "fnuz", "none")


@dataclass(frozen=True)
class FloatFormat:
    """Sign, exponent and mantissa bits, in that order.

    `specials` says which codes are not numbers. "ieee": the top exponent holds infinity and NaN. "fn": the code with
    every exponent and mantissa bit set is NaN. "fnuz": the code of -0 is NaN. "none": every code is a number.

    >>> fp5 = bt.FloatFormat(3, 1, specials="none")
    >>> fp5.bits, fp5.smallest, fp5.max
    (5, 0.125, 24.0)
    """

    exponent_bits: int
    mantissa_bits: int
    _: KW_ONLY
    bias: int | None = None  # None: 2^(exponent_bits - 1) - 1
    specials: str = "ieee"
    signed: bool = True
    subnormals: bool = True  # False: every code with exponent field 0 is a zero
    zero: bool = True  # False: exponent field 0 is an ordinary binade, as in E8M0
    padding_bits: int = 0  # stored above the others, and ignored
    name: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        check_count("exponent_bits", self.exponent_bits, 1, 11)
        check_count("mantissa_bits", self.mantissa_bits, 0, 52)
        check_count("padding_bits", self.padding_bits, 0, 7)
        check_flags(self, "signed", "subnormals", "zero")
        object.__setattr__(self, "specials", names.choose("kind of specials", self.specials, SPECIALS))
        if self.bias is None:
            object.__setattr__(self, "bias", 2 ** (self.exponent_bits - 1) - 1)
        check_count("bias", self.bias, -126, 1023)
        if not self.name:
            object.__setattr__(self, "name", f"e{self.exponent_bits}m{self.mantissa_bits}")
        if self.specials == "ieee" and not (self.mantissa_bits and self.exponent_bits > 1):
            raise BittrueError(f"{self} has too few bits for IEEE infinity and NaN; use specials='fn' or 'none'.")
        if self.specials == "fnuz" and not (self.signed and self.zero):
            raise BittrueError(f"{self} has no -0 to use as NaN; use specials='fn'.")
        if self.max_code >> self.mantissa_bits == 0:
            raise BittrueError(f"{self} has no normal number; add a bit, or use specials='none'.")
        if not (self.zero or self.subnormals):
            raise BittrueError(f"{self} has no subnormal codes to remove, since zero=False; leave subnormals out.")
        binary64 = (self.bits, self.emax, self.signed, self.smallest) == (64, 1023, True, math.ulp(0))
        if not (binary64 or (self.fits_float32 and self.bits <= 32)):
            raise BittrueError(f"{self} holds values that float32 cannot; use fewer bits or another bias.")

    def __str__(self) -> str:
        return self.name

    @property
    def magnitude_bits(self) -> int:
        return self.exponent_bits + self.mantissa_bits

    @property
    def bits(self) -> int:
        return self.padding_bits + self.signed + self.magnitude_bits

    @property
    def emin(self) -> int:
        """The exponent of the smallest normal number."""
        return self.zero - (self.bias or 0)

    @property
    def emax(self) -> int:
        return (self.max_code >> self.mantissa_bits) - (self.bias or 0)

    @property
    def max_code(self) -> int:
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1}.get(self.specials, 0)
        return (1 << self.magnitude_bits) - 1 - reserved

    @property
    def inf_code(self) -> int | None:
        return self.max_code + 1 if self.specials == "ieee" else None

    @property
    def nan_code(self) -> int | None:
        if self.specials == "ieee":
            return self.max_code + 1 + (1 << self.mantissa_bits - 1)
        return None if self.specials == "none" else self.max_code + 1

    @property
    def max(self) -> float:
        one = 1 << self.mantissa_bits
        return math.ldexp(one + self.max_code % one, self.emax - self.mantissa_bits)

    @property
    def smallest(self) -> float:
        """The least positive value."""
        return math.ldexp(1, self.emin - self.mantissa_bits * (self.zero and self.subnormals))

    @property
    def fits_float32(self) -> bool:
        return self.mantissa_bits <= 23 and self.emax <= 127 and self.emin - self.mantissa_bits >= -149


@dataclass(frozen=True)
class IntFormat:
    """A two's complement or unsigned integer, times 2^-fraction_bits.

    >>> bt.cast([0.3, 9.0], bt.IntFormat(4, fraction_bits=2)).tolist()
    [0.25, 1.75]
    """

    bits: int
    _: KW_ONLY
    signed: bool = True
    fraction_bits: int = 0
    name: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        check_flags(self, "signed")
        check_count("bits", self.bits, 1 + self.signed, 32)
        check_count("fraction_bits", self.fraction_bits, 0, 64)
        if not self.name:
            point = f"q{self.fraction_bits}" if self.fraction_bits else ""
            object.__setattr__(self, "name", f"{'' if self.signed else 'u'}int{self.bits}{point}")

    def __str__(self) -> str:
        return self.name

    @property
    def max_code(self) -> int:
        return (1 << self.bits - self.signed) - 1

    @property
    def nan_code(self) -> None:
        return None

    @property
    def smallest(self) -> float:
        return math.ldexp(1, -self.fraction_bits)

    @property
    def max(self) -> float:
        return self.max_code * self.smallest

    @property
    def min(self) -> float:
        return -self.max - self.smallest if self.signed else 0.0

    @property
    def emax(self) -> int:
        return math.frexp(self.max)[1] - 1

    @property
    def fits_float32(self) -> bool:
        return self.bits <= 24


Format = FloatFormat | IntFormat | LogFormat | Codebook

FP64 = FloatFormat(11, 52, name="fp64")
FP32 = FloatFormat(8, 23, name="fp32")
TF32 = FloatFormat(8, 10, name="tf32")
BF16 = FloatFormat(8, 7, name="bf16")
FP16 = FloatFormat(5, 10, name="fp16")
E5M2 = FloatFormat(5, 2)
E4M3 = FloatFormat(4, 3, specials="fn")
E3M2 = FloatFormat(3, 2, specials="none")
E2M3 = FloatFormat(2, 3, specials="none")
E2M1 = FloatFormat(2, 1, specials="none")
E8M0 = FloatFormat(8, 0, specials="fn", signed=False, zero=False)
UE4M3 = FloatFormat(4, 3, specials="fn", signed=False, padding_bits=1, name="ue4m3")
E4M3_IEEE = FloatFormat(4, 3, name="e4m3_ieee")
E4M3FNUZ = FloatFormat(4, 3, bias=8, specials="fnuz", name="e4m3fnuz")
E5M2FNUZ = FloatFormat(5, 2, bias=16, specials="fnuz", name="e5m2fnuz")
E3M4 = FloatFormat(3, 4)
MXINT8 = IntFormat(8, fraction_bits=6, name="mxint8")
INT32, INT8, INT4 = IntFormat(32), IntFormat(8), IntFormat(4)
UINT8, UINT4 = IntFormat(8, signed=False), IntFormat(4, signed=False)

_FLOATS = (FP64, FP32, TF32, BF16, FP16, E5M2, E4M3, E4M3_IEEE, E4M3FNUZ, E5M2FNUZ, E3M4, E3M2, E2M3, E2M1, E8M0, UE4M3)
_INTEGERS = [IntFormat(bits, signed=signed) for signed in (True, False) for bits in range(1 + signed, 33)]
_LISTED: tuple[Format, ...] = (*_FLOATS, MXINT8, INT32, INT8, INT4, UINT8, UINT4, tables.LNS8, tables.LNS4, tables.NF4)
FORMATS = {fmt.name: fmt for fmt in _LISTED}

# The dtype names that NumPy, ml_dtypes and torch share.
DTYPES: dict[str, Format] = {
    "float64": FP64,
    "float32": FP32,
    "bfloat16": BF16,
    "float16": FP16,
    "float8_e5m2": E5M2,
    "float8_e4m3fn": E4M3,
    "float8_e4m3": E4M3_IEEE,
    "float8_e4m3fnuz": E4M3FNUZ,
    "float8_e5m2fnuz": E5M2FNUZ,
    "float8_e3m4": E3M4,
    "float6_e3m2fn": E3M2,
    "float6_e2m3fn": E2M3,
    "float4_e2m1fn": E2M1,
    "float8_e8m0fnu": E8M0,
    **{fmt.name: fmt for fmt in _INTEGERS if fmt.bits in (2, 4, 8, 16, 32)},
}
_NAMED: dict[str, Format] = FORMATS | DTYPES | {"e4m3fn": E4M3, "ue8m0": E8M0} | {fmt.name: fmt for fmt in _INTEGERS}


def find_format(fmt: object) -> Format | None:
    if isinstance(fmt, Format):
        return fmt
    if (found := names.find(fmt, _NAMED)) or not isinstance(fmt, str):
        return found
    if match := re.fullmatch(r"e(\d\d?)m(\d\d?)", names.fold(fmt)):
        e, m = map(int, match.groups())  # Below 8 bits every code is a number, as in FP6 and FP4.
        return FloatFormat(e, m, specials="ieee" if e + m >= 7 and e > 1 and m else "none")
    if match := re.fullmatch(r"lns(\d\d?)g(\d{1,5})", names.fold(fmt)):
        return LogFormat(int(match[1]), int(match[2]))
    if match := re.fullmatch(r"kmeans([1-8])", names.fold(fmt)):
        return tables.kmeans(int(match[1]))
    return None


def get_format(fmt: Format | str) -> Format:
    if (found := find_format(fmt)) is None:
        raise names.unknown("format", fmt, FORMATS, ", or one like e3m3, int5, uint12, lns6g4 or kmeans4")
    return found
