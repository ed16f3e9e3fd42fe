"""torch._scaled_mm as a GPU's library computes it."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue import names
from bittrue.errors import BittrueError, BittrueWarning
from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.gemm import epilogue, operands
from bittrue.gemm.matmul import ideal, result_shape
from bittrue.gemm.operands import Prepared
from bittrue.gemm.order import Order, accumulate
from bittrue.hardware import lookup
from bittrue.hardware.datapath import ASSUMED
from bittrue.hardware.gpus import get_gpu, is_ideal
from bittrue.quant.arrays import Array, device_of, format_of, restore, to_numpy
from bittrue.quant.casts import floats

_OUTPUTS = (el.BF16, el.FP16, el.FP32, el.E4M3, el.E5M2)


def scaled_mm(
    a: Array,
    b: Array,
    scale_a: Array,
    scale_b: Array,
    *,
    gpu: str,
    bias: Array | None = None,
    scale_result: Array | None = None,
    out: Format | str = "bf16",
    fast_accum: bool = False,
    split_k: int = 1,
    combine: str = "serial",
    backend: str = "auto",
) -> Array:
    """FP8 a [M, K] times b [K, N]. The scales are single numbers, or [M, 1] and [1, N]."""
    out = el.get_format(out)
    left, right = operands.side_of(to_numpy(a, "a"), "a"), operands.side_of(to_numpy(b, "b"), "b")
    shape = result_shape(a, b, left, right)
    pair = _checked_types(left, right, shape, out)
    order = Order(None, split_k, combine, backend=backend)
    x = _scaled(operands.prepare(left, pair[0], None, "a"), scale_a, "scale_a", (shape[0], 1))
    y = _scaled(operands.prepare(right, pair[1], None, "b"), scale_b, "scale_b", (1, shape[1]))
    if is_ideal(gpu):
        total = ideal(left, right, None, None, None)
    else:
        chip = get_gpu(gpu)
        dp, library = lookup.select(chip, pair), chip.library
        lookup.warn_if_assumed(gpu, dp)
        if library.evidence == ASSUMED:
            chains = f"a new chain every {library.promote_every} k" if library.promote_every else "one chain"
            message = f"The order of cuBLASLt's FP8 GEMM on {chip} is assumed ({chains}): nobody has measured it."
            warnings.warn(message, BittrueWarning, stacklevel=2)
        order = replace(order, library=library, promote_every=None if fast_accum else library.promote_every)
        total = accumulate(x, y, None, 0, dp, order)
    result = epilogue.apply_scales(total, x, y)
    with np.errstate(all="ignore"):
        if bias is not None:
            result += _float32(bias, "bias", (1, shape[1])).ravel()
        if scale_result is not None and out.bits == 8:
            result *= _float32(scale_result, "scale_result", ()).ravel()
    return restore(epilogue.finish(result, out), device_of(a, b))


def _checked_types(a: Any, b: Any, shape: tuple[int, ...], out: Format) -> tuple[Format, Format]:
    if len(shape) != 2 or a.ndim != 2 or b.ndim != 2:
        raise BittrueError("scaled_mm takes two matrices; use bt.matmul for vectors and batches.")
    fmt_a, fmt_b = format_of(a), format_of(b)
    if fmt_a not in (el.E4M3, el.E5M2) or fmt_b not in (el.E4M3, el.E5M2):
        raise BittrueError(f"scaled_mm takes float8_e4m3fn or float8_e5m2, not {a.dtype} and {b.dtype}; cast first.")
    if out not in _OUTPUTS:
        raise names.unknown("output format", out.name, (fmt.name for fmt in _OUTPUTS))
    if fmt_a == fmt_b == el.E5M2:
        raise BittrueError("cuBLASLt refuses e5m2 times e5m2; make one operand e4m3, or use bt.matmul.")
    if fmt_a == fmt_b and out == el.E5M2:
        raise BittrueError("cuBLASLt refuses an e5m2 output from two e4m3 operands; choose another out.")
    assert fmt_a and fmt_b  # noqa: PT018
    return fmt_a, fmt_b


def _float32(given: Array, what: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    values = floats(to_numpy(given, what)).astype(np.float32)
    if values.size != 1 and values.shape not in (shape, (int(np.prod(shape)),)):
        raise BittrueError(f"{what} has shape {values.shape}; give one number{f' or shape {shape}' if shape else ''}.")
    return values


def _scaled(side: Prepared, given: Array, what: str, shape: tuple[int, int]) -> Prepared:
    scale = _float32(given, what, shape)
    if scale.size == 1:
        return replace(side, tensor_scale=scale.ravel()[0])
    return replace(side, row_scales=scale.ravel())
