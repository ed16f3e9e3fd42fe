"""Packing: operands are decoded once, into panels of 32 rows laid out for the inner loops.

In a panel the 32 rows lie side by side, so a vector holds neighbouring outputs and never neighbouring k. A panel is a
sequence of planes, each with a fixed number of bytes for every k.
"""

import operator
from collections.abc import Hashable
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

from bittrue.formats.elements import FloatFormat
from bittrue.kernels.cpu import numbers
from bittrue.kernels.cpu.storage import RUN, load_codes
from bittrue.kernels.llvm.code import Code, Memory
from bittrue.kernels.llvm.values import I8, I16, I32, I64, Type, Value

WIDTH = 32
_AHEAD = 128  # bytes along a row of the source


@dataclass
class Panel:
    """One operand's rows, for one tile of the result."""

    base: Memory
    depth: Value  # k, padded
    planes: dict[str, tuple[Type, int]]

    def plane(self, name: str) -> Memory:
        before = list(self.planes)[: list(self.planes).index(name)]
        return (self.base + self.depth * sum(self.planes[plane][1] for plane in before)).view(self.planes[name][0])


@dataclass
class Patch:
    """RUN values of k for RUN rows, on their way into a panel."""

    words: Memory  # [k // share][row]
    share: int  # codes in a word, the first lowest
    k: Value
    row: Value  # the first of them within the panel
    scale: tuple[Value, Value] | None  # significand and exponent of each row's block scale
    positions: Memory  # [k][row], of a sparse operand

    def at(self, k: Value | int) -> Value:
        word, bits = self.words.load(k // self.share * RUN, RUN), 32 // self.share
        if self.share == 1:
            return word
        return word.lshr((word.like(k) % self.share * bits).to(I32)) & (1 << bits) - 1

    def four(self, k: int) -> Value:
        """Four codes from `k`, a multiple of 4, a byte each."""
        if self.share != 8:
            return reduce(operator.or_, (self.at(k + i) << 8 * i for i in range(4)))
        order = [i // 2 * 4 + k % 8 // 2 + i % 2 for i in range(2 * RUN)]
        apart = self.words.load(k // 8 * RUN, RUN).view(I8).shuffle(order).to(I16, unsigned=True)
        return ((apart | apart << 4) & 0x0F0F).view(I32)


class Layout(Hashable, Protocol):
    """What a kind of datapath wants in its panels."""

    @property
    def planes(self) -> dict[str, tuple[Type, int]]:
        """The element type of each plane, and its bytes for one k."""

    def pack(self, code: Code, panel: Panel, patch: Patch) -> None: ...


@dataclass(frozen=True)
class Indexed:
    """A layout for a sparse A. It adds where, in B's planes, each stored element's partner lies."""

    dense: Layout
    group: int

    @property
    def planes(self) -> dict[str, tuple[Type, int]]:
        return self.dense.planes | {"partners": (I32, 4 * WIDTH)}

    def pack(self, code: Code, panel: Panel, patch: Patch) -> None:
        self.dense.pack(code, panel, patch)
        with code.loop(0, RUN) as k:
            first = ((patch.k + k) // (self.group // 2) * self.group).to(I32)
            partner = first + patch.positions.load(k * RUN, RUN)
            panel.plane("partners")[(patch.k + k) * WIDTH + patch.row] = partner * WIDTH


def bytes_per_k(layout: Layout) -> int:
    return sum(size for _, size in layout.planes.values())


def pack(
    code: Code, layout: Layout, bits: int, k_major: bool, sparse: bool, scale: FloatFormat | None, block: int
) -> None:
    """The packing kernel. `k_major` says that the source is contiguous along k, and not along its rows."""
    out = code.memory("out")  # the first argument, so that a kernel which calls this one can set it
    rows, k, depth, first, panels = map(code.integer, ("rows", "k", "depth", "first", "panels"))
    pitch, element = code.integer("pitch"), I64 if bits == 64 else I32
    share = 32 // bits if k_major and bits in (4, 8, 16) else 1  # Codes that share a word are transposed together.
    tile, positions = code.array(element, RUN * RUN), code.array(I32, RUN * RUN)
    with code.tasks() as task:
        matrix = code.memory("index", I64)[task // panels]
        source = code.memory("source") + matrix * code.integer("matrix_pitch")
        panel = Panel(out + task * depth * bytes_per_k(layout), depth, layout.planes)
        with code.loop(0, depth, RUN * share) as left, code.loop(0, WIDTH, RUN) as half:
            row = first + task % panels * WIDTH + half
            line, lines, along, length = (row, rows, left, k) if k_major else (left, k, row, rows)
            with code.loop(0, RUN) as i:
                # Padding points at the last real line: even a load of no lanes is slow at an unmapped address.
                codes = source + (line + i).min(lines - 1) * pitch
                count = (length - along).where(line + i >= lines, 0)
                code.prefetch(codes + (along * bits // 8 + (_AHEAD if k_major else pitch * RUN)))
                if share == 1:
                    tile[i * RUN] = load_codes(code, codes, along, count, bits)
                else:
                    tile[i * RUN] = code.load_some(codes + along * bits // 8, count * bits + 7 >> 3, 4 * RUN).view(I32)
            if k_major:
                _transpose(tile)
            with code.loop(left, (left + RUN * share).min(depth), RUN) as start:
                if sparse:
                    with code.loop(0, RUN) as i:
                        line_of_positions = code.memory("positions") + (matrix * rows + row + i) * k
                        count = (k - start).where(row + i >= rows, 0)
                        positions[i * RUN] = load_codes(code, line_of_positions, start, count, 8)
                    _transpose(positions)
                split = numbers.split(_scales(code, matrix, row, start, block), scale) if scale else None
                words = tile + (start - left) * (RUN // share)
                layout.pack(code, panel, Patch(words, share, start, half, split, positions))


def _scales(code: Code, matrix: Value, row: Value, start: Value, block: int) -> Value:
    """Each row's scale code. Padding repeats the last, which changes nothing: its elements are zero."""
    rows, blocks = code.integer("rows"), code.integer("blocks")
    scales = code.memory("scales") + (matrix * rows * blocks + (start // block).min(blocks - 1))
    found = code.constant(0, I8, RUN)
    for lane in range(RUN):
        found = found.inserted(lane, scales[(row + lane).min(rows - 1) * blocks])
    return found.to(I32, unsigned=True)


def _transpose(tile: Memory) -> None:
    lines, half = [tile.load(i * RUN, RUN) for i in range(RUN)], RUN // 2
    zips = [[at + lane // 2 + lane % 2 * RUN for lane in range(RUN)] for at in (0, half)]
    for _ in range(RUN.bit_length() - 1):
        lines = [lines[i].shuffle(order, lines[i + half]) for i in range(half) for order in zips]
    for i, line in enumerate(lines):
        tile[i * RUN] = line
