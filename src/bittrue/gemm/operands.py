"""From what a user passes to what a back end reads."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.base.errors import BittrueError
from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat, Format
from bittrue.formats.schemes import Encoding, Scheme
from bittrue.formats.tables import Codebook
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.hardware.arithmetic.lookup import Pair, beside_sparse, is_microscaled
from bittrue.hardware.arithmetic.product import Operand
from bittrue.kernels.resident import Resident
from bittrue.quant.arrays import Array, as_codes, format_of, to_array, to_numpy
from bittrue.quant.blocks import for_each_row
from bittrue.quant.casts import codes_of, floats, own_codes, values_of
from bittrue.quant.quantize import quantize
from bittrue.quant.quantized import Quantized
from bittrue.quant.scales import scale_values
from bittrue.quant.sparse import Sparse
from bittrue.quant.variants import Stacked

Side = NDArray[Any] | Quantized | Sparse  # [..., rows, k]: A as it stands, or B transposed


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


def side_of(x: Array, what: str, resident: bool = False) -> Side:
    """A vector becomes one row, and "b" is transposed. If `resident`, what is on a GPU may stay there."""
    side = x if isinstance(x, Quantized | Sparse) else (to_array if resident else to_numpy)(x, what)
    if isinstance(side, Quantized) and not resident:
        side = side.beside(None)
    if not side.shape:
        raise BittrueError(f"{what} is a single number; a matrix product needs at least one axis.")
    if not isinstance(side, Quantized | Sparse):
        return side[None] if side.ndim == 1 else side.swapaxes(-1, -2) if what == "b" else side
    if isinstance(side, Sparse) and side.axis != max(0, len(side.shape) - (1 if what == "a" else 2)):
        raise _across_k("sparse groups", "sparsify", what)
    return side.as_row() if len(side.shape) == 1 else side.T if what == "b" else side


def _across_k(parts: str, verb: str, what: str) -> BittrueError:
    axis = "-1" if what == "a" else "-2 (axis=0 for a matrix)"
    return BittrueError(f"The {parts} of {what} do not run along K; {verb} {what} with axis={axis}.")


def sparsity_of(a: Side, b: Side) -> str | None:
    patterns = [side.pattern for side in (a, b) if isinstance(side, Sparse)]
    if len(patterns) > 1:
        raise BittrueError("Only one operand can be sparse; call .to_dense() on the other.")
    return patterns[0] if patterns else None


def home_of(*sides: Side) -> Any:
    """The GPU that holds the first of these to be on one, or None."""
    for side in sides:
        held: object = side.packed if isinstance(side, Quantized) else side
        if isinstance(held, Resident):
            return held.tensor.device
    return None


def scheme_of(side: Side) -> Scheme | None:
    held = side.kept if isinstance(side, Sparse) else side
    return held.scheme if isinstance(held, Quantized) else None


def default_inputs(a: Side, b: Side) -> Pair:
    """Each operand's own encoding. A quantised one beside a wide plain one is expanded to its format."""
    own_a, own_b = _own(a, "a"), _own(b, "b")
    for plain, other in ((own_a, own_b), (own_b, own_a)):
        if isinstance(plain, FloatFormat) and plain.bits >= 16 and isinstance(other, Scheme):
            return plain, plain
    return own_a, own_b


def _own(side: Side, what: str) -> Encoding:
    held = side.kept if isinstance(side, Sparse) else side
    if isinstance(held, Quantized):
        return held.scheme
    if (fmt := format_of(held)) is None:
        raise BittrueError(f"{what} has dtype {held.dtype}, which no matrix unit takes; say inputs='int8' or the like.")
    return fmt


def sparse_inputs(pair: Pair, a: Side, b: Side) -> tuple[Pair, Pair]:
    """With one sparse operand: the encodings that name the instruction, and those that the operands are held in."""
    dense = int(isinstance(a, Sparse))
    named, held, own, other = list(pair), list(pair), scheme_of((a, b)[dense]), pair[1 - dense]
    if own and isinstance(other, Scheme) and is_microscaled(other) and isinstance(pair[dense], Scheme):
        if own.block != (wanted := 2 * int(other.block)):
            raise BittrueError(
                f"Scale blocks count stored products, so beside sparse {other} the dense operand needs blocks of "
                f"{wanted}; quantize it with block={wanted}."
            )
        named[dense], held[dense] = own.varied(block=other.block), own
    else:
        held[dense] = beside_sparse(pair[dense])
    return (named[0], named[1]), (held[0], held[1])


def encoded(side: NDArray[Any] | Quantized, encoding: Encoding, rounding: str | None) -> NDArray[Any] | Quantized:
    """`side` quantised if `encoding` is a scheme, and plain otherwise."""
    if not isinstance(encoding, Scheme):
        return side.values() if isinstance(side, Quantized) else side
    if not isinstance(side, Quantized):
        return quantize(side, encoding, rounding=rounding or "nearest_even")
    own, fitted = side.scheme, isinstance(encoding.element, Codebook) and encoding.element.fit
    if (own.block, own.scale) != (encoding.block, encoding.scale) or not (fitted or own.element == encoding.element):
        raise BittrueError(f"An operand is {own}, but inputs says {encoding}; dequantize it, or drop inputs.")
    return side


def input_codes(x: NDArray[Any], fmt: Format, rounding: str | None) -> NDArray[Any]:
    """Codes as a kernel would load them. Wide formats overflow to infinity, and narrow ones saturate."""
    if format_of(x) == fmt:
        return own_codes(x)
    if fmt == el.TF32 and rounding is None:
        if x.dtype == np.float32:  # The instruction ignores 13 bits, even those that make a NaN.
            return as_codes(np.bitwise_and(x.view(np.int32) >> 13, (1 << 19) - 1))
        rounding = "toward_zero"
    return codes_of(x, fmt, rounding or "nearest_even", "ieee" if fmt.bits >= 16 else "keep_infinity")


def ideal_values(side: Side, encoding: Encoding | None, rounding: str | None) -> NDArray[Any]:
    if isinstance(side, Sparse):
        return side.expanded(ideal_values(side.kept, encoding, rounding))
    side = side if encoding is None else encoded(side, encoding, rounding)
    if isinstance(side, Quantized):
        return side.values()
    if encoding is None or isinstance(encoding, Scheme) or format_of(side) == encoding:
        return floats(side)
    return values_of(input_codes(side, encoding, rounding), encoding)


def prepare(side: Side, encoding: Encoding, dp: Datapath | None, rounding: str | None, what: str) -> Prepared:
    batch, rows = side.shape[:-2], side.shape[-2]

    def stacked(x: NDArray[Any]) -> NDArray[Any]:
        return x.reshape(math.prod(batch), rows, x.shape[-1])

    if isinstance(side, Sparse):
        kept = prepare(side.kept, encoding, dp, rounding, what)
        return replace(kept, operand=replace(kept.operand, positions=stacked(side.positions())))
    side, k = encoded(side, encoding, rounding), side.shape[-1]
    if not isinstance(side, Quantized):
        assert not isinstance(encoding, Scheme)
        return Prepared(Operand(stacked(input_codes(side, encoding, rounding)), encoding, k), batch)
    if isinstance(side, Stacked):
        return replace(prepare(side.unscaled, encoding, dp, rounding, what), row_scales=side.row_scales)

    side = _along_k(side, what)
    scheme, stored = side.scheme, side.stored_scales
    operand = Operand(stacked(side.packed), scheme.element, k, packed=scheme.element.bits < 8)
    if scheme.block == "tensor":
        return Prepared(operand, batch, side.scale_values().ravel()[0])

    def each_row(scales: NDArray[Any]) -> NDArray[Any]:
        return for_each_row(scales, scheme, (*batch, rows))

    if dp and dp.scale:
        return Prepared(replace(operand, block_scales=stacked(each_row(stored))), batch, side.tensor_scale)
    if isinstance(scheme.block, str):
        return Prepared(operand, batch, side.tensor_scale, each_row(scale_values(stored, scheme))[..., 0])
    outer = None
    if isinstance(stored, Quantized) and isinstance(stored.scheme.block, str):
        # As in VS-Quant: the small scales go into the sum, and their multiplier is applied once, at the end.
        outer = each_row(for_each_row(stored.scale_values(), stored.scheme, stored.shape[:-1]))[..., 0]
        scales = values_of(stored.unpacked(), stored.scheme.element)
    else:
        scales = scale_values(stored, scheme)
    return Prepared(
        replace(operand, chain_scales=stacked(each_row(scales))), batch, side.tensor_scale, outer, scheme.block
    )


def _along_k(side: Quantized, what: str) -> Quantized:
    """The same tensor stored along K, where its scales allow that."""
    scheme = side.scheme
    if side.axis == len(side.shape) - 1:
        return side
    square = scheme.block == scheme.rows and side.axis == len(side.shape) - 2 and not isinstance(scheme.scale, Scheme)
    if scheme.block == "tensor" or square:
        return Quantized.from_codes(scheme, side.codes, side.scales, side.global_scale)
    raise _across_k(f"{scheme} blocks", "quantize", what)
