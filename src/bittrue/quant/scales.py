"""Choosing each block's scale from its largest magnitude.

Each operation here is one float32 rounding, in the order written: BF16-valued data is full of ties, and another order
gives other codes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat, IntFormat
from bittrue.formats.schemes import Scheme
from bittrue.quant.casts import codes_of, values_of

Floats = NDArray[Any]
_ONE, _TINY, _HUGE = np.float32(1), np.finfo(np.float32).tiny, np.finfo(np.float32).max


@dataclass
class Scaling:
    stored: NDArray[Any]  # as `Quantized.scales` gives them
    factors: Floats  # what each block's values are multiplied by on their way to codes
    divide: bool = False  # ... or divided by
    global_scale: np.float32 | None = None
    unsigned_zero: bool = False  # an input of -0 gets code 0


def stores_codes(scheme: Scheme) -> bool:
    return scheme.scale.bits <= 8


def scale_values(stored: NDArray[Any], scheme: Scheme) -> Floats:
    return values_of(stored, scheme.scale) if stores_codes(scheme) else stored


def choose(amax: Floats, scheme: Scheme, tensor_amax: float | None) -> Scaling:
    """A block that holds NaN or infinity gets a NaN scale and zero codes, so that all of it decodes to NaN."""
    with np.errstate(all="ignore"):
        if not scheme.power_of_two:
            amax = amax.astype(np.float32, copy=False)
        top, bad = amax.max(initial=0), None
        if not np.isfinite(top):
            bad = ~np.isfinite(amax)
            amax = np.where(bad, 0, amax)
            top = amax.max()
        top = top if tensor_amax is None else np.float32(tensor_amax)
        if scheme.power_of_two:
            scaling = _power_of_two(amax, scheme)
        elif scheme.global_scale:
            scaling = _two_level(amax, top, scheme)
        else:
            scaling = _one_level(np.full_like(amax, top) if scheme.block == "tensor" else amax, scheme)
    if bad is not None:
        scaling.stored[bad] = scheme.scale.nan_code if stores_codes(scheme) else np.nan
        scaling.factors = np.where(bad, np.nan, scaling.factors)
    return scaling


def _rounded(exact: Floats, scheme: Scheme) -> tuple[NDArray[Any], Floats]:
    """Scales in the scale format: as they are stored, and as values."""
    if scheme.scale == el.FP32:
        return exact, exact
    codes = codes_of(exact, scheme.scale)
    values = values_of(codes, scheme.scale)
    return codes if stores_codes(scheme) else values, values


def _power_of_two(amax: Floats, scheme: Scheme) -> Scaling:
    """With amax = f * 2^p, the scale is 2^(p - emax), doubled if f reaches the rule's threshold."""
    element, scale = scheme.element, scheme.scale
    assert isinstance(scale, FloatFormat)
    info = np.finfo(amax.dtype)
    ulp, largest = 2.0**-info.nmant, element.max / 2.0**element.emax
    precision = element.mantissa_bits if isinstance(element, FloatFormat) else element.max_code.bit_length() - 1
    threshold = {"floor": 2, "ceil": 1 + ulp, "even": 2 - 2.0 ** -(precision + 1), "rceil": largest + ulp}
    if element.emax < 1:  # a subnormal amax may then need more than the least scale
        amax, info = amax.astype(np.float64), np.finfo(np.float64)
    # Adding 2 - threshold to the fraction bits carries into the exponent exactly when f reaches the threshold.
    carry = int((2 - threshold[str(scheme.scale_rule)]) * 2**info.nmant)
    e = (amax.view(f"u{amax.itemsize}") + carry >> info.nmant).view(f"i{amax.itemsize}")
    e -= info.maxexp - 1 + element.emax
    e.clip(max(scale.emin, -127), scale.emax, out=e)
    powers = np.ldexp(_ONE, np.arange(-127, 128))
    stored = e - (scale.emin - scale.zero)
    return Scaling(stored.astype(np.uint8), powers.take(127 - e))


def _one_level(amax: Floats, scheme: Scheme) -> Scaling:
    element = scheme.element
    reach = (element.max - element.min) / 2 if isinstance(element, IntFormat) else 0
    exact = amax / np.float32(reach if scheme.scale_rule == "full" else element.max)
    stored, scales = _rounded(
        np.where(amax == 0, _ONE, exact.clip(max(float(_TINY), scheme.scale.smallest), _HUGE)), scheme
    )
    # torchao multiplies integers by the reciprocal, and divides floats.
    return Scaling(stored, _ONE / scales) if isinstance(element, IntFormat) else Scaling(stored, scales, divide=True)


def _two_level(amax: Floats, top: np.float32, scheme: Scheme) -> Scaling:
    rule, scale = scheme.scale_rule, scheme.scale
    largest, least = np.float32(scheme.element.max), scale.smallest
    reach = np.float32(scheme.element.max * scale.max)
    # Keep the global scale, and the reciprocal of its product with the least block scale, normal numbers.
    top = max(top, np.float32(2 * _TINY * reach / min(least, 1))) if top else reach
    if rule == "torchao":
        g = top / reach
        exact = np.maximum(amax / largest / g, np.float32(least))
        if not amax.all():
            exact[amax == 0] = 2.0**scale.emin if isinstance(scale, FloatFormat) else least
        stored, scales = _rounded(exact, scheme)
        return Scaling(stored, _ONE / g / scales, global_scale=g)
    if rule == "modelopt":
        g = top / reach
        exact = amax / (largest * g)
        stored, scales = _rounded(np.maximum(np.where(exact == 0, _ONE, exact), np.float32(least)), scheme)
        return Scaling(stored, scales * g, divide=True, global_scale=g, unsigned_zero=True)
    if rule == "te":
        inverse = reach / top
        stored, scales = _rounded(amax * (inverse * (_ONE / largest)), scheme)
        factors = np.minimum(_ONE / (scales * (_ONE / inverse)), _HUGE)
        return Scaling(stored, factors, global_scale=_ONE / inverse, unsigned_zero=True)
    inverse = _ONE / top * reach
    scales = _rounded(inverse * (amax / largest), scheme)[1]
    stored, scales = _rounded(np.where(scales == 0, np.float32(max(0.125, least)), scales), scheme)
    return Scaling(stored, scales / inverse, divide=True, global_scale=_ONE / inverse, unsigned_zero=True)
