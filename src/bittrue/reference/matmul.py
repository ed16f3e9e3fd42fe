"""A matrix product is one independent dot product for each element."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.formats.elements import FloatFormat, Format
from bittrue.hardware.datapath import Datapath
from bittrue.hardware.product import Operand, Product
from bittrue.reference.dot import Term, chain, promoted
from bittrue.reference.numbers import exponent_of, value_of


def multiply(product: Product) -> NDArray[Any]:
    dp, every = product.datapath, product.promote_every
    out = np.zeros(product.shape, product.dtype) if product.c is None else np.array(product.c)
    for result, at_a, at_b in zip(out, product.a_index, product.b_index, strict=True):
        a, b = rows(product.a, at_a, dp), rows(product.b, at_b, dp)
        for i, j in np.ndindex(result.shape):
            c = result[i, j].item()
            if every:
                scales = zip(_factors(product.a, at_a, i, every), _factors(product.b, at_b, j, every), strict=True)
                result[i, j] = promoted(a[i], b[j], c, dp, every, list(scales))
            else:
                result[i, j] = chain(a[i], b[j], c, product.c_emin, dp)
    return out


def rows(operand: Operand, matrix: int, dp: Datapath) -> list[list[Term]]:
    """The rows of one matrix as the datapath sees them, padded with zeros to whole instructions."""
    found = []
    for i, codes in enumerate(operand.codes[matrix].tolist()):
        if operand.packed:
            stream, bits = int.from_bytes(bytes(codes), "little"), operand.fmt.bits
            codes = [stream >> k * bits & (1 << bits) - 1 for k in range(operand.k)]
        fmt = operand.fmt
        row = [_term(code, fmt, dp.widen or fmt) for code in codes]
        if dp.scale and operand.block_scales is not None:
            scales = [_term(code, dp.scale, dp.scale) for code in operand.block_scales[matrix, i].tolist()]
            for k, (value, exponent) in enumerate(row):
                scale, scale_exponent = scales[k // dp.block]
                row[k] = value * scale, scale_exponent + (0 if dp.kind == "grouped" else exponent)
        found.append(row + [(0.0, 0)] * (-operand.k % dp.k))
    return found


@lru_cache(maxsize=1 << 16)
def _term(code: int, fmt: Format, held_in: Format) -> Term:
    value = value_of(code, fmt)
    return value, exponent_of(value, held_in.emin) if isinstance(held_in, FloatFormat) else 0


def _factors(operand: Operand, matrix: int, row: int, every: int) -> list[float]:
    if operand.chain_scales is None:
        return [1.0] * -(-operand.k // every)
    return [float(factor) for factor in operand.chain_scales[matrix, row]]
