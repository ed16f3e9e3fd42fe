"""Structured sparsity: the kept half of a tensor, and the metadata that the hardware reads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.base.errors import BittrueError
from bittrue.formats.schemes import Encoding, Scheme, get_encoding
from bittrue.formats.sparsity import GROUPS, get_pattern
from bittrue.hardware.arithmetic.lookup import usual_pattern
from bittrue.kernels.cpu import elementwise
from bittrue.quant.arrays import Array, device_of, restore, to_numpy
from bittrue.quant.blocks import as_rows
from bittrue.quant.casts import floats
from bittrue.quant.quantize import quantize
from bittrue.quant.quantized import AlongAxis, Quantized, checked_axis

# From a mask of the non-zero places in a group to its selector, i0 + 4 * i1. Short groups are filled as torch does.
_SELECTORS = np.full(16, 0xE, np.uint8)
_SELECTORS[[0b0011, 0b0101, 0b0110, 0b1001, 0b1010, 0b0001, 0b0010]] = 0x4, 0x8, 0x9, 0xC, 0xD, 0x8, 0x9


@dataclass(frozen=True, eq=False, repr=False)
class Sparse(AlongAxis):
    """The kept half of a tensor, and its places. Made by `sparsify`. It unpacks as `values, metadata`.

    >>> values, metadata = bt.sparsify(np.float16([[0, 5, 0, 7]]))
    >>> values.tolist(), bin(metadata.item())
    ([[5.0, 7.0]], '0b1101')
    """

    pattern: str
    kept: NDArray[Any] | Quantized  # with the sparse axis last
    selectors: NDArray[np.uint8]  # one nibble for each group, the first lowest

    @property
    def values(self) -> Array | Quantized:
        """The kept half, in order."""
        if not isinstance(self.kept, Quantized):
            return self.outward(self.kept.copy())
        shape = (*self.shape[: self.axis], self.kept.shape[-1], *self.shape[self.axis + 1 :])
        return replace(self.kept, shape=shape, axis=self.axis, device=self.device)

    @property
    def metadata(self) -> Array:
        """The selectors in int16 words, or int32 for values of up to 8 bits, the first lowest."""
        return self.outward(self._words())

    @property
    def nbytes(self) -> int:
        return self.kept.nbytes + self.selectors.nbytes

    def cutlass_metadata(self) -> Array:
        """The words of a matrix in the order that CUTLASS and torch's semi-structured tensors store them."""
        words = self._words()
        band, ways = (32, 4) if words.itemsize == 2 else (16, 2)
        if words.ndim != 2 or len(words) % band or self.selectors.shape[1] % (2 * words.itemsize):
            k = 4 * words.itemsize * GROUPS[self.pattern]
            raise BittrueError(f"CUTLASS needs a matrix with a multiple of {band} rows, and of {k} along K; pad it.")
        rows, columns = words.shape
        dealt = words.reshape(-1, ways, 8, columns).swapaxes(1, 2).reshape(rows // 2, 2, columns // 2, 2)
        return restore(dealt.transpose(2, 0, 3, 1).reshape(rows, columns), self.device)

    def to_dense(self) -> Array:
        """With the zeros put back; float32 if the values are quantised."""
        return self.outward(self.expanded(self.kept.values() if isinstance(self.kept, Quantized) else self.kept))

    def __iter__(self) -> Iterator[Any]:
        return iter((self.values, self.metadata))

    def __repr__(self) -> str:
        return f"Sparse({self.pattern}, shape={self.shape}, axis={self.axis}, nbytes={self.nbytes})"

    def positions(self) -> NDArray[np.uint8]:
        """Each kept element's place in its group."""
        groups = -(-self.shape[self.axis] // GROUPS[self.pattern])
        indices = elementwise.repack(as_rows(self.selectors), 2 * groups, 2, 8)
        if self.pattern == "4:8":  # each index i becomes the bytes 2i and 2i + 1
            indices = (indices.astype("<u2") * 0x0202 + 0x0100).view(np.uint8)
        elif self.pattern == "1:2":
            indices = indices[:, ::2] >> 1
        return indices.reshape(*self.selectors.shape[:-1], indices.shape[1])

    def places(self) -> NDArray[np.intp]:
        """Each kept element's index along the sparse axis."""
        positions, group = self.positions(), GROUPS[self.pattern]
        return np.arange(positions.shape[-1]) // (group // 2) * group + positions

    def expanded(self, kept: NDArray[Any]) -> NDArray[Any]:
        dense = np.zeros((*kept.shape[:-1], 2 * kept.shape[-1]), kept.dtype)
        np.put_along_axis(dense, self.places(), kept, -1)
        return dense[..., : self.shape[self.axis]]

    def as_row(self) -> "Sparse":
        kept = self.kept.as_row() if isinstance(self.kept, Quantized) else self.kept[None]
        return replace(self, shape=(1, *self.shape), axis=1, kept=kept, selectors=self.selectors[None])

    def _words(self) -> NDArray[Any]:
        bits = self.kept.scheme.element.bits if isinstance(self.kept, Quantized) else 8 * self.kept.itemsize
        size, selectors = 4 if bits <= 8 else 2, self.selectors
        return np.pad(selectors, [(0, 0)] * (selectors.ndim - 1) + [(0, -selectors.shape[-1] % size)]).view(f"<i{size}")


def sparsify(
    w: Array, scheme: Encoding | str | None = None, *, pattern: str | None = None, axis: int = -1, prune: bool = False
) -> Sparse:
    """`w` compressed along `axis`, its kept values quantised to `scheme` if one is given.

    A group with too many non-zeros is refused, unless `prune` allows dropping its smallest.

    >>> bt.sparsify(np.float16([[1, -5, 2, 7]]), prune=True).to_dense().tolist()
    [[0.0, -5.0, 0.0, 7.0]]
    """
    encoding = None if scheme is None else get_encoding(scheme, integers_scaled=True)
    if not isinstance(encoding, Scheme | None):
        raise BittrueError(f"{encoding} is a format, not a scheme; cast w first, or give matmul inputs='{encoding}'.")
    pattern = get_pattern(pattern or (usual_pattern(encoding) if encoding else "2:4"))
    array, group = to_numpy(w, "w"), GROUPS[pattern]
    axis = checked_axis(axis, array.shape)
    moved = np.moveaxis(array, axis, -1)
    padded = np.zeros((*moved.shape[:-1], moved.shape[-1] + -moved.shape[-1] % group), moved.dtype)
    padded[..., : moved.shape[-1]] = moved
    units = padded.reshape(*moved.shape[:-1], padded.shape[-1] // group, min(group, 4), 2 if pattern == "4:8" else 1)
    with np.errstate(all="ignore"):
        values = floats(units)
        size = abs(values[..., 0]) if pattern != "4:8" else np.hypot(values[..., 0], values[..., 1])
    keep = size != 0
    if (excess := keep.sum(-1, np.uint8) > units.shape[-2] // 2).any():
        if not prune:
            *row, first = map(int, np.argwhere(excess)[0])
            raise BittrueError(
                f"w is not {pattern} sparse along axis {axis}: {excess.sum()} groups have too many non-zeros, the "
                f"first at index {(*row[:axis], first * group, *row[axis:])}. Pass prune=True to keep the largest."
            )
        keep &= _ranks(size) < units.shape[-2] // 2
    mask = sum(keep[..., i].view(np.uint8) << i for i in range(keep.shape[-1]))
    nibbles = np.where(keep[..., 0], 0x4, 0xE).astype(np.uint8) if pattern == "1:2" else _SELECTORS[mask]
    selectors = elementwise.repack(as_rows(nibbles), nibbles.shape[-1], 8, 4)
    sparse = Sparse(
        array.shape, axis, device_of(w), pattern, padded, selectors.reshape(*moved.shape[:-1], selectors.shape[1])
    )
    kept = np.take_along_axis(padded, sparse.places(), -1)
    return replace(sparse, kept=kept if encoding is None else quantize(kept, encoding))


def _ranks(size: NDArray[Any]) -> NDArray[np.uint8]:
    """How many of its group are larger than each. NaN is largest, so that it is never lost; ties go to the first."""
    size, ranks = np.where(np.isnan(size), np.inf, size), np.zeros(size.shape, np.uint8)
    for later in range(size.shape[-1]):
        for earlier in range(later):
            wins = size[..., later] > size[..., earlier]
            ranks[..., earlier] += wins
            ranks[..., later] += ~wins
    return ranks
