"""A whole product: pack a slab of A, then share B's panels among the threads, which pack them as they go.

Threads and lanes spread over M and N only, since the order along K is part of the answer.
"""

import itertools
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.formats.sparsity import GROUPS
from bittrue.hardware.arithmetic.datapath import AMD, Datapath
from bittrue.hardware.arithmetic.product import Operand, Product
from bittrue.kernels.cpu import panels
from bittrue.kernels.cpu.panels import WIDTH, Indexed, Layout, Panel, bytes_per_k
from bittrue.kernels.cpu.rows import product as rows
from bittrue.kernels.cpu.steps import amd, fused, grouped, logarithmic, serial, whole
from bittrue.kernels.cpu.storage import RUN
from bittrue.kernels.cpu.tile import Tile
from bittrue.kernels.llvm import threads
from bittrue.kernels.llvm.code import HEADER, Code, Memory
from bittrue.kernels.llvm.jit import Argument, Launch, kernel
from bittrue.kernels.llvm.values import BOOL, F32, F64, I32, I64, Value

# Each has `layouts(dp)`, for A and B, and `chain(tile, start, stop, c_emin, has_c)`, which runs that range of k.
_KINDS: dict[str, Any] = {"fused": fused, "grouped": grouped, "fma": serial, "integer": serial, "log": logarithmic}
_KINDS |= dict.fromkeys(AMD, amd)

SLAB = 12 << 20  # bytes of packed A, which passes once for each panel of B and should stay in the last-level cache
_TASKS = 12  # at least, for each thread, where there are tiles enough
_MOST_WORDS = 32  # that a packing kernel reads
_kept = threading.local()


def multiply(product: Product) -> NDArray[Any]:
    if rows.covers(product):
        out, status = np.empty(product.shape, product.dtype), np.zeros(1, np.int64)
        for launch in rows.launches(product, out, status):
            launch.run()
        if not status[0]:
            return out
    out = np.empty(product.shape, product.dtype) if product.c is None else np.array(product.c, order="C")
    for launch in launches(product, out):
        launch.run()
    return out


def launches(product: Product, out: NDArray[Any]) -> Iterator[Launch]:
    """They add to `out` if there is a c. They use the calling thread's scratch memory, so only it may run them."""
    dp, (count, m, n), k = product.datapath, product.shape, product.a.k
    padded = -(-k // dp.k) * dp.k
    depth, workers, across = -(-padded // RUN) * RUN, threads.count(), -(-n // WIDTH)
    a, b = _Packer(product.a, dp, depth, 0), _Packer(product.b, dp, depth, 1)
    run = kernel(_tiles, dp, bool(product.promote_every), a.chain_scales is not None, m == 1)
    in_slab = max(1, SLAB // a.panel_bytes)
    together = max(1, in_slab // -(-m // WIDTH))
    for first, top in itertools.product(range(0, count, together), range(0, m, in_slab * WIDTH)):
        a_index, b_index = product.a_index[first : first + together], product.b_index[first : first + together]
        part = out[first : first + together, top : top + in_slab * WIDTH]
        down, strips = -(-part.shape[1] // WIDTH), len(part) * across
        bands = min(down, -(-_TASKS * workers // strips)) if workers > 1 else 1
        slab_bytes, slots = len(part) * down * a.panel_bytes, min(workers, strips * bands)
        room = scratch(slab_bytes + slots * b.panel_bytes)
        yield a.kernel.launch(len(part) * down, **a.arguments, index=a_index, first=top, panels=down, out=room)
        pack_b = b.kernel.launch(0, **b.arguments, index=b_index, first=0, panels=across, out=0)
        yield run.launch(
            strips * bands,
            a=room,
            slab_bytes=slab_bytes,
            pack=b.kernel.address,
            pack_words=pack_b,
            pack_length=len(pack_b.words),
            slots=slots,
            a_index=a_index,
            b_index=b_index,
            a_scales=a.chain_scales,
            b_scales=b.chain_scales,
            out=part,
            top=top,
            bands=bands,
            height=part.shape[1],
            m=m,
            n=n,
            k=padded,
            depth=depth,
            every=product.promote_every,
            has_c=product.c is not None,
            c_emin=product.c_emin,
        )


def _kind(dp: Datapath) -> Any:
    return whole if whole.covers(dp) else _KINDS[dp.kind]


@cache
def _sides(dp: Datapath) -> list[tuple[Layout, int, int]]:
    """For A and B: the layout, how much of its own k it has for one of A's, and its bytes for that much."""
    a, b = _kind(dp).layouts(dp)
    if dp.sparsity and dp.kind != "grouped":
        a = Indexed(a, GROUPS[dp.sparsity])
    return [(layout, span, span * bytes_per_k(layout)) for layout, span in ((a, 1), (b, 2 if dp.sparsity else 1))]


class _Packer:
    """An operand's packing kernel, and the arguments that every slab shares."""

    def __init__(self, operand: Operand, dp: Datapath, depth: int, side: int) -> None:
        codes, (layout, span, size) = operand.codes, _sides(dp)[side]
        k_major = codes.strides[2] == codes.itemsize or codes.shape[2] == 1
        if not k_major and (operand.packed or codes.strides[1] != codes.itemsize):
            codes, k_major = np.ascontiguousarray(codes), True
        bits = operand.fmt.bits if operand.packed else 8 * codes.itemsize
        positions, scales, self.chain_scales = (
            None if x is None else np.ascontiguousarray(x)
            for x in (operand.positions, operand.block_scales, operand.chain_scales)
        )
        self.kernel = kernel(panels.pack, layout, bits, k_major, positions is not None, dp.scale, dp.block * span)
        self.panel_bytes = depth * size
        self.arguments: dict[str, Argument] = {
            "source": codes,
            "pitch": codes.strides[1 if k_major else 2],
            "matrix_pitch": codes.strides[0],
            "rows": codes.shape[1],
            "k": operand.k,
            "depth": depth * span,
            "scales": scales,
            "blocks": 0 if scales is None else scales.shape[2],
            "positions": positions,
        }


def scratch(size: int) -> NDArray[np.uint8]:
    """Memory that starts on a cache line. The calling thread keeps it between products, unless it is very large."""
    room: NDArray[np.uint8] | None = getattr(_kept, "room", None)
    if room is None or len(room) < size:
        raw = np.empty(size + 64, np.uint8)
        room = raw[-raw.ctypes.data % 64 :]
        if size <= 4 * SLAB:
            _kept.room = room
    return room


def _tiles(code: Code, dp: Datapath, promote: bool, scaled: bool, one_row: bool) -> None:
    """A task packs one panel of B into its thread's slot, and runs a band of A's panels past it."""
    height, m, n, depth, bands = map(code.integer, ("height", "m", "n", "depth", "bands"))
    down, across = (height + (WIDTH - 1)) // WIDTH, (n + (WIDTH - 1)) // WIDTH
    (left, _, a_size), (right, span, b_size) = _sides(dp)
    acc = code.array({"fp64": F64, "int32": I32}.get(dp.accumulate.name, F32), WIDTH * WIDTH)
    total = code.array(F32, WIDTH * WIDTH) if promote else acc
    given, words = code.memory("pack_words", I64), code.array(I64, _MOST_WORDS)
    with code.loop(HEADER, code.integer("pack_length")) as i:
        words[i] = given[i]
    slot = code.arrival()
    b = Panel(code.memory("a") + (code.integer("slab_bytes") + slot * depth * b_size), depth * span, right.planes)
    with code.when(slot < code.integer("slots")), code.tasks() as task:
        strip, band = task // bands, task % bands
        # Run that one task of the packing kernel, with `out` placed so that the panel lands in the slot.
        words[0], words[1], words[HEADER] = strip, strip + 1, (b.base + strip * depth * -b_size).address
        code.call(code.integer("pack"), words)
        matrix, column = strip // across, strip % across * WIDTH
        with code.loop(band * down // bands, (band + 1) * down // bands) as i:
            a = Panel(code.memory("a") + (matrix * down + i) * depth * a_size, depth, left.planes)
            tile = Tile(code, dp, a, b, (height - i * WIDTH).min(WIDTH), (n - column).min(WIDTH), acc, one_row)
            out = code.memory("out", total.element) + ((matrix * m + i * WIDTH) * n + column)
            _clear(tile, total)
            with code.when(code.integer("has_c").ne(0)), code.loop(0, tile.rows) as row:
                total[row * WIDTH] = code.load_some(out + row * n, tile.columns, WIDTH)
            if promote:
                a_row = code.memory("a_index", I64)[matrix] * m + code.integer("top") + i * WIDTH
                _promoted(tile, total, (a_row, code.memory("b_index", I64)[matrix] * n + column) if scaled else None)
            else:
                has_c = code.integer("has_c").ne(0)
                c_emin = _emin(code, dp).where(has_c & (not dp.c_last), code.integer("c_emin").to(I32))
                _kind(dp).chain(tile, code.constant(0, I64), code.integer("k"), c_emin, has_c)
            with code.loop(0, tile.rows) as row:
                code.store_some(out + row * n, tile.columns, total.load(row * WIDTH, WIDTH))


def _emin(code: Code, dp: Datapath) -> Value:
    return code.constant(0 if dp.kind == "integer" else dp.sum_format.emin, I32)


def _clear(tile: Tile, sums: Memory) -> None:
    """The real rows, and any padding in the same block of registers."""
    with tile.code.loop(0, (tile.rows + 7 & -8) * WIDTH, WIDTH) as i:
        sums[i] = tile.code.constant(0, sums.element, WIDTH)


def _promoted(tile: Tile, total: Memory, first_rows: tuple[Value, Value] | None) -> None:
    """Add each chain into `total`. Where chains have scales, `first_rows` finds the tile's among A's and B's."""
    code, dp = tile.code, tile.dp
    k, every, of_b = code.integer("k"), code.integer("every"), code.array(F32, WIDTH)
    chains = (k + every - 1) // every
    with code.loop(0, k, every) as start:
        _clear(tile, tile.acc)
        _kind(dp).chain(tile, start, (start + every).min(k), _emin(code, dp), code.constant(0, BOOL))
        if first_rows:
            a, b = (
                code.memory(f"{side}_scales", F32) + (first * chains + start // every)
                for side, first in zip("ab", first_rows, strict=True)
            )
            with code.loop(0, WIDTH) as column:
                of_b[column] = b[column.min(tile.columns - 1) * chains]
        with code.loop(0, tile.rows) as row:
            part, before = tile.acc.load(row * WIDTH, WIDTH).to(F32), total.load(row * WIDTH, WIDTH)
            if first_rows:
                total[row * WIDTH] = (a[row * chains] * of_b.load(0, WIDTH)).call("fma", part, before)
            else:
                total[row * WIDTH] = part + before
