"""CUDA's warp matrix functions: fragment, load, fill, mma_sync and store, with each generation's shapes and types."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.base import names
from bittrue.base.errors import BittrueError, check_count
from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.gemm.matmul import matmul
from bittrue.gemm.operands import input_codes
from bittrue.hardware.gpus import Gpu, get_gpu
from bittrue.quant.arrays import Array, format_of, is_tensor, restore, to_numpy
from bittrue.quant.casts import natural

__all__ = ["Fragment", "fill", "fragment", "load", "mma_sync", "store"]

_USES = ("matrix_a", "matrix_b", "accumulator")
_LAYOUTS = ("row_major", "col_major")
_WARP_SHAPES = ((16, 16, 16), (32, 8, 16), (8, 32, 16))  # of 16-bit floats and 8-bit integers
_OTHER_SHAPES: dict[Format, tuple[int, int, int]] = {
    el.TF32: (16, 16, 8),
    el.FP64: (8, 8, 4),
    el.INT4: (8, 8, 32),
    el.UINT4: (8, 8, 32),
}


@dataclass(eq=False)
class Fragment:
    """One warp's tile. `x` holds all of it, since how CUDA spreads it over the threads changes no bit.

    >>> bt.wmma.fragment("matrix_b", 32, 8, 16, "fp16", gpu="a100").size
    (16, 8)
    """

    use: str
    shape: tuple[int, int, int]  # m, n, k
    fmt: Format
    layout: str
    gpu: Gpu
    x: NDArray[Any] | None = None

    @property
    def size(self) -> tuple[int, int]:
        m, n, k = self.shape
        return {"matrix_a": (m, k), "matrix_b": (k, n), "accumulator": (m, n)}[self.use]

    def contents(self) -> NDArray[Any]:
        if self.x is None:
            raise BittrueError(f"This {self.use} fragment holds nothing yet; load or fill it first.")
        return self.x


def fragment(use: str, m: int, n: int, k: int, dtype: Format | str, layout: str = "row_major", *, gpu: str) -> Fragment:
    """An empty tile, of a shape and type that `gpu` has. `use` is "matrix_a", "matrix_b" or "accumulator".

    >>> bt.wmma.fragment("matrix_a", 16, 16, 8, "tf32", gpu="a100").size
    (16, 8)
    """
    use, layout = names.choose("use", use, _USES), names.choose("layout", layout, _LAYOUTS)
    fmt, chip = el.get_format(dtype), get_gpu(gpu)
    offered: dict[Format, list[tuple[int, int, int]]] = {}
    for row in (row for row in chip.instructions if row.family == "wmma"):
        for element in [row.datapath.accumulate] if use == "accumulator" else row.types:
            shapes = [_OTHER_SHAPES[row.types[0]]] if row.types[0] in _OTHER_SHAPES else _WARP_SHAPES
            offered[element] = list(dict.fromkeys([*offered.get(element, []), *shapes]))
    if fmt not in offered:
        others = f"it takes {', '.join(map(str, offered))}" if offered else "it has no wmma at all"
        raise BittrueError(f"{chip} has no {fmt} {use} fragment; {others}.")
    if (m, n, k) not in offered[fmt]:
        legal = ", ".join("x".join(map(str, shape)) for shape in offered[fmt])
        raise BittrueError(f"{chip} has no {m}x{n}x{k} {fmt} {use} fragment; it has {legal}.")
    if fmt.bits == 4 and layout != (needed := _LAYOUTS[use == "matrix_b"]):
        raise BittrueError(f"A 4-bit {use} fragment must be {needed}.")
    return Fragment(use, (m, n, k), fmt, layout, chip)


def fill(frag: Fragment, value: float) -> None:
    """Set every element to `value`, rounded to the fragment's type.

    >>> a = bt.wmma.fragment("matrix_a", 16, 16, 16, "fp16", gpu="v100")
    >>> bt.wmma.fill(a, 2049)
    >>> a.x[0, 0].item()
    2048.0
    """
    frag.x = natural(input_codes(np.full(frag.size, to_numpy(value, "value")), frag.fmt, None), frag.fmt)


def load(frag: Fragment, memory: Array, ldm: int | None = None, layout: str | None = None) -> None:
    """From a matrix of the fragment's size; or, given `ldm`, from the start of flat memory with that stride.

    >>> a = bt.wmma.fragment("matrix_a", 16, 16, 16, "fp16", gpu="v100")
    >>> bt.wmma.load(a, np.arange(512, dtype=np.float16), ldm=32)
    >>> a.x[:3, 0].tolist()
    [0.0, 32.0, 64.0]
    """
    array = to_numpy(memory, "memory")
    tile = array[_places(frag, array, ldm, layout)]
    stored = {el.TF32: el.FP32, el.INT4: el.INT8, el.UINT4: el.UINT8}.get(frag.fmt, frag.fmt)
    if format_of(array) not in (frag.fmt, stored):
        raise BittrueError(f"A {frag.fmt} fragment loads {stored} memory, not {array.dtype}; convert it first.")
    frag.x = natural(input_codes(tile, frag.fmt, None), frag.fmt)
    if frag.fmt.bits == 4 and (frag.x != tile).any():
        frag.x = None
        raise BittrueError(f"The memory holds values beyond {frag.fmt}; give one value to a byte.")


def mma_sync(d: Fragment, a: Fragment, b: Fragment, c: Fragment, satf: bool = False) -> None:
    """d = a @ b + c. `satf` clamps an integer sum.

    >>> uses = {"matrix_a": "fp16", "matrix_b": "fp16", "accumulator": "fp32"}
    >>> a, b, c = (bt.wmma.fragment(use, 16, 16, 16, dtype, gpu="v100") for use, dtype in uses.items())
    >>> for frag in (a, b, c):
    ...     bt.wmma.fill(frag, 2)
    >>> bt.wmma.mma_sync(c, a, b, c)
    >>> c.x[0, 0].item()
    66.0
    """
    for frag, name, use in ((d, "d", _USES[2]), (a, "a", _USES[0]), (b, "b", _USES[1]), (c, "c", _USES[2])):
        if frag.use != use:
            raise BittrueError(f"{name} must be a {use} fragment, not {frag.use}; the order is d, a, b, c.")
        if (frag.shape, frag.gpu) != (a.shape, a.gpu):
            raise BittrueError(f"{name} is {frag.shape} on {frag.gpu}, but a is {a.shape} on {a.gpu}; make them agree.")
    if a.fmt != b.fmt or (c.fmt != d.fmt and a.fmt != el.FP16):
        raise BittrueError("a and b must have one type, and so must c and d unless the inputs are fp16.")
    options: dict[str, Any] = {"gpu": a.gpu, "inputs": a.fmt, "instruction": "wmma.satfinite" if satf else "wmma"}
    d.x = matmul(a.contents(), b.contents(), c.contents(), accumulate=d.fmt, **options)


def store(memory: Array, frag: Fragment, ldm: int | None = None, layout: str | None = None) -> None:
    """The reverse of `load`, for an accumulator.

    >>> c, memory = bt.wmma.fragment("accumulator", 16, 16, 16, "fp32", gpu="v100"), np.zeros(512, np.float32)
    >>> bt.wmma.fill(c, 1)
    >>> bt.wmma.store(memory, c, ldm=32)
    >>> memory[14:18].tolist()
    [1.0, 1.0, 0.0, 0.0]
    """
    array, tile = to_numpy(memory, "memory"), frag.contents()
    if frag.use != "accumulator" or array.dtype != tile.dtype or not (is_tensor(memory) or array is memory):
        raise BittrueError(f"store writes an accumulator to an array of its own type, {tile.dtype}.")
    memory[_places(frag, array, ldm, layout)] = restore(tile, memory.device if is_tensor(memory) else None)


def _places(frag: Fragment, memory: NDArray[Any], ldm: int | None, layout: str | None) -> Any:
    rows, columns = frag.size
    if ldm is None:
        if memory.shape != frag.size:
            raise BittrueError(f"The fragment is {frag.size}, and the memory {memory.shape}; slice it, or give ldm.")
        return ...
    by_rows = names.choose("layout", layout or frag.layout, _LAYOUTS) == "row_major"
    check_count("ldm", ldm, 0)
    if ldm % (multiple := 128 // (32 if frag.fmt == el.TF32 else frag.fmt.bits)):
        raise BittrueError(f"ldm={ldm} is not a multiple of 16 bytes; use a multiple of {multiple}.")
    places = np.arange(rows)[:, None] * (ldm if by_rows else 1) + np.arange(columns) * (1 if by_rows else ldm)
    if memory.ndim != 1 or places.max() >= memory.size:
        raise BittrueError(f"With ldm={ldm}, the memory must be flat and hold {places.max() + 1} elements.")
    return places
