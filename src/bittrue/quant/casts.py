"""cast, encode and decode: single elements, rounded once."""

import hashlib
import operator
import secrets
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.base import names
from bittrue.base.errors import BittrueError, check_count
from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat, Format
from bittrue.formats.tables import Codebook
from bittrue.kernels.cpu import elementwise
from bittrue.quant.arrays import Array, as_codes, device_of, dtype_of, format_of, has_dtype, restore, to_array


def cast(
    x: Array, fmt: Format | str, *, rounding: str = "nearest_even", saturate: bool = True, seed: int | None = None
) -> Array:
    """The values of `fmt` nearest to `x`: float64 if `x` is or the format needs it, and otherwise float32.

    >>> bt.cast([0.3, 2.5, 100.0], "e2m1").tolist()
    [0.5, 2.0, 6.0]
    """
    array, fmt = to_array(x), el.get_format(fmt)
    values = values_of(codes_of(array, fmt, rounding, "saturate" if saturate else "ieee", seed), fmt)
    return restore(values.astype(np.float64) if array.dtype == np.float64 else values, device_of(x))


def encode(
    x: Array, fmt: Format | str, *, rounding: str = "nearest_even", saturate: bool = True, seed: int | None = None
) -> Array:
    """The codes of `cast(x, fmt)`, one to an element, in the narrowest unsigned type.

    >>> bt.encode([0.5, -6.0], "e2m1").tolist()
    [1, 15]
    """
    codes = codes_of(to_array(x), el.get_format(fmt), rounding, "saturate" if saturate else "ieee", seed)
    return restore(codes, device_of(x))


def decode(codes: Array, fmt: Format | str) -> Array:
    """The value of each code: float32, or float64 if the format needs it.

    >>> bt.decode([1, 15], "e2m1").tolist()
    [0.5, -6.0]
    """
    fmt = el.get_format(fmt)
    return restore(values_of(checked_codes(codes, fmt, "codes"), fmt), device_of(codes))


def checked_codes(given: Array, fmt: Format, what: str) -> NDArray[Any]:
    """Codes from a user, in their storage type. An array of the format's own dtype gives its bits."""
    _check_fitted(fmt)
    codes = to_array(given, what)
    own = format_of(codes)
    if own == fmt or (own, fmt) == (el.E4M3, el.UE4M3):
        return own_codes(codes)
    if codes.size and codes.dtype.kind not in "iu":
        raise BittrueError(f"{what} must be whole numbers, not {codes.dtype}; bt.encode turns values into codes.")
    count = len(fmt.values) if isinstance(fmt, Codebook) else 1 << fmt.bits
    if codes.size and (codes.min() < 0 or int(codes.max()) >= count):
        bad = codes.min() if codes.min() < 0 else codes.max()
        raise BittrueError(f"{what} holds {bad}, but {fmt} codes run from 0 to {count - 1}; give one per element.")
    return codes.astype(f"u{elementwise.storage_bits(fmt) // 8}", copy=False)


def _check_fitted(fmt: Format) -> None:
    if isinstance(fmt, Codebook) and fmt.fit:
        raise BittrueError(f"{fmt} has no values until it is fitted; bt.quantize does that, into q.scheme.element.")


def own_codes(x: NDArray[Any]) -> NDArray[Any]:
    """The codes of an array in the format of its dtype."""
    fmt, codes = format_of(x), as_codes(x)
    return codes & (1 << fmt.bits) - 1 if fmt and fmt.bits < 8 else codes


def rounding_and_seed(rounding: str, seed: int | None) -> tuple[str, int]:
    """The rounding's proper name, and the 64 bits that its random numbers start from."""
    rounding = names.choose("rounding", rounding, el.ROUNDINGS)
    if seed is not None:
        check_count("seed", seed, 0)
    if rounding != "stochastic":
        return rounding, 0
    entropy = secrets.token_bytes() if seed is None else str(operator.index(seed)).encode()
    return rounding, int.from_bytes(hashlib.sha256(entropy).digest()[:8], "little", signed=True)


def values_of(codes: NDArray[Any], fmt: Format) -> NDArray[Any]:
    order = _memory_order(codes)
    flat = codes.transpose(order).reshape(1, -1)
    return _unflatten(elementwise.decode(flat, fmt, codes.size), codes.shape, order)


def natural(codes: NDArray[Any], fmt: Format) -> NDArray[Any]:
    """The values in the format's own dtype, or as float32 if it has none."""
    return codes.view(dtype_of(fmt)) if has_dtype(fmt) else values_of(codes, fmt)


def codes_of(
    x: NDArray[Any], fmt: Format, rounding: str = "nearest_even", overflow: str = "saturate", seed: int | None = None
) -> NDArray[Any]:
    rounding, seed = rounding_and_seed(rounding, seed)
    _check_fitted(fmt)
    if fmt == el.FP64:
        return as_codes(_to_float64(x, rounding, overflow, seed))
    x = floats(x)
    if fmt.nan_code is None and x.size and np.isnan(x.max()):
        raise BittrueError(f"The input holds NaN, which {fmt} has no code for; replace it first (nan_to_num).")
    # Random bits go by an element's index, so they must not follow the order in memory.
    order = tuple(range(x.ndim)) if rounding == "stochastic" else _memory_order(x)
    flat = x.transpose(order).reshape(1, -1)
    return _unflatten(elementwise.encode(flat, fmt, rounding, overflow, seed=seed), x.shape, order)


def floats(x: NDArray[Any]) -> NDArray[Any]:
    """`x` as float32 or float64, such that rounding it to a narrower format is as good as rounding `x`.

    What float64 cannot hold is rounded to odd: the last bit records that something was dropped, so that no false tie
    arises.
    """
    if x.dtype in (np.float32, np.float64):
        return x
    if isinstance(fmt := format_of(x), FloatFormat):
        return values_of(own_codes(x), fmt)
    if x.itemsize < 8:
        return x.astype(np.float32 if x.itemsize < 4 else np.float64)
    near, rest = _split(x)
    return np.where((rest != 0) & (as_codes(near) % 2 == 0), _next_toward(near, rest), near)


def _split(x: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Wide integers or long doubles as the nearest finite float64, and what that leaves out."""
    if x.dtype.kind == "f":
        with np.errstate(all="ignore"):
            near = np.where(np.isfinite(x), x.clip(-el.FP64.max, el.FP64.max), x).astype(np.float64)
            return near, np.where(np.isfinite(x), x - near, 0)
    high, low = (x >> 32).astype(np.float64) * 2.0**32, (x & 0xFFFFFFFF).astype(np.float64)
    near = np.asarray(high + low)
    return near, np.asarray(low - (near - high))


def _next_toward(near: NDArray[Any], rest: NDArray[Any]) -> Any:
    with np.errstate(all="ignore"):
        return np.nextafter(near, np.where(rest > 0, np.inf, -np.inf))


def _to_float64(x: NDArray[Any], rounding: str, overflow: str, seed: int) -> NDArray[Any]:
    if x.itemsize < 8 or x.dtype == np.float64:
        near = floats(x).astype(np.float64)
    else:
        near, rest = _split(x)
        other, inward = _next_toward(near, rest), (rest > 0) == np.signbit(near)
        with np.errstate(all="ignore"):
            share = abs(rest) / np.where(np.isinf(other), 2.0**971, abs(other - near))  # of the way to the other
        noise = np.random.default_rng(seed % 2**64).random(x.shape)
        moves = {
            "nearest_even": np.isinf(other) & (share >= 0.5),
            "nearest_away": ~inward & (share >= 0.5),
            "toward_zero": inward,
            "up": rest > 0,
            "down": rest < 0,
            "stochastic": noise < share,
        }
        near = np.where((rest != 0) & moves[rounding], other, near)
    return np.asarray(near.clip(-el.FP64.max, el.FP64.max)) if overflow == "saturate" else near


def _memory_order(x: NDArray[Any]) -> tuple[int, ...]:
    """The axes from slowest to fastest. Working in this order spares a transposed array a copy."""
    return tuple(sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis])))


def _unflatten(flat: NDArray[Any], shape: tuple[int, ...], order: tuple[int, ...]) -> NDArray[Any]:
    return flat.reshape([shape[axis] for axis in order]).transpose([order.index(axis) for axis in range(len(order))])
