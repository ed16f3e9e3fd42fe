"""An array that stays on a GPU, and acts as NumPy's does, so that quant and gemm are written once.

What those do to large arrays is done there, by torch. Anything else is left to NumPy, on a copy, which is only slower.
"""

import sys
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

# The dtypes that torch computes with as NumPy does. Any other is only moved, as integers of its size.
_NATIVE = {np.dtype(name) for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")}
_SAME = "add subtract multiply divide maximum minimum less greater isnan isfinite bitwise_and bitwise_or"
_RENAMED = {"equal": "eq", "invert": "bitwise_not", "right_shift": "bitwise_right_shift"}
_UFUNCS = {name: name for name in _SAME.split()} | _RENAMED  # NumPy's name, and torch's


@cache
def _carrier(dtype: np.dtype[Any]) -> tuple[np.dtype[Any], Any]:
    """The NumPy and torch dtypes that hold this one's bits."""
    held = dtype if dtype in _NATIVE else np.dtype("uint8" if dtype.itemsize == 1 else f"i{dtype.itemsize}")
    return held, getattr(sys.modules["torch"], held.name)


def tensor_of(x: Any, device: Any) -> Any:
    """The bits of a Resident or a NumPy array, on `device`."""
    if type(x) is Resident:
        return x.tensor.to(device)
    if x.ndim == 0 and x.dtype in _NATIVE:  # a fill does not wait for the GPU, as a copy does
        return sys.modules["torch"].full((), x.item(), dtype=_carrier(x.dtype)[1], device=device)
    once = x[tuple(slice(None if stride else 1) for stride in x.strides)]
    flat = once.ravel() if once.flags.writeable and once.size > 1 else once.flatten()  # as torch will take it
    return sys.modules["torch"].from_numpy(flat.view(_carrier(x.dtype)[0])).to(device).view(once.shape).expand(x.shape)


def beside(x: NDArray[Any], other: NDArray[Any] | None) -> Any:
    """`x`, where `other` is."""
    return Resident(tensor_of(x, other.tensor.device), x.dtype) if isinstance(other, Resident) else on_host(x)


def plain_product(x: NDArray[Any], y: NDArray[Any], device: Any) -> Any:
    """x times y transposed, as float32. It is summed in float64, which neither autocast nor TF32 will narrow."""
    left, right = tensor_of(x, device).double(), tensor_of(y, device)
    slabs = right.split(max(1, (1 << 26) // max(1, right[..., :1, :].numel())), -2)
    return Resident(sys.modules["torch"].cat([(left @ slab.double().mT).float() for slab in slabs], -1), np.float32)


def on_host(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return type(x)(map(on_host, x))
    return np.asarray(x) if type(x) is Resident else x


class Resident(NDArrayOperatorsMixin):
    def __init__(self, tensor: Any, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        carrier = _carrier(self.dtype)[1]
        self.tensor = tensor if tensor.dtype == carrier else tensor.view(carrier)
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self.ndim, self.size, self.itemsize = len(self.shape), tensor.numel(), self.dtype.itemsize
        self.nbytes = self.size * self.itemsize

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.tensor.to("cpu", copy=True).numpy().view(self.dtype), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("fill", "put", "sort", "flat") or not hasattr(np.ndarray, name):
            raise AttributeError(name)  # a write to a copy would be lost
        return getattr(np.asarray(self), name)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride * self.itemsize for stride in self.tensor.stride())

    @property
    def flags(self) -> Any:
        return SimpleNamespace(c_contiguous=self.tensor.is_contiguous())

    @property
    def T(self) -> "Resident":
        return self.transpose(range(self.ndim)[::-1])

    def _like(self, tensor: Any) -> "Resident":
        return Resident(tensor, self.dtype)

    def _operand(self, x: Any, dtype: np.dtype[Any]) -> Any:
        """A scalar becomes a tensor on the device too: torch would multiply by the reciprocal of one on the host."""
        return tensor_of(
            x.astype(dtype, copy=False) if type(x) is Resident else np.asarray(x, dtype), self.tensor.device
        )

    def _index(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return tuple(map(self._index, index))
        return tensor_of(index, self.tensor.device) if isinstance(index, Resident | np.ndarray) else index

    def __getitem__(self, index: Any) -> "Resident":
        return self._like(self.tensor[self._index(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(value, int | float):  # under a mask, only a plain number is written without a wait
            self.tensor[self._index(index)] = np.array(value, self.dtype).view(_carrier(self.dtype)[0]).item()
        else:
            self.tensor[self._index(index)] = self._operand(value, self.dtype)

    def reshape(self, *shape: Any) -> "Resident":
        return self._like(self.tensor.reshape(*shape))

    def transpose(self, order: Any) -> "Resident":
        return self._like(self.tensor.permute(tuple(order)))

    def swapaxes(self, first: int, second: int) -> "Resident":
        return self._like(self.tensor.swapaxes(first, second))

    def copy(self) -> "Resident":
        return self._like(self.tensor.clone(memory_format=sys.modules["torch"].contiguous_format))

    def view(self, dtype: DTypeLike) -> Any:
        same_size = np.dtype(dtype).itemsize == self.itemsize
        return Resident(self.tensor, dtype) if same_size else np.asarray(self).view(dtype)

    def astype(self, dtype: DTypeLike, order: str = "K", copy: bool = True) -> Any:
        if (dtype := np.dtype(dtype)) != self.dtype and not _NATIVE.issuperset((dtype, self.dtype)):
            return np.asarray(self).astype(dtype, "C" if order == "C" else "K")
        tensor = self.tensor.to(_carrier(dtype)[1], copy=copy)
        return Resident(tensor.contiguous() if order == "C" else tensor, dtype)

    def take(self, indices: Any, axis: int | None = None, mode: str = "raise") -> "Resident":
        source, axis = (self.tensor.reshape(-1), 0) if axis is None else (self.tensor, axis % self.ndim)
        chosen = self._index(indices).long()
        chosen = chosen.clamp(0, source.shape[axis] - 1) if mode == "clip" else chosen
        return self._like(source[(*[slice(None)] * axis, chosen)])

    def clip(self, least: Any, most: Any, out: Any = None) -> Any:
        return np.minimum(np.maximum(self, least), most, out=out)

    def _reduced(self, how: str, *arguments: Any, **options: Any) -> Any:
        """Only the whole array is reduced on the device."""
        whole = self.size and self.dtype in _NATIVE and not arguments and options.keys() <= {"initial"}
        found = getattr(self.tensor, how)().cpu().numpy() if whole else np.asarray(self)
        return getattr(found, how)(*arguments, **options)

    def max(self, *arguments: Any, **options: Any) -> Any:
        return self._reduced("max", *arguments, **options)

    def min(self, *arguments: Any, **options: Any) -> Any:
        return self._reduced("min", *arguments, **options)

    def all(self, *arguments: Any, **options: Any) -> Any:
        return self._reduced("all", *arguments, **options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        out = options.get("out", (None,))[0]
        plain = method == "__call__" and options.keys() <= {"out"} and not isinstance(out, np.ndarray)
        if plain and ufunc.__name__ in _UFUNCS:
            given = (type(x) if type(x) in (int, float) else np.result_type(getattr(x, "dtype", x)) for x in inputs)
            *kinds, kind = ufunc.resolve_dtypes((*given, None))
            if _NATIVE.issuperset((*kinds, kind)):
                function = getattr(sys.modules["torch"], _UFUNCS[ufunc.__name__])
                found = function(*map(self._operand, inputs, kinds))
                if out is not None:
                    out.tensor.copy_(found)
                return Resident(found, kind) if out is None else out
        found = getattr(ufunc, method)(*on_host(inputs), **{name: on_host(x) for name, x in options.items()})
        if type(out) is not Resident:
            return found
        out[...] = found
        return out

    def __array_function__(self, function: Callable[..., Any], types: Any, arguments: Any, options: Any) -> Any:
        if function is np.moveaxis and not options:
            return self._like(self.tensor.movedim(*arguments[1:]))
        if function is np.broadcast_to and not options:
            shape = np.broadcast_to(np.broadcast_to(0, self.shape), arguments[1]).shape  # or NumPy's own error
            return self._like(self.tensor.expand(shape))
        if function is np.where and len(arguments) == 3:
            kind = np.result_type(*(getattr(x, "dtype", x) for x in arguments[1:]))
            operands = map(self._operand, arguments, (np.dtype(bool), kind, kind))
            return Resident(sys.modules["torch"].where(*operands), kind)
        if function is np.copyto and type(arguments[0]) is Resident:
            return NotImplemented
        return function(*on_host(arguments), **{name: on_host(x) for name, x in options.items()})
