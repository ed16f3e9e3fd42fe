"""How a GPU carries out a rule: which operands it takes as they are, and on which datapath."""

from dataclasses import dataclass, replace

from bittrue.base.errors import BittrueError
from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat, Format
from bittrue.formats.schemes import Encoding, Scheme, element_of
from bittrue.gemm.operands import beside_sparse
from bittrue.hardware.arithmetic import lookup
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.hardware.arithmetic.lookup import Pair
from bittrue.hardware.arithmetic.order import Order
from bittrue.hardware.gpus import Gpu
from bittrue.recipes.recipe import Rule


@dataclass(frozen=True)
class Route:
    stored: Pair  # what the activations and the weights are rounded to
    inputs: Pair  # what the datapath reads: the same, or those values expanded to the wide format
    datapath: Datapath | None  # None: the host's float32 matmul
    order: Order
    rounding: str | None
    sparsity: str | None  # that the weights are pruned to
    note: str = ""  # how it departs from the rule


def usual_dtype(gpu: Gpu | None) -> Format:
    return next(fmt for fmt in (el.BF16, el.FP16, el.FP32) if gpu is None or lookup.supports(gpu, (fmt, fmt)))


def route(rule: Rule, gpu: Gpu | None, wide: Format, fallback: bool) -> Route:
    stored = rule.activations or wide, rule.weights or wide
    rounding = rule.rounding or ("nearest_away" if stored == (el.TF32, el.TF32) else None)
    inputs, sparsity, notes = (rule.inputs, rule.inputs) if rule.inputs else stored, rule.sparsity, []
    if gpu and not rule.inputs and not lookup.supports(gpu, stored):
        inputs = wide, wide
        if rule.activations and rule.weights:
            if not fallback:
                raise _refusal(gpu, stored, None, "quantise the weights only, as servers do")
            notes.append(f"weight-only: {gpu} has no {rule.weights} instruction")
            stored, rule = (wide, rule.weights), Rule(sparsity=sparsity)
    if gpu and sparsity and not lookup.supports(gpu, inputs, sparsity):
        if not fallback:
            raise _refusal(gpu, inputs, sparsity, "multiply the pruned weights as dense ones")
        notes.append(f"dense: {gpu} has no {sparsity} instruction for {inputs[1]}, so it multiplies the zeros too")
        sparsity = None
    dp = lookup.select(gpu, inputs, rule.accumulate, rule.instruction, sparsity) if gpu else None
    every = rule.promote_every
    if gpu and dp and every is None and all(map(_is_library_fp8, inputs)) and dp.accumulate == el.FP32:
        every = -(-(gpu.library.promote_every or 0) // dp.k) * dp.k
    if sparsity and inputs == stored:
        stored = inputs = beside_sparse(stored[0]), stored[1]
    return Route(stored, inputs, dp, Order(every or None), rounding, rule.sparsity, "; ".join(notes))


@dataclass(frozen=True)
class Routes:
    """The three products of a layer."""

    rule: Rule  # as far as the GPU follows it
    forward: Route
    grad_input: Route  # dY stands where the activations do, here and below
    grad_weight: Route


def routes(rule: Rule, gpu: Gpu | None, wide: Format, fallback: bool) -> Routes:
    forward = route(rule, gpu, wide, fallback)
    if rule.activations and forward.stored[0] == wide != rule.activations:  # it fell back to the weights only
        rule = replace(rule, grad_input=None, grad_weight=None, delayed=None)
    own = forward.inputs[0]
    if own == forward.inputs[1] and isinstance(own, FloatFormat) and own.bits >= 16:
        wide = own
    if forward.stored == (wide, wide):
        plain = route(replace(rule, sparsity=None, prune=None), gpu, wide, fallback)
    else:
        plain = route(Rule(), None if wide == el.FP32 else gpu, wide, fallback)
    backward = (
        route(
            Rule(each.operand, each.gradients, inputs=rule.inputs, promote_every=each.promote_every),
            gpu,
            wide,
            fallback,
        )
        if each
        else plain
        for each in (rule.grad_input, rule.grad_weight)
    )
    return Routes(rule, forward, *backward)


def _refusal(gpu: Gpu, pair: Pair, sparsity: str | None, instead: str) -> BittrueError:
    return BittrueError(f"{lookup.refusal(gpu, pair, sparsity)} Or pass fallback=True to {instead}.")


def _is_library_fp8(encoding: Encoding) -> bool:
    """FP8 with no scales along K, which cuBLASLt multiplies with its own promotion."""
    blocked = isinstance(encoding, Scheme) and isinstance(encoding.block, int)
    return element_of(encoding) in (el.E4M3, el.E5M2) and not blocked
