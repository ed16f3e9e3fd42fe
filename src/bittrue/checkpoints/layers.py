"""A model's weight matrices, and the names that their rows go by in a checkpoint.

The two differ: transformers renames tensors as it loads them, and stacks experts' gate and up projections in one
parameter.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from bittrue.nn.intercept.weights import Anatomy
from bittrue.nn.state.layer import Site


@dataclass(frozen=True)
class Layer:
    name: str
    module: torch.nn.Module
    key: str  # of the weight in a state dict
    site: Site  # names the embedding, if the weight is tied to it
    op: str
    weight: Tensor


@dataclass(frozen=True)
class Piece:
    """One matrix of a checkpoint."""

    name: str  # less ".weight"
    expert: int
    rows: range


def layers_of(model: Any) -> Iterator[Layer]:
    """Every weight that a product may read. Works on the meta device."""
    anatomy, first_names = Anatomy(model), {id(weight): name for name, weight in model.named_parameters()}
    for name, module in anatomy.modules.items():
        for own, weight in module.named_parameters(recurse=False):
            if weight.ndim > 1 and not own.endswith("bias") and not isinstance(module, torch.nn.Embedding):
                op = "conv" if isinstance(module, torch.nn.modules.conv._ConvNd) else anatomy.role(name)
                yield Layer(name, module, f"{name}.{own}", (name, first_names[id(weight)]), op, weight)


def as_saved(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Part of a state dict, named and split as save_pretrained would."""
    return dict(revert_weight_conversion(model, tensors))


def pieces_of(model: Any, layer: Layer) -> list[Piece]:
    """In the parameter's order. Empty unless it is saved as [out, in] matrices of its neighbouring rows.

    They are found by saving a stand-in in which each row holds its own number.
    """
    shape = layer.weight.shape
    numbers = torch.arange(shape[:-1].numel(), dtype=torch.int32).reshape(*shape[:-1], 1)
    try:
        saved = as_saved(model, {layer.key: numbers.expand(shape)})
    except (RuntimeError, ValueError, KeyError, IndexError):  # it is saved merged with other parameters
        return []
    pieces = []
    for key, matrix in saved.items():
        if not key.endswith(".weight") or matrix.shape[1:] != shape[-1:]:
            return []
        first = int(matrix[0, 0])
        if not (matrix[:, [0, -1]] == torch.arange(first, first + len(matrix))[:, None]).all():
            return []
        expert, start = divmod(first, shape[-2])
        pieces.append(Piece(key.removesuffix(".weight"), expert, range(start, start + len(matrix))))
    return sorted(pieces, key=lambda piece: (piece.expert, piece.rows.start))
