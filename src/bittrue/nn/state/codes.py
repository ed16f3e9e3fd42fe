"""A model's weights as its GEMMs read them, each quantised once."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from torch import Tensor

from bittrue.base.errors import BittrueError
from bittrue.formats.schemes import Scheme
from bittrue.gemm import operands
from bittrue.gemm.operands import Side
from bittrue.nn.intercept.weights import Anatomy, Weight
from bittrue.nn.ops.linear import ready
from bittrue.nn.ops.operands import bits_of, store, with_zeros
from bittrue.nn.run import StoredWeight
from bittrue.nn.state.layer import Fixed
from bittrue.nn.training.health import amax_of
from bittrue.plans.routes import Route
from bittrue.quant.arrays import to_array
from bittrue.quant.quantized import Quantized
from bittrue.quant.sparse import Sparse
from bittrue.recipes.recipe import Recipe, Rule


@dataclass(frozen=True)
class Matrix:
    """A weight as one product multiplies by it."""

    module: str
    op: str
    weight: Weight
    w: Tensor  # [..., out, in]
    source: Tensor  # that w was rearranged from
    siblings: list[Tensor]  # the weights that share a per-tensor scale with it

    def fixed_by(self, fixed: Fixed) -> Side | None:
        if not (parts := fixed.weights.get((self.module, self.weight.name))):
            return None
        stored = parts[self.weight.part(self.source, len(parts))]
        if stored.shape != self.w.shape:
            raise BittrueError(
                f"{self.module} multiplies by {tuple(self.w.shape)} of {self.weight.name}, but its codes are for "
                f"{stored.shape}. Leave that layer wide."
            )
        return stored


class Weights:
    def __init__(self, anatomy: Anatomy, recipe: Recipe, stored: dict[str, StoredWeight]) -> None:
        self.stored, self.siblings = stored, cache(partial(fused_weights, anatomy, recipe))
        self._held: dict[Hashable, tuple[Hashable, Any, Tensor]] = {}

    def forget(self) -> None:
        self._held.clear()
        self.siblings.cache_clear()

    def get(self, matrix: Matrix, way: Route, stored: Side | None, amax: float | None) -> Any:
        """Quantised again only if it or a sibling has changed. `stored` and `amax` are None unless they are fixed."""
        w, source, weight = matrix.w, matrix.source, matrix.weight
        key = matrix.module, source.data_ptr(), source.shape, source.stride(), w.shape, w.stride(), id(way)
        version = tuple(0 if x.is_inference() else x._version for x in (weight.parameter, *matrix.siblings))
        if weight.is_view and key in self._held and self._held[key][0] == version:
            return self._held[key][1]
        if stored is None:
            stored = store(to_array(w), way, 1, shared_amax(matrix.siblings) if amax is None else amax)
        elif isinstance(stored, Sparse) and way.datapath and not way.datapath.sparsity:
            stored = with_zeros(stored)
        if isinstance(stored, Quantized):  # Codes that were made on the host go to a GPU once.
            stored = stored.beside(to_array(w))
        self.note(weight, matrix.op, bits_of(stored, way.stored[1]) / max(1, w.numel()))
        # A weight that the GPU expands is kept small, and expanded for each product.
        kept = stored if operands.scheme_of(stored) and way.stored[1] != way.inputs[1] else ready(stored, way, 1)
        if weight.is_view:
            self._held[key] = version, kept, source.detach()  # which keeps its address from being used again
        return kept

    def note(self, weight: Weight, op: str, bits: float) -> None:
        self.stored[weight.name] = StoredWeight(op, weight.parameter.numel(), bits)


def fused_weights(anatomy: Anatomy, recipe: Recipe, module: str, op: str) -> list[Tensor]:
    """The weights that share a per-tensor scale with this layer's, its own among them."""

    def encoding(name: str) -> object:
        return (recipe.rule_for(name, op) or Rule()).weights

    siblings = anatomy.fused_with(module)
    if not (siblings and isinstance(scheme := encoding(module), Scheme) and scheme.uses_tensor_amax):
        return []
    return [weight for name, weight in siblings.items() if encoding(name) == scheme]


def shared_amax(weights: list[Tensor]) -> float | None:
    return max(map(amax_of, weights), default=None)
