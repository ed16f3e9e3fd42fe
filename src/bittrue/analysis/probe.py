"""Finding the datapath that explains a black box.

Moving one product along K shows which products share a step. Constructed dot products then rule out every other
fraction width, rounding and floor, by the reference's arithmetic. What is left must also match on random inputs.
The few datapaths that are not plain fused steps are simply tried.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.base.errors import BittrueError
from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat, Format
from bittrue.formats.schemes import Scheme, element_of
from bittrue.gemm.matmul import matmul
from bittrue.hardware.arithmetic import lookup
from bittrue.hardware.arithmetic.datapath import ASSUMED, Datapath
from bittrue.hardware.gpus import GPUS
from bittrue.quant.arrays import Array, as_codes, format_of, to_numpy
from bittrue.quant.casts import codes_of, floats, natural
from bittrue.quant.quantized import Quantized
from bittrue.reference.dot import chain
from bittrue.reference.numbers import Term, exponent_of
from bittrue.testing.generators import hard_inputs

BlackBox = Callable[[Array, Array, Array], Array]
Floats = NDArray[Any]
_FAR = 256  # the most products that a step can have
_WIDEST = 48  # fraction bits
_ROUNDINGS = ("toward_zero", "nearest_even", "nearest_away", "up", "down")  # in order of preference
_FLOORS = 48  # how far below the accumulator's least exponent a floor is looked for
_MEASURED = [gpu for gpu in GPUS.values() if gpu.instructions[0].known[0] != ASSUMED]


class NoFit(BittrueError):
    """No datapath gives the black box's results."""


@dataclass(frozen=True)
class _Seen:
    a: list[Term]
    b: list[Term]
    c: float
    d: float


class _Subject:
    """The black box, called with arrays in its own types."""

    def __init__(self, fn: BlackBox, inputs: lookup.Inputs, accumulate: Format | str | None) -> None:
        self.fn, self.pair, self.rng = fn, lookup.get_pair(inputs), np.random.default_rng(0)
        a, b = map(element_of, self.pair)
        scaled = [isinstance(side, Scheme) for side in self.pair]
        if not (isinstance(a, FloatFormat) and isinstance(b, FloatFormat) and a.fits_float32 and b.fits_float32):
            raise BittrueError("probe needs float inputs of up to 32 bits, such as 'fp16'; other sums have no steps.")
        if any(scaled) and not all(map(lookup.is_microscaled, self.pair)):
            raise BittrueError(
                "probe takes a format, or an MX or NVFP4 scheme; give the element format, such as 'e4m3'."
            )
        self.formats, self.sum = (a, b), el.FP32
        found = accumulate or format_of(self.raw(np.ones((1, 1)), np.ones((1, 1)), np.zeros((1, 1))))
        total = el.get_format(found) if found else None
        if not isinstance(total, FloatFormat) or total not in (el.FP32, el.FP16, el.BF16):
            raise BittrueError(f"probe needs an fp32, fp16 or bf16 accumulator, not {total}; return that type.")
        self.sum = total

    def call(self, a: Array, b: Array, c: Array) -> NDArray[Any]:
        d = to_numpy(self.fn(a, b, c), "The function's result")
        if d.shape != c.shape:
            raise BittrueError(f"The function returned shape {d.shape}; it must return a @ b + c, of shape {c.shape}.")
        return d

    def raw(self, a: Floats, b: Floats, c: Floats) -> NDArray[Any]:
        """For a [M, K] and b [N, K]. Any block scales are 1."""
        sides: list[Any] = []
        for x, fmt, encoding in zip((a, b), self.formats, self.pair, strict=True):
            codes = codes_of(x, fmt)
            if isinstance(encoding, Scheme):
                ones = codes_of(np.ones(encoding.scales_shape(x.shape)), element_of(encoding.scale))
                sides.append(Quantized.from_codes(encoding, codes, ones))
            else:
                sides.append(natural(codes, fmt))
        return self.call(sides[0], sides[1].T, natural(codes_of(c, self.sum), self.sum))

    def draw(self, fmt: FloatFormat, exponents: NDArray[Any], simple: float = 0.3) -> Floats:
        """Values of `fmt` near 2^exponents, of either sign. Some are powers of two, which make ties."""
        shape = exponents.shape
        significands = np.where(self.rng.random(shape) < simple, 1, 1 + self.rng.random(shape))
        values = self.rng.choice([-1, 1], shape) * significands * 2.0**exponents
        return floats(natural(codes_of(values, fmt), fmt)).astype(np.float64)

    def exponents(self, fmt: FloatFormat, shape: tuple[int, ...], low: int, high: int) -> NDArray[Any]:
        """From low to high, as far as the format reaches."""
        least = fmt.emin - fmt.mantissa_bits
        return self.rng.integers(min(max(low, least), fmt.emax), max(min(high, fmt.emax), least) + 1, shape)


def probe(fn: BlackBox, inputs: lookup.Inputs, accumulate: Format | str | None = None) -> Datapath:
    """The datapath that gives the bits of `fn(a, b, c)`, which computes a @ b + c on NumPy matrices.

    Where no input can tell two datapaths apart, a GPU's is preferred, and then the one with fewer bits.

    >>> found = bt.probe(lambda a, b, c: bt.matmul(a, b, c, gpu="a100"), "fp16")
    >>> found.terms, found.align_bits
    (8, 24)
    """
    with np.errstate(all="ignore"):
        subject = _Subject(fn, inputs, accumulate)
        known = _built_in(subject)
        trials = [(a, b, c, subject.call(a, b, c)) for a, b, c in _random_inputs(subject)]
        for dp in known:
            if (dp.kind != "fused" or dp.c_last) and _confirmed(dp, trials):
                return _found(dp)
        for shape in _step_shapes(subject):
            fitting = sorted(_fitting(subject, shape), key=lambda dp: dp not in known)
            for dp in fitting[:8]:
                if _confirmed(dp, trials):
                    return _found(dp)
    raise NoFit(
        "No datapath fits: no number of terms, fraction bits and rounding gives all of this function's results. "
        "It may split K, promote, or add c after the whole sum; probe a single chain of instructions."
    )


def gpus_with(dp: Datapath) -> list[str]:
    """The architectures and instruction families that have this datapath."""
    found = (
        f"{gpu.architecture} {family}" for gpu, family, other in lookup.variants(_MEASURED, dp.inputs) if other == dp
    )
    return list(dict.fromkeys(found))


def _found(dp: Datapath) -> Datapath:
    return dp.known_by(ASSUMED, "found by probing")


def _built_in(subject: _Subject) -> list[Datapath]:
    """What GPUs do with these types, and a plain loop of fused multiply-adds."""
    first = subject.pair[0]
    scale = (first.scale, first.block) if isinstance(first, Scheme) else (None, Datapath.block)
    found = [
        dp
        for _, _, dp in lookup.variants(_MEASURED, subject.formats)
        if (dp.accumulate, dp.scale, dp.block) == (subject.sum, *scale)
    ]
    loop = [Datapath(subject.formats, kind="fma", terms=1)] if subject.sum == el.FP32 and not scale[0] else []
    return list(dict.fromkeys(loop + found))


def _random_inputs(subject: _Subject) -> Iterator[tuple[Array, Array, Array]]:
    for seed, k in enumerate((300, 37, 3)):
        for case in hard_inputs(subject.pair, 24, 24, k, accumulate=subject.sum, seed=seed):
            yield case.a, case.b, case.c


def _confirmed(dp: Datapath, trials: list[tuple[Any, ...]]) -> bool:
    for a, b, c, d in trials:
        ours, theirs = floats(matmul(a, b, c, datapath=dp)), floats(d).astype(np.float32)
        if ((as_codes(ours) != as_codes(theirs)) & ~(np.isnan(ours) & np.isnan(theirs))).any():
            return False
    return True


def _step_shapes(subject: _Subject) -> list[dict[str, Any]]:
    """Two products in one step give the same bits wherever they stand in it. So move the second away from the first."""
    (fmt_a, fmt_b), trials, columns = subject.formats, 24, 48
    first = subject.draw(fmt_a, subject.exponents(fmt_a, (trials,), -4, 4))
    second = subject.draw(fmt_a, subject.exponents(fmt_a, (trials,), -4, 4))
    second[::2] = -first[::2]
    a = np.zeros((_FAR, trials, _FAR + 1))
    a[:, :, 0], a[np.arange(_FAR), :, 1 + np.arange(_FAR)] = first, second
    b = np.repeat(subject.draw(fmt_b, subject.exponents(fmt_b, (columns, 1), -4, 4)), _FAR + 1, 1)
    c = subject.draw(subject.sum, subject.exponents(subject.sum, (trials, columns), -26, 28))
    d = as_codes(subject.raw(a.reshape(-1, _FAR + 1), b, np.tile(c, (_FAR, 1)))).reshape(_FAR, -1)
    together = [True, *(d == d[0]).all(1).tolist()]  # with k = 0, unless even k = 1 is apart from it
    terms = together.index(False) if False in together else 1
    side = subject.pair[0]
    scale = {"scale": side.scale, "block": side.block} if isinstance(side, Scheme) else {}
    return [{"terms": count} | scale for count in dict.fromkeys((terms, 1))]


def _observe(subject: _Subject, dp: Datapath, a: Floats, b: Floats, c: Floats) -> list[_Seen]:
    d = floats(subject.raw(a, b, c)).tolist()
    sides = [
        [[(x, exponent_of(x, fmt.emin)) for x in row] + [(0.0, 0)] * (-len(row) % dp.k) for row in m.tolist()]
        for m, fmt in zip((a, b), subject.formats, strict=True)
    ]
    return [_Seen(sides[0][i], sides[1][j], c[i, j].item(), d[i][j]) for i, j in np.ndindex(c.shape)]


def _constructed(subject: _Subject, dp: Datapath) -> list[_Seen]:
    """Two large terms cancel and leave a small one, which shows how it was cut; or a small term nudges a large c."""
    (fmt_a, fmt_b), total, seen = subject.formats, subject.sum, []
    small = min(2, dp.k - 1)  # a third k in the first step
    for reach in (0, 15, 2):
        top_a, top_b = (min(reach, fmt.emax) for fmt in subject.formats)
        top_b = min(top_b, total.emax - 2 - top_a) if dp.terms < 2 else top_b
        a, b = np.zeros((36, small + 1)), np.ones((10, small + 1))
        a[:, small] = subject.draw(fmt_a, subject.exponents(fmt_a, (36,), top_a - _WIDEST // 2, top_a))
        b[:, small] = subject.draw(fmt_b, subject.exponents(fmt_b, (10,), top_b - _WIDEST // 2, top_b))
        c = subject.draw(
            total, subject.exponents(total, (36, 10), top_a + top_b - _WIDEST, top_a + top_b + _WIDEST // 2)
        )
        if dp.terms > 1:
            a[:24, 0], b[:, 0], b[:, 1] = 2.0**top_a, 2.0**top_b, 2.0**top_b
            a[:16, 1] = -(2.0**top_a)
            a[:8, 2:] = 0
        near = (a[16:28, None, 0] * b[:, 0]).clip(-total.max, total.max)
        c[16:28] = np.where(near == 0, c[16:28], -floats(natural(codes_of(near, total), total)))
        seen += _observe(subject, dp, a, b, c)
    # A full step of like products carries as far as any sum can, and so rounds if any does.
    left, right = (abs(subject.draw(fmt, np.zeros((12, dp.k)), simple=0)) for fmt in subject.formats)
    left[::2] *= -1
    return seen + _observe(subject, dp, left, right, subject.draw(total, np.zeros((12, 12)), simple=0))


def _faint(subject: _Subject, dp: Datapath) -> list[_Seen]:
    """With no c, and products near the accumulator's underflow, the floor sets the alignment."""
    total, k = subject.sum, min(dp.k, 6)
    centre = (total.emin - total.mantissa_bits) // 2
    a, b = (subject.draw(fmt, subject.exponents(fmt, (20, k), centre - 8, centre + 6)) for fmt in subject.formats)
    return _observe(subject, dp, a, b, np.zeros((20, 20)))


def _explains(dp: Datapath, seen: list[_Seen]) -> bool:
    for i, case in enumerate(seen):
        d = chain(case.a, case.b, case.c, dp.sum_format.emin, dp)
        if d != case.d and not (math.isnan(d) and math.isnan(case.d)):
            seen.insert(0, seen.pop(i))  # What rules out one candidate is likely to rule out the next.
            return False
    return True


def _fitting(subject: _Subject, shape: dict[str, Any]) -> list[Datapath]:
    try:
        plain = Datapath(subject.formats, subject.sum, **shape)
    except BittrueError:
        return []
    seen, most = _constructed(subject, plain), subject.sum.mantissa_bits
    used = max((_fraction_bits(case.d) for case in seen), default=most)
    candidates = []
    for align_bits, rounding in product(range(1, _WIDEST), _ROUNDINGS):
        for result_bits in dict.fromkeys([None, used if 0 < used < most else None]):
            with suppress(BittrueError):
                candidates.append(replace(plain, align_bits=align_bits, rounding=rounding, result_bits=result_bits))
    if not (survivors := [dp for dp in candidates if _explains(dp, seen)]):
        return []
    faint, emin = _faint(subject, plain), subject.sum.emin
    known = _built_in(subject)
    fitting = []
    for dp in survivors:
        usual = [other.floor for other in known if other.kind == "fused" and replace(other, floor=None) == dp]
        floors = (replace(dp, floor=floor) for floor in (*usual, None, *range(emin, emin - _FLOORS, -1)))
        fitting += [found] if (found := next((other for other in floors if _explains(other, faint)), None)) else []
    return fitting


def _fraction_bits(x: float) -> int:
    digits = abs(x.as_integer_ratio()[0]) if math.isfinite(x) else 0
    return (digits // (digits & -digits)).bit_length() - 1 if digits else 0
