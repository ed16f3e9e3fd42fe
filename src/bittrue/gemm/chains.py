"""Adding along K in a given order: chains, promotion and split-K."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.base.errors import BittrueError, warn
from bittrue.formats import elements as el
from bittrue.formats.sparsity import GROUPS
from bittrue.gemm.operands import Prepared
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.hardware.arithmetic.order import Order
from bittrue.hardware.arithmetic.product import Operand, Product
from bittrue.kernels import device
from bittrue.kernels.cpu import elementwise
from bittrue.kernels.cpu import matmul as kernels
from bittrue.kernels.cpu.steps import logarithmic
from bittrue.kernels.resident import on_host
from bittrue.reference import matmul as reference

_LONG_STEP = 64
STRETCH = 1 << 16  # of k


def accumulate(a: Prepared, b: Prepared, c: NDArray[Any] | None, c_emin: int, dp: Datapath, order: Order) -> Any:
    """[*batch, m, n]: all that happens before the epilogue. `c` broadcasts to that shape."""
    if b.operand.positions is not None:  # The hardware's sparse operand is A.
        flipped = replace(dp, inputs=dp.inputs[::-1])
        return accumulate(b, a, None if c is None else c.swapaxes(-1, -2), c_emin, flipped, order).swapaxes(-1, -2)
    shape, product = (*np.broadcast_shapes(a.batch, b.batch), a.rows, b.rows), product_of(a, b, dp, order, c_emin)
    if c is not None:
        product = replace(product, c=np.broadcast_to(c.astype(product.dtype, copy=False), shape).reshape(product.shape))
    return (_run if order.split_k == 1 else _in_parts)(product, order).reshape(shape)


def product_of(a: Prepared, b: Prepared, dp: Datapath, order: Order, c_emin: int = el.FP32.emin) -> Product:
    batch = np.broadcast_shapes(a.batch, b.batch)
    left, right, every, dp = _chains(a, b, dp, order.promote_every)
    index = [np.broadcast_to(np.arange(len(x.operand.codes)).reshape(x.batch), batch).flatten() for x in (a, b)]
    if len(right.codes) == 1 and len(left.codes) > 1 and left.codes.flags.c_contiguous:
        left, index = _as_one_matrix(left), [index[0][:1], index[1][:1]]
    return Product(left, right, index[0], index[1], dp, None, c_emin, every)


def _run(product: Product, order: Order) -> NDArray[Any]:
    if not (product.a.k and all(product.shape)):
        return np.zeros(product.shape, product.dtype) if product.c is None else product.c.copy()
    away = device.home_of(product) is not None
    if order.backend == "triton" or (order.backend == "auto" and away and not device.refusal(product)):
        return device.multiply(product)
    on_cpu = reference.multiply if order.backend == "reference" else _in_stretches
    return on_cpu(product.mapped(on_host) if away else product)


def _chains(a: Prepared, b: Prepared, dp: Datapath, every: int | None) -> tuple[Operand, Operand, int | None, Datapath]:
    """Block scales that the instruction does not apply end a chain wherever a block ends."""
    if dp.sparsity and b.chain_block:
        if b.chain_block % GROUPS[dp.sparsity]:
            raise BittrueError(f"A block of {b.chain_block} ends inside a {dp.sparsity} group; make it a multiple.")
        b = replace(b, chain_block=b.chain_block // 2)
    left, right, blocks = a.operand, b.operand, [x.chain_block for x in (a, b) if x.chain_block]
    if blocks:
        every = every or math.gcd(*blocks)
        if any(block % every for block in blocks):
            raise BittrueError(f"promote_every={every} must divide the operands' block of {min(blocks)}.")
        left, right = (_with_chain_scales(x, np.arange(0, left.k, every)) for x in (a, b))
        exact = dp.kind in ("integer", "log") and not dp.saturate
        if exact or (dp.kind == "fused" and dp.interleave == 1 and every < dp.k):  # one short step, padded with zeros
            dp = replace(dp, terms=math.gcd(every, dp.terms) if exact else every)
    elif dp.kind == "integer" and not dp.saturate and left.k >= _LONG_STEP:
        dp = replace(dp, terms=_LONG_STEP)  # A sum that wraps has no order, and longer steps are quicker.
    if every and (dp.accumulate == el.FP64 or (dp.kind == "integer" and not blocks)):
        raise BittrueError(f"A {dp.accumulate} sum cannot be promoted to fp32; drop promote_every or the block scales.")
    if every and every % dp.k:
        what = "A block" if blocks else "promote_every"
        raise BittrueError(f"{what} of {every} ends inside an instruction; make it a multiple of {dp.k}.")
    if dp.kind == "log" and min(every or left.k, left.k) > (most := logarithmic.longest_chain(dp)):
        raise BittrueError(f"The 53-bit bins hold {most} such products; raise gamma, or set promote_every.")
    return left, right, every, dp


def _with_chain_scales(side: Prepared, starts: NDArray[Any]) -> Operand:
    operand = side.operand
    if operand.chain_scales is None:
        return replace(operand, chain_scales=np.ones((*operand.codes.shape[:2], len(starts)), np.float32))
    blocks = starts // (side.chain_block or 1)
    return replace(operand, chain_scales=operand.chain_scales.take(blocks, axis=-1, mode="clip"))


def _as_one_matrix(operand: Operand) -> Operand:
    return operand.mapped(lambda x: x.reshape(1, x.shape[0] * x.shape[1], x.shape[2]))


def _in_parts(product: Product, order: Order) -> NDArray[Any]:
    """Split-K. The first part takes c. Tiles count A's k, which for a sparse A is what it stores."""
    dp, parts, k = product.datapath, order.split_k, product.a.k
    every = product.promote_every if product.a.chain_scales is not None else None
    tile = math.lcm(order.library.split_tile, dp.k, dp.block if dp.scale else 1, every or 1)
    run = tile if order.library.round_robin else tile * max(1, -(-k // (tile * parts)))
    filled = min(parts, max(1, -(-k // run)))
    if k and filled < parts:
        warn(f"split_k={parts} makes only {filled} part{'s' * (filled > 1)}: K is dealt out in runs of {run}.")
    if k > parts * run:
        product = replace(product, a=_unpacked(product.a), b=_unpacked(product.b))

    def part(i: int) -> NDArray[Any]:
        starts = range(i * run, k, parts * run)
        return _run(replace(_within(product, starts, run), c=None if i else product.c), order)

    groups = [[i] for i in range(parts)] if order.combine == "serial" else _pairs(parts)
    kept = filter(None, ([i for i in group if i < filled] for group in groups))
    with np.errstate(all="ignore"):
        total: NDArray[Any] = reduce(np.add, (reduce(np.add, map(part, group)) for group in kept))
        return total + 0 if filled < parts else total  # All that an empty part does is turn -0 into +0.


def _pairs(parts: int) -> list[list[int]]:
    """cuBLASLt's order on Ada: start from the last part, and add the others two at a time."""
    last, half = parts - 1, -(-parts // 2)
    return [[last], *([i, i + half] if i + half < last else [i] for i in range(half))]


def _in_stretches(product: Product) -> NDArray[Any]:
    """A panel is 32 rows wide however few are real, so a long K is packed a stretch at a time.

    Each stretch starts from the result of the last, as its first instruction would have.
    """
    dp, k = product.datapath, product.a.k
    if k <= STRETCH or (dp.kind == "log" and not product.promote_every):  # Its bins are summed once, at the end.
        return kernels.multiply(product)
    step = math.lcm(dp.k, dp.block if dp.scale else 1, product.promote_every or 1, 32)
    stretch = max(1, STRETCH // step) * step
    for start in range(0, k, stretch):
        total = kernels.multiply(_within(product, [start], stretch))
        product = replace(product, c=total, c_emin=0 if dp.kind == "integer" else dp.sum_format.emin)
    return total


def _within(product: Product, starts: Sequence[int], length: int) -> Product:
    """Only these runs of k. Each starts where a block of scales and a chain do.

    A single run is a view. Several are gathered, for which the codes must be unpacked.
    """
    dp = product.datapath

    def share(side: Operand, span: int) -> Operand:
        runs = [range(start * span, min((start + length) * span, side.k)) for start in starts] or [range(0)]

        def some(x: Any, ks: int = 1, entries: int = 1) -> Any:
            """`x` has that many entries for that many k."""
            if x is None:
                return None
            first, stop = runs[0].start * entries // ks, -(-runs[-1].stop * entries // ks)
            if len(runs) == 1:
                return x[..., first:stop]
            places = (np.array(starts)[:, None] * span // ks + np.arange(length * span // ks)).ravel()
            return x.take(places[places < stop], axis=-1)

        return replace(
            side,
            k=sum(map(len, runs)),
            codes=some(side.codes, 8, side.fmt.bits) if side.packed else some(side.codes),
            positions=some(side.positions),
            block_scales=some(side.block_scales, dp.block * span),
            chain_scales=some(side.chain_scales, (product.promote_every or 1) * span),
        )

    return replace(product, a=share(product.a, 1), b=share(product.b, 2 if dp.sparsity else 1))


def _unpacked(operand: Operand) -> Operand:
    if not operand.packed:
        return operand
    matrices, rows, width = operand.codes.shape
    codes = elementwise.repack(operand.codes.reshape(matrices * rows, width), operand.k, operand.fmt.bits, 8)
    return replace(operand, codes=codes.reshape(matrices, rows, operand.k), packed=False)
