"""How much KL each layer's rounding adds, for all layers from one backward pass.

To second order, a change d in a layer's output adds (g . d)^2 / 2 to the KL, where g is the gradient there of the log
probability of tokens drawn from the model's own predictions. Each token's d is found by rounding the operands, and
different tokens and layers are taken to err independently.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from bittrue.formats.schemes import Scheme
from bittrue.nn.anatomy import Anatomy
from bittrue.nn.calibration.watching import Layer, ideal_route, tracing
from bittrue.nn.fixed import Site
from bittrue.nn.products import Use
from bittrue.nn.storing import rounded
from bittrue.nn.weights import fused_weights, shared_amax
from bittrue.recipes.recipe import Recipe


class Sensitivity:
    """Sums over windows, for a causal language model and recipes of one rule each."""

    def __init__(self, model: torch.nn.Module, recipes: Mapping[str, Recipe]) -> None:
        self.anatomy, self.recipes = Anatomy(model), recipes
        self.layers: dict[Site, Layer] = {}
        self.tokens = self.predictions = 0
        self.rows: Counter[Site] = Counter()  # multiplied by each weight: the tokens, or those of all its experts
        self.outliers: dict[Site, float] = defaultdict(float)  # the input's largest magnitude over its RMS
        self._sums: dict[tuple[str, str], float] = defaultdict(float)
        self._random = torch.Generator().manual_seed(0)

    def kl(self, module: str, recipe: str) -> float:
        """Nats per token, with that module alone in that recipe."""
        return self._sums[module, recipe] / (2 * self.predictions)

    def add(self, ids: Tensor) -> None:
        """One window. The model's parameters must need no gradient."""
        with tracing(self.anatomy, self._watch), torch.enable_grad():
            logits = self.anatomy.model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        with torch.no_grad():
            gradient = logits.softmax(-1)
            gradient[torch.arange(len(gradient)), torch.multinomial(gradient, 1, generator=self._random)[:, 0]] -= 1
        if logits.requires_grad:
            logits.backward(gradient)
        self.tokens, self.predictions = self.tokens + len(ids), self.predictions + len(ids) - 1

    def _watch(self, use: Use, y: Tensor) -> None:
        if use.op == "linear" and use.weight and use.x.numel():
            self.layers.setdefault(use.site, Layer.of(use, use.weight))
            x = use.x.detach()
            self.rows[use.site] += x.shape[:-1].numel()
            crest = (x.abs().max() / x.square().mean().sqrt()).nan_to_num().item()
            self.outliers[use.site] = max(self.outliers[use.site], crest)
            y.requires_grad_().register_hook(partial(self._measure, use.site[0], x, use.w.detach(), y.detach()))

    def _measure(self, module: str, x: Tensor, w: Tensor, y: Tensor, gradient: Tensor) -> None:
        for name, recipe in self.recipes.items():
            way = ideal_route(recipe.rules[0])
            if isinstance(way.stored[1], Scheme):
                amax = shared_amax(fused_weights(self.anatomy, recipe, module, "linear"))
                change = (rounded(x, way, 0) @ rounded(w, way, 1, amax).mT).sub_(y)
                self._sums[module, name] += change.mul_(gradient).sum(-1).double().square().sum().item()
