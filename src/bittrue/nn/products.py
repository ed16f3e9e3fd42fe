"""One product of a model: find its rule, quantise its operands (weights only once), and multiply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.base.errors import BittrueError
from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.formats.schemes import element_of
from bittrue.gemm.matmul import result_shape
from bittrue.hardware.arithmetic import lookup
from bittrue.hardware.gpus import Gpu
from bittrue.nn.intercept.weights import Anatomy, Weight
from bittrue.nn.ops import bfloat, flash
from bittrue.nn.ops.linear import Amaxes, execute
from bittrue.nn.ops.operands import store
from bittrue.nn.run import Run
from bittrue.nn.state.cache import Cache
from bittrue.nn.state.codes import Matrix, Weights, shared_amax
from bittrue.nn.state.layer import Fixed, Site
from bittrue.nn.training.gradients import Product, Setting
from bittrue.nn.training.health import wider_recipe
from bittrue.nn.training.masks import Masks
from bittrue.plans.routes import Routes, routes, usual_dtype
from bittrue.quant.arrays import to_array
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
        self.audited = True  # products that escape are looked for, which slows every small operation
        self._routes: dict[tuple[Rule, Format], Routes] = {}
        self._rules: dict[tuple[str, str], Rule | None] = {}
        self._weights, self._masks = Weights(anatomy, recipe, run.weights), Masks()
        run.training.on_change = self._weights.forget
        wide = dtype or usual_dtype(gpu)
        for rule in (Rule(), *recipe.rules):  # so that a refusal comes before any work
            self._route(rule, wide)
            if policy := run.training.policy:
                self._route(_widened(rule, policy.to), wide)
        # A rule that gives every layer the wide format holds even in a model with no linear layer.
        self.used_rules = {r for r in recipe.rules if (r.match, r.ops, r.weights) == ("*", None, wide)}

    def forget_weights(self) -> None:
        self._weights.forget()

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self._masks.apply(optimizer)
        self.forget_weights()

    def gemm(
        self,
        call: Call,
        x: Tensor,
        w: Tensor,
        op: str | None = None,
        sources: Sequence[Tensor] = (),
        last: bool = False,
    ) -> Tensor:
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
            if weight:
                self._weights.note(weight, op, 8 * call.dtype.itemsize)
            kind = torch.promote_types(call.dtype, torch.float32)
            with torch.autocast(x.device.type, enabled=False):
                return torch.matmul(x.to(kind), w.to(kind).mT)

        result_shape(x, w.mT, x, w)  # type: ignore[arg-type]
        layer = self._layer(call.module, op, weight, sources[1])
        ways = self._counted(layer, rule, wide)
        fused = self._weights.siblings(call.module, op) if weight else []
        matrix = weight and Matrix(call.module, op, weight, w, sources[1], fused)
        given = matrix.fixed_by(self.fixed) if matrix else None
        amax = self._amaxes(layer, ways, self.fixed.input_amax.get(site))

        def compute() -> Tensor:
            way = ways.forward
            a = store(to_array(x.to(call.dtype) if call.dtype in _OWN else x), way, 0, amax[0])
            b = self._weights.get(matrix, way, given, amax[1]) if matrix else store(to_array(w), way, 1, amax[1])
            y = bfloat.linear(a, b, way) if last and call.dtype == torch.bfloat16 else None
            return execute(a, b, way, x.device) if y is None else y

        if not (torch.is_grad_enabled() and (x.requires_grad or w.requires_grad)):
            return compute()
        if matrix and w.requires_grad and ways.forward.sparsity and given is None:
            self._masks.note(matrix, ways.forward.sparsity)
        used = amax[0], shared_amax(fused) if amax[1] is None else amax[1]
        setting = Setting(layer, ways, self.run, call.dtype, used, rule is not None, tuple(fused), given)
        y: Tensor = Product.apply(x, w, setting, lambda: compute().float())  # type: ignore[no-untyped-call]
        return y

    def attention(
        self, call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, pattern: flash.Pattern, shared: bool
    ) -> Tensor:
        """`shared` says that query heads may share key heads."""
        rule, wide = self._rule(call.module, "matmul"), self._wide(call, outer=False)
        k, v = (self.cache.read(call.module, x, self.fixed.cache_amax) for x in (k, v))
        q, k, v = (x.to(call.dtype) for x in (q, k, v))
        if rule is None and (wide == el.FP32 or call.dtype == torch.float64):
            self.run.native += 2
            kind = torch.promote_types(call.dtype, torch.float32)
            mask = mask.to(kind) if mask is not None and mask.is_floating_point() else mask
            with torch.autocast(q.device.type, enabled=False):
                operands = q.to(kind), k.to(kind), v.to(kind), mask, pattern.dropout, pattern.causal
                return F.scaled_dot_product_attention(*operands, scale=pattern.scale, enable_gqa=shared)
        settings = []
        for layer in (f"{call.module}:scores", f"{call.module}:values"):
            ways = self._counted(layer, rule, wide, fused=True)
            settings.append(Setting(layer, ways, self.run, call.dtype, narrow=rule is not None))
        tensors = flash.grouped(q, k, v, mask) if shared else (q, k, v, mask)
        out: Tensor = flash.Attention.apply(*tensors, pattern, settings)  # type: ignore[no-untyped-call]
        return out.flatten(-4, -3) if shared else out

    def _layer(self, module: str, op: str, weight: Weight | None, source: Tensor) -> str:
        """The name that training knows a product by: its module's, or its weight's if that is not the module's one."""
        if weight is None:
            return f"{module}:matmul" if op == "matmul" else module
        if weight.parameter is self.anatomy.modules[module]._parameters.get("weight"):
            return module
        expert = op != "conv" and weight.parameter.ndim == 3 and source.ndim == 2 and weight.is_view
        return f"{weight.name}[{weight.part(source, len(weight.parameter))}]" if expert else weight.name

    def _counted(self, layer: str, rule: Rule | None, wide: Format, fused: bool = False) -> Routes:
        if rule:
            self.used_rules.add(rule)
            if change := self.run.training.widened.get(layer):
                rule = _widened(rule, change.to)
            if fused and rule.promote_every is None:  # An attention kernel has no library to promote its FP8 sums.
                rule = replace(rule, promote_every=0)
        ways = self._route(rule or Rule(), wide)
        self.run.count(ways.forward.datapath, ways.forward.note)
        return ways

    def _amaxes(self, layer: str, ways: Routes, static: float | None) -> Amaxes:
        """Delayed scales start at 1, or from calibration if there is any."""
        if not ways.rule.delayed:
            return static, None
        x, w = (self.run.training.amax(f"{layer} {operand}") for operand in ("activations", "weights"))
        if static is not None:
            return x or static, w
        return x or element_of(ways.forward.stored[0]).max, w or element_of(ways.forward.stored[1]).max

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

    def _route(self, rule: Rule, wide: Format) -> Routes:
        if (found := self._routes.get((rule, wide))) is None:
            found = self._routes[rule, wide] = routes(rule, self.gpu, wide, self.fallback)
        return found


@lru_cache(maxsize=256)
def _widened(rule: Rule, to: str) -> Rule:
    """Pruned weights stay pruned."""
    return replace(wider_recipe(to)[1], sparsity=rule.sparsity)
