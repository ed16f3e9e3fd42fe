"""Codebook entries as parameters, trained by backpropagation as in Deep Compression (Han et al., 2016)."""

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from bittrue.base.errors import BittrueError
from bittrue.formats.schemes import Scheme
from bittrue.formats.tables import Codebook
from bittrue.plans.plan import resolve
from bittrue.plans.structure.walk import places, walk
from bittrue.quant.blocks import Blocks
from bittrue.quant.quantize import quantize
from bittrue.recipes.files import RecipeLike, get_recipe


class _Lookup(torch.nn.Module):
    """weight = entries[codes] * scales, so an entry's gradient is the sum over the weights that share it."""

    codes: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, scheme: Scheme, transposed: bool) -> None:
        super().__init__()
        held = quantize(weight.T if transposed else weight, scheme)
        assert isinstance(held.scheme.element, Codebook)
        self.start, self.transposed = held.scheme.element.values, transposed
        self.register_buffer("codes", held.codes)
        self.register_buffer(
            "scales", torch.tensor(Blocks(held.packed, held.shape, scheme).spread(held.scale_values())).to(weight)
        )

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight.new_tensor(self.start)

    def forward(self, entries: Tensor) -> Tensor:
        weight = entries.gather(0, self.codes.flatten().long()).view(self.codes.shape) * self.scales
        return weight.T if self.transposed else weight


def attach_codebooks(model: torch.nn.Module, recipe: RecipeLike = "kmeans4") -> dict[str, torch.nn.Parameter]:
    """Quantise the linear layers that `recipe` gives a codebook, for good, and return their entries by layer.

    Codes and scales are then fixed, and the entries stand in `model.parameters()` where the weights did.

    >>> entries = attach_codebooks(torch.nn.Sequential(torch.nn.Linear(64, 64)))
    >>> entries["0"].shape
    torch.Size([16])
    """
    chosen, layers = get_recipe(recipe), {}
    plan = resolve(chosen, walk(model), None, calibrated=False)
    for name, plain, module in places(model):
        layer = plan.structure.layers.get(plain)
        transposed = parametrize.type_before_parametrizations(module).__name__ == "Conv1D"  # GPT-2's holds [in, out]
        rule = plan.layers[plain].rule if layer and (transposed or isinstance(module, torch.nn.Linear)) else None
        if rule and isinstance(rule.weights, Scheme) and isinstance(rule.weights.element, Codebook):
            if parametrize.is_parametrized(module, "weight") or rule.sparsity or rule.methods:
                raise BittrueError(
                    f"{name} has a codebook or another parametrization already, or its rule prunes or calibrates it; "
                    "start from plain weights and a plain rule."
                )
            layers[name] = module, _Lookup(module.get_parameter("weight").detach(), rule.weights, transposed)
    if not layers:
        raise BittrueError(f"{chosen.name} gives no linear layer of this model a codebook; try kmeans4 or nf4.")
    entries = {}
    for name, (module, lookup) in layers.items():
        entries[name] = module.weight = torch.nn.Parameter(module.get_parameter("weight").detach())  # untied
        parametrize.register_parametrization(module, "weight", lookup)
    return entries
