"""A layer that is planned once, and then goes from a few rows of activations to its result in one compiled call."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat
from bittrue.formats.schemes import Encoding, Scheme
from bittrue.gemm import chains, ideal, operands
from bittrue.gemm.operands import Prepared, Side
from bittrue.hardware.arithmetic.product import Operand
from bittrue.kernels.cpu import decode, layer, matmul
from bittrue.kernels.cpu.rows import product as rows
from bittrue.kernels.cpu.storage import RUN
from bittrue.kernels.llvm.jit import Argument, Launch, kernel
from bittrue.kernels.llvm.program import Program
from bittrue.plans.routes import Route

_SLAB = 1 << 19  # weights
MOST_ROWS = ideal.FEW  # With more, planning takes next to none of the time, and the buffers would grow large.


@dataclass(frozen=True)
class Layer:
    """y = x [m, k] times the transpose of `weight`, plus a bias."""

    m: int
    k: int
    weight: Side | Prepared
    way: Route
    amax: float | None  # that fixes x's per-tensor scale
    source: FloatFormat  # that x is held in
    result: FloatFormat  # that y is. If that has 16 bits, x is first rounded to it too.
    bias: FloatFormat | None


class Compiled:
    """For one thread. Its bits are those of the general path, or else it says that it has no answer."""

    def __init__(self, launches: list[Launch], status: NDArray[np.int64]) -> None:
        self._run, self._status = Program(launches).run, status.data
        first, last = launches[0], launches[-1]
        self._first, self._last = first.words.data, last.words.data
        self._x, self._out = first.place("x"), last.place("out")
        self._bias = last.place("bias") if "bias" in last.kernel.arguments else 0

    def __call__(self, x: int, bias: int, out: int) -> bool:
        """With the addresses of contiguous arrays."""
        self._status[0], self._first[self._x], self._last[self._out], self._last[self._bias] = 0, x, out, bias
        self._run()
        return not self._status[0]


def compiled(given: Layer) -> Compiled | None:
    way, b, dp = given.way, given.weight, given.way.datapath
    fits = 0 < given.m <= MOST_ROWS and 0 < given.k <= chains.STRETCH and way.rounding != "stochastic"
    if not fits or way.sparsity or not all(map(layer.can_narrow, (way.stored[0], way.inputs[0]))):
        return None
    if way.stored[0] != way.inputs[0] and isinstance(way.inputs[0], Scheme):
        return None
    builder = _Builder(given)
    if dp is None:
        weights = None if isinstance(b, Prepared) else ideal.streamed(b, way.inputs[1], way.rounding)
        return Compiled(list(builder.streamed(weights)), builder.status) if weights else None
    if dp.accumulate not in (el.FP32, el.INT32):
        return None
    if isinstance(b, Prepared):
        return Compiled(list(builder.bit_true(b)), builder.status) if b.rows and not b.batch else None
    weights = ideal.streamed(b, way.stored[1], None)
    launches = builder.expanded(weights) if weights and given.m == 1 and (weights.block or RUN) % RUN == 0 else None
    return Compiled(launches, builder.status) if launches else None


class _Builder:
    def __init__(self, given: Layer) -> None:
        self.given, self.way, self.status = given, given.way, np.zeros(1, np.int64)
        self.tensors = np.ones(2, np.float32)
        self.x: NDArray[np.float32] | None = None  # what the next launch reads; None: the caller's
        self.source = given.source

    def streamed(self, weights: decode.Weights) -> Iterator[Launch]:
        yield from self._before_inputs()
        yield self._rounded(self.way.inputs[0], self.way.rounding)
        assert self.x is not None
        sums = np.empty((self.given.m, len(weights.codes)), np.float32)
        yield from decode.launches(self.x, weights, sums)
        yield self._finish(sums, None, None, whole=False)

    def bit_true(self, b: Prepared) -> Iterator[Launch]:
        """The general path plans the product for activations of zero, whose arrays the first launches then fill."""
        way, dp = self.way, self.way.datapath
        assert dp
        a = operands.prepare(np.zeros((self.given.m, self.given.k), np.float32), way.inputs[0], dp, way.rounding, "a")
        product = chains.product_of(a, b, dp, way.order)
        product = replace(product, a=product.a.mapped(lambda x: np.array(x, order="C")))
        of_rows, of_columns = (x if x is None else np.array(x, np.float32) for x in (a.row_scales, b.row_scales))
        scales = product.a.block_scales if dp.scale else product.a.chain_scales if a.chain_block else of_rows
        yield from self._before_inputs()
        yield self._narrow(
            way.inputs[0],
            way.rounding,
            "stored" if dp.scale else "factors",
            out=product.a.codes,
            tensor=self.tensors,
            scales=scales,
            length=0 if scales is None else scales.size // self.given.m,
            repeat=(a.chain_block or 1) // ((a.chain_block and product.promote_every) or 1),
        )
        sums = np.empty(product.shape, product.dtype)
        yield from rows.launches(product, sums, self.status) if rows.covers(product) else matmul.launches(product, sums)
        self.tensors[1] = 1 if b.tensor_scale is None else b.tensor_scale
        yield self._finish(sums[0], of_rows, of_columns, a.tensor_scale is not None or b.tensor_scale is not None)

    def expanded(self, weights: decode.Weights) -> list[Launch] | None:
        """One row, and weights that the GPU reads in a wide format. They are expanded a slab at a time."""
        way, k, n, (own, wide), dp = self.way, self.given.k, len(weights.codes), self.way.inputs, self.way.datapath
        if not (dp and isinstance(wide, FloatFormat) and wide.bits == 16 and own == wide):
            return None
        height = max(32, _SLAB // k // 32 * 32)
        x, slab = np.empty((1, 1, k), np.uint16), matmul.scratch(2 * height * k)[: 2 * height * k].view(np.uint16)
        sums, found = np.empty((1, 1, n), np.float32), list(self._before_inputs())
        found.append(self._narrow(wide, way.rounding, "stored", out=x))
        for first in range(0, n, height):
            codes = slab.reshape(1, height, k)[:, : n - first]
            a, b = (Prepared(Operand(each, wide, k), ()) for each in (x, codes))
            if not rows.covers(product := chains.product_of(a, b, dp, way.order)):
                return None
            found.append(decode.expansion(weights, first, codes[0], wide, way.rounding or "nearest_even"))
            found += rows.launches(product, sums[..., first:], self.status)
        return [*found, self._finish(sums[0], None, None, whole=False)]

    def _before_inputs(self) -> Iterator[Launch]:
        given, way = self.given, self.way
        if given.result not in (el.FP32, given.source):
            yield self._rounded(given.result, None)
        if way.stored[0] != way.inputs[0]:
            yield self._rounded(way.stored[0], way.rounding)

    def _rounded(self, encoding: Encoding, rounding: str | None) -> Launch:
        values = np.empty((self.given.m, self.given.k), np.float32)
        launch, self.x, self.source = self._narrow(encoding, rounding, "values", out=values), values, el.FP32
        return launch

    def _narrow(self, encoding: Encoding, rounding: str | None, to: str, **arrays: Argument) -> Launch:
        given, amax = self.given, self.given.amax
        static = isinstance(encoding, Scheme) and encoding.uses_tensor_amax and amax is not None and amax < el.FP32.max
        return kernel(layer.narrow, self.source, encoding, rounding or "nearest_even", static, to).launch(
            1, x=self.x, m=given.m, k=given.k, amax=float(amax or 0), status=self.status, **arrays
        )

    def _finish(self, sums: NDArray[Any], of_rows: Any, of_columns: Any, whole: bool) -> Launch:
        records = sums.dtype == np.int32, of_rows is not None, of_columns is not None, whole
        return kernel(layer.finish, *records, self.given.bias, self.given.result).launch(
            1,
            sums=sums,
            m=len(sums),
            n=sums.shape[1],
            row_scales=of_rows,
            column_scales=of_columns,
            tensors=self.tensors,
            bias=None,
            out=None,
            status=self.status,
        )
