"""`attention`: FlashAttention on a chosen tensor core, for arrays."""

import math
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from bittrue.base.errors import BittrueError, check_count
from bittrue.formats import elements as el
from bittrue.formats.schemes import Encoding, get_encoding
from bittrue.hardware.arithmetic import lookup
from bittrue.hardware.devices import GpuLike, get_device
from bittrue.nn.ops import flash
from bittrue.plans.routes import route
from bittrue.plans.units import hardware
from bittrue.quant.arrays import Array, device_of, format_of, is_tensor, restore, to_numpy
from bittrue.recipes.recipe import Rule

_HELD = (el.FP64, el.FP32, el.FP16, el.BF16, el.E4M3, el.E5M2)


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    gpu: GpuLike,
    inputs: Encoding | str | None = None,
    causal: bool = False,
    mask: Array | None = None,
    window: int = 0,
    scale: float | None = None,
    tile: int = flash.TILE,
) -> Array:
    """softmax(scale * q k^T) v, for q [..., heads, queries, d] and k and v [..., kv_heads, keys, d].

    The products have `gpu`'s bits. The exponential is the host's, so the whole is not bit-true to a GPU's kernel.
    """
    check_count("window", window, 0)
    check_count("tile", tile)
    if not (scale is None or (isinstance(scale, Real) and math.isfinite(scale))):
        raise BittrueError(f"scale={scale!r} is not allowed; give a finite number.")
    device = device_of(q, k, v)
    queries, keys, values = (_tensor(x, what, device) for x, what in ((q, "q"), (k, "k"), (v, "v")))
    shared = _check_shapes(queries, keys, values)
    hidden = None if mask is None else _mask(mask, queries, keys)
    if inputs is None and not queries.dtype == keys.dtype == values.dtype:
        raise BittrueError("q, k and v differ in dtype; say what they are rounded to, such as inputs='bf16'.")
    encoding = get_encoding(inputs or str(queries.dtype).removeprefix("torch."))
    if chip := get_device(gpu):
        lookup.warn_if_assumed(chip, lookup.select(chip, (encoding, encoding)))
    way = route(Rule(encoding, encoding, promote_every=0), hardware(gpu), el.FP32, fallback=False)
    scale = queries.shape[-1] ** -0.5 if scale is None else float(scale)
    pattern = flash.Pattern(scale, bool(causal), keys.shape[-2] - queries.shape[-2], window, tile=tile)
    dtype = queries.dtype if queries.element_size() > 1 else torch.bfloat16
    queries, keys, values = (x.float() if x.element_size() == 1 else x for x in (queries, keys, values))
    if shared:
        out = flash.forward(*flash.grouped(queries, keys, values, hidden), pattern, way)[0].flatten(-4, -3)
    else:
        out = flash.forward(queries, keys, values, hidden, pattern, way)[0]
    return to_numpy(out.to(dtype)) if device is None else out.to(dtype)


def _tensor(x: Array, what: str, device: torch.device | None) -> Tensor:
    fmt = el.find_format(str(x.dtype).removeprefix("torch.")) if is_tensor(x) else format_of(x := to_numpy(x, what))
    if fmt not in _HELD or x.ndim < 2:
        raise BittrueError(
            f"{what} is {x.dtype} of shape {tuple(x.shape)}; give floats of shape [..., heads, length, head_dim]."
        )
    found: Tensor = x.detach().to(device) if is_tensor(x) else restore(np.array(x), device or "cpu")
    return found


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Says whether query heads share key heads."""
    shared = q.ndim == k.ndim > 2 and q.shape[-3] != k.shape[-3]
    if shared:
        fits = q.shape[:-3] == k.shape[:-3] and k.shape[-3] > 0 and q.shape[-3] % k.shape[-3] == 0
    else:
        fits = q.shape[:-2] == k.shape[:-2]
    if not (fits and k.shape[:-1] == v.shape[:-1] and q.shape[-1] == k.shape[-1] > 0):
        raise BittrueError(
            f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)} do not fit. Give [..., heads, queries, d] "
            "and twice [..., kv_heads, keys, d], where kv_heads divides heads."
        )
    return shared


def _mask(mask: Array, q: Tensor, k: Tensor) -> Tensor:
    found: Tensor = mask.detach() if is_tensor(mask) else restore(np.array(to_numpy(mask, "mask")), "cpu")
    if not (found.dtype == torch.bool or found.is_floating_point()):
        raise BittrueError(f"mask is {found.dtype}; give booleans (True: may attend), or floats to add to the scores.")
    shape = (*q.shape[:-1], k.shape[-2])
    if found.ndim > len(shape) or any(
        size not in (1, full) for size, full in zip(found.shape[::-1], shape[::-1], strict=False)
    ):
        raise BittrueError(
            f"mask of shape {tuple(found.shape)} does not broadcast to the scores' {shape}; "
            "a padding mask is [batch, 1, 1, keys]."
        )
    return torch.atleast_2d(found).to(q.device)  # type: ignore[no-any-return]
