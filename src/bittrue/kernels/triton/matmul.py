"""A whole product: pack each operand, then give each tile of the result to one program, over all of K."""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from triton.language import constexpr, tensor

from bittrue.hardware.arithmetic.product import Operand, Product
from bittrue.kernels.triton import panels, ptx, steps
from bittrue.kernels.triton.launch import INTERPRETED, known, launch, processors
from bittrue.kernels.triton.numbers import round_float
from bittrue.kernels.triton.plan import steps_of

SLAB = 1 << 29  # bytes of packed operands
# A tile's rows and columns, and the registers for each thread: few enough that a multiprocessor holds several tiles.
_LARGE = {"fused": (32, 64, 168), "grouped": (64, 32, 128), "integer": (64, 64, None), "fma": (64, 64, None)}
_SMALL = 16, 32, None


def multiply(product: Product) -> Tensor:
    """The product's arrays are tensors on one device."""
    return _multiply(replace(product, a=_for_each(product.a, product.a_index), b=_for_each(product.b, product.b_index)))


def _for_each(operand: Operand, index: NDArray[Any]) -> Operand:
    """The operand with a matrix for each of the result's."""
    if len(operand.codes) == len(index):
        return operand
    return operand.mapped(lambda x: x.expand(len(index), -1, -1) if len(x) == 1 else x[torch.from_numpy(index)])


def _multiply(product: Product) -> Tensor:
    dp, (count, m, n), plan = product.datapath, product.shape, steps_of(product.datapath)
    depth = triton.cdiv(product.a.k, dp.k) * dp.interleave * plan.slots
    sm, multiprocessors = processors(product.a.codes.device)
    large = min(m, n) > 32 and count * m * n >= multiprocessors * 2048
    height, width, registers = _LARGE[dp.kind] if large else _SMALL
    together = 1
    if INTERPRETED:  # which pays for each program, and little for each element
        least = 16 if dp.kind in ("grouped", "integer") else 1
        height, width = (min(64, triton.next_power_of_2(max(size, least))) for size in (m, n))
        together = min(triton.next_power_of_2(count), (1 << 17) // (height * width))
    down, across = triton.cdiv(m, height), triton.cdiv(n, width)
    if count * (down * height + across * width) * depth * panels.BYTES_PER_SLOT > SLAB and count * down * across > 1:
        axis = 0 if count > 1 else 1 if down > across else 2
        middle = (count // 2, down // 2 * height, across // 2 * width)[axis]
        return torch.cat([_multiply(_part(product, axis, half)) for half in (slice(middle), slice(middle, None))], axis)

    (a, ea), (b, eb) = panels.pack(product.a, dp, depth, height), panels.pack(product.b, dp, depth, width)
    out = a.new_empty((count, down * height, across * width), dtype=getattr(torch, product.dtype))
    if product.c is not None:
        out[:, :m, :n] = product.c
    scales = [None if x.chain_scales is None else x.chain_scales.contiguous() for x in (product.a, product.b)]
    every = (product.promote_every or 0) // dp.k
    launch(
        _tiles,
        triton.cdiv(count, together) * down * across,
        *(out, a, b, ea, eb, *scales, count, m, n, depth),
        *(
            min(every, depth),
            int(product.c is not None),
            product.c_emin,
            plan,
            bool(every),
            sm,
            together,
            height,
            width,
        ),
        maxnreg=registers,
    )
    return out[:, :m, :n].contiguous()


def _part(product: Product, axis: int, part: slice) -> Product:
    """A slice of the result's matrices, rows or columns."""

    def some(x: Operand) -> Operand:
        index = (slice(None), part) if axis else part
        return x.mapped(lambda array: array[index])

    return replace(
        product,
        a=product.a if axis == 2 else some(product.a),
        b=product.b if axis == 1 else some(product.b),
        a_index=product.a_index if axis else product.a_index[part],
        c=None if product.c is None else product.c[(*[slice(None)] * axis, part)],
    )


@triton.jit
def _chain(
    c: tensor, c_emin: tensor, operands: tl.tuple, start: tensor, stop: tensor, dp: constexpr, sm: constexpr
) -> tensor:
    """Run the instructions from `start` up to `stop`."""
    a, b, ea, eb = operands
    height: constexpr = c.shape[-2]
    width: constexpr = c.shape[-1]
    rows, columns = tl.arange(0, height)[:, None], tl.arange(0, width)[None, :]
    for instruction in range(start, stop):
        d = tl.zeros(c.shape, c.dtype) if dp.c_last else c
        for turn in range(dp.interleave):
            step = tl.cast(instruction * dp.interleave + turn, tl.int64)
            x, y = a + step * (dp.slots * height), b + step * (dp.slots * width)
            ex, ey = ea + step * (dp.words * height), eb + step * (dp.words * width)
            if dp.kind == "fused":  # Triton fetches ahead only what goes into a tl.dot.
                ptx.prefetch(x + dp.slots * height, dp.slots * height, 16)
                ptx.prefetch(y + dp.slots * width, dp.slots * width, 16)
                ptx.prefetch(ex + dp.words * height, dp.words * height, 32)
                ptx.prefetch(ey + dp.words * width, dp.words * width, 32)
            x, y, ex, ey = x + rows, y + columns, ex + rows, ey + columns
            if dp.kind == "fused":
                d = steps.fused(d, c_emin, x, y, ex, ey, dp, sm)
            elif dp.kind == "grouped":
                d = steps.grouped(d, c_emin, x, y, ex, ey, dp)
            elif dp.kind == "integer":
                d = steps.integer(d, x, y, dp)
            else:
                d = steps.serial(d, x, y, dp)
            c_emin = tl.full((), dp.result.emin, tl.int32)
        if not dp.c_last:
            c = d
        elif dp.result.bits >= 32:
            c += d
        else:
            c = round_float(
                d.to(tl.float64) + c.to(tl.float64), known(dp.result), "nearest_even", dp.result.mantissa_bits
            )
    return c


@triton.jit(do_not_specialize=["count", "m", "n", "depth", "every", "has_c", "c_emin"])
def _tiles(
    out: tensor,
    a: tensor,
    b: tensor,
    ea: tensor,
    eb: tensor,
    a_scales: tensor,
    b_scales: tensor,
    count: tensor,
    m: tensor,
    n: tensor,
    depth: tensor,
    every: tensor,
    has_c: tensor,
    c_emin: tensor,
    dp: constexpr,
    promote: constexpr,
    sm: constexpr,
    together: constexpr,
    height: constexpr,
    width: constexpr,
) -> None:
    """`out` is padded to whole tiles, and holds c if there is one. `every` counts instructions."""
    down, across, program = tl.cdiv(m, height), tl.cdiv(n, width), tl.program_id(0)
    matrix, i, j = (program // (down * across)).to(tl.int64), program % down, program // down % across
    if together > 1:
        matrix = tl.minimum(matrix * together + tl.arange(0, together)[:, None, None], count - 1)
    rows, columns = tl.arange(0, height)[:, None], tl.arange(0, width)[None, :]
    left, right = matrix * down + i, matrix * across + j
    words = depth // dp.slots * dp.words
    operands = (
        a + left * depth * height,
        b + right * depth * width,
        ea + left * words * height,
        eb + right * words * width,
    )
    out += (left * height + rows) * (across * width) + (j * width + columns)
    c, instructions = tl.load(out, rows < has_c * height, 0), depth // (dp.slots * dp.interleave)
    if promote:
        for start in range(0, instructions, every):
            zero = tl.zeros(c.shape, tl.int32 if dp.kind == "integer" else tl.float32)
            part = _chain(zero, c_emin, operands, start, tl.minimum(start + every, instructions), dp, sm).to(tl.float32)
            if a_scales is None:
                c += part
            else:
                chains, row, column = tl.cdiv(instructions, every), i * height + rows, j * width + columns
                x = tl.load(a_scales + (matrix * m + row) * chains + start // every, row < m, 0)
                y = tl.load(b_scales + (matrix * n + column) * chains + start // every, column < n, 0)
                c = tl.fma(x * y, part, c)
    else:
        c = _chain(c, c_emin, operands, 0, instructions, dp, sm)
    tl.store(out, c)
