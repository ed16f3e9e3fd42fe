"""A tensor held as packed codes and scales."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bittrue.base.errors import BittrueError, check_count
from bittrue.formats.schemes import Encoding, Scheme, get_scheme
from bittrue.formats.tables import NF4, Codebook
from bittrue.kernels.cpu import elementwise
from bittrue.kernels.cpu.elementwise import storage_bits
from bittrue.kernels.resident import beside
from bittrue.quant.arrays import Array, Device, device_of, restore, to_array, to_numpy
from bittrue.quant.blocks import as_rows, decoded
from bittrue.quant.casts import checked_codes, floats
from bittrue.quant.scales import scale_values, stores_codes

Held = TypeVar("Held", bound="AlongAxis")


@dataclass(frozen=True, eq=False, repr=False)
class AlongAxis:
    """A tensor whose parts are held with one axis moved last."""

    shape: tuple[int, ...]
    axis: int  # counted from the front
    device: Device

    @property
    def T(self: Held) -> Held:
        """The last two axes swapped, at no cost. Blocks and groups stay with their elements."""
        ndim = len(self.shape)
        if ndim < 2 or self.axis < ndim - 2:
            raise BittrueError("Only a matrix stored along one of its last two axes can be transposed.")
        return replace(self, shape=(*self.shape[:-2], self.shape[-1], self.shape[-2]), axis=2 * ndim - 3 - self.axis)

    @property
    def moved_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.axis], *self.shape[self.axis + 1 :], self.shape[self.axis])

    def outward(self, moved: NDArray[Any]) -> Array:
        return restore(np.moveaxis(moved, -1, self.axis), self.device)


@dataclass(frozen=True, eq=False, repr=False)
class Quantized(AlongAxis):
    """A tensor as codes and scales. Made by `quantize` or `from_codes`.

    >>> q = bt.quantize(np.ones((4, 64)), "mxfp4")
    >>> q.codes.shape, q.scales.shape, q.nbytes
    ((4, 64), (4, 2), 136)
    """

    scheme: Scheme
    packed: NDArray[Any]
    stored_scales: Any  # an array, or a Quantized where the scale is a scheme
    tensor_scale: np.float32 | None

    @classmethod
    def from_codes(
        cls, scheme: Encoding | str, codes: Array, scales: Array, global_scale: Any = None, axis: int = -1
    ) -> "Quantized":
        """A tensor from parts, shaped as `codes`, `scales` and `global_scale` give them.

        >>> bt.Quantized.from_codes("mxfp4", [1, 15], [128]).dequantize().tolist()
        [1.0, -12.0]
        """
        scheme = get_scheme(scheme)
        given = checked_codes(codes, scheme.element, "codes")
        axis = checked_axis(axis, given.shape)
        moved = np.moveaxis(given, axis, -1)
        shape = np.moveaxis(np.broadcast_to(0, scheme.scales_shape(moved.shape)), -1, axis).shape
        stored, tensor_scale = to_array(scales, "scales"), None
        if stored.shape != shape and not (stored.size == math.prod(shape) == max(shape) and stored.ndim < len(shape)):
            raise BittrueError(
                f"{scheme} codes of shape {given.shape}, blocked along axis {axis}, need scales of shape {shape}, "
                f"not {stored.shape}."
            )
        held: Any = np.moveaxis(stored.reshape(shape), axis, -1).copy()
        if isinstance(scheme.scale, Scheme):
            held = _nested(scheme.scale, held, global_scale, axis)
        else:
            held = checked_codes(held, scheme.scale, "scales") if stores_codes(scheme) else floats(held).astype("f4")
            tensor_scale = _tensor_scale(global_scale, scheme)
        k, element = moved.shape[-1], scheme.element
        packed = elementwise.repack(as_rows(moved), k, storage_bits(element), storage_bits(element, packed=True))
        packed = packed.reshape(*moved.shape[:-1], packed.shape[1])
        return cls(given.shape, axis, device_of(codes), scheme, packed, held, tensor_scale)

    @property
    def codes(self) -> Array:
        """Unsigned, one to an element."""
        return self.outward(self.unpacked())

    @property
    def scales(self) -> Array:
        """Unsigned codes where the scale format has at most 8 bits or is a scheme, otherwise float32."""
        stored = self.stored_scales
        return self.outward(stored.unpacked() if isinstance(stored, Quantized) else stored.copy())

    @property
    def global_scale(self) -> Any:
        """What the scales are multiplied by: None, one float32, or under a nested scheme one for each outer block."""
        inner = self.stored_scales
        return self.outward(inner.scale_values().copy()) if isinstance(inner, Quantized) else self.tensor_scale

    @property
    def nbytes(self) -> int:
        scale, element = self.scheme.scale, self.scheme.element
        stored = self.stored_scales
        scales = stored.nbytes if isinstance(scale, Scheme) else stored.size * storage_bits(scale) // 8
        floats_held = (self.tensor_scale is not None) + (
            len(element.values) if isinstance(element, Codebook) and element != NF4 else 0
        )
        return int(self.packed.nbytes + scales + 4 * floats_held)

    def dequantize(self) -> Array:
        """float32 values: element * (scale * global scale)."""
        return restore(self.values(), self.device)

    def __repr__(self) -> str:
        return f"Quantized({self.scheme}, shape={self.shape}, axis={self.axis}, nbytes={self.nbytes})"

    def values(self) -> NDArray[np.float32]:
        rows = decoded(self.packed, self.stored_scales, self.tensor_scale, self.scheme, self.moved_shape)
        return np.moveaxis(rows.reshape(self.moved_shape), -1, self.axis)

    def unpacked(self) -> NDArray[Any]:
        k, element = self.shape[self.axis], self.scheme.element
        codes = elementwise.repack(as_rows(self.packed), k, storage_bits(element, packed=True), storage_bits(element))
        return codes.reshape(self.moved_shape)

    def scale_values(self) -> NDArray[np.float32]:
        """Each block's whole multiplier."""
        values = scale_values(self.stored_scales, self.scheme)
        return values if self.tensor_scale is None else values * self.tensor_scale

    def beside(self, other: NDArray[Any] | None) -> "Quantized":
        """The same tensor, with its parts held where `other` is. None stands for the host."""
        packed, stored = beside(self.packed, other), self.stored_scales
        scales = stored.beside(other) if isinstance(stored, Quantized) else beside(stored, other)
        same = packed is self.packed and scales is stored
        return self if same else replace(self, packed=packed, stored_scales=scales)

    def as_row(self) -> "Quantized":
        """A vector as a matrix of one row."""
        stored = self.stored_scales.as_row() if isinstance(self.stored_scales, Quantized) else self.stored_scales[None]
        return replace(self, shape=(1, *self.shape), axis=1, packed=self.packed[None], stored_scales=stored)


def _nested(scheme: Scheme, codes: NDArray[Any], multipliers: Any, axis: int) -> Quantized:
    if multipliers is None:
        raise BittrueError("Scales that are quantised themselves need their multipliers; give global_scale.")
    outer = to_numpy(multipliers, "global_scale")
    plain = Scheme(scheme.element, scheme.block, rows=scheme.rows)
    return Quantized.from_codes(plain, codes, np.moveaxis(outer, axis, -1) if outer.ndim == codes.ndim else outer)


def _tensor_scale(given: Any, scheme: Scheme) -> np.float32 | None:
    if given is None:
        return None
    factor = floats(to_numpy(given, "global_scale"))
    if not scheme.global_scale or factor.size != 1:
        raise BittrueError(f"{scheme} takes {'one number as' if scheme.global_scale else 'no'} global_scale.")
    return np.float32(factor.item())


def checked_axis(axis: int, shape: tuple[int, ...]) -> int:
    if not shape:
        raise BittrueError("A single number has no axis for blocks to run along; give an array, or use bt.cast.")
    check_count("axis", axis, -len(shape), len(shape) - 1)
    return axis % len(shape)
