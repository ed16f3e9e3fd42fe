"""Attention for one new token, with the bits of `flash.forward`.

The exponentials and their sums stay torch's own, as they are there. All else is a compiled call on each side of them.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.formats import elements as el
from bittrue.formats.schemes import Scheme
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.kernels.cpu import scales
from bittrue.kernels.cpu.rows import attention
from bittrue.kernels.cpu.storage import RUN
from bittrue.kernels.llvm import target
from bittrue.kernels.llvm.jit import Kernel, kernel
from bittrue.nn.ops.compiled import DTYPES, is_plain
from bittrue.nn.ops.flash import Pattern
from bittrue.plans.routes import Route

Narrowing = tuple[Scheme, tuple[float, float] | None]  # of the cache, and the amaxes of its keys and values


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    pattern: Pattern,
    shared: bool,
    way: Route,
    dtype: torch.dtype,
    narrow: Narrowing | None,
) -> Tensor | None:
    """None if the general path must run."""
    if not (q.ndim == 4 and q.shape[2] == 1 and _fit(q, k, v, shared)):
        return None
    cache, amaxes = narrow or (None, (0.0, 0.0))
    if pattern.causal or pattern.window or pattern.dropout or amaxes is None or dtype not in DTYPES:
        return None
    (batch, heads, _, depth), keys, tile = q.shape, k.shape[2], pattern.tile
    given: dict[str, Any] = {"heads": heads, "group": heads // k.shape[1], "keys": keys}
    if mask is not None:
        if not _mask_fits(mask, batch, heads, keys):
            return None
        given |= _placed("mask", mask.expand(batch, heads, 1, keys))
    found = _kernels(_Same(way), q.dtype, dtype, cache, mask is not None and mask.dtype, tile, target.current())
    if found is None:
        return None
    tasks, whole = batch * heads, keys // tile
    weights = q.new_empty((tasks, keys + -(-keys // tile)), dtype=torch.float32)
    out, status = q.new_empty((batch, heads, 1, v.shape[3]), dtype=dtype), np.zeros(1, np.int64)
    given |= {"weights": weights.data_ptr(), "status": status}
    sides = _placed("q", q) | _placed("k", k)
    found[0](tasks, **given, **sides, depth=depth, scale=float(pattern.scale), amax=float(amaxes[0]))
    weights.exp_()
    last = weights[:, whole * tile : keys].sum(-1)
    sums = weights[:, : whole * tile].view(tasks, whole, tile).sum(-1) if whole else last
    places = {"last_sum": last.data_ptr(), "whole_sums": sums.data_ptr(), "out": out.data_ptr()}
    found[1](tasks, **given, **places, **_placed("v", v), depth=v.shape[3], amax=float(amaxes[1]))
    return None if status[0] else out


def _fit(q: Tensor, k: Tensor, v: Tensor, shared: bool) -> bool:
    if not all(
        is_plain(x) and x.ndim == 4 and x.dtype == q.dtype and x.numel() and x.stride(3) == 1 for x in (q, k, v)
    ):
        return False
    (batch, heads, _, depth), of_k, of_v = q.shape, k.shape, v.shape
    nested = heads % of_k[1] == 0 if shared else heads == of_k[1]
    sizes = depth % RUN == of_v[3] % RUN == 0 and max(depth, of_v[3]) <= attention.LONGEST
    return nested and sizes and of_k[:3] == of_v[:3] and (of_k[0], of_k[3]) == (batch, depth)


def _mask_fits(mask: Tensor, batch: int, heads: int, keys: int) -> bool:
    plain = is_plain(mask) or (type(mask) is Tensor and mask.dtype == torch.bool and mask.is_cpu)
    broadcasts = all(size in (1, full) for size, full in zip(mask.shape[::-1], (keys, 1, heads, batch), strict=False))
    return plain and broadcasts and mask.ndim <= 4 and mask.shape[-1] == keys and mask.stride(-1) == 1


def _placed(name: str, x: Tensor) -> dict[str, int]:
    batch, head, row, _ = x.stride()
    return {name: x.data_ptr(), f"{name}_batch": batch, f"{name}_head": head, f"{name}_row": row}


class _Same:
    """A route as a key, by its identity. Hashing one takes longer than the kernels run."""

    def __init__(self, way: Route) -> None:
        self.way = way

    def __hash__(self) -> int:
        return id(self.way)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.way is self.way


@lru_cache(maxsize=64)
def _kernels(
    key: _Same, source: torch.dtype, dtype: torch.dtype, cache: Scheme | None, mask: Any, tile: int, cpu: target.Target
) -> tuple[Kernel, Kernel] | None:
    way, fmt = key.way, key.way.stored[0]
    if not (fmt in (el.BF16, el.FP16) and way.stored == way.inputs == (fmt, fmt) and cpu.halves):
        return None
    if way.sparsity or way.order.promote_every or way.rounding not in (None, "nearest_even"):
        return None
    if (way.datapath and not attention.covers(way.datapath)) or (cache and not scales.covers(cache)):
        return None
    dp, hidden = way.datapath or Datapath((fmt, fmt)), DTYPES.get(mask, bool(mask))
    form = attention.Form(dp, way.datapath is None, DTYPES[source], DTYPES[dtype], cache, hidden, tile)
    return kernel(attention.scores, form), kernel(attention.values, form)
