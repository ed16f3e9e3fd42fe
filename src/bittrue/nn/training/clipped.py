"""Where a format clips, and the gradient that passes through a clipped value (Sakr et al., ICML 2022)."""

import torch
from torch import Tensor

from bittrue.formats.elements import FloatFormat, Format, IntFormat
from bittrue.formats.schemes import Encoding, element_of
from bittrue.gemm.operands import Side
from bittrue.kernels.resident import on_host
from bittrue.quant.blocks import Blocks
from bittrue.quant.quantized import Quantized
from bittrue.quant.sparse import Sparse

_SLACK = 1 + 2.0**-20  # A block's largest value may lie on the clip level, but for the rounding of its scale.


def clip_levels(stored: Side, encoding: Encoding) -> Tensor:
    """For each element, the magnitude past which it errs by more than rounding would. It broadcasts against them."""
    if isinstance(stored, Sparse):
        levels = clip_levels(stored.kept, encoding).expand(stored.kept.shape).numpy()
        return torch.from_numpy(stored.expanded(levels))
    if not isinstance(stored, Quantized):
        return torch.tensor(_reach(element_of(encoding)), dtype=torch.float64).float()
    scales = Blocks(stored.packed, stored.shape, stored.scheme).spread(stored.scale_values())
    return torch.tensor(on_host(scales)).view(*stored.shape[:-1], -1) * (_reach(stored.scheme.element) * _SLACK)


def _reach(fmt: Format) -> float:
    """Half a step beyond the largest value."""
    if isinstance(fmt, FloatFormat):
        return fmt.max + 2.0 ** (fmt.emax - fmt.mantissa_bits - 1)
    return fmt.max + (fmt.smallest if isinstance(fmt, IntFormat) else fmt.levels[-1] - fmt.levels[-2]) / 2


def estimated(gradient: Tensor, x: Tensor, levels: Tensor, estimator: str) -> Tensor:
    """PWL passes nothing through a clipped value, and MAD passes the level over its magnitude."""
    size, levels = x.abs().float(), levels.to(x.device)
    return torch.where(size > levels, gradient * (levels / size) if estimator == "mad" else 0, gradient)
