"""Whether a compressed-tensors checkpoint can hold a recipe. It takes no weights to tell."""

import difflib
import math
import warnings
from typing import Any

import torch

from bittrue.base.errors import BittrueError, BittrueWarning
from bittrue.base.text import located
from bittrue.checkpoints.arguments import WIDE_SCALES, format_for, is_storable, microscaled_format
from bittrue.checkpoints.layers import Layer, layers_of, pieces_of
from bittrue.formats import elements as el
from bittrue.formats.schemes import Scheme
from bittrue.nn.intercept.weights import Anatomy
from bittrue.recipes.recipe import Recipe, Rule

Formats = tuple[Scheme, Scheme | None]  # of a layer's weights and activations
_HELD = "fp8, fp8_row, fp8_block, int8, w8a16, w4a16, mxfp8, mxfp4, nvfp4, mxfp4a16 or nvfp4a16"
_ARITHMETIC = ("inputs", "accumulate", "instruction", "promote_every")


def _refusing(recipe: Recipe) -> Any:
    return located(f"A checkpoint cannot hold {recipe.name}")


def check_recipe(recipe: Recipe) -> None:
    """All that can be told without the model."""
    with _refusing(recipe):
        if set(map(_formats, recipe.rules)) == {None}:
            raise BittrueError(f"it quantises no weight. Use {_HELD}.")
        if recipe.kv_cache not in (None, el.E4M3):
            raise BittrueError(f"its cache is {recipe.kv_cache}. Use e4m3, or a wide cache.")


def _formats(rule: Rule) -> Formats | None:
    """None if the rule leaves its layers wide."""
    if rule.sparsity:
        raise BittrueError("compressed-tensors has dropped sparse weights. Leave the sparsity out.")
    for key in (*_ARITHMETIC, *["rounding"] * bool(rule.activations)):
        if getattr(rule, key) is not None:
            raise BittrueError(f"the choice of {key} is the server's. Leave it out, or use {_HELD}.")
    weights, activations = (None if side in WIDE_SCALES else side for side in (rule.weights, rule.activations))
    if weights is None and activations is None:
        return None
    if rule.ops and "matmul" in rule.ops:
        raise BittrueError("attention's products have no weights to store. Take matmul out of the rule's ops.")
    if not (isinstance(weights, Scheme) and is_storable(weights, activations=False)):
        raise BittrueError(f"it has no format for {weights or 'wide'} weights here. Use {_HELD}.")
    if activations is None:
        return weights, None
    if not (isinstance(activations, Scheme) and is_storable(activations, activations=True)):
        raise BittrueError(f"it has no format for {activations} activations. Use {_HELD}.")
    if activations.clip != "max":
        raise BittrueError(
            f"a server scales activations by their largest value, not by {activations.clip}. "
            "Give the clip to the weights alone, in a recipe file."
        )
    return weights, activations


def quantised_layers(model: Any, recipe: Recipe) -> dict[str, Formats]:
    """By the weight's key in the state dict. The model may be on the meta device."""
    layers = list(layers_of(model))
    rules = {layer.key: recipe.rule_for(layer.name, layer.op) for layer in layers}
    with _refusing(recipe):
        for rule in recipe.rules:
            if rule not in rules.values() and "matmul" not in (rule.ops or ()):
                close = difflib.get_close_matches(rule.match, dict.fromkeys(layer.name for layer in layers), cutoff=0.2)
                nearest = f"The nearest modules: {', '.join(close)}." if close else "Remove it."
                raise BittrueError(f"its rule {str(rule)!r} decides no layer with a weight. {nearest}")
        chosen = {key: formats for key, rule in rules.items() if rule and (formats := _formats(rule))}
        narrow = [layer for layer in layers if layer.key in chosen]
        if not narrow:
            raise BittrueError("it quantises no layer of this model. Change its rules.")
        for layer in narrow:
            _check_kind(model, layer, chosen[layer.key][0])
        for layer in narrow:
            for scheme in filter(None, chosen[layer.key]):
                _check_blocks(layer, scheme, [other for other in narrow if scheme in chosen[other.key]])
    _warn_of_split_groups(model, narrow, chosen)
    _warn_of_experts([layer for layer in narrow if layer.weight.ndim == 3], chosen)
    return chosen


def _check_kind(model: Any, layer: Layer, weights: Scheme) -> None:
    pieces = pieces_of(model, layer)
    if not (pieces and (isinstance(layer.module, torch.nn.Linear) or (layer.weight.ndim, layer.op) == (3, "linear"))):
        raise BittrueError(
            f"{layer.name} is a {type(layer.module).__name__}, and compressed-tensors holds only Linear layers, and "
            "experts that are saved one by one. Leave it wide with a rule, or choose another model."
        )
    if any(piece.rows.start % weights.rows for piece in pieces):
        raise BittrueError(f"blocks of {weights.rows} rows straddle two matrices of {layer.name}. Use fp8_row.")


def _check_blocks(layer: Layer, scheme: Scheme, alike: list[Layer]) -> None:
    inputs = layer.weight.shape[-1]
    if not isinstance(scheme.block, int) or inputs % scheme.block == 0:
        return
    fitting = math.gcd(scheme.block, *(other.weight.shape[-1] for other in alike))
    if scheme.element == el.E4M3 and not microscaled_format(scheme):
        remedy = "Use fp8_row"
    elif microscaled_format(scheme) or fitting < 8:
        remedy = "Leave that layer wide with a rule, or use fp8_row"
    else:
        line = f'weights = {{ scheme = "{scheme.element}", block = {fitting} }}'
        remedy = f"Groups of {fitting} fit every layer: give --recipe a .toml file with the lines [[rules]] and {line}"
    raise BittrueError(f"groups of {scheme.block} do not divide the {inputs} inputs of {layer.name}. {remedy}.")


def _warn_of_split_groups(model: Any, narrow: list[Layer], chosen: dict[str, Formats]) -> None:
    anatomy = Anatomy(model)
    for layer in narrow:
        for sibling in anatomy.fused_with(layer.name):
            if chosen.get(f"{sibling}.weight") != chosen[layer.key]:
                message = f"{layer.name} and {sibling} differ in format, and a server that fuses them will refuse that."
                warnings.warn(message, BittrueWarning, stacklevel=2)
                return


def _warn_of_experts(experts: list[Layer], chosen: dict[str, Formats]) -> None:
    """transformers has its own reader for them. It knows a few formats, takes one for all, and drops global scales."""

    def is_read(weights: Scheme, activations: Scheme | None) -> bool:
        whole_rows = weights.element == el.E4M3 and isinstance(weights.block, str)
        return whole_rows or format_for(weights, activations) in ("pack-quantized", "mxfp4-pack-quantized")

    if experts and (len(set(chosen.values())) > 1 or not is_read(*chosen[experts[0].key])):
        message = "transformers 5.27 may misread experts in this recipe's formats; load the checkpoint with bt.load."
        warnings.warn(message, BittrueWarning, stacklevel=2)
