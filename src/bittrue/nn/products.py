"""One product of a model: find its rule, quantise its operands (weights only once), and multiply."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bittrue.errors import BittrueError
from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.formats.schemes import Scheme
from bittrue.gemm import operands
from bittrue.gemm.ideal import ideal
from bittrue.gemm.matmul import multiply, result_shape
from bittrue.gemm.operands import Prepared, Side
from bittrue.hardware import lookup
from bittrue.hardware.gpus import Gpu
from bittrue.nn.anatomy import Anatomy, Weight
from bittrue.nn.cache import Cache
from bittrue.nn.fixed import Fixed, Site
from bittrue.nn.routes import Route, route, usual_dtype
from bittrue.nn.run import Run, StoredWeight
from bittrue.nn.storing import bits_of, store, with_zeros
from bittrue.quant.arrays import to_numpy
from bittrue.quant.sparse import Sparse
from bittrue.recipes.recipe import Recipe, Rule

_OWN = {torch.bfloat16: el.BF16, torch.float16: el.FP16}


@dataclass(frozen=True)
class Call:
    """The circumstances of one torch operation."""

    module: str
    dtype: torch.dtype  # that torch would compute it in
    mixed: bool  # the model as a whole runs in 16 bits, so a float32 product is float32 on purpose


@dataclass(frozen=True)
class Use:
    """A layer about to multiply x [..., in] by w [..., out, in]."""

    site: Site
    op: str
    x: Tensor
    w: Tensor
    weight: Weight | None  # None if w is computed, and so is no parameter

    def check_one_matrix(self) -> None:
        """Of a stack of experts, w must be one whose place is known."""
        stacked = self.weight and self.op != "conv" and self.weight.parameter.ndim == 3
        if self.weight and stacked and (self.w.ndim > 2 or not self.weight.is_view):
            raise BittrueError(
                f"{self.site[0]} multiplies by copies of its experts, which calibrated or stored weights cannot "
                'follow. Call model.set_experts_implementation("grouped_mm") first.'
            )


class Products:
    def __init__(
        self, anatomy: Anatomy, recipe: Recipe, gpu: Gpu | None, dtype: Format | None, fallback: bool, run: Run
    ) -> None:
        self.anatomy, self.recipe, self.gpu, self.dtype = anatomy, recipe, gpu, dtype
        self.fallback, self.run = fallback, run
        self.fixed = Fixed(recipe)
        self.cache = Cache(anatomy, recipe.kv_cache)
        self.watch: Callable[[Use], None] | None = None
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
        if op == "matmul":
            w = self.cache.read(call.module, w, self.fixed.cache_amax)
        elif weight and op != "conv" and weight.parameter.ndim == 3 and (self.watch or site in self.fixed.weights):
            if weight.is_view and w.ndim > 2 and x.shape[:-2] == w.shape[:-2]:
                return torch.stack([self.gemm(call, *pair, op) for pair in zip(x, w, strict=True)])
            if site in self.fixed.weights:
                Use(site, op, x, w, weight).check_one_matrix()
        if self.watch and op != "matmul" and x.numel():
            self.watch(Use(site, op, x, w, weight))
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
        a = _ready(store(left, way, 0, self.fixed.input_amax.get(site)), way, 0)
        b = self._weight(call, w, sources[1], weight, op, way) if weight else _ready(store(right, way, 1), way, 1)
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
        fused = fused_weights(self.anatomy, self.recipe, call.module, op)
        key = call.module, source.data_ptr(), source.shape, source.stride(), w.shape, w.stride(), id(way)
        version = tuple(0 if tensor.is_inference() else tensor._version for tensor in (weight.parameter, *fused))
        if weight.is_view and key in self._weights and self._weights[key][0] == version:
            return _ready(self._weights[key][1], way, 1)
        if given := self.fixed.weights.get((call.module, weight.name)):
            stored: Side = given[weight.part(source, len(given))]
            if stored.shape != w.shape:
                raise BittrueError(
                    f"{call.module} multiplies by {tuple(w.shape)} of {weight.name}, but its codes are for "
                    f"{stored.shape}. Leave that layer wide."
                )
            if isinstance(stored, Sparse) and way.datapath and not way.datapath.sparsity:
                stored = with_zeros(stored)
        else:
            stored = store(to_numpy(w), way, 1, shared_amax(fused))
        self._note_weight(weight, op, bits_of(stored, way.stored[1]) / max(1, w.numel()))
        # A weight that the GPU expands is kept small, and expanded for each product.
        kept = stored if operands.scheme_of(stored) and way.stored[1] != way.inputs[1] else _ready(stored, way, 1)
        if weight.is_view:
            self._weights[key] = version, kept, source  # `source` keeps its address from being used again
        return _ready(kept, way, 1)

    def _note_weight(self, weight: Weight | None, op: str, bits: float) -> None:
        if weight:
            self.run.weights[weight.name] = StoredWeight(op, weight.parameter.numel(), bits)


def fused_weights(anatomy: Anatomy, recipe: Recipe, module: str, op: str) -> list[Tensor]:
    """The weights that share a per-tensor scale with this layer's, its own among them."""

    def encoding(name: str) -> object:
        return (recipe.rule_for(name, op) or Rule()).weights

    siblings = anatomy.fused_with(module)
    if not (siblings and isinstance(scheme := encoding(module), Scheme) and scheme.uses_tensor_amax):
        return []
    return [weight for name, weight in siblings.items() if encoding(name) == scheme]


def shared_amax(weights: list[Tensor]) -> float | None:
    return max((weight.abs().max().item() for weight in weights), default=None)


def _ready(x: Side | Prepared, way: Route, side: int) -> Any:
    if way.datapath is None or isinstance(x, Prepared):
        return x
    return operands.prepare(x, way.inputs[side], way.datapath, way.rounding, "ab"[side])
