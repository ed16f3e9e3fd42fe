"""gpu="ideal": the operands' values, multiplied in the host's float32.

Few rows meet narrow weights in a kernel that decodes them in registers. Many rows meet them a slab at a time.
"""

import math
import operator
import sys
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.formats import elements as el
from bittrue.formats.schemes import Encoding, Scheme, element_of
from bittrue.gemm import operands, slabs
from bittrue.gemm.operands import Side
from bittrue.hardware.arithmetic.lookup import Pair
from bittrue.kernels.cpu import decode
from bittrue.kernels.resident import plain_product
from bittrue.quant.arrays import dtype_of, format_of, has_dtype
from bittrue.quant.blocks import block_size
from bittrue.quant.casts import floats
from bittrue.quant.quantized import Quantized
from bittrue.quant.scales import stores_codes
from bittrue.quant.sparse import Sparse

FEW = 32  # rows
_LARGE = 1 << 25  # multiply-adds
Floats = NDArray[np.float32]
_Input = tuple[Side, Encoding | None]  # and the format that its values are yet to be rounded to


def ideal(a: Side, b: Side, c: NDArray[Any] | None, pair: Pair | None, rounding: str | None) -> NDArray[Any]:
    inputs = zip((a, b), pair or (None, None), strict=True)
    with np.errstate(all="ignore"):
        if home := operands.home_of(a, b):
            x, y = (_values(side, own, rounding) for side, own in inputs)
            d: NDArray[Any] = plain_product(x, y, home)
        else:
            left, right = (_input(side, own, rounding) for side, own in inputs)
            if b.shape[-2] <= FEW < a.shape[-2] and _weights(*left):
                d = np.ascontiguousarray(_product(right, left, rounding).swapaxes(-1, -2))
            else:
                d = _product(left, right, rounding)
        return d if c is None else d + floats(c).astype(np.float32)


def streamed(b: Side, encoding: Encoding, rounding: str | None) -> decode.Weights | None:
    """b as a product of FEW rows reads it, if that is by the streaming kernel."""
    return _weights(*_input(b, encoding, rounding))


def narrowed(side: Side, encoding: Encoding, rounding: str | None) -> Side:
    """For an operand that will be used again: a plain array rounded once, into its format's dtype if there is one."""
    if not isinstance(side, np.ndarray) or isinstance(encoding, Scheme) or not has_dtype(encoding):
        return side
    return operands.input_codes(side, encoding, rounding).view(dtype_of(encoding))


def _input(side: Side, encoding: Encoding | None, rounding: str | None) -> _Input:
    """Quantising comes first, since a scale may depend on the whole tensor."""
    if isinstance(side, Sparse):
        kept, encoding = _input(side.kept, encoding, rounding)
        return replace(side, kept=kept), encoding  # type: ignore[arg-type]
    if isinstance(encoding, Scheme):
        return operands.encoded(side, encoding, rounding), None
    return side, None if encoding == (el.FP32 if isinstance(side, Quantized) else format_of(side)) else encoding


def _values(side: Side, encoding: Encoding | None, rounding: str | None) -> Floats:
    return operands.ideal_values(side, encoding, rounding).astype(np.float32, copy=False)


def _product(left: _Input, right: _Input, rounding: str | None) -> Floats:
    (a, a_format), (b, b_format) = left, right
    values = partial(_values, rounding=rounding)
    m, (n, k) = math.prod(a.shape[:-1]), b.shape[-2:]
    if 0 < m <= FEW and (weights := _weights(*right)):
        x = a if a_format is None and isinstance(a, np.ndarray) else values(*left)
        return decode.multiply(x.reshape(m, k), weights).reshape(*a.shape[:-1], n)

    def band(x: Floats) -> Floats:
        if isinstance(b, Quantized) and b.axis == len(b.shape) - 2:  # Its slabs lie along K.
            return reduce(operator.iadd, (_matmul(x[..., ks], values(some, b_format)) for ks, some in slabs.slabs(b.T)))
        parts = [(slice(None), b)] if _is_wide(*right) else slabs.slabs(b)
        return slabs.joined(((at, _matmul(x, values(some, b_format).swapaxes(-1, -2))) for at, some in parts), n)

    parts = [(slice(None), a)] if _is_wide(*left) else slabs.slabs(a, 8 * slabs.SIZE)
    return slabs.joined(((at, band(values(some, a_format))) for at, some in parts), a.shape[-2], axis=-2)


def _is_wide(side: Side, encoding: Encoding | None) -> bool:
    return encoding is None and isinstance(side, np.ndarray) and side.dtype == np.float32


def _weights(side: Side, encoding: Encoding | None) -> decode.Weights | None:
    """A matrix as the streaming kernel reads it, if it can."""
    if encoding is not None or len(side.shape) != 2 or not all(side.shape):
        return None
    if isinstance(side, np.ndarray):
        fmt = format_of(side)
        fits = fmt and fmt.bits == 8 * side.itemsize == 8 * side.strides[1] and decode.can_read(fmt, None)
        return decode.Weights(side, fmt) if fmt and fits else None
    if type(side) is not Quantized or side.axis != 1:
        return None
    scheme, codes, scales = side.scheme, np.ascontiguousarray(side.packed), side.stored_scales
    if not decode.can_read(scheme.element, block_size(scheme)):
        return None
    return decode.Weights(
        codes,
        scheme.element,
        scales.values() if isinstance(scales, Quantized) else scales,
        element_of(scheme.scale) if stores_codes(scheme) else None,
        block_size(scheme),
        len(codes) if scheme.block == "tensor" else scheme.rows,
        1 if side.tensor_scale is None else float(side.tensor_scale),
    )


def _matmul(x: Floats, y: Floats) -> Floats:
    # Where torch is loaded its threads are awake, and NumPy's BLAS would fight them for the cores.
    if "torch" not in sys.modules or not all(v.flags.writeable and min(v.strides) >= 0 for v in (x, y)):
        return np.asarray(x @ y)
    import torch

    from bittrue.compat.torch import onednn_matmul

    left, right = torch.from_numpy(x), torch.from_numpy(y)
    large = x.ndim == y.ndim == 2 and min(x.shape + y.shape) > FEW and x.size * y.shape[1] >= _LARGE
    with torch.autocast("cpu", enabled=False):
        # On a Zen 5, oneDNN takes half as long as MKL, which torch would choose.
        return np.asarray((onednn_matmul(left, right) if large else torch.matmul(left, right)).numpy())
