"""Two stored operands, multiplied as a route says."""

from typing import Any

import torch
from torch import Tensor

from bittrue.gemm import operands, slabs
from bittrue.gemm.ideal import ideal, narrowed
from bittrue.gemm.matmul import multiply
from bittrue.gemm.operands import Prepared, Side
from bittrue.nn.ops.operands import store
from bittrue.plans.routes import Route
from bittrue.quant.arrays import restore, to_array

Amaxes = tuple[float | None, float | None]  # what fixes each operand's per-tensor scale; None: its own values


def ready(x: Side | Prepared, way: Route, side: int) -> Any:
    """A stored operand as the GEMM reads it."""
    if isinstance(x, Prepared):
        return x
    if way.datapath is None:
        return narrowed(x, way.inputs[side], way.rounding)
    return operands.prepare(x, way.inputs[side], way.datapath, way.rounding, "ab"[side])


def execute(a: Any, b: Any, way: Route, device: torch.device, c: Tensor | None = None) -> Tensor:
    """a [..., M, K] times b [..., N, K] transposed, plus c, in float32."""
    addend = None if c is None else to_array(c)
    if way.datapath is None:
        y = ideal(a, b, addend, way.inputs, way.rounding)
    else:
        x, dp = ready(a, way, 0), way.datapath
        y = slabs.across(b, way.inputs[1], addend, lambda w, c: multiply(x, ready(w, way, 1), c, dp, way.order))
    result: Tensor = restore(y, device)
    return result.float()


def product(x: Tensor, w: Tensor, way: Route, amax: Amaxes = (None, None), c: Tensor | None = None) -> Tensor:
    return execute(store(to_array(x), way, 0, amax[0]), store(to_array(w), way, 1, amax[1]), way, x.device, c)
