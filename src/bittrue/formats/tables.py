"""Element formats whose values are a list: logarithmic numbers and codebooks."""

import math
import struct
from dataclasses import KW_ONLY, InitVar, dataclass, field
from functools import cached_property
from itertools import pairwise
from numbers import Real

from bittrue.base.errors import BittrueError, check_count, check_flags


class TableFormat:
    """`levels` holds every value, ascending, each exact in float32."""

    name: str
    nan_code = None
    fits_float32 = True

    @cached_property
    def levels(self) -> tuple[float, ...]:
        raise NotImplementedError

    def __str__(self) -> str:
        return self.name

    @property
    def max(self) -> float:
        return max(-self.levels[0], self.levels[-1])

    @property
    def smallest(self) -> float:
        return min(abs(level) for level in self.levels if level)

    @property
    def emax(self) -> int:
        return math.frexp(self.max)[1] - 1

    @property
    def signed(self) -> bool:
        return self.levels[0] < 0


@dataclass(frozen=True)
class LogFormat(TableFormat):
    """A sign bit and a magnitude code n. Zero is n = 0, and any other n means 2^((n - bias) / gamma).

    `base`, the ratio of two neighbours, is another way to give `gamma`, the steps in an octave.

    >>> bt.LogFormat(3, gamma=1).levels
    (-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0)
    """

    bits: int
    gamma: float = 8
    _: KW_ONLY
    bias: int | None = None  # None: the middle code means 1
    base: InitVar[float | None] = None
    name: str = field(default="", compare=False)

    def __post_init__(self, base: float | None) -> None:
        check_count("bits", self.bits, 2, 16)
        what, given, least = ("gamma", self.gamma, 0) if base is None else ("base", base, 1)
        if not isinstance(given, Real) or not least < float(given) < math.inf:
            raise BittrueError(f"{what}={given!r} is not allowed; give a number above {least}.")
        gamma = self.gamma if base is None else 1 / math.log2(base)
        object.__setattr__(self, "gamma", round(gamma) if math.isclose(gamma, round(gamma), rel_tol=1e-7) else gamma)
        if self.bias is None:
            object.__setattr__(self, "bias", 1 << self.bits - 2)
        check_count("bias", self.bias, -(1 << 16), 1 << 16)
        if not self.name:
            object.__setattr__(self, "name", f"lns{self.bits}g{self.gamma:.3g}")
        if self.gamma > 1 << 16 or not all(-126 <= self.exponent(n) / self.gamma <= 127 for n in (1, self.max_code)):
            raise BittrueError(f"{self} holds values that float32 cannot; change gamma or the bias.")

    @property
    def max_code(self) -> int:
        return (1 << self.bits - 1) - 1

    def exponent(self, n: int) -> int:
        return n - (self.bias or 0)

    @cached_property
    def levels(self) -> tuple[float, ...]:
        positive = [_float32(2 ** (self.exponent(n) / self.gamma)) for n in range(1, self.max_code + 1)]
        return (*(-level for level in reversed(positive)), 0.0, *positive)


@dataclass(frozen=True)
class Codebook(TableFormat):
    """Code i means values[i]. With `fit`, `quantize` replaces the values by as many found by k-means.

    >>> bt.encode([-0.8, 0.1, 3.0], bt.Codebook((-1, 0, 1))).tolist()
    [0, 1, 2]
    """

    values: tuple[float, ...]
    _: KW_ONLY
    fit: bool = False
    name: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        check_flags(self, "fit")
        try:
            values = tuple(_float32(float(value)) for value in self.values)
        except (TypeError, ValueError, OverflowError):
            values = ()
        if not (
            2 <= len(values) <= 256 and all(map(math.isfinite, values)) and all(x < y for x, y in pairwise(values))
        ):
            raise BittrueError("A codebook needs 2 to 256 finite float32 values, distinct and in ascending order.")
        object.__setattr__(self, "values", values)
        if not self.name:
            object.__setattr__(self, "name", f"codebook{self.bits}")

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @cached_property
    def levels(self) -> tuple[float, ...]:
        return self.values


def _float32(value: float) -> float:
    return float(struct.unpack("<f", struct.pack("<f", value))[0])


def kmeans(bits: int) -> Codebook:
    last = (1 << bits) - 1
    return Codebook(tuple(2 * i / last - 1 for i in range(last + 1)), fit=True, name=f"kmeans{bits}")


# The quantiles of a normal distribution that QLoRA uses (Dettmers et al., 2023), to float32 precision.
_NF4_BELOW = -1, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302, -0.0910500363
_NF4_ABOVE = 0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417, 0.4407098293, 0.5626170039, 0.7229568362, 1
NF4 = Codebook((*_NF4_BELOW, 0, *_NF4_ABOVE), name="nf4")
LNS8, LNS4 = LogFormat(8, 8, name="lns8"), LogFormat(4, 2, name="lns4")
