"""What a pair of operands asks of a GPU: which unit multiplies them, and how many bits they move."""

from dataclasses import dataclass, replace
from functools import lru_cache

from bittrue.base import names
from bittrue.base.errors import BittrueError
from bittrue.formats import elements as el
from bittrue.formats.elements import Format, IntFormat
from bittrue.formats.schemes import Encoding, Scheme, element_of
from bittrue.hardware.arithmetic.lookup import is_microscaled, usual_pattern
from bittrue.hardware.chips.rates import CHIPS, Chip
from bittrue.recipes.recipe import Recipe, Rule

_UNITS: dict[Format, str] = {
    **{fmt: fmt.name for fmt in (el.FP64, el.FP32, el.TF32, el.FP16, el.BF16)},
    **dict.fromkeys((el.E4M3, el.E5M2, el.E4M3FNUZ, el.E5M2FNUZ), "fp8"),
    **dict.fromkeys((el.E3M2, el.E2M3), "fp6"),
    el.E2M1: "fp4",
    **dict.fromkeys((el.INT8, el.UINT8), "int8"),
    **dict.fromkeys((el.INT4, el.UINT4), "int4"),
}
_INDEX_BITS = {"2:4": 1.0, "4:8": 0.5, "1:2": 2.0}  # of sparsity metadata, for each weight before pruning
# Whose constants a kernel may borrow, nearest first.
_STAND_INS = {
    "fp64": "fp32",
    "fp32": "",
    "tf32": "bf16 fp16",
    "fp16": "bf16",
    "bf16": "fp16",
    "fp8": "fp8_block int8",
    "fp8_block": "fp8 int8",
    "int8": "fp8_block",
    "nvfp4": "fp8_block",
    "w8a16": "w4a16 bf16 fp16",
    "w4a16": "w8a16 bf16 fp16",
}
_FOUR_BIT = ("fp4", "int4")


@dataclass(frozen=True)
class Operands:
    unit: str  # a key of Chip.tflops
    peak: float  # operations a second, counting those that sparsity skips
    weight_bits: float  # scales and sparsity metadata included
    activation_bits: float
    wide_bits: int  # of the layer's input and output
    scale_bits: float  # the part of weight_bits that is scales
    quantize_reads: int  # passes over the input to quantise it: one more where a scale spans the tensor
    dequantize: bool  # weights are expanded in registers
    kernels: tuple[str, ...]  # whose fitted constants apply, best first
    doubts: tuple[str, ...] = ()


def stored_bits(encoding: Encoding) -> float:
    """For each value, block scales included. A scale for a whole row or tensor is too small to count."""
    if isinstance(encoding, Scheme):
        return encoding.bits_per_element
    return 32 if encoding == el.TF32 else encoding.bits


def usual_format(chip: Chip) -> Format:
    return next(fmt for fmt in (el.BF16, el.FP16, el.FP32) if fmt.name in chip.tflops)


@lru_cache(maxsize=1024)
def operands_for(chip: Chip, rule: Rule | None, dtype: Format | None = None, fallback: bool = False) -> Operands:
    """With `fallback`, a format that the GPU cannot multiply is kept for the weights and expanded in the kernel."""
    wide = dtype if dtype and (not fallback or _UNITS.get(dtype) in chip.tflops) else usual_format(chip)
    weights, activations = (rule and rule.weights) or wide, (rule and rule.activations) or wide
    expanded = rule and rule.inputs
    unit, doubts = _unit(chip, expanded or weights, expanded or activations), []
    if unit is None and fallback:
        doubts.append(f"{chip} cannot multiply {activations}, so only the weights are quantised.")
        activations, unit, expanded = wide, _UNITS[wide], None
    if unit is None:
        weights, activations = expanded or weights, expanded or activations
        able = [name for name, other in CHIPS.items() if _unit(other, weights, activations)]
        remedy = f"Choose from: {', '.join(able)}" if able else "Give its peak in a GPU file's [chip.tflops]"
        what = activations if weights == activations else f"{weights} times {activations}"
        other = f"the {usual_format(chip)} recipe" + ", or a weight-only one" * (element_of(weights).bits < 16)
        raise BittrueError(f"{chip} cannot multiply {what}. {remedy}; or use {other}.")
    peak, weight_bits = chip.tflops[unit] * 1e12, stored_bits(weights)
    scale_bits = weight_bits - stored_bits(element_of(weights))
    if sparsity := rule and rule.sparsity:
        weight_bits = (weight_bits - scale_bits) / 2 + scale_bits + _INDEX_BITS[sparsity]
        pattern = usual_pattern(expanded or (weights if unit == "fp4" else element_of(activations)))
        pattern = pattern if chip.sparse_factor > 1 and unit not in ("fp32", "fp64") else ""
        if sparsity == pattern:
            peak *= chip.sparse_factor_fp4 if unit == "fp4" else chip.sparse_factor
            doubts.append("No sparse kernel was timed: its efficiency is taken to be the dense one's.")
        elif fallback:
            doubts.append(f"{chip} has no {sparsity} sparse instruction for {unit}, so sparsity saves only memory.")
        else:
            remedy = f"use the pattern {pattern}" if pattern else "use a dense recipe"
            raise BittrueError(f"{chip} has no known {sparsity} sparse instruction for {unit}; {remedy}.")
    narrow = element_of(activations).bits < 16
    dequantize = weights != expanded if expanded else weights != activations and not narrow
    kernel = _kernel(unit, weights, activations, dequantize)
    stand_in = kernel if kernel in _STAND_INS else _nearest_kernel(unit, activations)
    if expanded and narrow:
        doubts.append("No kernel that expands both operands was timed.")
    if dequantize and element_of(weights).bits < 16 and element_of(weights) not in (el.INT8, el.INT4):
        doubts.append(f"Expanding {weights} is taken to cost what expanding integers does.")
    return Operands(
        unit=unit,
        peak=peak,
        weight_bits=weight_bits,
        activation_bits=stored_bits(activations),
        wide_bits=int(stored_bits(wide if narrow else element_of(activations))),
        scale_bits=scale_bits,
        quantize_reads=narrow * (1 + (isinstance(activations, Scheme) and activations.block == "tensor")),
        dequantize=dequantize,
        kernels=tuple(dict.fromkeys([kernel, stand_in, *_STAND_INS[stand_in].split(), "bf16"])),
        doubts=tuple(doubts),
    )


def operands_of_layer(chip: Chip, recipe: Recipe, layer: str, op: str = "linear", fallback: bool = False) -> Operands:
    return operands_for(chip, recipe.rule_for(layer, op), recipe.dtype, fallback)


def with_static_scale(operands: Operands) -> Operands:
    """A served checkpoint stores its per-tensor scales, so no pass has to find them."""
    return replace(operands, quantize_reads=min(operands.quantize_reads, 1))


def _unit(chip: Chip, weights: Encoding, activations: Encoding) -> str | None:
    a, b = element_of(activations), element_of(weights)
    if a.bits < 16 <= b.bits:
        a = b
    if a.bits >= 16:
        return _UNITS[a] if _UNITS.get(a) in chip.tflops else names.find(str(a), {u: u for u in chip.tflops})
    if a == b and (own := names.find(str(a), {unit: unit for unit in chip.tflops})):
        return own
    units = {_UNITS.get(a, ""), _UNITS.get(b, "")}
    scaled = [is_microscaled(side) for side in (weights, activations)]
    if any(scaled) and ("fp4" not in chip.tflops or isinstance(a, IntFormat)):
        return None
    if units <= {"fp8", "fp6", "fp4"} and units <= chip.tflops.keys():
        # Only FP4 times FP4, with block scales, gets the FP4 rate.
        return "fp4" if units == {"fp4"} and all(scaled) else "fp6" if units == {"fp6"} else "fp8"
    if units == {"int8", "int4"}:
        units = {"int8"}
    return units.pop() if len(units) == 1 and units <= chip.tflops.keys() else None


def _kernel(unit: str, weights: Encoding, activations: Encoding, dequantize: bool) -> str:
    """The name under which such a kernel's timings are, or would be, filed."""
    if dequantize:
        bits = element_of(weights).bits
        return unit if bits >= 16 or unit == "fp32" else "w4a16" if bits <= 4 else "w8a16"
    if element_of(weights).bits <= 4 < element_of(activations).bits:
        return "w4a8"
    if not isinstance(activations, Scheme):
        return unit if activations.bits >= 16 else f"unscaled {activations}"
    return "fp8_block" if activations.name == "fp8_group" else activations.name


def _nearest_kernel(unit: str, activations: Encoding) -> str:
    bits = element_of(activations).bits
    if bits >= 16:
        return "bf16"
    if unit.startswith("int"):
        return "int8"
    per_tensor = isinstance(activations, Scheme) and activations.block == "tensor"
    return "nvfp4" if unit in _FOUR_BIT else "fp8" if per_tensor else "fp8_block"
