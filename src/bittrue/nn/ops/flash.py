"""FlashAttention (Dao, 2023): an online softmax over tiles of keys, with both products on the tensor core.

Rows do not affect each other, so each tile meets all the queries that can see it at once. The backward pass finds each
tile's probabilities again from the rows' log-sums, so nothing of size queries x keys is ever held.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bittrue.formats.schemes import Scheme
from bittrue.nn.ops.linear import Amaxes, execute, product
from bittrue.nn.ops.operands import store
from bittrue.nn.training.gradients import Setting, gradients
from bittrue.nn.training.health import amax_of
from bittrue.plans.routes import Route
from bittrue.quant.arrays import restore, to_array
from bittrue.quant.casts import values_of
from bittrue.quant.quantized import Quantized

TILE = 128


@dataclass(frozen=True)
class Pattern:
    """Which keys a query sees, and how its scores become weights. Query i stands at key i + offset."""

    scale: float
    causal: bool = False
    offset: int = 0
    window: int = 0  # keys further away than window - 1 are hidden
    dropout: float = 0
    seed: int = 0
    tile: int = TILE

    def tiles(self, queries: int, keys: int) -> Iterator[tuple[slice, slice]]:
        """Rows and keys, the last keys first, as FlashAttention goes."""
        for start in reversed(range(0, keys, self.tile)):
            end = min(start + self.tile, keys)
            first = start - self.offset - (0 if self.causal else self.window - 1 if self.window else queries + keys)
            last = end - self.offset + self.window - 1 if self.window else queries
            if (first := max(first, 0)) < (last := min(last, queries)):
                yield slice(first, last), slice(start, end)

    def masked(self, scores: Tensor, mask: Tensor | None, rows: slice, keys: slice) -> Tensor:
        """In place: scaled, with what is hidden at minus infinity."""
        scores.mul_(self.scale)
        if mask is not None:
            part = _part(mask, rows, keys)
            scores = scores.masked_fill_(~part, -math.inf) if part.dtype == torch.bool else scores.add_(part)
        # Without a window, only the rows on the diagonal see part of a tile.
        height = scores.shape[-2] if self.window else keys.stop - 1 - self.offset - rows.start if self.causal else 0
        if height > 0:
            edge = scores[..., :height, :]
            places = torch.arange(edge.shape[-2], device=scores.device)[:, None] + (rows.start + self.offset)
            behind = places - torch.arange(keys.start, keys.stop, device=scores.device)
            hidden = (behind < 0) & self.causal
            edge.masked_fill_(hidden | (behind.abs() >= self.window) if self.window else hidden, -math.inf)
        return scores

    def survivors(self, weights: Tensor, keys: slice) -> Tensor:
        """Of dropout; the same in both passes."""
        random = torch.Generator(weights.device).manual_seed(self.seed + keys.start)
        return torch.rand(weights.shape, generator=random, device=weights.device) >= self.dropout

    @property
    def gain(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0


def _part(mask: Tensor, rows: slice, keys: slice) -> Tensor:
    return mask[..., rows if mask.shape[-2] > 1 else slice(None), keys if mask.shape[-1] > 1 else slice(None)]


def grouped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """With an axis for the query heads that share a key head, so that keys and values broadcast and are not copied."""
    heads = math.lcm(k.shape[-3], v.shape[-3])  # torch lets them differ
    k, v = (x if x.shape[-3] == heads else x.repeat_interleave(heads // x.shape[-3], -3) for x in (k, v))
    if mask is not None and mask.ndim > 2:
        mask = mask.unflatten(-3, (heads if mask.shape[-3] > 1 else 1, -1))
    return q.unflatten(-3, (heads, -1)), k.unsqueeze(-3), v.unsqueeze(-3), mask


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, pattern: Pattern, way: Route
) -> tuple[Tensor, Tensor]:
    """The float32 result, and each row's log-sum. A row that sees nothing gives zeros."""
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, mask) if x is not None))
    q, amax = q.expand(*batch, -1, -1), _amaxes(q, k, v, way)
    out = q.new_zeros((*batch, q.shape[-2], v.shape[-1]), dtype=torch.float32)
    total = out.new_zeros((*out.shape[:-1], 1))
    top = torch.full_like(total, torch.finfo(torch.float32).min)
    second, v, boost, unit = _accumulating(way, v)
    for rows, keys in pattern.tiles(q.shape[-2], k.shape[-2]) if out.numel() else ():
        scores = pattern.masked(product(q[..., rows, :], k[..., keys, :], way, amax[0]), mask, rows, keys)
        highest = torch.maximum(top[..., rows, :], scores.amax(-1, keepdim=True))
        decay, weights = (top[..., rows, :] - highest).exp_(), scores.sub_(highest).exp_()
        top[..., rows, :] = highest
        total[..., rows, :].mul_(decay).add_(weights.sum(-1, keepdim=True))
        if pattern.dropout:
            weights.mul_(pattern.survivors(weights, keys))
        a = store(to_array(weights if boost == 1 else weights.mul_(boost)), second, 0, amax[1][0])
        b = store(to_array(v[..., keys, :].mT.contiguous()), second, 1, amax[1][1])
        so_far = None if keys.stop == k.shape[-2] else out[..., rows, :] * decay
        out[..., rows, :] = execute(a, b, second, q.device, so_far)
    blind = total == 0
    out.mul_((unit * pattern.gain / total).masked_fill_(blind, 0))
    return out, total.log_().add_(top).masked_fill_(blind, math.inf)


def _amaxes(q: Tensor, k: Tensor, v: Tensor, way: Route) -> tuple[Amaxes, Amaxes]:
    """A per-tensor scale holds for all tiles. No probability is above 1."""
    left, right = (isinstance(each, Scheme) and each.uses_tensor_amax for each in way.stored)
    return (
        (amax_of(q) if left else None, amax_of(k) if right else None),
        (1.0 if left else None, amax_of(v) if right else None),
    )


def _accumulating(way: Route, v: Tensor) -> tuple[Route, Tensor, float, float]:
    """The second product's route and values, what the probabilities are multiplied by, and what the result is.

    Per-tensor scales are taken out of the loop, so that the output stays in the tensor core's accumulator. As in
    FlashAttention-3, E4M3 probabilities are multiplied by 256.
    """
    left, right = way.stored
    if not (isinstance(left, Scheme) and isinstance(right, Scheme) and left.block == right.block == "tensor"):
        return way, v, 1, 1
    held = store(to_array(v), replace(way, sparsity=None), 1)
    assert isinstance(held, Quantized)
    elements, boost = (left.element, held.scheme.element), 2.0**left.element.emax
    bare = replace(way, stored=elements, inputs=elements if way.inputs == way.stored else way.inputs)
    values = restore(values_of(held.unpacked(), elements[1]), v.device)
    return bare, values, boost, held.scale_values().item() / boost


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, pattern: Pattern, settings: Any
    ) -> Tensor:
        out, log_sums = forward(q, k, v, mask, pattern, settings[0].decision.forward)
        out = out.to(settings[0].dtype)
        ctx.save_for_backward(q, k, v, mask, out, log_sums)
        ctx.pattern, ctx.settings = pattern, settings
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        ctx.settings[0].begin_backward()
        for setting in ctx.settings:
            setting.count_backward((True, True))
        *found, d_mask = _backward(ctx.saved_tensors, d_out, ctx.pattern, ctx.settings, ctx.needs_input_grad[3])
        return *(each.to(ctx.settings[0].dtype) for each in found), d_mask, None, None


def _backward(
    saved: tuple[Any, ...],
    d_out: Tensor,
    pattern: Pattern,
    settings: tuple[Setting, Setting],
    of_mask: bool,
) -> tuple[Any, ...]:
    """The tiles' parts of dQ, and a group's parts of dK and dV, are added in float32."""
    q, k, v, mask, out, log_sums = saved
    way = settings[0].decision.forward
    first, second = (replace(each, amax=amax) for each, amax in zip(settings, _amaxes(q, k, v, way), strict=True))
    shape, q = q.shape, q.expand(*out.shape[:-2], -1, -1)
    dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
    d_mask = mask.new_zeros(mask.shape, dtype=torch.float32) if of_mask and mask is not None else None
    mean = (d_out.float() * out).sum(-1, keepdim=True)
    for rows, keys in pattern.tiles(q.shape[-2], k.shape[-2]) if out.numel() else ():
        these = q[..., rows, :], k[..., keys, :]
        weights = pattern.masked(product(*these, way, first.amax), mask, rows, keys).sub_(log_sums[..., rows, :]).exp_()
        alive = pattern.survivors(weights, keys) if pattern.dropout else None
        used = weights if alive is None else weights * alive
        d_weights, d_values = gradients(second, used, v[..., keys, :].mT, d_out[..., rows, :])
        dv[..., keys, :] = d_values.mT * pattern.gain
        d_weights = d_weights if alive is None else d_weights.mul_(alive).mul_(pattern.gain)
        d_scores = d_weights.sub_(mean[..., rows, :]).mul_(weights)
        if d_mask is not None:
            part = _part(d_mask, rows, keys)
            part += d_scores.sum_to_size(part.shape)
        d_queries, d_keys = gradients(first, *these, d_scores)
        dq[..., rows, :] += d_queries
        dk[..., keys, :] = d_keys
    return dq.mul_(pattern.scale).sum_to_size(shape), dk.mul_(pattern.scale), dv, d_mask
