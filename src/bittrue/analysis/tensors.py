"""What each scheme does to the tensors of a file."""

import difflib
import math
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.errors import BittrueError
from bittrue.formats.elements import IntFormat
from bittrue.formats.schemes import Encoding, Scheme, element_of
from bittrue.formats.tables import TableFormat
from bittrue.quant.arrays import to_numpy
from bittrue.quant.blocks import Blocks, as_rows
from bittrue.quant.casts import codes_of, floats, values_of
from bittrue.quant.quantize import quantize

VERSION = 1
_SLACK = 1 + 2.0**-20  # A block's own maximum may exceed scale * largest element by a rounding.


def read_tensors(path: Path, pattern: str | None) -> Iterator[tuple[str, NDArray[Any]]]:
    """The arrays of a .npy or safetensors file, known by its content. A pickle is never opened."""
    try:
        with path.open("rb") as file:
            head = file.read(9)
        if head.startswith(b"\x93NUMPY"):
            yield path.name, to_numpy(np.load(path, mmap_mode="r", allow_pickle=False), str(path))
        elif head[8:] == b"{":
            yield from _safetensors(path, pattern)
        else:
            raise BittrueError(
                f"{path} is neither .npy nor safetensors; save it as one. Pickles (.pt) are never opened."
            )
    except BittrueError:
        raise
    except OSError as error:
        raise BittrueError(
            f"Cannot read {path}: {error.strerror}. Give a number, or a .npy or safetensors file."
        ) from None
    except Exception as error:  # NumPy and safetensors raise several kinds
        raise BittrueError(f"Cannot read {path}: {str(error).rstrip('.')}. Save it again, as plain numbers.") from None


def _safetensors(path: Path, pattern: str | None) -> Iterator[tuple[str, NDArray[Any]]]:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        held = list(file.keys())
        if pattern:
            chosen = [name for name in held if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        else:
            chosen = [name for name in held if len(file.get_slice(name).get_shape()) > 1] or held
        if not chosen:
            nearest = ", ".join(difflib.get_close_matches(pattern or "", held, cutoff=0)) or "none"
            raise BittrueError(f"No tensor in {path} matches {pattern or '*'!r}. The nearest: {nearest}.")
        for name in chosen:
            yield name, to_numpy(file.get_tensor(name), name)


def explain_tensors(path: Path, pattern: str | None, encodings: list[Encoding], axis: int) -> dict[str, Any]:
    """Each tensor is quantised on its own, and the figures are over all of their elements."""
    totals, codes = np.zeros((len(encodings), 4)), np.zeros(len(encodings))
    tensors, elements, signal = [], 0, 0.0
    for name, array in read_tensors(path, pattern):
        x = np.atleast_1d(floats(array))
        if not np.isfinite(x).all():
            raise BittrueError(f"{name} holds NaN or infinity, which have no error to measure; replace them first.")
        tensors.append(name)
        elements, signal = elements + x.size, signal + float(np.square(x, dtype=np.float64).sum())
        for i, encoding in enumerate(encodings if x.size else ()):
            *sums, entropy = _measure(x, encoding, axis)
            totals[i], codes[i] = totals[i] + sums, codes[i] + entropy * x.size
    if not signal:
        raise BittrueError(f"{path} holds nothing but zeros; give a tensor with values in it.")
    rows = [
        {
            "scheme": str(encoding),
            "bits": bits / elements,
            "sqnr_db": 10 * math.log10(signal / noise) if noise else math.inf,
            "clipped": clipped / elements,
            "flushed": flushed / elements,
            "entropy_bits": entropy / elements,
        }
        for encoding, (bits, noise, clipped, flushed), entropy in zip(
            encodings, totals.tolist(), codes.tolist(), strict=True
        )
    ]
    return {"version": VERSION, "kind": "tensor", "tensors": tensors, "elements": elements, "rows": rows}


def _measure(x: NDArray[Any], encoding: Encoding, axis: int) -> tuple[float, float, int, int, float]:
    """Bits stored, squared error, elements clipped, elements flushed to zero, and the codes' entropy."""
    scale: Any = 1.0
    if isinstance(encoding, Scheme):
        q = quantize(x, encoding, axis=axis)
        x, fmt = as_rows(np.moveaxis(x, axis, -1)), q.scheme.element
        codes, back, bits = q.unpacked(), as_rows(np.moveaxis(q.values(), axis, -1)), 8 * q.nbytes
        scale = Blocks(x, q.moved_shape, q.scheme).spread(q.scale_values())
    else:
        fmt, codes = element_of(encoding), codes_of(x, encoding)
        back, bits = values_of(codes, fmt), fmt.bits * x.size
    low, high = -fmt.max * fmt.signed, fmt.max
    if isinstance(fmt, IntFormat):  # The "full" rule puts a block's maximum half a step beyond the last level.
        low, high = fmt.min - fmt.smallest / 2, fmt.max + fmt.smallest / 2
    elif isinstance(fmt, TableFormat):
        low, high = fmt.levels[0], fmt.levels[-1]
    clipped = np.count_nonzero((x > high * _SLACK * scale) | (x < low * _SLACK * scale))
    counts = np.bincount(codes.ravel()) if fmt.bits <= 19 else np.unique(codes, return_counts=True)[1]
    shares = counts[counts > 0] / x.size
    noise = float(np.square(back - x, dtype=np.float64).sum())
    return (
        bits,
        noise,
        int(clipped),
        int(np.count_nonzero((back == 0) & (x != 0))),
        float(-(shares * np.log2(shares)).sum()),
    )
