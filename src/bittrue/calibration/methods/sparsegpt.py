"""SparseGPT (Frantar and Alistarh, 2023): from left to right, drop what costs least, and let later columns make up."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from bittrue.calibration.block import Block, Bundle, Update
from bittrue.calibration.methods.gptq import factored
from bittrue.formats.sparsity import GROUPS
from bittrue.nn.ops.operands import kept_mask

_PANEL = 128  # columns whose errors are passed on in one product


class SparseGpt:
    def run(self, block: Block) -> Iterator[Update]:
        for bundle in block.bundles:
            yield from bundle.solved(partial(_pruned, bundle))


def _pruned(bundle: Bundle, matrices: list[Tensor], part: int) -> Sequence[Tensor]:
    hessian, pattern = bundle.statistics(part)[0], str(bundle.layers[0].decision.sparsity)
    upper = torch.linalg.solve_triangular(factored(hessian), torch.eye(len(hessian)), upper=True).contiguous()
    columns, group = torch.cat(matrices).T.clone(memory_format=torch.contiguous_format), GROUPS[pattern]
    for start in range(0, len(columns), _PANEL):
        panel, within = columns[start : start + _PANEL], upper[start : start + _PANEL, start : start + _PANEL]
        errors, pivots = torch.zeros_like(panel), within.diagonal()
        for j in range(len(panel)):
            if j % group == 0:
                keep = kept_mask(panel[j : j + group].T / pivots[j : j + group], pattern).T
            errors[j] = panel[j] * ~keep[j % group] / pivots[j]
            panel[j] *= keep[j % group]
            panel[j + 1 :].addr_(within[j, j + 1 :], errors[j], alpha=-1)
        columns[start + _PANEL :].addmm_(upper[start : start + _PANEL, start + _PANEL :].T, errors, alpha=-1)
    return torch.split(columns.T.contiguous(), [len(matrix) for matrix in matrices])
