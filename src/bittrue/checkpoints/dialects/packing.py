"""compressed-tensors' integers: offset to be unsigned, then packed into int32 words from the lowest bit up."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def pack_words(codes: NDArray[Any], bits: int) -> NDArray[np.int32]:
    """From a matrix of two's complement codes of 4 or 8 bits."""
    offset = np.pad(codes ^ np.uint8(1 << bits - 1), ((0, 0), (0, -codes.shape[1] % (32 // bits))))
    pairs = offset[:, ::2] | offset[:, 1::2] << 4 if bits == 4 else offset
    return np.ascontiguousarray(pairs).view("<i4")


def unpack_words(words: NDArray[Any], bits: int, columns: int) -> NDArray[np.uint8]:
    octets = np.ascontiguousarray(words, "<i4").view(np.uint8)
    offset = np.stack([octets & 15, octets >> 4], -1).reshape(len(words), -1) if bits == 4 else octets
    return np.asarray(offset[:, :columns] ^ np.uint8(1 << bits - 1))
