"""A matrix product is one independent dot product for each element."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.formats.elements import FloatFormat, Format
from bittrue.formats.sparsity import GROUPS
from bittrue.formats.tables import LogFormat
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.hardware.arithmetic.product import Operand, Product
from bittrue.reference.dot import chain, promoted
from bittrue.reference.numbers import Term, exponent_of, value_of


def multiply(product: Product) -> NDArray[Any]:
    dp, every = product.datapath, product.promote_every
    out = np.zeros(product.shape, product.dtype) if product.c is None else np.array(product.c)
    for result, at_a, at_b in zip(out, product.a_index, product.b_index, strict=True):
        a, b = rows(product.a, at_a, dp), rows(product.b, at_b, dp, 2 if dp.sparsity else 1)
        for i, j in np.ndindex(result.shape):
            c, column = result[i, j].item(), b[j]
            if dp.sparsity and product.a.positions is not None:
                column = _selected(column, product.a.positions[at_a, i].tolist(), GROUPS[dp.sparsity], len(a[i]))
            if every:
                chains = -(-product.a.k // every)
                scales = _factors(product.a, at_a, i, chains), _factors(product.b, at_b, j, chains)
                result[i, j] = promoted(a[i], column, c, dp, every, list(zip(*scales, strict=True)))
            else:
                result[i, j] = chain(a[i], column, c, product.c_emin, dp)
    return out


def rows(operand: Operand, matrix: int, dp: Datapath, span: int = 1) -> list[list[Term]]:
    """The rows of one matrix as the datapath sees them, padded with zeros to whole instructions.

    Beside a sparse operand, scale blocks `span` twice as much of k.
    """
    found, fmt = [], operand.fmt
    for i, codes in enumerate(operand.codes[matrix].tolist()):
        if operand.packed:
            stream = int.from_bytes(bytes(codes), "little")
            codes = [stream >> k * fmt.bits & (1 << fmt.bits) - 1 for k in range(operand.k)]
        row = [_term(code, fmt, dp.widen or fmt) for code in codes]
        if dp.scale and operand.block_scales is not None:
            scales = [_term(code, dp.scale, dp.scale) for code in operand.block_scales[matrix, i].tolist()]
            for k, (value, exponent) in enumerate(row):
                scale, scale_exponent = scales[k // (dp.block * span)]
                row[k] = value * scale, scale_exponent + (0 if dp.kind == "grouped" else exponent)
        found.append(row + [(0.0, 0)] * (-operand.k % dp.k))
    return found


def _selected(column: list[Term], positions: list[int], group: int, length: int) -> list[Term]:
    """The elements of B that a sparse row's metadata picks, padded with zeros to `length`."""
    places = [stored // (group // 2) * group + position for stored, position in enumerate(positions)]
    return [column[k] if k < len(column) else (0.0, 0) for k in places] + [(0.0, 0)] * (length - len(places))


@lru_cache(maxsize=1 << 16)
def _term(code: int, fmt: Format, held_in: Format) -> Term:
    value = value_of(code, fmt)
    if isinstance(fmt, LogFormat):
        return (value > 0) - (value < 0), fmt.exponent(code & fmt.max_code)
    return value, exponent_of(value, held_in.emin) if isinstance(held_in, FloatFormat) else 0


def _factors(operand: Operand, matrix: int, row: int, chains: int) -> list[float]:
    if operand.chain_scales is None:
        return [1.0] * chains
    return [float(factor) for factor in operand.chain_scales[matrix, row]]
