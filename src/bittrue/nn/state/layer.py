"""What calibration, or a quantised checkpoint, fixes about a model before it runs."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bittrue.quant.quantized import Quantized
from bittrue.quant.sparse import Sparse
from bittrue.recipes.recipe import Recipe

Site = tuple[str, str]  # a module's name, and the name of the weight that it multiplies by
ATTRIBUTE = "_bittrue_fixed"  # of a model loaded from a quantised checkpoint, which holds its Fixed


@dataclass
class Fixed:
    recipe: Recipe
    # By site: each weight as [out, in], blocked along its last axis. A stack of experts has one entry for each.
    weights: MutableMapping[Site, list[Quantized | Sparse]] = field(default_factory=dict)
    input_amax: dict[Site, float] = field(default_factory=dict)  # for static per-tensor scales
    parameters: dict[str, Tensor] = field(default_factory=dict)  # stand in for the model's, such as a scaled norm
    cache_amax: dict[str, tuple[float, float]] = field(default_factory=dict)  # of keys and values, by attention module
    warnings: list[str] = field(default_factory=list)  # that calibration gave


@contextmanager
def standing_in(model: torch.nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Give the named parameters other values for a while. Their own memory is not written to."""
    own = [(parameter, parameter.data) for parameter in map(model.get_parameter, values)]
    try:
        for (parameter, _), value in zip(own, values.values(), strict=True):
            parameter.data = value.to(parameter.device, parameter.dtype)
        yield
    finally:
        for parameter, data in own:
            parameter.data = data
