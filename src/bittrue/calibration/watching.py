"""Running a model, or a block of it, in the host's float32 while seeing what each layer multiplies."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bittrue.formats import elements as el
from bittrue.nn.intercept.lowering import LOWERINGS
from bittrue.nn.intercept.modes import Interceptor
from bittrue.nn.intercept.weights import Anatomy, Weight
from bittrue.nn.products import Products, Use
from bittrue.nn.run import Run
from bittrue.nn.state.layer import Fixed, Site
from bittrue.plans.routes import Route, route
from bittrue.recipes.recipe import Recipe, Rule


@dataclass(frozen=True)
class Layer:
    """A weight, and the way that a module multiplies by it."""

    site: Site
    op: str
    weight: Weight
    shape: torch.Size  # of one matrix, as [out, in]
    transposed: bool  # the parameter holds it as [in, out]
    filters: Tensor | None = None  # a convolution's, as its GEMM reads them

    @classmethod
    def of(cls, use: Use, weight: Weight) -> "Layer":
        transposed = use.w.stride(-1) != 1 and use.w.stride(-2) == 1
        transposed ^= weight.parameter.stride(-1) != 1
        return cls(use.site, use.op, weight, use.w.shape, transposed, use.w if use.op == "conv" else None)

    @property
    def parts(self) -> int:
        """More than one in a stack of experts."""
        return self.weight.parameter.numel() // self.shape.numel()

    def oriented(self, parameter: Tensor) -> Tensor:
        """A view of a tensor like the parameter as [parts, out, in]."""
        rows, columns = self.shape[-2:]
        return parameter.reshape(-1, columns, rows).mT if self.transposed else parameter.reshape(-1, rows, columns)

    def matrices(self) -> list[Tensor]:
        if self.filters is not None:
            return [self.filters]
        return [matrix.reshape(self.shape) for matrix in self.oriented(self.weight.parameter.detach())]

    def rule(self, recipe: Recipe) -> Rule:
        return recipe.rule_for(self.site[0], self.op) or Rule()


def ideal_route(rule: Rule) -> Route:
    return route(rule, None, el.FP32, fallback=False)


class _Watcher(Interceptor):
    def lowered(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if func is F.scaled_dot_product_attention and not self.products.cache.measuring:
            raise NotImplementedError  # torch's fused kernel is quicker, and holds no weight
        return super().lowered(func, args, kwargs)


def watching(anatomy: Anatomy, fixed: Fixed, watch: Callable[[Use], None]) -> AbstractContextManager[None]:
    """`watch` sees each product with a weight. If the recipe of `fixed` has a cache, its amax is noted there."""
    products = _on_host(anatomy)
    products.fixed.cache_amax, products.watch = fixed.cache_amax, watch
    products.cache.measuring = fixed.recipe.kv_cache is not None
    return _Watcher(products).attached()


class _Tracer(Interceptor):
    def __init__(self, anatomy: Anatomy, watch: Callable[[Use, Tensor], None]) -> None:
        super().__init__(_on_host(anatomy))
        self.watch = watch

    def lowered(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        weights = (isinstance(x, Tensor) and self.anatomy.weight_in(x) for x in tree_leaves((args, kwargs)))
        if func is F.scaled_dot_product_attention or not any(weights):
            raise NotImplementedError
        options = {key: value for key, value in kwargs.items() if key != "out_dtype"}
        return LOWERINGS[func](partial(self._gemm, self.thread.modules[-1]), *args, **options)

    def _gemm(
        self,
        module: str,
        x: Tensor,
        w: Tensor,
        op: str | None = None,
        sources: Sequence[Tensor] = (),
        last: bool = False,
    ) -> Tensor:
        y = x @ w.mT
        if op != "conv" and (weight := self.anatomy.weight_in(sources[1] if sources else w)):
            self.watch(Use((module, weight.name), self.anatomy.role(module), x, w, weight), y)
        return y.clone()  # which a bias may be added to in place


def tracing(anatomy: Anatomy, watch: Callable[[Use, Tensor], None]) -> AbstractContextManager[None]:
    """In float32 and with autograd. `watch` sees each product with a weight, and its result."""
    return _Tracer(anatomy, watch).attached()


def _on_host(anatomy: Anatomy) -> Products:
    return Products(anatomy, Recipe("native", ()), None, el.FP32, False, Run())
