"""A model's own calls of torch._scaled_mm and torch.nn.functional.scaled_mm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bittrue.formats import elements as el
from bittrue.gemm.scaled_mm import scaled_operand, scaled_product
from bittrue.hardware.arithmetic.order import Order
from bittrue.nn.session import Session
from bittrue.quant.arrays import restore
from bittrue.quant.quantized import Quantized


def _scaled_mm(
    session: Session,
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    sides = scaled_operand(input, scale_a, "a"), scaled_operand(mat2, scale_b, "b")
    return _run(session, sides, bias, scale_result, out_dtype or input.dtype, use_fast_accum, input.device)


def _scaled_mm_v2(
    session: Session,
    input: Tensor,
    mat2: Tensor,
    scale_a: list[Tensor],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Tensor],
    recipe_b: list[int],
    swizzle_b: list[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Any = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """Each operand's second scale, where it has one, is NVFP4's global scale."""
    if tuple(contraction_dim or (1, 0)) not in ((1, 0), (-1, -2)):
        raise NotImplementedError

    def side(x: Tensor, scales: list[Tensor], swizzle: list[int], what: str) -> Quantized:
        return scaled_operand(x, scales[0], what, scales[1] if len(scales) > 1 else None, any(swizzle))

    sides = side(input, scale_a, swizzle_a, "a"), side(mat2, scale_b, swizzle_b, "b")
    return _run(session, sides, bias, None, out_dtype or input.dtype, use_fast_accum, input.device)


def _run(
    session: Session,
    sides: tuple[Quantized, Quantized],
    bias: Tensor | None,
    scale_result: Tensor | None,
    dtype: torch.dtype,
    fast_accum: bool,
    device: torch.device,
) -> Tensor:
    out = el.get_format(str(dtype).removeprefix("torch."))
    gpu = session.plan.hardware.gpu if session.plan.hardware else None
    y, datapath = scaled_product(*sides, gpu, bias, scale_result, out, fast_accum, Order())
    session.run.count(datapath)
    result: Tensor = restore(y, device)
    return result


_BY_NAME: dict[str, Callable[..., Tensor]] = {"_scaled_mm": _scaled_mm, "_scaled_mm_v2": _scaled_mm_v2}
SCALED = {
    function: ours
    for name, ours in _BY_NAME.items()
    if hasattr(torch, name)
    for function in (getattr(torch, name), getattr(torch.ops.aten, name), getattr(torch.ops.aten, name).default)
}
