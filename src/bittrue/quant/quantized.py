"""A tensor held as packed codes and scales."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.errors import BittrueError, check_count
from bittrue.formats.schemes import Scheme, get_scheme
from bittrue.kernels import elementwise
from bittrue.kernels.elementwise import Factors, storage_bits
from bittrue.quant.arrays import Array, Device, device_of, restore, to_numpy
from bittrue.quant.casts import checked_codes, floats
from bittrue.quant.scales import scale_values, stores_codes


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """Made by `quantize` or `from_codes`. The arrays inside are held with the blocked axis moved last."""

    scheme: Scheme
    shape: tuple[int, ...]
    axis: int  # counted from the front
    packed: NDArray[Any]
    stored_scales: NDArray[Any]
    global_scale: np.float32 | None
    device: Device

    @classmethod
    def from_codes(
        cls, scheme: Scheme | str, codes: Array, scales: Array, global_scale: Any = None, axis: int = -1
    ) -> "Quantized":
        """A tensor from codes (one to an element) and scales, shaped as `codes` and `scales` give them."""
        scheme = get_scheme(scheme)
        given = checked_codes(codes, scheme.element, "codes")
        axis = checked_axis(axis, given.shape)
        moved = np.moveaxis(given, axis, -1)
        if stores_codes(scheme):
            stored = checked_codes(scales, scheme.scale, "scales")
        else:
            stored = floats(to_numpy(scales, "scales")).astype(np.float32)
        shape = np.moveaxis(np.broadcast_to(0, scheme.scales_shape(moved.shape)), -1, axis).shape
        if stored.shape != shape and not (stored.size == math.prod(shape) == max(shape) and stored.ndim < len(shape)):
            raise BittrueError(
                f"{scheme} codes of shape {given.shape}, blocked along axis {axis}, need scales of shape {shape}, "
                f"not {stored.shape}."
            )
        if global_scale is not None:
            factor = floats(to_numpy(global_scale, "global_scale"))
            if not scheme.global_scale or factor.size != 1:
                raise BittrueError(f"{scheme} takes {'one number as' if scheme.global_scale else 'no'} global_scale.")
            global_scale = np.float32(factor.item())
        k, element = moved.shape[-1], scheme.element
        packed = elementwise.repack(as_rows(moved), k, storage_bits(element), storage_bits(element, packed=True))
        stored = np.moveaxis(stored.reshape(shape), axis, -1).copy()
        packed = packed.reshape(*moved.shape[:-1], packed.shape[1])
        return cls(scheme, given.shape, axis, packed, stored, global_scale, device_of(codes))

    @property
    def codes(self) -> Array:
        """Unsigned, one to an element."""
        return self._outward(self.unpacked())

    @property
    def scales(self) -> Array:
        """uint8 codes where the scale format has at most 8 bits, otherwise float32."""
        return self._outward(self.stored_scales.copy())

    @property
    def nbytes(self) -> int:
        scales = self.stored_scales.size * storage_bits(self.scheme.scale) // 8
        return self.packed.nbytes + scales + 4 * (self.global_scale is not None)

    @property
    def T(self) -> "Quantized":
        """The last two axes swapped, at no cost. The blocks stay with their elements."""
        ndim = len(self.shape)
        if ndim < 2 or self.axis < ndim - 2:
            raise BittrueError("Only a matrix blocked along one of its last two axes can be transposed.")
        return replace(self, shape=(*self.shape[:-2], self.shape[-1], self.shape[-2]), axis=2 * ndim - 3 - self.axis)

    def dequantize(self) -> Array:
        """float32 values: element * (scale * global scale)."""
        return restore(self.values(), self.device)

    def __repr__(self) -> str:
        return f"Quantized({self.scheme}, shape={self.shape}, axis={self.axis}, nbytes={self.nbytes})"

    def values(self) -> NDArray[np.float32]:
        k, scales = self.shape[self.axis], scale_values(self.stored_scales, self.scheme)
        if self.global_scale is not None:
            with np.errstate(all="ignore"):
                scales = scales * self.global_scale
        factors = row_factors(scales, self.scheme, self.packed.shape[:-1])
        values = elementwise.decode(as_rows(self.packed), self.scheme.element, k, True, factors)
        return np.moveaxis(values.reshape(*self.packed.shape[:-1], k), -1, self.axis)

    def unpacked(self) -> NDArray[Any]:
        k, element = self.shape[self.axis], self.scheme.element
        codes = elementwise.repack(as_rows(self.packed), k, storage_bits(element, packed=True), storage_bits(element))
        return codes.reshape(*self.packed.shape[:-1], k)

    def _outward(self, moved: NDArray[Any]) -> Array:
        return restore(np.moveaxis(moved, -1, self.axis), self.device)


def checked_axis(axis: int, shape: tuple[int, ...]) -> int:
    if not shape:
        raise BittrueError("A single number has no axis for blocks to run along; give an array, or use bt.cast.")
    check_count("axis", axis, -len(shape), len(shape) - 1)
    return axis % len(shape)


def as_rows(x: NDArray[Any]) -> NDArray[Any]:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def for_each_row(scales: NDArray[Any], scheme: Scheme, rows: tuple[int, ...]) -> NDArray[Any]:
    """Scales with a line for every row, where the scheme shares one line between rows."""
    if scheme.rows > 1 and rows and scheme.block != "tensor":
        return scales.take(np.arange(rows[-1]) // scheme.rows, axis=-2)
    return np.broadcast_to(scales, (*rows, scales.shape[-1]))


def row_factors(values: NDArray[Any], scheme: Scheme, rows: tuple[int, ...], divide: bool = False) -> Factors:
    block = scheme.block if isinstance(scheme.block, int) else None
    return Factors(as_rows(for_each_row(values, scheme, rows)), block, divide)
