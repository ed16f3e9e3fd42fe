"""Whether a compressed-tensors checkpoint can hold a plan. It takes no weights to tell."""

import math

from bittrue.base.errors import BittrueError, warn
from bittrue.formats import elements as el
from bittrue.formats.schemes import Scheme
from bittrue.plans.configs.arguments import WIDE_SCALES, format_for, is_storable, microscaled_format
from bittrue.plans.decision import AffineRule
from bittrue.plans.plan import Plan
from bittrue.plans.structure.layers import Layer
from bittrue.recipes.recipe import Rule

Formats = tuple[Scheme, Scheme | None]  # of a layer's weights and activations
_HELD = "fp8, fp8_row, fp8_block, int8, w8a16, w4a16, mxfp8, mxfp4, nvfp4, mxfp4a16 or nvfp4a16"
_FOLDED = ("rescale",)  # transforms that leave nothing for a server to do


def check_plan(plan: Plan) -> None:
    """A plan for no layers is judged by its rules alone."""
    if set(map(formats_of, (*plan.recipe.rules, *plan.fixed.values()))) <= {None}:
        raise BittrueError(f"it quantises no weight. Use {_HELD}.")
    if plan.kv_cache not in (None, el.E4M3):
        raise BittrueError(f"its cache is {plan.kv_cache}. Use e4m3, or a wide cache.")
    chosen = {name: formats for name, each in plan.layers.items() if (formats := formats_of(each.rule))}
    narrow = [plan.structure.layers[name] for name in chosen]
    if plan.layers and not narrow:
        raise BittrueError("it quantises no layer of this model. Change its rules.")
    for layer in narrow:
        decision, activations = plan.layers[layer.name], chosen[layer.name][1]
        _check_kind(layer)
        if odd := [name for name in decision.transforms if name not in _FOLDED]:
            raise BittrueError(f"it has no place for the transform {odd[0]}. Leave that out, or use qm.save.")
        if activations and activations.global_scale and not decision.static:
            raise BittrueError(
                f"{layer.name} has no static scale for its {activations} activations. Calibrate on text that reaches "
                "it, or leave it wide with a rule."
            )
    for layer in narrow:
        for scheme in filter(None, chosen[layer.name]):
            _check_blocks(layer, scheme, narrow, chosen)
    _warn_of_split_groups(narrow, chosen)
    _warn_of_experts([layer for layer in narrow if layer.matrices[0].count > 1], chosen)


def formats_of(rule: Rule) -> Formats | None:
    """None if the rule leaves its layers wide."""
    if rule.sparsity:
        raise BittrueError("compressed-tensors has dropped sparse weights. Leave the sparsity out.")
    if isinstance(rule, AffineRule):
        raise BittrueError("bittrue writes no zero points. Serve the checkpoint that it came from, or use qm.save.")
    # A recipe for training names its library's order along K, which says nothing about serving.
    for key in ("inputs", "accumulate", "instruction", *["promote_every"] * (not rule.grad_input)):
        if getattr(rule, key) is not None:
            raise BittrueError(f"the choice of {key} is the server's. Leave it out, or use {_HELD}.")
    if rule.activations and rule.rounding:
        raise BittrueError(f"the choice of rounding is the server's. Leave it out, or use {_HELD}.")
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


def _check_kind(layer: Layer) -> None:
    experts = layer.role == "linear" and all(each.count > 1 and not each.transposed for each in layer.matrices)
    if not (layer.kind == "Linear" or experts):
        raise BittrueError(
            f"{layer.name} is a {layer.kind}, and compressed-tensors holds only Linear layers, and "
            "experts that are saved one by one. Leave it wide with a rule, or choose another model."
        )


def _check_blocks(layer: Layer, scheme: Scheme, narrow: list[Layer], chosen: dict[str, Formats]) -> None:
    if not isinstance(block := scheme.block, int):
        return
    if not (inputs := next((each.columns for each in layer.matrices if each.columns % block), 0)):
        return
    alike = (other for other in narrow if scheme in chosen[other.name])
    fitting = math.gcd(block, *(each.columns for other in alike for each in other.matrices))
    if scheme.element == el.E4M3 and not microscaled_format(scheme):
        remedy = "Use fp8_row"
    elif microscaled_format(scheme) or fitting < 8:
        remedy = "Leave that layer wide with a rule, or use fp8_row"
    else:
        line = f'weights = {{ scheme = "{scheme.element}", block = {fitting} }}'
        remedy = f"Groups of {fitting} fit every layer: give --recipe a .toml file with the lines [[rules]] and {line}"
    raise BittrueError(f"groups of {scheme.block} do not divide the {inputs} inputs of {layer.name}. {remedy}.")


def _warn_of_split_groups(narrow: list[Layer], chosen: dict[str, Formats]) -> None:
    pairs = (
        (layer.name, other) for layer in narrow for other in layer.fused if chosen.get(other) != chosen[layer.name]
    )
    if pair := next(pairs, None):
        warn(f"{pair[0]} and {pair[1]} differ in format, and a server that fuses them will refuse that.")


def _warn_of_experts(experts: list[Layer], chosen: dict[str, Formats]) -> None:
    """transformers has its own reader for them. It knows a few formats, takes one for all, and drops global scales."""

    def is_read(weights: Scheme, activations: Scheme | None) -> bool:
        whole_rows = weights.element == el.E4M3 and isinstance(weights.block, str)
        return whole_rows or format_for(weights, activations) in ("pack-quantized", "mxfp4-pack-quantized")

    if experts and (len(set(chosen.values())) > 1 or not is_read(*chosen[experts[0].name])):
        warn("transformers 5.27 may misread experts in this recipe's formats; load the checkpoint with bt.load.")
