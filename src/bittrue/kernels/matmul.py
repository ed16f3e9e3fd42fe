"""A whole product: pack a slab of each operand, then share its tiles among the threads.

Threads and lanes spread over M and N only, since the order along K is part of the answer.
"""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.formats.sparsity import GROUPS
from bittrue.hardware.datapath import AMD, Datapath
from bittrue.hardware.product import Operand, Product
from bittrue.kernels import amd, fused, grouped, logarithmic, panels, serial
from bittrue.kernels.code import Code, Memory
from bittrue.kernels.jit import kernel
from bittrue.kernels.panels import WIDTH, Indexed, Layout, Panel, bytes_per_k
from bittrue.kernels.storage import RUN
from bittrue.kernels.tile import Tile
from bittrue.kernels.values import F32, F64, I32, I64, Value

# Each has `layouts(dp)`, for A and B, and `chain(tile, start, stop, c_emin, has_c)`, which runs that range of k.
_KINDS: dict[str, Any] = {"fused": fused, "grouped": grouped, "fma": serial, "integer": serial, "log": logarithmic}
_KINDS |= dict.fromkeys(AMD, amd)

# Bytes of packed A, which passes once for each panel of B and should stay in the last-level cache, and of packed B.
SLABS = (8 << 20, 32 << 20)
_scratch = threading.local()


def multiply(product: Product) -> NDArray[Any]:
    dp, (count, m, n), k = product.datapath, product.shape, product.a.k
    out = np.empty(product.shape, product.dtype) if product.c is None else np.array(product.c, order="C")
    padded = -(-k // dp.k) * dp.k
    depth = -(-padded // RUN) * RUN
    a, b = _Packer(product.a, dp, depth, 0), _Packer(product.b, dp, depth, 1)
    scaled = product.a.chain_scales is not None
    run = kernel(_tiles, dp, bool(product.promote_every), scaled)
    together = min(a.matrices_in_slab(), b.matrices_in_slab())
    for first in range(0, count, together):
        a_index, b_index = product.a_index[first : first + together], product.b_index[first : first + together]
        for columns in b.slabs(b_index):
            for rows in a.slabs(a_index):
                part = out[first : first + together, rows, columns]
                down, across = (-(-size // WIDTH) for size in part.shape[1:])
                run(
                    len(part) * down * across,
                    a=a.packed,
                    b=b.packed,
                    a_scales=a.chain_scales,
                    b_scales=b.chain_scales,
                    out=part,
                    m=part.shape[1],
                    n=part.shape[2],
                    pitch=n,
                    matrix_pitch=m * n,
                    k=padded,
                    depth=depth,
                    every=product.promote_every,
                    has_c=product.c is not None,
                    c_emin=product.c_emin,
                )
    return out


def _sides(dp: Datapath) -> list[tuple[Layout, int]]:
    """The layouts of A and B, and how much of its own k each has for one of A's."""
    a, b = _KINDS[dp.kind].layouts(dp)
    if dp.sparsity and dp.kind != "grouped":
        a = Indexed(a, GROUPS[dp.sparsity])
    return [(a, 1), (b, 2 if dp.sparsity else 1)]


class _Packer:
    """Packs one operand a slab at a time, into memory that the calling thread keeps between products."""

    def __init__(self, operand: Operand, dp: Datapath, depth: int, side: int) -> None:
        codes, (layout, span) = operand.codes, _sides(dp)[side]
        depth *= span
        k_major = codes.strides[2] == codes.itemsize or codes.shape[2] == 1
        if not k_major and (operand.packed or codes.strides[1] != codes.itemsize):
            codes, k_major = np.ascontiguousarray(codes), True
        bits = operand.fmt.bits if operand.packed else 8 * codes.itemsize
        self.kernel = kernel(
            panels.pack, layout, bits, k_major, operand.positions is not None, dp.scale, dp.block * span
        )
        self.positions = None if operand.positions is None else np.ascontiguousarray(operand.positions)
        self.operand, self.codes, self.depth, self.side = operand, codes, depth, side
        self.pitch = codes.strides[1 if k_major else 2]
        self.scales = None if operand.block_scales is None else np.ascontiguousarray(operand.block_scales)
        self.panel_bytes, self.panels = depth * bytes_per_k(layout), -(-codes.shape[1] // WIDTH)
        self.in_slab = max(1, SLABS[side] // self.panel_bytes)
        self.chain_scales: NDArray[Any] | None = None

    def matrices_in_slab(self) -> int:
        return max(1, self.in_slab // self.panels)

    def slabs(self, index: NDArray[np.int64]) -> Iterator[slice]:
        """Pack each run of rows in turn, and give it."""
        for first in range(0, self.panels, self.in_slab):
            count, scales = min(self.in_slab, self.panels - first), self.scales
            rows = slice(first * WIDTH, (first + count) * WIDTH)
            self.packed = _room(self.side, len(index) * count * self.panel_bytes)
            self.kernel(
                len(index) * count,
                source=self.codes,
                pitch=self.pitch,
                matrix_pitch=self.codes.strides[0],
                index=index,
                rows=self.codes.shape[1],
                k=self.operand.k,
                first=rows.start,
                panels=count,
                scales=scales,
                blocks=0 if scales is None else scales.shape[2],
                positions=self.positions,
                out=self.packed,
                depth=self.depth,
            )
            if self.operand.chain_scales is not None:
                chosen = self.operand.chain_scales[index, rows]
                whole = np.pad(chosen, ((0, 0), (0, -chosen.shape[1] % WIDTH), (0, 0)))
                self.chain_scales = whole.reshape(-1, WIDTH, whole.shape[2]).swapaxes(1, 2).copy()
            yield rows


def _room(side: int, size: int) -> NDArray[np.uint8]:
    """Memory that starts on a cache line."""
    kept: dict[int, NDArray[np.uint8]] = _scratch.__dict__.setdefault("room", {})
    if side in kept and len(kept[side]) >= size:
        return kept[side]
    raw = np.empty(size + 64, np.uint8)
    room = raw[-raw.ctypes.data % 64 :]
    if size <= SLABS[side]:
        kept[side] = room
    return room


def _tiles(code: Code, dp: Datapath, promote: bool, scaled: bool) -> None:
    kind, element = _KINDS[dp.kind], {"fp64": F64, "int32": I32}.get(dp.accumulate.name, F32)
    m, n, k, depth, pitch = map(code.integer, ("m", "n", "k", "depth", "pitch"))
    down, across, has_c = (m + (WIDTH - 1)) // WIDTH, (n + (WIDTH - 1)) // WIDTH, code.integer("has_c").ne(0)
    acc = code.array(element, WIDTH * WIDTH)
    total = code.array(F32, WIDTH * WIDTH) if promote else acc
    with code.tasks() as task:
        matrix, i, j = task // (down * across), task % down, task // down % across
        at = {"a": matrix * down + i, "b": matrix * across + j}
        a, b = (
            Panel(code.memory(side) + at[side] * depth * (span * bytes_per_k(layout)), depth * span, layout.planes)
            for side, (layout, span) in zip("ab", _sides(dp), strict=True)
        )
        tile = Tile(code, dp, a, b, (m - i * WIDTH).min(WIDTH), (n - j * WIDTH).min(WIDTH), acc)
        out = code.memory("out", total.element) + (matrix * code.integer("matrix_pitch") + (i * pitch + j) * WIDTH)
        _clear(code, total)
        with code.when(has_c), code.loop(0, tile.rows) as row:
            total[row * WIDTH] = code.load_some(out + row * pitch, tile.columns, WIDTH)
        if promote:
            every = code.integer("every")
            with code.loop(0, k, every) as start:
                _clear(code, acc)
                kind.chain(tile, start, (start + every).min(k), _emin(code, dp), has_c & 0)
                chains = (k + every - 1) // every
                scales = [code.memory(f"{s}_scales", F32) + (at[s] * chains + start // every) * WIDTH for s in "ab"]
                _promote(tile, total, scales if scaled else None)
        else:
            c_emin = _emin(code, dp).where(has_c & (not dp.c_last), code.integer("c_emin").to(I32))
            kind.chain(tile, code.constant(0, I64), k, c_emin, has_c)
        with code.loop(0, tile.rows) as row:
            code.store_some(out + row * pitch, tile.columns, total.load(row * WIDTH, WIDTH))


def _emin(code: Code, dp: Datapath) -> Value:
    return code.constant(0 if dp.kind == "integer" else dp.sum_format.emin, I32)


def _clear(code: Code, tile: Memory) -> None:
    with code.loop(0, WIDTH * WIDTH, WIDTH) as i:
        tile[i] = code.constant(0, tile.element, WIDTH)


def _promote(tile: Tile, total: Memory, scales: list[Memory] | None) -> None:
    with tile.code.loop(0, tile.rows) as row:
        part, before = tile.acc.load(row * WIDTH, WIDTH).to(F32), total.load(row * WIDTH, WIDTH)
        if scales:
            total[row * WIDTH] = (scales[0][row] * scales[1].load(0, WIDTH)).call("fma", part, before)
        else:
            total[row * WIDTH] = part + before
