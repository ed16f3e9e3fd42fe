"""Operands aimed at the edges. Gaussian ones seldom reach a tie, a subnormal or a sum that overflows."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bittrue.base.errors import BittrueError, check_count
from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat, Format, IntFormat
from bittrue.formats.schemes import Encoding, Scheme, element_of
from bittrue.formats.tables import Codebook, LogFormat
from bittrue.hardware.arithmetic.lookup import Inputs, get_pair
from bittrue.kernels.cpu.elementwise import storage_bits
from bittrue.quant.arrays import Array
from bittrue.quant.casts import codes_of, natural, values_of
from bittrue.quant.quantize import quantize
from bittrue.quant.quantized import Quantized
from bittrue.quant.scales import stores_codes

# The style of a, b and c in each case.
CASES = {
    "normal": ("normal", "normal", "normal"),
    "whole range": ("finite", "finite", "finite"),
    "any bits": ("raw", "raw", "raw"),
    "subnormal": ("tiny", "tiny", "zero"),
    "subnormal c": ("tiny", "normal", "tiny"),
    "overflow": ("huge", "huge", "huge"),
    "large times small": ("tiny", "huge", "normal"),
    "mostly zero": ("sparse", "sparse", "sparse"),
    "zero times special": ("sparse", "raw", "zero"),
    "carries": ("equal", "equal", "equal"),
    "cancellation": ("opposite", "twice", "tiny"),
    "ties": ("power", "power", "power"),
}


class Case(NamedTuple):
    name: str
    a: Array
    b: Array
    c: Array


def hard_inputs(
    inputs: Inputs, m: int, n: int, k: int, *, accumulate: Format | str | None = None, seed: int = 0
) -> Iterator[Case]:
    """(name, a [m, k], b [k, n], c [m, n]) for each kind of trouble: NumPy arrays, or Quantized for a scheme.

    >>> for name, a, b, c in bt.testing.hard_inputs("fp16", 2, 2, 16):
    ...     mine = bt.matmul(a, b, c, gpu="h100", backend="reference")  # your kernel goes here
    ...     bt.testing.assert_matches(mine, a, b, c, gpu="h100")
    """
    for name, size in (("m", m), ("n", n), ("k", k)):
        check_count(name, size)
    check_count("seed", seed, 0)
    pair, rng = get_pair(inputs), np.random.default_rng(seed)
    usual = el.INT32 if isinstance(pair[0], IntFormat) else el.FP64 if pair[0] == el.FP64 else el.FP32
    total = usual if accumulate is None else el.get_format(accumulate)
    return (
        Case(
            name,
            _operand(rng, pair[0], (m, k), a),
            _operand(rng, pair[1], (n, k), b).T,
            _operand(rng, total, (m, n), c),
        )
        for name, (a, b, c) in CASES.items()
    )


def _operand(rng: np.random.Generator, encoding: Encoding, shape: tuple[int, int], style: str) -> Any:
    codes = hard_codes(rng, element_of(encoding), shape, style)
    if not isinstance(encoding, Scheme):
        return natural(codes, encoding)
    if isinstance(encoding.scale, Scheme) or not stores_codes(encoding):
        return quantize(values_of(codes, encoding.element), encoding)
    blocks = encoding.scales_shape(shape)
    near_one = codes_of(2.0 ** rng.uniform(-9, 8, blocks), encoding.scale)
    extreme = style in ("finite", "raw", "tiny", "huge")
    return Quantized.from_codes(
        encoding, codes, hard_codes(rng, encoding.scale, blocks, style) if extreme else near_one
    )


def hard_codes(rng: np.random.Generator, fmt: Format, shape: tuple[int, ...], style: str) -> NDArray[Any]:
    if isinstance(fmt, Codebook):
        raise BittrueError(f"No datapath multiplies {fmt} codes; ask for inputs in the format they are expanded to.")
    kind, raw = f"u{storage_bits(fmt) // 8}", rng.integers(0, 1 << fmt.bits, shape, dtype=np.uint64)
    if isinstance(fmt, IntFormat):
        fixed = {"zero": 0, "huge": fmt.max_code, "equal": (1 << fmt.bits) - 1 - fmt.max_code * fmt.signed}
        return (np.full(shape, fixed[style]) if style in fixed else raw).astype(kind)
    width = fmt.bits - 1 if isinstance(fmt, LogFormat) else fmt.magnitude_bits
    sign, top = raw >> width << width, fmt.max_code
    binade = 1 << fmt.mantissa_bits if isinstance(fmt, FloatFormat) else 4
    normal = rng.standard_normal(shape)
    if style in ("twice", "opposite"):  # neighbours whose products cancel, but for a few
        normal = np.repeat(normal, 2, -1)[..., : shape[-1]]
        normal[..., 1::2] *= -1 if style == "opposite" else 1
        normal *= np.where(rng.random(shape) < 0.05, 2.0**-10, 1)
    elif style == "power":
        normal = np.sign(normal) * 2.0 ** rng.integers(-13, 2, shape) * rng.choice([1, 1.5], shape)
    codes: Any = codes_of(normal, fmt)
    choices: dict[str, Callable[[], Any]] = {
        "raw": lambda: raw,
        "zero": lambda: sign,
        "finite": lambda: sign | raw % (top + 1),
        "tiny": lambda: sign | raw % min(3 * binade, top + 1),
        "huge": lambda: sign | top - raw % min(2 * binade, top),
        "sparse": lambda: np.where(rng.random(shape) < 0.85, sign, codes),
        "equal": lambda: np.full(shape, int(codes_of(np.array(2.0), fmt)) - 1),  # the largest sum for its exponent
    }
    chosen = np.asarray(choices[style]() if style in choices else codes).astype(kind)
    if isinstance(fmt, FloatFormat) and fmt.specials == "fnuz" and style != "raw":
        chosen[chosen == fmt.nan_code] = 0  # what would be -0
    return chosen
