"""The names that the rows of a model's matrices go by in a checkpoint.

The two differ: transformers renames tensors as it loads them, and stacks experts' gate and up projections in one
parameter.
"""

from dataclasses import dataclass
from typing import Any

import torch

from bittrue.compat.transformers import as_saved
from bittrue.plans.structure.layers import Layer, Matrix


@dataclass(frozen=True)
class Piece:
    """One matrix of a checkpoint."""

    name: str  # less ".weight"
    expert: int
    rows: range


def pieces_of(model: Any, layer: Layer, matrix: Matrix) -> list[Piece]:
    """In the parameter's order. Empty unless it is saved as [out, in] matrices of its neighbouring rows.

    They are found by saving a stand-in in which each row holds its own number.
    """
    if matrix.transposed:
        return []
    stacked = matrix.count > 1 or matrix.key != "weight"
    shape = torch.Size((*[matrix.count] * stacked, matrix.rows, matrix.columns))
    numbers = torch.arange(shape[:-1].numel(), dtype=torch.int32).reshape(*shape[:-1], 1)
    try:
        saved = as_saved(model, {f"{layer.name}.{matrix.key}": numbers.expand(shape)})
    except (RuntimeError, ValueError, KeyError, IndexError):  # it is saved merged with other parameters
        return []
    pieces = []
    for key, found in saved.items():
        if not key.endswith(".weight") or found.shape[1:] != shape[-1:]:
            return []
        first = int(found[0, 0])
        if not (found[:, [0, -1]] == torch.arange(first, first + len(found))[:, None]).all():
            return []
        expert, start = divmod(first, shape[-2])
        pieces.append(Piece(key.removesuffix(".weight"), expert, range(start, start + len(found))))
    return sorted(pieces, key=lambda piece: (piece.expert, piece.rows.start))
