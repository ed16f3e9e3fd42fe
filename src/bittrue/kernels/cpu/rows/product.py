"""A few rows of A times a B that is stored along k. Packing B would take longer than multiplying by it.

The kernel sets `status` if it met something that only the general one is right for, which must then run in its place.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.formats.elements import FP32
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.hardware.arithmetic.product import Product
from bittrue.kernels.cpu.rows import fused, grouped
from bittrue.kernels.cpu.rows.strips import CHUNK, ScaleCodes, turned, width_of
from bittrue.kernels.cpu.storage import RUN, load_codes
from bittrue.kernels.llvm import target, threads
from bittrue.kernels.llvm.code import Code, Memory
from bittrue.kernels.llvm.jit import Launch, kernel
from bittrue.kernels.llvm.values import F32, I32, Value

MOST = 4  # rows
_KINDS: dict[str, Any] = {"fused": fused, "grouped": grouped}  # Each has `covers(dp)`, a `Row` and a `Chain`.
_TASK = 1 << 21  # bytes of B, unless that would leave a thread idle
_ALONE = 1 << 15  # bytes of B that are not worth waking a thread for
_LINE = 64


def knows(dp: Datapath) -> bool:
    cuts = dp.accumulate == FP32 and dp.rounding == "toward_zero" and not dp.sparsity
    return cuts and dp.kind in _KINDS and target.current().halves and bool(_KINDS[dp.kind].covers(dp))


def covers(product: Product) -> bool:
    dp, b, (count, m, _) = product.datapath, product.b, product.shape
    if count > 1 or m > MOST or not knows(dp):
        return False
    chunk, dense = 8 * CHUNK // b.fmt.bits, b.codes.strides[2] == b.codes.itemsize and (b.packed or b.fmt.bits >= 8)
    starts = product.c is None or bool(product.promote_every) or (dp.kind, product.c_emin) == ("fused", FP32.emin)
    return dense and starts and b.k % chunk == (product.promote_every or 0) % chunk == 0


def launches(product: Product, out: NDArray[Any], status: NDArray[np.int64]) -> list[Launch]:
    dp, (_, m, n), k, every = product.datapath, product.shape, product.a.k, product.promote_every
    a = product.a.mapped(lambda x: np.ascontiguousarray(x[product.a_index[0]]))
    b = product.b.mapped(lambda x: x[product.b_index[0]])
    scales, factors, c = (
        x if x is None else np.ascontiguousarray(x) for x in (b.block_scales, b.chain_scales, product.c)
    )
    size, workers, strips = n * k * b.fmt.bits // 8, threads.count(), -(-n // width_of(target.current()))
    tasks = 1 if m * size <= _ALONE else min(strips, workers * -(-size // (workers * _TASK)))
    rows = np.empty((m, k * _KINDS[dp.kind].Row.BYTES), np.uint8)
    shared: dict[str, Any] = {"rows": rows, "m": m, "k": k, "status": status}
    bits = a.fmt.bits if a.packed else 8 * a.codes.itemsize
    return [
        kernel(_prepare, dp, bits).launch(1, codes=a.codes, scales=a.block_scales, **shared),
        kernel(_strips, dp, bool(every), factors is not None, c is not None).launch(
            tasks,
            **shared,
            codes=b.codes,
            pitch=b.codes.strides[0],
            scales=scales,
            a_factors=a.chain_scales,
            b_factors=factors,
            c=c,
            out=out,
            n=n,
            every=every or k,
            parts=tasks,
        ),
    ]


def _row(code: Code, dp: Datapath, i: Value) -> Any:
    kind, k = _KINDS[dp.kind].Row, code.integer("k")
    return kind(code.memory("rows") + i * k * kind.BYTES, k, dp)


def _prepare(code: Code, dp: Datapath, bits: int) -> None:
    k = code.integer("k")
    with code.tasks(), code.loop(0, code.integer("m")) as i, code.loop(0, k, RUN) as at:
        codes = load_codes(code, code.memory("codes") + i * k * bits // 8, at, code.constant(RUN), bits)
        scale = code.memory("scales")[(i * k + at) // dp.block].to(I32, unsigned=True) if dp.scale else None
        code.give_up(_row(code, dp, i).write(at, codes, scale))


def _strips(code: Code, dp: Datapath, promote: bool, scaled: bool, has_c: bool) -> None:
    m, n, k, every, parts = map(code.integer, ("m", "n", "k", "every", "parts"))
    lanes, zero = width_of(code.target), code.constant(0, F32, width_of(code.target))
    strips, chains = (n + (lanes - 1)) // lanes, (k + every - 1) // every
    with code.tasks() as task, code.loop(task * strips // parts, (task + 1) * strips // parts) as strip:
        first, columns = strip * lanes, [(strip * lanes + j).min(n - 1) for j in range(lanes)]
        with code.loop(0, m) as i:
            at = i * n + first
            total = code.variable(code.load_some(code.memory("c", F32) + at, n - first, lanes) if has_c else zero)
            reader = _Reader(code, dp, columns)
            with code.loop(0, chains) as number:
                chain = _KINDS[dp.kind].Chain(code, _row(code, dp, i), zero if promote else total.value)
                reader.feed(chain, number * every, (number * every + every).min(k))
                code.give_up(chain.doubtful())
                part, factors = chain.sum.value, zero
                if scaled:
                    for j, column in enumerate(columns):
                        factors = factors.inserted(j, code.memory("b_factors", F32)[column * chains + number])
                    factors *= code.memory("a_factors", F32)[i * chains + number]
                    total.value = factors.call("fma", part, total.value)
                else:
                    total.value = part + total.value if promote else part
            code.store_some(code.memory("out", F32) + at, n - first, total.value)


class _Reader:
    """It also fetches the next strip, from end to end, which memory gives faster than many rows side by side."""

    def __init__(self, code: Code, dp: Datapath, columns: list[Value]) -> None:
        self.code, self.dp, self.scales, pitch = code, dp, None, code.integer("pitch")
        self.rows: list[Memory] = [code.memory("codes") + column * pitch for column in columns]
        self.next = self.rows[-1] + pitch
        if dp.scale:
            blocks = code.integer("k") // dp.block
            self.scales = ScaleCodes(code, [code.memory("scales") + column * blocks for column in columns], blocks)

    def feed(self, chain: Any, start: Value, stop: Value) -> None:
        code, bits, lanes = self.code, self.dp.inputs[1].bits, len(self.rows)
        with code.loop(start * bits // 8, stop * bits // 8, CHUNK) as offset:
            k = offset * 8 // bits
            for line in range(0, lanes * CHUNK, _LINE):
                code.prefetch(self.next + (offset * lanes + line), far=True)
            if self.scales:
                self.scales.reach(k // self.dp.block)
                self.scales.fetch_next(k // self.dp.block)
            chain.add(turned([row.load(offset, CHUNK) for row in self.rows]), k, self.scales)
