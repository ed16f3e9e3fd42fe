"""Comparing bits, and operands aimed at the edges."""

import numpy as np

import bittrue as bt
from bittrue.formats.elements import FloatFormat, get_format
from bittrue.quant.arrays import to_numpy

STYLES = ("normal", "raw", "finite", "tiny", "huge", "sparse", "equal", "cancel")


def assert_same_bits(got, expected, any_nan=False):
    got, expected = to_numpy(got), to_numpy(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    x, y = (np.ascontiguousarray(v).view(f"u{v.itemsize}").ravel() for v in (got, expected))
    differ = x != y
    if any_nan:
        differ &= ~(np.isnan(got) & np.isnan(expected)).ravel()
    if differ.any():
        at = differ.argmax()
        raise AssertionError(f"{differ.sum()} of {x.size} differ; first at {at}: {x[at]:#x}, expected {y[at]:#x}")


def hard_codes(rng, fmt, shape, style):
    """Codes [rows, k] in one of STYLES."""
    fmt = get_format(fmt)
    kind = f"u{max(1, (1 << (fmt.bits - 1).bit_length()) // 8)}"
    raw = rng.integers(0, 1 << fmt.bits, shape, dtype=np.uint64)
    if not isinstance(fmt, FloatFormat):
        return (np.full(shape, fmt.max_code) if style in ("huge", "equal") else raw).astype(kind)
    sign, binade = raw >> fmt.magnitude_bits << fmt.magnitude_bits, 1 << fmt.mantissa_bits
    normal = bt.encode(rng.standard_normal(shape), fmt)
    codes = {
        "normal": lambda: normal,
        "raw": lambda: raw,
        "finite": lambda: sign | raw % (fmt.max_code + 1),
        "tiny": lambda: sign | raw % min(3 * binade, fmt.max_code + 1),
        "huge": lambda: sign | fmt.max_code - raw % min(2 * binade, fmt.max_code),
        "sparse": lambda: np.where(rng.random(shape) < 0.85, sign, normal),
        "equal": lambda: np.full(shape, int(bt.encode(2.0, fmt)) - 1),  # the largest sum for its exponent
        "cancel": lambda: np.repeat(normal, 2, -1)[..., : shape[-1]],
    }[style]()
    return codes.astype(kind)


def hard_values(rng, fmt, shape, style):
    with np.errstate(all="ignore"):
        return bt.decode(hard_codes(rng, fmt, shape, style), fmt)


def hard_operands(rng, dp, m, n, k, style_a, style_b):
    """a [m, k] and b [k, n] for a datapath, quantised if it applies block scales."""
    sides = []
    for fmt, rows, style in zip(dp.inputs, (m, n), (style_a, style_b), strict=True):
        codes = hard_codes(rng, fmt, (rows, k), style)
        if style == "cancel" and not sides and isinstance(fmt, FloatFormat):
            codes[:, 1::2] ^= 1 << fmt.magnitude_bits
        if dp.scale:
            shape = rows, -(-k // dp.block)
            near_one = bt.encode(2.0 ** rng.uniform(-9, 8, shape), dp.scale)
            scales = hard_codes(rng, dp.scale, shape, style) if style in STYLES[1:5] else near_one
            sides.append(bt.Quantized.from_codes(bt.Scheme(fmt, dp.block, scale=dp.scale), codes, scales))
        else:
            sides.append(bt.decode(codes, fmt))
    return sides[0], sides[1].T
