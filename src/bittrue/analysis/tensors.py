"""What each scheme does to some tensors, such as those of a file."""

import difflib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.base import names
from bittrue.base.errors import BittrueError
from bittrue.formats.elements import Format, IntFormat
from bittrue.formats.schemes import Encoding, Scheme
from bittrue.formats.tables import Codebook, TableFormat
from bittrue.quant.arrays import to_numpy
from bittrue.quant.blocks import Blocks, as_rows
from bittrue.quant.casts import codes_of, floats, values_of
from bittrue.quant.quantize import quantize

_BINS = 120
_SLACK = 1 + 2.0**-20  # A block's own maximum may exceed scale * largest element by a rounding.


def read_tensors(path: Path, pattern: str | None) -> Iterator[tuple[str, NDArray[Any]]]:
    """The arrays of a .npy or safetensors file, known by its content. A pickle is never opened."""
    try:
        with path.open("rb") as file:
            head = file.read(9)
        if head.startswith(b"\x93NUMPY"):
            if pattern is not None:
                raise BittrueError(f"--tensor has no meaning for {path}, which holds one array; leave it out.")
            yield path.name, to_numpy(np.load(path, mmap_mode="r", allow_pickle=False), str(path))
        elif head[8:] == b"{":
            yield from _safetensors(path, pattern)
        else:
            raise BittrueError(
                f"{path} is neither .npy nor safetensors; save it as one. Pickles (.pt) are never opened."
            )
    except (BittrueError, MemoryError):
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
            chosen = [name for name in held if names.matches(name, pattern)]
        else:
            chosen = [name for name in held if len(file.get_slice(name).get_shape()) > 1] or held
        if not chosen:
            nearest = ", ".join(difflib.get_close_matches(pattern or "", held, cutoff=0)) or "none"
            raise BittrueError(f"No tensor in {path} matches {pattern or '*'!r}. The nearest: {nearest}.")
        for name in chosen:
            yield name, to_numpy(file.get_tensor(name), name)


def explain_tensors(
    source: str, arrays: Iterable[tuple[str, NDArray[Any]]], encodings: list[Encoding], axis: int
) -> dict[str, Any]:
    """Each tensor is quantised on its own, and the figures are over all of their elements."""
    totals, tensors, elements, signal = [_Totals(encoding) for encoding in encodings], [], 0, 0.0
    for name, array in arrays:
        x = np.atleast_1d(floats(array))
        if not np.isfinite(x).all():
            raise BittrueError(f"{name} holds NaN or infinity, which have no error to measure; replace them first.")
        tensors.append(name)
        elements, signal = elements + x.size, signal + float(np.square(x, dtype=np.float64).sum())
        for each in totals if x.size else ():
            each.add(x, axis)
    if not signal:
        raise BittrueError(f"{source} holds nothing but zeros; give a tensor with values in it.")
    rows = [
        {
            "scheme": str(each.encoding),
            "bits": each.bits / elements,
            "sqnr_db": 10 * math.log10(signal / each.noise) if each.noise else math.inf,
            "clipped": each.clipped / elements,
            "flushed": each.flushed / elements,
            "entropy_bits": each.entropy / elements,
            "histogram": each.histogram | {"counts": each.counts.tolist()},
        }
        for each in totals
    ]
    return {"tensors": tensors, "elements": elements, "rows": rows}


@dataclass
class _Totals:
    encoding: Encoding
    bits: int = 0
    noise: float = 0
    clipped: int = 0
    flushed: int = 0
    entropy: float = 0
    histogram: dict[str, Any] = field(default_factory=dict)  # its reach, grid and clip levels: the first tensor's
    counts: NDArray[Any] = field(default_factory=lambda: np.zeros(_BINS, np.int64))  # the end bins take all beyond

    def add(self, x: NDArray[Any], axis: int) -> None:
        if isinstance(self.encoding, Scheme):
            q = quantize(x, self.encoding, axis=axis)
            x, fmt = as_rows(np.moveaxis(x, axis, -1)), q.scheme.element
            codes, back, bits = q.unpacked(), as_rows(np.moveaxis(q.values(), axis, -1)), 8 * q.nbytes
            with np.errstate(all="ignore"):
                scaled = np.where(x == 0, 0, x / Blocks(x, q.moved_shape, q.scheme).spread(q.scale_values()))
        else:
            fmt, codes, scaled = self.encoding, codes_of(x, self.encoding), x
            back, bits = values_of(codes, fmt), fmt.bits * x.size
        low, high = _limits(fmt)
        uses = np.bincount(codes.ravel()) if fmt.bits <= 19 else np.unique(codes, return_counts=True)[1]
        self.bits += bits
        self.noise += float(np.square(back - x, dtype=np.float64).sum())
        self.clipped += int(
            np.count_nonzero((scaled > np.float64(high * _SLACK)) | (scaled < np.float64(low * _SLACK)))
        )
        self.flushed += int(np.count_nonzero((back == 0) & (x != 0)))
        self.entropy += float((uses[uses > 0] * np.log2(x.size / uses[uses > 0])).sum())
        if not self.histogram:
            largest = fmt.max if isinstance(self.encoding, Scheme) else float(abs(x).max()) or 1.0
            count = len(fmt.values) if isinstance(fmt, Codebook) else 1 << fmt.bits if fmt.bits <= 8 else 0
            grid = values_of(np.arange(count, dtype=np.uint8), fmt) if count else np.zeros(0)
            reach = 1.5 * min(largest, 1e300)
            self.histogram = {"reach": reach, "grid": np.unique(grid[np.isfinite(grid)]).tolist(), "clip": [low, high]}
        places = (scaled / np.float64(self.histogram["reach"]) + 1) * (_BINS / 2)
        self.counts += np.bincount(places.clip(0, _BINS - 1).astype(np.intp).ravel(), minlength=_BINS)


def _limits(fmt: Format) -> tuple[float, float]:
    """Beyond these, a value is clipped."""
    if isinstance(fmt, IntFormat):  # The "full" rule puts a block's maximum half a step beyond the last level.
        return fmt.min - fmt.smallest / 2, fmt.max + fmt.smallest / 2
    return (fmt.levels[0], fmt.levels[-1]) if isinstance(fmt, TableFormat) else (-fmt.max * fmt.signed, fmt.max)
