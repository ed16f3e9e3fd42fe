"""NumPy arrays and torch tensors in, and the same kind out."""

import sys
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bittrue.base.errors import BittrueError
from bittrue.formats.elements import DTYPES, Format, IntFormat
from bittrue.kernels.device import stays
from bittrue.kernels.resident import Resident, on_host

Array = Any  # NumPy or torch
Device = Any  # where a torch tensor lives; None stands for NumPy

_DTYPE_NAMES = {fmt: name for name, fmt in DTYPES.items()}


def is_tensor(x: object) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def device_of(*arrays: Array) -> Device:
    return next((x.device for x in arrays if is_tensor(x)), None)


def to_array(x: Array, what: str = "x") -> NDArray[Any]:
    """As `to_numpy`, except that a CUDA tensor stays where it is, as a Resident, which acts as NumPy's arrays do."""
    if is_tensor(x) and stays(x) and _is_dense(x):
        name = str(x.dtype).removeprefix("torch.")
        if name in DTYPES and (x.is_floating_point() or hasattr(np, name)):
            x = Resident(x.detach().resolve_neg(), dtype_of(DTYPES[name]))
    return x if type(x) is Resident else to_numpy(x, what)  # type: ignore[return-value]


def _is_dense(x: Array) -> bool:
    return not (x.is_meta or x.layout != sys.modules["torch"].strided or x.is_quantized or x.is_nested)


def to_numpy(x: Array, what: str = "x") -> NDArray[Any]:
    """`x` as real numbers in native byte order, sharing memory where it can."""
    if is_tensor(x):
        torch, name = sys.modules["torch"], str(x.dtype).removeprefix("torch.")
        if not _is_dense(x):
            raise BittrueError(f"{what} is not a dense tensor with data; load it, or call .to_dense() first.")
        x = x.detach().cpu().resolve_conj().resolve_neg()
        if hasattr(np, name):
            x = x.numpy()
        elif name in DTYPES and x.is_floating_point():
            x = x.view(torch.uint8 if x.element_size() == 1 else torch.int16).numpy().view(getattr(ml_dtypes, name))
        else:
            raise BittrueError(f"{what} is {name}; unpack it to one code a byte, and use Quantized.from_codes.")
    if hasattr(x, "moved_shape"):
        raise BittrueError(
            f"{what} is {type(x).__name__}, not a plain array. Dequantize it first; "
            "for a sparse tensor in a scheme, call sparsify(w, scheme)."
        )
    try:
        array = np.asarray(x)
    except (TypeError, ValueError) as error:
        raise BittrueError(f"{what} is not an array ({error}); give a NumPy array or a torch tensor.") from None
    if array.dtype.kind not in "biuf" and format_of(array) is None:
        raise BittrueError(f"{what} has dtype {array.dtype}; give an array of real numbers.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def restore(x: NDArray[Any], device: Device) -> Array:
    if device is None:
        return on_host(x)
    torch = sys.modules["torch"]
    if isinstance(x, Resident):
        return x.tensor.view(getattr(torch, x.dtype.name)).to(device)
    if x.dtype.type.__module__ == "numpy":
        return torch.from_numpy(x).to(device)
    return torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name)).to(device)


def format_of(x: NDArray[Any]) -> Format | None:
    return _format_of(x.dtype)


@cache
def _format_of(dtype: np.dtype[Any]) -> Format | None:
    return DTYPES.get(dtype.name)


def dtype_of(fmt: Format) -> np.dtype[Any]:
    name = _DTYPE_NAMES[fmt]
    dtype: np.dtype[Any] = np.dtype(getattr(np, name, None) or getattr(ml_dtypes, name))
    return dtype


def as_codes(x: NDArray[Any]) -> NDArray[Any]:
    return x.view(f"u{x.itemsize}")


def has_dtype(fmt: Format) -> bool:
    """Whether arrays of this format are in common use. Those of 4-bit integers are not."""
    return fmt in _DTYPE_NAMES and not (isinstance(fmt, IntFormat) and fmt.bits < 8)
