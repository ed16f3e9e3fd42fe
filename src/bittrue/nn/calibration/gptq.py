"""GPTQ (Frantar et al., 2023): round one column at a time, and let the columns still to come make up for its error.

A block's scale is chosen when its turn comes. The block is rounded under each of several scales, and each row keeps
the one that cost its output least.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bittrue.formats.elements import IntFormat
from bittrue.formats.schemes import Scheme
from bittrue.formats.tables import Codebook
from bittrue.quant import scales
from bittrue.quant.blocks import for_each_row
from bittrue.quant.casts import codes_of, values_of
from bittrue.quant.quantize import quantize
from bittrue.quant.quantized import Quantized
from bittrue.quant.sparse import Sparse

Floats = NDArray[Any]
_PANEL = 16  # columns whose errors are passed on in one product
# Clip levels to try, as multiples of a block's largest value. Above 1, that value lands on a finer part of a float's
# grid: at 1.5, E2M1 has it at 4.
_FLOAT_LEVELS = (1.0, 0.85, 0.92, 1.08, 1.17, 1.27, 1.38, 1.5, 1.63)
_INTEGER_LEVELS = (1.0, 0.94, 0.88, 0.82, 0.76, 0.7)
_POWER_LEVELS = (1.0, 0.5, 2.0)


def spreading(hessian: Tensor) -> Tensor:
    """The upper Cholesky factor of the inverse. Row j says how later columns make up for an error in column j."""
    upper = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1).float()  # the Hessian is upper @ upper.T
    inverse: Tensor = torch.linalg.solve_triangular(upper, torch.eye(len(upper)), upper=True)
    return inverse.contiguous()


def gptq(w: Floats, hessian: Tensor, nearest: list[Quantized | Sparse]) -> list[Quantized | Sparse]:
    """Better codes and block scales for `nearest`, whose matrices lie one below another in `w`.

    Their per-tensor scales stay, and so do the places of a sparse one's zeros.
    """
    held = [_quantized(piece) for piece in nearest]
    scheme, edges = held[0].scheme, np.cumsum([piece.shape[0] for piece in nearest])[:-1]
    if len(held) > 1 and isinstance(scheme.element, Codebook):  # each may have values of its own
        return [gptq(rows, hessian, [piece])[0] for rows, piece in zip(np.split(w, edges), nearest, strict=True)]
    sparse = [piece for piece in nearest if isinstance(piece, Sparse)]
    keep = np.concatenate([s.expanded(np.ones(s.kept.shape, bool)) for s in sparse]) if sparse else None
    k = w.shape[1]
    width = min(k, scheme.block * (2 if sparse else 1)) if isinstance(scheme.block, int) else k

    # The columns that matter most go first, while there are most others left to make up for them.
    weight = hessian.diagonal().numpy()
    blocks = [start + np.argsort(-weight[start : start + width], kind="stable") for start in range(0, k, width)]
    blocks.sort(key=lambda block: -weight[block[0]])
    order = torch.from_numpy(np.concatenate(blocks))
    upper, columns = spreading(hessian[order][:, order]), torch.from_numpy(w).T[order].contiguous()

    search, codes, done = _Search(held), np.empty(w.shape, held[0].unpacked().dtype), 0
    for block in blocks:
        here, index, rows = slice(done, done + len(block)), int(block[0]) // width, np.arange(len(w))
        mask = None if keep is None else keep[:, block].T
        values = columns[here].numpy()
        stored, factors = search.candidates(index, values if mask is None else values * mask, weight[block])
        found, errors = _sweep(values, upper[here, here], factors, mask, scheme)
        best = np.einsum("jcr,jcr->cr", errors, errors).argmin(0)
        codes[:, block], done = found[:, best, rows].T, here.stop
        search.settle(index, stored, best)
        columns[done:].addmm_(upper[here, done:].T, torch.from_numpy(errors[:, best, rows]), alpha=-1)
    parts = zip(nearest, np.split(codes, edges), search.scales(edges), strict=True)
    return [_recoded(*part) for part in parts]


def _sweep(
    values: Floats, upper: Tensor, factors: Floats, mask: Floats | None, scheme: Scheme
) -> tuple[NDArray[Any], Floats]:
    """Round [columns, rows] under scales [candidates, rows]. Gives codes and errors as [columns, candidates, rows]."""
    work, within, codes = np.repeat(values[:, None], len(factors), 1), upper.numpy(), []
    flat, divisors = torch.from_numpy(work).flatten(1), np.where(factors > 0, factors, np.inf)
    for start in range(0, len(work), _PANEL):
        stop = min(start + _PANEL, len(work))
        for j in range(start, stop):  # Each column gives way to its error, which the next ones then take up.
            if j > start:
                flat[j].addmv_(flat[start:j].T, upper[start:j, j], alpha=-1)
            codes.append(codes_of(work[j] / divisors, scheme.element))
            back = values_of(codes[-1], scheme.element) * factors
            work[j] -= back if mask is None else back * mask[j]
            work[j] /= within[j, j]
        flat[stop:].addmm_(upper[start:stop, stop:].T, flat[start:stop], alpha=-1)
    return np.stack(codes), work


class _Search:
    """The scales to try for each block. Those that rows share, or that are quantised together, stay as they are."""

    def __init__(self, held: list[Quantized]) -> None:
        self.held, self.scheme = held, held[0].scheme
        scheme, element = self.scheme, self.scheme.element
        self.free = scheme.rows == 1 and scheme.block != "tensor" and not isinstance(scheme.scale, Scheme)
        self.given = np.concatenate([for_each_row(q.scale_values(), scheme, q.shape[:1]) for q in held])
        self.levels = _INTEGER_LEVELS if isinstance(element, IntFormat | Codebook) else _FLOAT_LEVELS
        if self.free:
            self.stored = np.concatenate([q.stored_scales for q in held])
            self.outer = np.concatenate([np.full(q.shape[0], q.tensor_scale or 1, np.float32) for q in held])

    def candidates(self, index: int, values: Floats, weight: Floats) -> tuple[Any, Floats]:
        """As stored, and as multipliers, each [candidates, rows]."""
        scheme = self.scheme
        if not self.free:
            return None, self.given[None, :, index]
        levels = np.float32(_POWER_LEVELS if scheme.power_of_two else self.levels)[:, None] * abs(values).max(0)
        plain = scheme.varied(global_scale=False, clip="max") if scheme.global_scale else scheme
        stored = scales.choose(levels / self.outer, 0, plain, quantize).stored
        factors = scales.scale_values(stored, scheme) * self.outer
        if scheme.block != "row":
            return stored, factors
        # Sweeping a whole row for each candidate would take too long, so they are judged by rounding to nearest.
        wrong = (values - values_of(codes_of(values / f, scheme.element), scheme.element) * f for f in factors)
        best = np.argmin([weight @ np.square(error) for error in wrong], 0)[None]
        return np.take_along_axis(stored, best, 0), np.take_along_axis(factors, best, 0)

    def settle(self, index: int, stored: Any, best: NDArray[Any]) -> None:
        if self.free:
            self.stored[:, index] = np.take_along_axis(stored, best[None], 0)[0]

    def scales(self, edges: NDArray[Any]) -> list[Any]:
        return np.split(self.stored, edges) if self.free else [q.stored_scales for q in self.held]


def _quantized(piece: Quantized | Sparse) -> Quantized:
    held = piece.kept if isinstance(piece, Sparse) else piece
    assert isinstance(held, Quantized)
    return held


def _recoded(piece: Quantized | Sparse, codes: NDArray[Any], stored: Any) -> Quantized | Sparse:
    held = _quantized(piece)
    if isinstance(piece, Sparse):
        codes = np.take_along_axis(np.pad(codes, ((0, 0), (0, 8))), piece.places(), -1)  # a last group may be short
    packed = Quantized.from_codes(held.scheme, codes, held.scales, held.global_scale).packed
    held = replace(held, packed=packed, stored_scales=stored)
    return replace(piece, kept=held) if isinstance(piece, Sparse) else held
