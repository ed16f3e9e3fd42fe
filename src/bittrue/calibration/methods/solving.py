"""Pruning and rounding a weight so that its layer's output, and not the weight itself, changes least."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from bittrue.calibration.methods.gptq import factored, gptq
from bittrue.calibration.watching import ideal_route
from bittrue.formats.sparsity import GROUPS
from bittrue.nn.ops.operands import store
from bittrue.quant.quantized import Quantized
from bittrue.quant.sparse import Sparse, sparsify
from bittrue.recipes.recipe import Rule

# A few thousand tokens overstate how channels are correlated. So the Hessian's diagonal grows by a share of itself,
# and by the usual share of its mean.
_SHRINKAGE, _DAMPING = 0.1, 0.01
_PANEL = 128  # columns whose errors are passed on in one product


def solve(matrices: list[Tensor], inputs: Iterable[Tensor], rule: Rule, amax: float | None) -> list[Quantized | Sparse]:
    """Matrices that read the same `inputs`. `amax` is that of a per-tensor scale which they share."""
    w = torch.cat(matrices).to("cpu", torch.float32)
    hessian = w.new_zeros(w.shape[1], w.shape[1])
    for x in inputs:
        hessian.addmm_(x.T, x)
    squares = hessian.diagonal().clone()
    hessian.diagonal().add_(_SHRINKAGE * squares + (_DAMPING * squares.mean().item() or 1.0))
    if rule.sparsity and rule.prune == "sparsegpt":
        w = _sparsegpt(w, hessian, rule.sparsity)
    elif rule.sparsity and rule.prune == "wanda":
        w = w * _largest(w * squares.sqrt(), rule.sparsity)  # Sun et al., 2024
    pieces = [piece.numpy() for piece in w.split([len(matrix) for matrix in matrices])]
    nearest = [store(piece, ideal_route(rule), 1, amax) for piece in pieces]
    stored = [piece for piece in nearest if isinstance(piece, Quantized | Sparse)]
    return gptq(w.numpy(), hessian, stored) if rule.fit else stored


def _largest(scores: Tensor, pattern: str) -> Tensor:
    """True at the scores of greatest magnitude that the pattern can keep."""
    sparse = sparsify(scores.numpy(), pattern=pattern, prune=True)
    return torch.from_numpy(sparse.expanded(np.ones(sparse.kept.shape, bool)))


def _sparsegpt(w: Tensor, hessian: Tensor, pattern: str) -> Tensor:
    """From left to right, drop what costs least, and let later columns make up for it (Frantar and Alistarh, 2023)."""
    upper = torch.linalg.solve_triangular(factored(hessian), torch.eye(len(hessian)), upper=True).contiguous()
    columns, group = w.T.clone(memory_format=torch.contiguous_format), GROUPS[pattern]
    for start in range(0, len(columns), _PANEL):
        panel, within = columns[start : start + _PANEL], upper[start : start + _PANEL, start : start + _PANEL]
        errors, pivots = torch.zeros_like(panel), within.diagonal()
        for j in range(len(panel)):
            if j % group == 0:
                keep = _largest(panel[j : j + group].T / pivots[j : j + group], pattern).T
            errors[j] = panel[j] * ~keep[j % group] / pivots[j]
            panel[j] *= keep[j % group]
            panel[j + 1 :].addr_(within[j, j + 1 :], errors[j], alpha=-1)
        columns[start + _PANEL :].addmm_(upper[start : start + _PANEL, start + _PANEL :].T, errors, alpha=-1)
    return columns.T.contiguous()
