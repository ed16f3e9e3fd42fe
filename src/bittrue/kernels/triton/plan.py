"""What the kernels of a product are specialised on, and which datapaths they cover."""

import math
from dataclasses import dataclass
from functools import cache

import triton

from bittrue.formats.elements import FP32, FloatFormat, Format, IntFormat
from bittrue.formats.sparsity import GROUPS
from bittrue.hardware.arithmetic.datapath import ALIGNED, GROUP, LEAST_FLOOR, Datapath
from bittrue.hardware.arithmetic.product import Product
from bittrue.kernels.triton.numbers import Element, element

_UNROLL = 32


@dataclass(frozen=True)
class Steps:
    """A datapath whose sparse operand has its zeros put back, and whose steps are padded to `slots`."""

    kind: str
    terms: int
    slots: int
    run: int  # slots that are unrolled, or that go through one tl.dot
    words: int  # of exponents, in a step
    interleave: int
    align_bits: int
    floor: int
    result: Element
    result_bits: int
    rounding: str
    c_last: bool
    saturate: bool
    sparse_group: int  # 0: dense
    scale: Element | None
    block: int


@dataclass(frozen=True)
class Side:
    fmt: Element
    emin: int  # of the format that the datapath holds the operand in
    bits: int  # that each code is stored in


def refusal(product: Product) -> str | None:
    """What about this product has no kernel here."""
    dp = product.datapath
    if dp.kind not in (*ALIGNED, "integer", "fma"):
        return f"the {dp.kind} datapath"
    if dp.kind == "integer" and max(fmt.bits for fmt in dp.inputs) > 8:
        return "integers of more than 8 bits"
    if dp.kind in ALIGNED and dp.terms * (144 if dp.kind == "grouped" else 4) + 2 << dp.align_bits > 1 << 51:
        return f"align_bits={dp.align_bits} with terms={dp.terms}"
    if dp.sparsity and (dp.kind == "fma" or 2 * dp.terms % GROUPS[dp.sparsity]):
        return "a sparse fma datapath" if dp.kind == "fma" else "a step that ends inside a sparse group"
    if dp.sparsity and dp.kind == "grouped" and product.b.k % GROUPS[dp.sparsity]:
        return "sparse FP4 whose K ends inside a sparse group"
    return None


@cache
def steps_of(dp: Datapath) -> Steps:
    span = 2 if dp.sparsity else 1
    terms = dp.terms * span
    if dp.kind == "fused":
        run = min(_UNROLL, terms + terms % 2)
    elif dp.kind == "integer":
        run = min(64, triton.next_power_of_2(max(terms, 16)))
    else:
        run = GROUP * span if dp.kind == "grouped" else math.gcd(terms, 4)
    result = element(dp.accumulate if isinstance(dp.accumulate, FloatFormat) else FP32)
    slots = -(-terms // run) * run
    return Steps(
        kind=dp.kind,
        terms=terms,
        slots=slots,
        run=run,
        words={"fused": slots, "grouped": slots // run}.get(dp.kind, 1),
        interleave=dp.interleave,
        align_bits=dp.align_bits,
        floor=LEAST_FLOOR if dp.floor is None else dp.floor,
        result=result,
        result_bits=dp.result_bits or result.mantissa_bits,
        rounding=dp.rounding,
        c_last=dp.c_last,
        saturate=dp.saturate,
        sparse_group=GROUPS[dp.sparsity] if dp.sparsity else 0,
        scale=element(dp.scale) if dp.scale else None,
        block=dp.block * span,
    )


@cache
def side_of(fmt: Format, widen: FloatFormat | None, bits: int) -> Side:
    assert isinstance(fmt, FloatFormat | IntFormat)
    return Side(element(fmt), element(widen or fmt).emin, bits)
