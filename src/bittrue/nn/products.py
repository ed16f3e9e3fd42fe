"""One product of a model: find its rule, quantise its operands (weights only once), and multiply."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.formats.schemes import Encoding, Scheme, element_of
from bittrue.gemm import operands
from bittrue.gemm.matmul import ideal, multiply, result_shape
from bittrue.gemm.operands import Prepared, Side
from bittrue.hardware import lookup
from bittrue.hardware.gpus import Gpu
from bittrue.nn.anatomy import Anatomy, Weight
from bittrue.nn.fixed import Fixed
from bittrue.nn.routes import Route, route, usual_dtype
from bittrue.nn.run import Run, StoredWeight
from bittrue.quant.arrays import to_numpy
from bittrue.quant.quantize import quantize
from bittrue.quant.quantized import Quantized
from bittrue.quant.sparse import Sparse, sparsify
from bittrue.recipes.recipe import Recipe, Rule

_OWN = {torch.bfloat16: el.BF16, torch.float16: el.FP16}


@dataclass(frozen=True)
class Call:
    """The circumstances of one torch operation."""

    module: str
    dtype: torch.dtype  # that torch would compute it in
    mixed: bool  # the model as a whole runs in 16 bits, so a float32 product is float32 on purpose


class Products:
    def __init__(
        self, anatomy: Anatomy, recipe: Recipe, gpu: Gpu | None, dtype: Format | None, fallback: bool, run: Run
    ) -> None:
        self.anatomy, self.recipe, self.gpu, self.dtype = anatomy, recipe, gpu, dtype
        self.fallback, self.run = fallback, run
        self.fixed = Fixed(recipe)
        self.observing = False  # record each site's largest activation, where otherwise it would be used
        self._routes: dict[tuple[Rule, Format], Route] = {}
        self._rules: dict[tuple[str, str], Rule | None] = {}
        self._weights: dict[Hashable, tuple[Hashable, Any, Tensor]] = {}
        wide = dtype or usual_dtype(gpu)
        for rule in (Rule(), *recipe.rules):  # so that a refusal comes before any work
            self._route(rule, wide)
        # A rule that gives every layer the wide format holds even in a model with no linear layer.
        self.used_rules = {r for r in recipe.rules if (r.match, r.ops, r.weights) == ("*", None, wide)}

    def forget_weights(self) -> None:
        self._weights.clear()

    def gemm(self, call: Call, x: Tensor, w: Tensor, op: str | None = None, sources: Sequence[Tensor] = ()) -> Tensor:
        sources = sources or (x, w)
        weight = self.anatomy.weight_in(sources[1])
        if not (op or weight) and self.anatomy.weight_in(sources[0]):
            return self.gemm(call, w, x, None, sources[::-1]).mT.contiguous()
        op = self.anatomy.role(call.module) if op == "linear" or (weight and not op) else op or "matmul"
        rule = self._rule(call.module, op)
        wide = self._wide(call, outer=op == "matmul" and x.shape[-1] == 1)
        site = call.module, weight.name if weight else op
        if self.observing and op != "matmul" and x.numel():
            self.fixed.input_amax[site] = max(self.fixed.input_amax.get(site, 0.0), x.abs().max().item())
        if rule is None and (wide == el.FP32 or call.dtype == torch.float64):
            self.run.native += 1
            self._note_weight(weight, op, 8 * call.dtype.itemsize)
            kind = torch.promote_types(call.dtype, torch.float32)
            with torch.autocast(x.device.type, enabled=False):
                return torch.matmul(x.to(kind), w.to(kind).mT)

        way = self._route(rule or Rule(), wide)
        self.run.count(way.datapath, way.note)
        if rule:
            self.used_rules.add(rule)
        left, right = to_numpy(x.to(call.dtype) if call.dtype in _OWN else x), to_numpy(w)
        result_shape(left, right.swapaxes(-1, -2), left, right)
        a = _ready(_stored(left, way, 0, self.fixed.input_amax.get(site)), way, 0)
        if weight:
            b = self._weight(call, w, sources[1], weight, op, way)
        else:
            b = _ready(_stored(right, way, 1, None), way, 1)
        if way.datapath is None:
            y = ideal(a, b, None, way.inputs, way.rounding)
        else:
            y = multiply(a, b, None, way.datapath, way.order)
        return torch.from_numpy(y).to(x.device, torch.float32)

    def _wide(self, call: Call, outer: bool) -> Format:
        """The format of what stays wide. An outer product, as in rotary embeddings, needs no tensor core."""
        if call.dtype == torch.float32 and (outer or call.mixed):
            return el.FP32
        own = _OWN.get(call.dtype)
        usable = own and (self.gpu is None or lookup.supports(self.gpu, (own, own)))
        return self.dtype or (own if own and usable else usual_dtype(self.gpu))

    def _rule(self, module: str, op: str) -> Rule | None:
        """None if no rule narrows this product."""
        if (module, op) not in self._rules:
            rule = self.recipe.rule_for(module, op)
            if rule and replace(rule, match="*", ops=None) == Rule():
                self.used_rules.add(rule)
                rule = None
            self._rules[module, op] = rule
        return self._rules[module, op]

    def _route(self, rule: Rule, wide: Format) -> Route:
        if (rule, wide) not in self._routes:
            self._routes[rule, wide] = route(rule, self.gpu, wide, self.fallback)
        return self._routes[rule, wide]

    def _weight(self, call: Call, w: Tensor, source: Tensor, weight: Weight, op: str, way: Route) -> Any:
        """The weight as the GEMM reads it, quantised again only if it or a fused sibling has changed."""
        fused = self._fused(call.module, op, way)
        key = call.module, source.data_ptr(), source.shape, source.stride(), w.shape, w.stride(), id(way)
        version = tuple(0 if tensor.is_inference() else tensor._version for tensor in (weight.parameter, *fused))
        if weight.is_view and key in self._weights and self._weights[key][0] == version:
            return _ready(self._weights[key][1], way, 1)
        if given := self.fixed.weights.get((call.module, weight.name)):
            offset = source.data_ptr() - weight.parameter.data_ptr()  # which of a stack of experts this is
            stored: Side = given[offset * len(given) // (weight.parameter.numel() * weight.parameter.element_size())]
        else:
            stored = _stored(to_numpy(w), way, 1, max((sibling.abs().max().item() for sibling in fused), default=None))
        self._note_weight(weight, op, _bits(stored, way.stored[1]) / max(1, w.numel()))
        # A weight that the GPU expands is kept small, and expanded for each product.
        kept = stored if operands.scheme_of(stored) and way.stored[1] != way.inputs[1] else _ready(stored, way, 1)
        if weight.is_view:
            self._weights[key] = version, kept, source  # `source` keeps its address from being used again
        return _ready(kept, way, 1)

    def _fused(self, module: str, op: str, way: Route) -> list[Tensor]:
        scheme = way.stored[1]
        if not (isinstance(scheme, Scheme) and scheme.uses_tensor_amax):
            return []
        siblings = self.anatomy.fused_with(module).items()
        return [weight for name, weight in siblings if (self.recipe.rule_for(name, op) or Rule()).weights == scheme]

    def _note_weight(self, weight: Weight | None, op: str, bits: float) -> None:
        if weight:
            self.run.weights[weight.name] = StoredWeight(op, weight.parameter.numel(), bits)


def _stored(x: Any, way: Route, side: int, amax: float | None) -> Side:
    if side and way.sparsity:
        sparse = sparsify(x, pattern=way.sparsity, prune=True)
        if way.datapath is None or way.datapath.sparsity:
            return replace(sparse, kept=_narrowed(sparse.kept, way, side, amax))
        x = sparse.to_dense()
    return _narrowed(x, way, side, amax)


def _narrowed(x: Any, way: Route, side: int, amax: float | None) -> NDArray[Any] | Quantized:
    encoding = way.stored[side]
    if not isinstance(encoding, Scheme):
        return x if encoding == way.inputs[side] else operands.ideal_values(x, encoding, way.rounding)
    amax = amax if encoding.uses_tensor_amax and amax is not None and amax < el.FP32.max else None
    return quantize(x, encoding, amax=amax, rounding=way.rounding or "nearest_even")


def _bits(stored: Side, encoding: Encoding) -> int:
    if isinstance(stored, Sparse):
        return _bits(stored.kept, encoding) + 8 * stored.selectors.nbytes
    if isinstance(stored, Quantized):
        return 8 * stored.nbytes
    return stored.size * (32 if encoding == el.TF32 else element_of(encoding).bits)


def _ready(x: Side | Prepared, way: Route, side: int) -> Any:
    if way.datapath is None or isinstance(x, Prepared):
        return x
    return operands.prepare(x, way.inputs[side], way.datapath, way.rounding, "ab"[side])
