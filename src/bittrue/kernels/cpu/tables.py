"""Vector code for formats whose values are a list. The list is an argument, so a new codebook builds no kernel."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.formats.tables import Codebook, LogFormat
from bittrue.kernels.llvm.code import Code, Memory
from bittrue.kernels.llvm.values import F32, F64, I32, I64, Value

_SCANNED = 32  # Up to here, comparing with every threshold beats a binary search.


@dataclass(frozen=True)
class Table:
    bits: int
    mirrored: bool  # a code is a sign and a distance from the middle level; otherwise it is the level's index

    @classmethod
    def of(cls, fmt: LogFormat | Codebook) -> "Table":
        return cls(fmt.bits, isinstance(fmt, LogFormat))


@lru_cache(maxsize=256)
def levels(fmt: LogFormat | Codebook) -> NDArray[np.float32]:
    return np.pad(np.array(fmt.levels, np.float32), (0, (1 << fmt.bits) + 1 - len(fmt.levels)), "edge")


@lru_cache(maxsize=256)
def thresholds(fmt: LogFormat | Codebook, rounding: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    """For each level but the first, the least input that rounds to it or beyond. NaN pads them to 2^bits."""
    low, high = np.array(fmt.levels[:-1]), np.array(fmt.levels[1:])
    middle = (low + high) / 2
    odd = (np.arange(len(low)) - (fmt.max_code if isinstance(fmt, LogFormat) else 0)) % 2 == 1
    edge, reached = {  # the boundary, and whether an input right on it goes up
        "nearest_even": (middle, odd),
        "nearest_away": (middle, middle >= 0),
        "toward_zero": (np.where(middle >= 0, high, low), middle >= 0),
        "up": (low, False),
    }.get(rounding, (high, True))
    least = edge.astype(dtype)
    least = np.where((least < edge) | (least == edge) & ~np.asarray(reached), np.nextafter(least, np.inf), least)
    return np.pad(least, (0, (1 << fmt.bits) - len(least)), constant_values=np.nan)


def encode(code: Code, x: Value, table: Table, noise: Value | None) -> Value:
    limits, index = code.memory("thresholds", x.element), code.constant(0, I32, x.lanes)
    if 1 << table.bits <= _SCANNED:
        for i in range((1 << table.bits) - 1):
            index += (x >= limits[i]).to(I32)
    else:
        for bit in reversed(range(table.bits)):
            index += (x >= _gather(code, limits, index + ((1 << bit) - 1))).to(I32) << bit
    if noise is not None:
        low, high = (_gather(code, code.memory("levels", F32), index + i).to(F64) for i in range(2))
        index += ((high > low) & (x.to(F64) - low > (high - low) * noise.to(F64))).to(I32)
    if not table.mirrored:
        return index
    distance = index - ((1 << table.bits - 1) - 1)
    return abs(distance) | (distance < 0).to(I32) << table.bits - 1


def decode(code: Code, codes: Value, table: Table) -> Value:
    if not table.mirrored:
        return _gather(code, code.memory("levels", F32), codes)
    middle = (1 << table.bits - 1) - 1
    size = _gather(code, code.memory("levels", F32), (codes & middle) + middle)
    return size.where(codes > middle, -size)


def _gather(code: Code, table: Memory, index: Value) -> Value:
    found = code.constant(0, table.element, index.lanes)
    for lane in range(index.lanes):
        found = found.inserted(lane, table[index[lane].to(I64, unsigned=True)])
    return found
