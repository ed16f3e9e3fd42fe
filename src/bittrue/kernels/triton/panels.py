"""Operands decoded once into panels: for each slot along K, `width` rows side by side.

| Kind    | Values                        | Exponents, in int32 words                                           |
| fused   | float64, with their scale     | for each step, those of the values, then the places of their last   |
|         |                               | bits and their signs; two slots to a word                           |
| grouped | float16, with any UE4M3 scale | the scale's, for each group                                         |
| integer | float16                       |                                                                     |
| fma     | the accumulator's type        |                                                                     |
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.hardware.arithmetic.product import Operand
from bittrue.kernels.triton.launch import INTERPRETED, known, launch
from bittrue.kernels.triton.numbers import INF, decode, exponent, from_high_word, load_codes, power_of_two, split
from bittrue.kernels.triton.plan import side_of, steps_of

LIVE = tl.constexpr(8192)  # added to the exponents of all but zero, so that no sum with a zero's can matter
BYTES_PER_SLOT = 12  # at most


def pack(operand: Operand, dp: Datapath, depth: int, width: int) -> tuple[Tensor, Tensor]:
    """The values and the exponents. `operand` holds tensors, and `depth` counts slots."""
    steps, codes, scales, positions = steps_of(dp), operand.codes, operand.block_scales, operand.positions
    matrices, rows = codes.shape[:2]
    panels = matrices * triton.cdiv(rows, width)
    wide = dp.kind == "fused" or dp.accumulate.bits == 64
    dtype = torch.float64 if wide else torch.float32 if dp.kind == "fma" else torch.float16
    values = codes.new_empty((panels, depth, width), dtype=dtype)
    exponents = codes.new_empty((panels, depth // steps.slots * steps.words, width), dtype=torch.int32)
    side = side_of(operand.fmt, dp.widen, operand.fmt.bits if operand.packed else 8 * codes.element_size())
    height = length = 32
    if INTERPRETED:
        height, length = min(4096, triton.next_power_of_2(panels * width)), min(128, triton.next_power_of_2(depth))
    launch(
        _pack,
        triton.cdiv(panels * width, height) * triton.cdiv(depth, length),
        *(
            codes,
            None if scales is None else scales.contiguous(),
            None if positions is None else positions.contiguous(),
        ),
        *(values, exponents, *codes.stride(), matrices, rows, operand.k, depth),
        *(steps, side, width, height, length),
    )
    return values, exponents


@triton.jit(do_not_specialize=["matrices", "rows", "count", "depth"])
def _pack(
    codes: tensor,
    scales: tensor,
    positions: tensor,
    values: tensor,
    exponents: tensor,
    matrix_pitch: tensor,
    pitch: tensor,
    step: tensor,
    matrices: tensor,
    rows: tensor,
    count: tensor,
    depth: tensor,
    dp: constexpr,
    side: constexpr,
    width: constexpr,
    height: constexpr,
    length: constexpr,
) -> None:
    pieces, padded = tl.cdiv(depth, length), tl.cdiv(rows, width) * width
    line = tl.program_id(0) // pieces * height + tl.arange(0, height)[:, None]
    slot = tl.program_id(0) % pieces * length + tl.arange(0, length)[None, :]
    matrix, row, panel = (line // padded).to(tl.int64), (line % padded).to(tl.int64), (line // width).to(tl.int64)
    inside, listed = (matrix < matrices) & (slot < depth), matrix * rows + row

    # Interleaved steps take turns at pairs of k.
    turn, term = slot // dp.slots, slot % dp.slots
    k = turn // dp.interleave * (dp.terms * dp.interleave) + (term // 2 * dp.interleave + turn % dp.interleave) * 2
    k += term % 2
    real, held, blocks = inside & (row < rows) & (term < dp.terms), k, tl.cdiv(count, dp.block)
    if positions is not None:
        blocks, held = tl.cdiv(2 * count, dp.block), tl.full((height, length), 0, tl.int32) + count
        for i in tl.static_range(known(dp.sparse_group // 2)):
            stored = k // dp.sparse_group * (dp.sparse_group // 2) + i
            position = tl.load(positions + listed * count + stored, real & (stored < count), dp.sparse_group)
            held = tl.where(position == k % dp.sparse_group, stored, held)
    real &= held < count
    code = load_codes(codes + matrix * matrix_pitch + row * pitch, held.to(tl.int64), step, real, side.bits)

    factor, shift = 1.0, 0
    if scales is not None:
        scaled = inside & (row < rows) & (k // dp.block < blocks)
        scale = tl.load(scales + listed * blocks + k // dp.block, scaled, 0).to(tl.int32)
        factor, shift = split(scale, known(dp.scale))
    words = exponents + (panel * (depth // dp.slots) + turn) * (dp.words * width) + line % width
    if dp.kind == "fused":
        significand, e = split(code, known(side.fmt))
        x = (significand * factor).to(tl.float64) * power_of_two(e + shift)
        live = real & (x != 0)
        digits = x.to(tl.int64, bitcast=True) | 1 << 52
        last = exponent(x) - 52 + exponent((digits & -digits).to(tl.float64))
        place = tl.where(live & (tl.abs(x) < INF), LIVE - 2 * last | (x < 0).to(tl.int32) << 15, 0)
        if side.emin != side.fmt.emin:
            e = tl.maximum(e + tl.minimum(exponent(significand.to(tl.float64)), 0), side.emin)
        halves = (words + term // 2 * width).to(tl.pointer_type(tl.int16)) + term % 2
        tl.store(halves, tl.where(live, e + shift + LIVE, 0).to(tl.int16), inside)
        tl.store(halves + dp.slots * width, place.to(tl.int16), inside)
        # -0 marks what a sparse operand does not store, which leaves even a NaN beside it unread.
        x = tl.where(live, x, from_high_word((~real).to(tl.int32) << 31))
    else:
        x = decode(code, known(side.fmt))
        if dp.kind == "grouped":
            x *= factor if dp.scale.mantissa_bits == 0 else decode(scale, known(dp.scale))
            tl.store(words + term // dp.run * width, shift, inside & (term % dp.run == 0))
        x = tl.where(real, x, 0.0)
    tl.store(values + (panel * depth + slot) * width + line % width, x.to(values.dtype.element_ty), inside)
