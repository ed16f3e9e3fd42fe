"""The twins of kernels/cpu/elementwise.py, for a Resident."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from bittrue.formats.elements import FloatFormat, Format, IntFormat
from bittrue.kernels.cpu import elementwise as on_cpu
from bittrue.kernels.cpu.elementwise import Factors, storage_bits
from bittrue.kernels.resident import Resident, tensor_of
from bittrue.kernels.triton import numbers
from bittrue.kernels.triton.launch import INTERPRETED, launch
from bittrue.kernels.triton.numbers import Element, element

_FEW = 1 << 14  # blocks, whose scales NumPy chooses sooner than a GPU starts to


def encode(
    x: Resident,
    fmt: Format,
    rounding: str,
    overflow: str,
    *,
    seed: int = 0,
    packed: bool = False,
    factors: Factors | None = None,
) -> Resident | None:
    """None for a format whose values are a list, which only the host searches."""
    if not isinstance(fmt, FloatFormat | IntFormat):
        return None
    bits = 0, storage_bits(fmt, packed)
    return _run(x, x.shape[1], bits, element(fmt), factors, rounding, overflow, seed)


def decode(codes: Resident, fmt: Format, k: int, packed: bool = False, factors: Factors | None = None) -> Resident:
    bits = storage_bits(fmt, packed), 0
    if isinstance(fmt, FloatFormat | IntFormat):
        return _run(codes, k, bits, element(fmt), factors)
    return _run(codes, k, bits, None, factors, table=_table(fmt, codes.tensor.device))


@lru_cache(maxsize=256)
def _table(fmt: Format, device: torch.device) -> Any:
    """The value of every code."""
    codes = np.arange(1 << fmt.bits, dtype=f"u{storage_bits(fmt) // 8}")
    return tensor_of(on_cpu.decode(codes[None], fmt, len(codes)), device)


def repack(codes: Resident, k: int, bits: int, new_bits: int) -> Resident:
    return codes.copy() if bits == new_bits else _run(codes, k, (bits, new_bits), None, None)


def block_amax(x: Resident, block: int | None) -> Any:
    rows, k = x.shape
    size = min(block or k, k)
    sizes = x.view(f"i{x.itemsize}").tensor & (1 << 8 * x.itemsize - 1) - 1  # which order as their bits do
    whole = torch.nn.functional.pad(sizes, (0, -k % size)) if k % size else sizes
    amax = Resident(whole.reshape(rows, -1, size).amax(-1), x.dtype)
    return amax if amax.size > _FEW else amax.__array__()


def _run(
    x: Resident,
    k: int,
    bits: tuple[int, int],  # of a code on the way in and out; 0: a float
    fmt: Element | None,
    factors: Factors | None,
    rounding: str = "",
    overflow: str = "",
    seed: int = 0,
    table: torch.Tensor | None = None,
) -> Resident:
    source, rows = x.tensor.contiguous(), len(x)
    if bits[1]:
        size = max(1, bits[1] // 8)
        raw = source.new_empty((rows, -(-k * bits[1] // 8)), dtype=torch.uint8)
        out = Resident(raw, f"u{size}")
    else:
        dtype = "float64" if fmt and (fmt.bits == 64 or (fmt.bits > 24 and not fmt.is_float)) else "float32"
        out = Resident(source.new_empty((rows, k), dtype=getattr(torch, dtype)), dtype)
    values = tensor_of(factors.values.astype("f4", copy=False), source.device) if factors else None
    octets = rows * triton.cdiv(k, 8)
    height = min(triton.next_power_of_2(octets), 1 << 14) if INTERPRETED else 128
    launch(
        _convert,
        triton.cdiv(octets, height),
        *(source, out.tensor, table, values, *((0, 0) if values is None else values.stride()), rows, k),
        *(seed >> 32, (seed + (1 << 31)) % (1 << 32) - (1 << 31), *bits, fmt),
        *(factors.block if factors else None, bool(factors and factors.divide), rounding, overflow, height),
    )
    return out


@triton.jit(do_not_specialize=["factor_pitch", "factor_step", "rows", "seed_high", "seed_low"])
def _convert(
    source: tensor,
    out: tensor,
    table: tensor,
    factors: tensor,
    factor_pitch: tensor,
    factor_step: tensor,
    rows: tensor,
    count: tensor,
    seed_high: tensor,
    seed_low: tensor,
    bits: constexpr,
    new_bits: constexpr,
    fmt: constexpr,
    block: constexpr,
    divide: constexpr,
    rounding: constexpr,
    overflow: constexpr,
    height: constexpr,
) -> None:
    """Each line of a program is eight neighbours in a row, whose codes fill whole bytes at any width."""
    length = tl.cast(count, tl.int64)
    octet, lane = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None], tl.arange(0, 8)[None, :]
    row, place = octet // tl.cdiv(length, 8), octet % tl.cdiv(length, 8)
    k = place * 8 + lane
    real = (row < rows) & (k < length)
    if factors is not None:
        factor = tl.load(factors + row * factor_pitch + (k * 0 if block is None else k // block) * factor_step, real, 1)

    if bits == 0:
        x = tl.load(source + row * length + k, real, 0)
        if factors is not None:
            if not divide:
                x *= factor
            elif x.dtype == tl.float32:
                x = tl.div_rn(x, factor)
            else:
                x /= factor
            x = tl.where(x != x, 0, x)
        noise = numbers.noise_at(row * length + k, seed_high, seed_low) if rounding == "stochastic" else 0
        code = tl.where(real, numbers.encode(x, fmt, rounding, overflow, noise), 0)
    else:
        code = numbers.load_codes(source + row * (length if bits >= 8 else tl.cdiv(length * bits, 8)), k, 1, real, bits)

    if new_bits == 0:
        x = numbers.decode(code, fmt) if table is None else tl.load(table + code)
        if factors is not None:  # The host's multiply keeps a NaN as it is. A GPU's, here or before, sets every bit.
            word = factor.to(tl.int32, bitcast=True)
            nan = tl.where(word == 0x7FFFFFFF, 0x7FC00000, word).to(tl.float32, bitcast=True)
            x = tl.where(x != x, x, tl.where(factor != factor, nan, x * factor))
        tl.store(out + row * length + k, x, real)
    elif new_bits >= 8:
        tl.store(out + row * length + k, code.to(out.dtype.element_ty), real)
    else:
        word = tl.sum(code.to(tl.int64) << lane * new_bits, 1, keep_dims=True)
        pitch, byte = tl.cdiv(length * new_bits, 8), place * new_bits + lane
        inside = (row < rows) & (lane < new_bits) & (byte < pitch)
        tl.store(out + row * pitch + byte, (word >> lane * 8).to(tl.uint8), inside)
