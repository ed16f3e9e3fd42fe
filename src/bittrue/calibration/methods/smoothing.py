"""AWQ and SmoothQuant: divide each input channel of a layer by a factor, and multiply its weights by the same.

The division is folded into the norm or the weight that produces the input, so it costs nothing at run time. Which one
that is depends on the architecture, so each likely one is tried, and kept only if the block's output stays the same.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.calibration.chain import Inputs, first_tensor
from bittrue.calibration.watching import Layer, ideal_route
from bittrue.nn.intercept.weights import Anatomy
from bittrue.nn.ops.operands import rounded
from bittrue.nn.state.layer import standing_in
from bittrue.recipes.recipe import Recipe

_AWQ_EXPONENTS = [step / 10 for step in range(10)]
_AWQ_TOKENS = 512  # on which each exponent is judged
_MIGRATION = 0.5  # SmoothQuant's alpha
_RANGE = 1e-4  # no channel counts as smaller than this share of the largest


@dataclass(frozen=True)
class _Producer:
    """A module whose last output channels become a layer's input channels."""

    name: str
    axis: int  # of its weight's output channels
    channels: Tensor  # for each input channel; grouped-query attention reads each value more than once
    offset: float = 0.0  # Gemma's norms multiply by 1 + weight

    def divided(self, anatomy: Anatomy, factors: Tensor) -> dict[str, Tensor]:
        found = {}
        for kind, parameter in anatomy.modules[self.name].named_parameters(recurse=False):
            axis, offset = (self.axis, self.offset) if kind == "weight" else (0, 0.0)
            if kind in ("weight", "bias"):
                moved = parameter.detach().float().movedim(axis, -1)
                each = moved.new_ones(moved.shape[-1])
                each[self.channels] = factors.to(each.device)
                found[f"{self.name}.{kind}"] = ((moved + offset) / each - offset).movedim(-1, axis).contiguous()
        return found

    def pooled(self, sizes: Tensor) -> Tensor:
        """Channels with one source must have one factor, so each takes the largest size among them."""
        largest = sizes.new_zeros(int(self.channels.max()) + 1).scatter_reduce_(0, self.channels, sizes, "amax")
        return largest[self.channels].clamp(min=_RANGE * sizes.max().item() or 1.0)


def smooth(
    anatomy: Anatomy, recipe: Recipe, block: str, layers: list[Layer], seen: list[Tensor], call: Inputs
) -> dict[str, Tensor]:
    """New values of parameters, for `layers` that all read `seen`. Empty if none asks, or the factors cannot fold."""
    method = next(filter(None, (layer.rule(recipe).smooth for layer in layers)), None)
    if not method or any(layer.parts > 1 or layer.op == "conv" for layer in layers):
        return {}
    if not (producer := _find_producer(anatomy, block, layers, call)):
        return {}
    x, weights = torch.cat(seen), [layer.matrices()[0].to("cpu", torch.float32) for layer in layers]
    if method == "smoothquant":  # Xiao et al., 2023
        inputs, columns = (producer.pooled(each.abs().amax(0)) for each in (x, torch.cat(weights)))
        factors = _centred(inputs**_MIGRATION / columns ** (1 - _MIGRATION))
    else:  # Lin et al., 2024
        sizes, sample = producer.pooled(x.abs().mean(0)), x[:: -(-len(x) // _AWQ_TOKENS)]
        judged = [(ideal_route(layer.rule(recipe)), w, sample @ w.T) for layer, w in zip(layers, weights, strict=True)]

        def error(factors: Tensor) -> float:
            outputs = ((rounded(sample / factors, way, 0) @ rounded(w * factors, way, 1).T, y) for way, w, y in judged)
            return sum((found - y).square().sum().item() for found, y in outputs)

        factors = min((_centred(sizes**exponent) for exponent in _AWQ_EXPONENTS), key=error)
    return _multiplied(layers, factors) | producer.divided(anatomy, factors)


def _centred(factors: Tensor) -> Tensor:
    return factors / (factors.max() * factors.min()).sqrt()


def _multiplied(layers: list[Layer], factors: Tensor) -> dict[str, Tensor]:
    found = {layer.weight.name: layer.weight.parameter.detach().float().clone().contiguous() for layer in layers}
    for layer in layers:
        layer.oriented(found[layer.weight.name]).mul_(factors.to(layer.weight.parameter.device))
    return found


def _find_producer(anatomy: Anatomy, block: str, layers: list[Layer], call: Inputs) -> _Producer | None:
    ran: list[str] = []

    def output(values: dict[str, Tensor]) -> Tensor:
        with standing_in(anatomy.model, values):
            return first_tensor(call.run(anatomy.modules[block])).float()

    with ExitStack() as hooks:
        for name, module in anatomy.modules[block].named_modules(prefix=block):
            hooks.enter_context(module.register_forward_hook(lambda *_, name=name: ran.append(name)))
        expected = output({})
    for producer in _producers(anatomy, ran[: ran.index(layers[0].site[0])], layers[0]):
        factors = 2.0 ** (producer.channels % 3 - 1.0)  # powers of two, which add no rounding error
        scaled = _multiplied(layers, factors)
        unfolded, folded = (
            (output(v) - expected).norm() for v in (scaled, scaled | producer.divided(anatomy, factors))
        )
        if folded < max(1e-3, 4 * torch.finfo(layers[0].weight.parameter.dtype).eps) * unfolded:
            return producer
    return None


def _producers(anatomy: Anatomy, earlier: list[str], layer: Layer) -> Iterator[_Producer]:
    """Of the last few modules with a weight, those whose shape allows it, the latest first."""
    k, weights = layer.shape[-1], [(name, anatomy.modules[name]._parameters.get("weight")) for name in earlier]
    head = getattr(anatomy.modules[layer.site[0].rpartition(".")[0]], "head_dim", None)
    for name, weight in [(name, weight) for name, weight in weights if weight is not None and weight.ndim < 3][:-4:-1]:
        axis = 0 if isinstance(anatomy.modules[name], torch.nn.Linear) else weight.ndim - 1
        size, channels = weight.shape[axis], torch.arange(k)
        if weight.ndim == 1 and size == k:
            yield from (_Producer(name, axis, channels, offset) for offset in (0.0, 1.0))
        elif weight.ndim == 2 and size >= k:
            yield _Producer(name, axis, channels + size - k)
        elif weight.ndim == 2 and isinstance(head, int) and k % size == size % head == 0:
            yield _Producer(name, axis, channels // (head * k // size) * head + channels % head)
