"""From values to a Quantized tensor: measure the blocks, choose their scales, encode."""

import math
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue import names
from bittrue.errors import BittrueError
from bittrue.formats.schemes import Scheme, get_scheme
from bittrue.kernels import elementwise
from bittrue.quant import scales
from bittrue.quant.arrays import Array, device_of, is_tensor, to_numpy
from bittrue.quant.casts import floats, rounding_and_seed
from bittrue.quant.quantized import Quantized, as_rows, checked_axis, row_factors


def quantize(
    x: Array,
    scheme: Scheme | str,
    *,
    axis: int = -1,
    block: int | str | None = None,
    scale_rule: str | None = None,
    clip: str = "max",
    amax: float | None = None,
    rounding: str = "nearest_even",
    seed: int | None = None,
) -> Quantized:
    """`x` in blocks along `axis`. `block` and `scale_rule` replace the scheme's own.

    `amax` stands in for the tensor's largest magnitude, for a per-tensor scale that is static or shared.
    """
    scheme = get_scheme(scheme).varied(block=block, scale_rule=scale_rule)
    names.choose("clip", clip, ["max"])
    rounding, seed = rounding_and_seed(rounding, seed)
    array = floats(to_numpy(x))
    axis = checked_axis(axis, array.shape)
    moved = np.moveaxis(array, axis, -1)
    with np.errstate(over="ignore"):  # Only scaling by a power of two is exact, and so gains from float64.
        rows = np.ascontiguousarray(as_rows(moved), None if scheme.power_of_two else np.float32)

    scaling = scales.choose(_block_amax(rows, moved.shape, scheme), scheme, _checked_amax(amax, scheme))
    if scaling.unsigned_zero:
        rows = rows + np.float32(0)
    factors = row_factors(scaling.factors, scheme, moved.shape[:-1], scaling.divide)
    packed = elementwise.encode(rows, scheme.element, rounding, "saturate", seed=seed, packed=True, factors=factors)
    packed = packed.reshape(*moved.shape[:-1], packed.shape[1])
    return Quantized(scheme, array.shape, axis, packed, scaling.stored, scaling.global_scale, device_of(x))


def _checked_amax(amax: Any, scheme: Scheme) -> float | None:
    if amax is None:
        return None
    if not scheme.uses_tensor_amax:
        raise BittrueError(f"{scheme} has no per-tensor scale, so amax would do nothing; leave it out.")
    if (is_tensor(amax) or isinstance(amax, np.ndarray)) and math.prod(amax.shape) == 1:
        amax = amax.item()
    if not (isinstance(amax, Real) and 0 <= float(amax) <= float(np.finfo(np.float32).max)):
        raise BittrueError(f"amax={amax!r} is not allowed; give one finite number, zero or more.")
    return float(amax)


def _block_amax(rows: NDArray[Any], shape: tuple[int, ...], scheme: Scheme) -> NDArray[Any]:
    amax = elementwise.block_amax(rows, scheme.block if isinstance(scheme.block, int) else None)
    amax = amax.reshape(*shape[:-1], amax.shape[1])
    with np.errstate(invalid="ignore"):
        if scheme.block == "tensor":
            return np.asarray(amax.max(initial=0, keepdims=True))
        if scheme.rows > 1 and len(shape) > 1:
            return np.maximum.reduceat(amax, np.arange(0, shape[-2], scheme.rows), axis=-2)
    return amax
