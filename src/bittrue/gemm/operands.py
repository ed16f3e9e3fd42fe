"""From what a user passes to what a back end reads."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.errors import BittrueError
from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat, Format
from bittrue.formats.schemes import Encoding, Scheme
from bittrue.hardware.lookup import Pair, block_scale
from bittrue.hardware.product import Operand
from bittrue.quant.arrays import Array, as_codes, format_of, to_numpy
from bittrue.quant.casts import codes_of, floats, own_codes, values_of
from bittrue.quant.quantize import quantize
from bittrue.quant.quantized import Quantized, for_each_row
from bittrue.quant.scales import scale_values

Side = NDArray[Any] | Quantized  # [..., rows, k]: A as it stands, or B transposed


@dataclass(frozen=True)
class Prepared:
    """One side of a product, and the scales that no instruction applies."""

    operand: Operand
    batch: tuple[int, ...]
    tensor_scale: np.float32 | None = None
    row_scales: NDArray[np.float32] | None = None  # [*batch, rows]
    chain_block: int | None = None  # the k under each of the operand's chain scales

    @property
    def rows(self) -> int:
        return int(self.operand.codes.shape[1])


def side_of(x: Array | Quantized, what: str) -> Side:
    """A vector becomes one row, and "b" is transposed."""
    side = x if isinstance(x, Quantized) else to_numpy(x, what)
    if not side.shape:
        raise BittrueError(f"{what} is a single number; a matrix product needs at least one axis.")
    if isinstance(side, np.ndarray):
        return side[None] if side.ndim == 1 else side.swapaxes(-1, -2) if what == "b" else side
    if len(side.shape) == 1:
        return replace(
            side, shape=(1, *side.shape), axis=1, packed=side.packed[None], stored_scales=side.stored_scales[None]
        )
    return side.T if what == "b" else side


def default_inputs(a: Side, b: Side) -> Pair:
    """Each operand's own encoding. A quantised one beside a wide plain one is expanded to its format."""
    own_a, own_b = _own(a, "a"), _own(b, "b")
    for plain, other in ((own_a, own_b), (own_b, own_a)):
        if isinstance(plain, FloatFormat) and plain.bits >= 16 and isinstance(other, Scheme):
            return plain, plain
    return own_a, own_b


def _own(side: Side, what: str) -> Encoding:
    if isinstance(side, Quantized):
        return side.scheme
    if (fmt := format_of(side)) is None:
        raise BittrueError(f"{what} has dtype {side.dtype}, which no matrix unit takes; say inputs='int8' or the like.")
    return fmt


def same_storage(x: Scheme, y: Scheme) -> bool:
    return (x.element, x.block, x.scale) == (y.element, y.block, y.scale)


def encoded(side: Side, encoding: Encoding, rounding: str | None) -> Side:
    """`side` quantised if `encoding` is a scheme, and plain otherwise."""
    if not isinstance(encoding, Scheme):
        return side.values() if isinstance(side, Quantized) else side
    if not isinstance(side, Quantized):
        return quantize(side, encoding, rounding=rounding or "nearest_even")
    if not same_storage(side.scheme, encoding):
        raise BittrueError(f"An operand is {side.scheme}, but inputs says {encoding}; dequantize it, or drop inputs.")
    return side


def input_codes(x: NDArray[Any], fmt: Format, rounding: str | None) -> NDArray[Any]:
    """Codes as a kernel would load them. Wide formats overflow to infinity, and narrow ones saturate."""
    if format_of(x) == fmt:
        return own_codes(x)
    if fmt == el.TF32 and rounding is None:
        if x.dtype == np.float32:  # The instruction ignores 13 bits, even those that make a NaN.
            return np.asarray(as_codes(x) >> 13)
        rounding = "toward_zero"
    return codes_of(x, fmt, rounding or "nearest_even", "ieee" if fmt.bits >= 16 else "keep_infinity")


def ideal_values(side: Side, encoding: Encoding | None, rounding: str | None) -> NDArray[Any]:
    side = side if encoding is None else encoded(side, encoding, rounding)
    if isinstance(side, Quantized):
        return side.values()
    if encoding is None or isinstance(encoding, Scheme) or format_of(side) == encoding:
        return floats(side)
    return values_of(input_codes(side, encoding, rounding), encoding)


def prepare(side: Side, encoding: Encoding, rounding: str | None, what: str) -> Prepared:
    side = encoded(side, encoding, rounding)
    batch, (rows, k) = side.shape[:-2], side.shape[-2:]

    def stacked(x: NDArray[Any]) -> NDArray[Any]:
        return x.reshape(math.prod(batch), rows, x.shape[-1])

    if isinstance(side, np.ndarray):
        assert not isinstance(encoding, Scheme)
        return Prepared(Operand(stacked(input_codes(side, encoding, rounding)), encoding, k), batch)

    side = _along_k(side, what)
    scheme = side.scheme
    operand = Operand(stacked(side.packed), scheme.element, k, packed=scheme.element.bits < 8)
    if scheme.block == "tensor":
        return Prepared(operand, batch, scale_values(side.stored_scales, scheme).ravel()[0])
    stored = for_each_row(side.stored_scales, scheme, (*batch, rows))
    if block_scale(scheme):
        return Prepared(replace(operand, block_scales=stacked(stored)), batch, side.global_scale)
    scales = scale_values(stored, scheme)
    if isinstance(scheme.block, str):
        return Prepared(operand, batch, side.global_scale, scales[..., 0])
    return Prepared(replace(operand, chain_scales=stacked(scales)), batch, side.global_scale, None, scheme.block)


def _along_k(side: Quantized, what: str) -> Quantized:
    """The same tensor stored along K, where its scales allow that."""
    scheme = side.scheme
    if side.axis == len(side.shape) - 1:
        return side
    if scheme.block == "tensor" or (scheme.block == scheme.rows and side.axis == len(side.shape) - 2):
        return Quantized.from_codes(scheme, side.codes, side.scales, side.global_scale)
    axis = "-1" if what == "a" else "-2 (axis=0 for a matrix)"
    raise BittrueError(f"The {scheme} blocks of {what} do not run along K; quantize {what} with axis={axis}.")
