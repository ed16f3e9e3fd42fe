"""How a GPU carries out a rule: which operands it takes as they are, and on which datapath."""

from dataclasses import dataclass

from bittrue.errors import BittrueError
from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.formats.schemes import Encoding, Scheme, element_of
from bittrue.gemm.order import Order
from bittrue.hardware import lookup
from bittrue.hardware.datapath import Datapath
from bittrue.hardware.gpus import Gpu
from bittrue.hardware.lookup import Pair
from bittrue.recipes.recipe import Rule


@dataclass(frozen=True)
class Route:
    stored: Pair  # what the activations and the weights are rounded to
    inputs: Pair  # what the datapath reads: the same, or those values expanded to the wide format
    datapath: Datapath | None  # None: the host's float32 matmul
    order: Order
    rounding: str | None
    note: str = ""  # how it departs from the rule


def usual_dtype(gpu: Gpu | None) -> Format:
    return el.BF16 if gpu is None or lookup.supports(gpu, (el.BF16, el.BF16)) else el.FP16


def route(rule: Rule, gpu: Gpu | None, wide: Format, fallback: bool) -> Route:
    stored = rule.activations or wide, rule.weights or wide
    rounding = rule.rounding or ("nearest_away" if stored == (el.TF32, el.TF32) else None)
    if gpu is None:
        return Route(stored, stored, None, Order(), rounding)
    inputs, note = stored, ""
    if not lookup.supports(gpu, stored):
        inputs = wide, wide
        if rule.activations and rule.weights:
            if not fallback:
                refusal = lookup.refusal(gpu, stored)
                raise BittrueError(f"{refusal} Or pass fallback=True to quantise the weights only, as servers do.")
            note = f"weight-only: {gpu} has no {rule.weights} instruction"
            stored, rule = (wide, rule.weights), Rule()
    dp = lookup.select(gpu, inputs, rule.accumulate, rule.instruction)
    every = rule.promote_every
    if every is None and all(map(_is_library_fp8, inputs)) and dp.accumulate == el.FP32:
        every = gpu.library.promote_every
    return Route(stored, inputs, dp, Order(every or None), rounding, note)


def _is_library_fp8(encoding: Encoding) -> bool:
    """FP8 with no scales along K, which cuBLASLt multiplies with its own promotion."""
    blocked = isinstance(encoding, Scheme) and isinstance(encoding.block, int)
    return element_of(encoding) in (el.E4M3, el.E5M2) and not blocked
