"""Comparing a kernel's result with the expected bits, and saying what went wrong."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.base.errors import BittrueError, BittrueWarning
from bittrue.formats.elements import FloatFormat
from bittrue.gemm import epilogue, operands
from bittrue.gemm.matmul import matmul
from bittrue.quant.arrays import Array, as_codes, format_of, to_numpy
from bittrue.quant.casts import floats

_INTERVALS = (None, 32, 64, 128, 256, 512)
_SPLITS = (*range(1, 17), 20, 24, 32)
_SHOWN = 8  # operands of the first wrong element


def assert_same_bits(result: Array, expected: Array, *, any_nan: bool = False) -> None:
    """Raise AssertionError unless shapes, dtypes and bits are equal. With `any_nan`, every NaN equals every other.

    >>> bt.testing.assert_same_bits(np.float32([0.0]), np.float32([-0.0]))
    Traceback (most recent call last):
    AssertionError: ...
    """
    __tracebackhide__ = True
    got, wanted = to_numpy(result, "result"), to_numpy(expected, "expected")
    if (wrong := _wrong(got, wanted, any_nan)).any():
        raise AssertionError("\n".join(_describe(got, wanted, wrong)))


def assert_matches(
    result: Array, a: Array, b: Array, c: Array | None = None, *, any_nan: bool = False, **options: Any
) -> None:
    """Raise AssertionError unless `result` has the bits of `matmul(a, b, c, **options)`.

    A result in a narrower float type is compared with that product rounded to nearest even.

    >>> a = np.ones((2, 16), np.float16)
    >>> bt.testing.assert_matches(np.full((2, 2), 16, np.float32), a, a.T, gpu="h100")
    """
    __tracebackhide__ = True
    got = to_numpy(result, "result")

    def expected(left: Array, addend: Array | None, **changes: Any) -> NDArray[Any]:
        exact, out = to_numpy(matmul(left, b, addend, **options | changes)), format_of(got)
        narrower = isinstance(out, FloatFormat) and got.itemsize < exact.itemsize and exact.dtype.kind == "f"
        return epilogue.finish(exact, out).reshape(exact.shape) if out and narrower else exact

    wanted = expected(a, c)
    if not (wrong := _wrong(got, wanted, any_nan)).any():
        return
    first = np.unravel_index(wrong.argmax(), wrong.shape)

    def matches(changes: dict[str, Any]) -> bool:
        if got.ndim == 2 and hasattr(a, "ndim") and a.ndim == 2 and c is None:  # one wrong row rules out most
            row = slice(first[0], first[0] + 1)
            plain = options.get("inputs") is None
            if plain and _wrong(got[row], expected(a[row], None, **changes), any_nan).any():
                return False
        return not _wrong(got, expected(a, c, **changes), any_nan).any()

    lines = [*_describe(got, wanted, wrong), *_operands(a, b, first), _other_order(matches, options)]
    raise AssertionError("\n".join(lines))


def _wrong(got: NDArray[Any], wanted: NDArray[Any], any_nan: bool) -> NDArray[np.bool_]:
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        raise AssertionError(f"The result is {got.dtype} {got.shape}, but {wanted.dtype} {wanted.shape} is expected.")
    wrong = np.asarray(as_codes(got) != as_codes(wanted))
    with np.errstate(invalid="ignore"):
        return np.asarray(wrong & ~(np.isnan(got) & np.isnan(wanted))) if any_nan else wrong


def _describe(got: NDArray[Any], wanted: NDArray[Any], wrong: NDArray[np.bool_]) -> Iterator[str]:
    x, y, digits = got[wrong], wanted[wrong], 2 + 2 * got.itemsize
    yield f"{len(x)} of {got.size} elements differ. The first is at {tuple(map(int, np.argwhere(wrong)[0]))}:"
    for label, values in (("got", x), ("expected", y)):
        yield f"  {label:9}{int(as_codes(values)[0]):#0{digits}x}  {values[0].item()!r}"
    finite = np.isfinite(floats(x)) & np.isfinite(floats(y))
    if finite.any():
        ulps = _ordinal(x[finite]) - _ordinal(y[finite])
        yield f"Spread in ulps: {ulps.min():+.0f} to {ulps.max():+.0f}, median size {np.median(abs(ulps)):g}."
    if not finite.all():
        yield f"{(~finite).sum()} of them involve infinity or NaN."


def _ordinal(x: NDArray[Any]) -> NDArray[Any]:
    """Each number's place among those of its type."""
    if not isinstance(fmt := format_of(x), FloatFormat):
        return x.astype(np.int64)
    codes = as_codes(x)
    magnitude = (codes & (1 << fmt.magnitude_bits) - 1).astype(np.longdouble)
    return np.asarray(np.where(codes >> fmt.magnitude_bits, -magnitude, magnitude))


def _operands(a: Array, b: Array, index: tuple[Any, ...]) -> Iterator[str]:
    sides = operands.side_of(a, "a"), operands.side_of(b, "b")
    if len(index) == 2 and all(len(side.shape) == 2 for side in sides):
        for label, side, at in zip((f"a[{index[0]}, :]", f"b[:, {index[1]}]"), sides, index, strict=True):
            line = operands.ideal_values(side, None, None)[at].tolist()
            shown = (float(value).hex().split("p") for value in line[:_SHOWN])
            words = ("p".join([parts[0].rstrip("0").rstrip("."), *parts[1:]]) for parts in shown)
            yield f"{label} = {' '.join(words)}{' ...' * (len(line) > _SHOWN)}"


def _other_order(matches: Callable[[dict[str, Any]], bool], options: dict[str, Any]) -> str:
    given = options.get("promote_every"), options.get("split_k", 1)
    orders = [
        (every, parts) for parts in _SPLITS for every in _INTERVALS if parts == 1 or every in (None, 128, given[0])
    ]
    for every, parts in orders:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", BittrueWarning)
                if (every, parts) != given and matches({"promote_every": every, "split_k": parts}):
                    return f"Every bit would match with promote_every={every}, split_k={parts}."
        except BittrueError:  # an order that this datapath cannot have
            continue
    return f"No other promotion interval (32 to 512) or split count (up to {_SPLITS[-1]}) matches."
