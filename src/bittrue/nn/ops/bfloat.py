"""An ideal linear layer on a CPU's own BF16 instructions, which are twice as quick as float32's and sum in float32.

Without its per-tensor scale, an FP8 or FP4 value is a BF16 number. torch gives only a BF16 result, scaled before it is
rounded, so this serves only where that rounding comes next anyway.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat
from bittrue.formats.schemes import Encoding, Scheme
from bittrue.gemm import operands, slabs
from bittrue.gemm.ideal import FEW
from bittrue.gemm.operands import Side
from bittrue.kernels.cpu import elementwise
from bittrue.kernels.llvm import target
from bittrue.plans.routes import Route
from bittrue.quant.blocks import row_factors
from bittrue.quant.quantized import Quantized
from bittrue.quant.scales import scale_values

_RANGE = 2.0**-100, 2.0**100  # of the product of the scales, which torch holds in float32


def linear(a: Side, b: Side, way: Route) -> Tensor | None:
    """a [M, K] times b [N, K] transposed, in BF16; or None if this CPU or these operands do not allow it."""
    if way.datapath or "avx512bf16" not in target.current().features or operands.home_of(a, b):
        return None
    if not (torch.backends.mkldnn.enabled and len(a.shape) == len(b.shape) == 2 and min(a.shape + b.shape) > FEW):
        return None
    left, right = map(_tensor_scale, (a, b), way.inputs)
    if left is None or right is None or not _RANGE[0] < left * right < _RANGE[1]:
        return None
    x = _unscaled(a, way.rounding)

    def times(some: Side) -> NDArray[np.int16]:
        w = _unscaled(some, way.rounding)
        return torch.addmm(x.new_zeros(()), x, w.T, beta=0, alpha=left * right).view(torch.int16).numpy()

    parts = slabs.slabs(b) if isinstance(b, Quantized) else [(slice(None), b)]
    return torch.from_numpy(slabs.joined(((at, times(some)) for at, some in parts), b.shape[0])).view(torch.bfloat16)


def _tensor_scale(side: Side, encoding: Encoding) -> float | None:
    """The number that `side` is a multiple of BF16 values by, if its format says that there is one."""
    if encoding == el.BF16 and isinstance(side, np.ndarray):
        return 1.0
    if not (isinstance(encoding, Scheme) and type(side) is Quantized and side.axis == 1):
        return None
    scheme = side.scheme
    whole = scheme.block == "tensor"
    formats = (scheme.element,) if whole else (scheme.element, scheme.scale)
    # A product has no more significant bits than its factors together, and a power of two adds none.
    bits = (f.mantissa_bits + bool(f.mantissa_bits) if isinstance(f, FloatFormat) else 99 for f in formats)
    if sum(bits) > el.BF16.mantissa_bits + 1:
        return None
    return float(side.scale_values().item() if whole else 1 if side.tensor_scale is None else side.tensor_scale)


def _unscaled(side: Side, rounding: str | None) -> Tensor:
    if isinstance(side, np.ndarray):
        codes = operands.input_codes(side, el.BF16, rounding)
    else:
        assert isinstance(side, Quantized)
        scheme, factors = side.scheme, None
        if scheme.block != "tensor":
            factors = row_factors(scale_values(side.stored_scales, scheme), scheme, side.shape[:1])
        codes = elementwise.decode_to_bf16(side.packed, scheme.element, side.shape[1], factors)
    return torch.from_numpy(codes.view(np.int16)).view(torch.bfloat16)
