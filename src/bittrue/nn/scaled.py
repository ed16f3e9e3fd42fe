"""A model's own calls of torch._scaled_mm."""

import torch
from torch import Tensor

from bittrue.gemm.scaled_mm import scaled_mm as on_gpu
from bittrue.hardware import lookup
from bittrue.hardware.gpus import IDEAL
from bittrue.nn.products import Products


def scaled_mm(
    products: Products,
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    gpu, (fmt_a, fmt_b, result) = products.gpu, map(_name, (input.dtype, mat2.dtype, out_dtype or input.dtype))
    options = {"bias": bias, "scale_result": scale_result, "out": result, "fast_accum": use_fast_accum}
    y: Tensor = on_gpu(input, mat2, scale_a, scale_b, gpu=gpu or IDEAL, **options)  # type: ignore[arg-type]
    products.run.count(lookup.select(gpu, lookup.get_pair((fmt_a, fmt_b))) if gpu else None)
    return y if out is None else out.resize_(y.shape).copy_(y)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
