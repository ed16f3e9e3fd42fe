"""How much KL each layer's rounding adds, for all layers from one backward pass.

To second order, a change d in a layer's output adds (g . d)^2 / 2 to the KL, where g is the gradient there of the log
probability of tokens drawn from the model's own predictions. Each token's d is found by rounding the operands, and
different tokens and layers are taken to err independently.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bittrue.calibration.watching import on_host, watching
from bittrue.formats.schemes import Scheme
from bittrue.nn.observers import Use
from bittrue.nn.ops.operands import rounded
from bittrue.nn.session import Session
from bittrue.plans.plan import Plan
from bittrue.plans.structure.layers import Structure

Site = tuple[str, str]  # a layer's name, and its weight's within it


@dataclass(frozen=True)
class Matrices:
    """The weight at one site."""

    site: Site
    shape: tuple[int, int]  # of one matrix, as [out, in]
    elements: int  # of them all, in a stack of experts

    @property
    def count(self) -> int:
        return self.elements // math.prod(self.shape)


class Sensitivity:
    """Sums over windows."""

    def __init__(self) -> None:
        self.layers: dict[Site, Matrices] = {}
        self.tokens = self.predictions = 0
        self.rows: Counter[Site] = Counter()  # multiplied by each weight: the tokens, or those of all its experts
        self.outliers: dict[Site, float] = defaultdict(float)  # the input's largest magnitude over its RMS
        self._sums: dict[tuple[str, str], float] = defaultdict(float)

    def kl(self, module: str, recipe: str) -> float:
        """Nats per token, with that module alone in that recipe."""
        return self._sums[module, recipe] / (2 * self.predictions)

    def add(self, window: Mapping[str, Any]) -> None:
        """What `Meter.measure` found."""
        self.tokens, self.predictions = self.tokens + window["tokens"], self.predictions + window["tokens"] - 1
        for layer in window["layers"]:
            site = layer["module"], layer["weight"]
            self.layers.setdefault(site, Matrices(site, (layer["out"], layer["in"]), layer["elements"]))
            self.rows[site] += layer["rows"]
            self.outliers[site] = max(self.outliers[site], layer["crest"])
            for recipe, squares in layer["squares"].items():
                self._sums[site[0], recipe] += squares


class Meter:
    """For a causal language model whose parameters need no gradient, and plans that each give every layer one rule.

    One stream of random numbers runs through the windows, so each must be measured or skipped in its turn.
    """

    def __init__(self, model: torch.nn.Module, structure: Structure, plans: Mapping[str, Plan]) -> None:
        self.model, self.structure, self.plans = model, structure, plans
        self._random = torch.Generator().manual_seed(0)
        self._layers: dict[Site, dict[str, Any]] = {}

    def skip(self, tokens: int, vocabulary: int) -> None:
        self._drawn(torch.ones(tokens - 1, vocabulary))

    def measure(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """One window, as plain data."""
        self._layers = {}
        with on_host(self.model, self.structure) as session, watching(session, partial(self._watch, session)):
            with torch.enable_grad():
                logits = self.model(**inputs).logits[0, :-1]
        with torch.no_grad():
            gradient = logits.softmax(-1)
            gradient[torch.arange(len(gradient)), self._drawn(gradient.cpu())] -= 1
        if logits.requires_grad:
            logits.backward(gradient)
        return {"tokens": len(logits) + 1, "layers": list(self._layers.values())}

    def _drawn(self, chances: Tensor) -> Tensor:
        return torch.multinomial(chances, 1, generator=self._random)[:, 0]

    def _watch(self, session: Session, use: Use) -> None:
        if use.site.role == "linear" and use.weight:
            name, x, (rows, columns) = use.site.layer.name, use.x.detach(), use.w.shape[-2:]
            about = {"module": name, "weight": use.site.key, "out": rows, "in": columns}
            fresh = {"elements": use.weight.parameter.numel(), "rows": 0, "crest": 0.0, "squares": {}}
            layer = self._layers.setdefault((name, use.site.key), about | fresh)
            layer["rows"] += x.shape[:-1].numel()
            layer["crest"] = max(layer["crest"], (x.abs().max() / x.square().mean().sqrt()).nan_to_num().item())
            codes, y = session.codes, use.y.requires_grad_()
            amax = {recipe: codes.shared_amax(codes.siblings(plan, name)) for recipe, plan in self.plans.items()}
            y.register_hook(partial(self._measure, layer, amax, x, use.w.detach(), y.detach()))
            use.y = y.clone()  # which may be changed in place

    def _measure(
        self, layer: dict[str, Any], amax: dict[str, float | None], x: Tensor, w: Tensor, y: Tensor, gradient: Tensor
    ) -> None:
        for name, plan in self.plans.items():
            way = plan.decide(layer["module"], "linear").forward
            if isinstance(way.stored[1], Scheme):
                change = (rounded(x, way, 0).to(y.device) @ rounded(w, way, 1, amax[name]).to(y.device).mT).sub_(y)
                squares = change.mul_(gradient).sum(-1).double().square().sum().item()
                layer["squares"][name] = layer["squares"].get(name, 0.0) + squares
