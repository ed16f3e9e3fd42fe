"""Pruning and rounding a weight so that its layer's output, and not the weight itself, changes least."""

import numpy as np
import torch
from torch import Tensor

from bittrue.formats.schemes import Scheme
from bittrue.formats.sparsity import GROUPS
from bittrue.nn.calibration.gptq import gptq, spreading
from bittrue.nn.calibration.watching import ideal_route
from bittrue.nn.storing import store
from bittrue.quant.quantized import Quantized
from bittrue.quant.sparse import Sparse, sparsify
from bittrue.recipes.recipe import Rule

DAMPING = 0.01  # of the Hessian's mean diagonal
RIDGE = 0.1
_PANEL = 128  # columns whose errors are passed on in one product


class Moments:
    """Sums over tokens, of what a layer reads (x) and of how that differs from the float32 model's input."""

    def __init__(self, size: int) -> None:
        self.hessian, self.drift = torch.zeros(size, size), torch.zeros(size, size)

    def add(self, x: Tensor, original: Tensor) -> None:
        self.hessian.addmm_(x.T, x)
        self.drift.addmm_((original - x).T, x)

    def damped(self, share: float) -> Tensor:
        hessian = self.hessian.double()
        hessian.diagonal().add_(share * hessian.diagonal().mean().item() or 1.0)
        return hessian

    def corrected(self, w: Tensor) -> Tensor:
        """The weight that, from x, comes nearest to the float32 model's output: a ridge regression around `w`."""
        factor = torch.linalg.cholesky(self.damped(RIDGE)).float()
        return w + torch.cholesky_solve((w @ self.drift).T, factor).T


def solve(matrices: list[Tensor], moments: Moments, rule: Rule, amax: float | None) -> list[Quantized | Sparse]:
    """Matrices that read the same input. `amax` is that of a per-tensor scale which they share."""
    w, hessian = torch.cat(matrices).to("cpu", torch.float32), moments.damped(DAMPING)
    if rule.fit or rule.prune == "sparsegpt":
        w = moments.corrected(w)
    if rule.sparsity and rule.prune == "sparsegpt":
        w = _sparsegpt(w, hessian, rule.sparsity)
    elif rule.sparsity and rule.prune == "wanda":
        w = w * _largest(w * moments.hessian.diagonal().sqrt(), rule.sparsity)
    pieces = [piece.numpy() for piece in w.split([len(matrix) for matrix in matrices])]
    nearest = [store(piece, ideal_route(rule), 1, amax) for piece in pieces]
    stored = [piece for piece in nearest if isinstance(piece, Quantized | Sparse)]
    if not (rule.fit and isinstance(rule.weights, Scheme)):
        return stored
    return gptq(w.numpy(), hessian, stored)


def _largest(scores: Tensor, pattern: str) -> Tensor:
    """True at the scores of greatest magnitude that the pattern can keep."""
    sparse = sparsify(scores.numpy(), pattern=pattern, prune=True)
    return torch.from_numpy(sparse.expanded(np.ones(sparse.kept.shape, bool)))


def _sparsegpt(w: Tensor, hessian: Tensor, pattern: str) -> Tensor:
    """From left to right, drop what costs least, and let later columns make up for it (Frantar and Alistarh, 2023)."""
    upper, columns, group = spreading(hessian), w.T.contiguous(), GROUPS[pattern]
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
