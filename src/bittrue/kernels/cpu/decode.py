"""A few float32 rows times packed weights, which are read once and become floats only in registers.

This is not bit-true to any GPU. Like any float32 matmul, it adds in an order of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.formats.elements import FloatFormat, Format
from bittrue.kernels.cpu import numbers
from bittrue.kernels.cpu.decoder import Decoder, Record
from bittrue.kernels.cpu.elementwise import record_of
from bittrue.kernels.cpu.storage import RUN, load_codes
from bittrue.kernels.llvm import target
from bittrue.kernels.llvm.code import Code, Memory
from bittrue.kernels.llvm.jit import Argument, Launch, kernel
from bittrue.kernels.llvm.values import F32, I8, I16, I32, Value, joined

_TASK = 1 << 19  # weights
_HEIGHT = 4  # rows of x that share each decoded weight
_AHEAD = 2048  # bytes, at least, from what is read to what is fetched


@dataclass(frozen=True)
class Weights:
    """value = element * (scale * factor)"""

    codes: NDArray[Any]  # [rows, k], each row contiguous; 4-bit codes come two to a byte
    fmt: Format
    scales: NDArray[Any] | None = None  # [lines, blocks]
    scale_format: Format | None = None  # None: float32
    block: int | None = None  # None: a whole row
    height: int = 1  # rows that share a line of scales
    factor: float = 1


def can_read(fmt: Format, block: int | None) -> bool:
    """Codes must fill a word, a word must lie in one block, and blocks and registers must nest."""
    if fmt.bits not in (4, 8, 16):
        return False
    share = 32 // fmt.bits
    return block is None or block % (16 * share) == 0 or block % share == 16 * share % block == 0


def multiply(x: NDArray[Any], w: Weights) -> NDArray[np.float32]:
    """x [m, k], as float32, times the transpose of w."""
    out = np.empty((len(x), len(w.codes)), np.float32)
    for launch in launches(np.ascontiguousarray(x, np.float32), w, out):
        launch.run()
    return out


def launches(x: NDArray[np.float32], w: Weights, out: NDArray[np.float32]) -> Iterator[Launch]:
    (m, k), n, lanes, share = x.shape, len(w.codes), target.current().lanes, 32 // w.fmt.bits
    height = 1 if m == 1 else _HEIGHT
    dealt = np.zeros((m + -m % height, k + -k % (lanes * share)), np.float32)
    yield kernel(_deal, share).launch(1, x=x, out=dealt, m=m, k=k, depth=dealt.shape[1])
    band = (_TASK // dealt.size // 16 + 1) * 16
    record, arguments = _described(w)
    run = kernel(_write, record, height, w.scales is not None, w.scale_format, w.block)
    yield run.launch(-(-n // band), **arguments, x=dealt, out=out, band=band, m=m, n=n, k=k)


def expansion(w: Weights, first: int, out: NDArray[np.uint16], fmt: FloatFormat, rounding: str) -> Launch:
    """`out` gets the rows from `first`, rounded to a format of 16 bits. A row is a whole number of runs."""
    (record, arguments), (n, k) = _described(w), out.shape
    band = _TASK // 8 // k + 1
    run = kernel(_expand, record, w.scale_format, w.block, fmt, rounding)
    return run.launch(-(-n // band), **arguments, out=out, first=first, band=band, n=n, k=k)


def _described(w: Weights) -> tuple[Record, dict[str, Argument]]:
    record, more = record_of(w.fmt)
    scales = None if w.scales is None else np.ascontiguousarray(w.scales, np.uint8 if w.scale_format else np.float32)
    codes: dict[str, Argument] = {"codes": w.codes, "pitch": w.codes.strides[0], "factor": float(w.factor)}
    return record, more | codes | {
        "scales": scales,
        "blocks": 0 if scales is None else scales.shape[1],
        "sharing": w.height,
    }


def _expand(code: Code, fmt: Record, scale: Format | None, block: int | None, wide: FloatFormat, rounding: str) -> None:
    n, k, band = map(code.integer, ("n", "k", "band"))
    decoder = Decoder(code, fmt)
    with code.tasks() as task, code.loop(task * band, (task * band + band).min(n)) as i:
        row, size = i + code.integer("first"), block or k
        codes, line = (
            code.memory("codes") + row * code.integer("pitch"),
            row // code.integer("sharing") * code.integer("blocks"),
        )
        with code.loop(0, k, size) as start:
            stored = code.memory("scales", I8 if scale else F32)[line + start // size]
            factor = (numbers.decode(stored.to(I32, unsigned=True), scale) if scale else stored) * code.real("factor")
            with code.loop(start, (start + size).min(k), RUN) as at:
                x = decoder.values(load_codes(code, codes, at, code.constant(RUN), fmt.bits)) * factor
                code.memory("out", I16)[i * k + at] = numbers.encode(x, wide, rounding, "ieee", None).to(I16)


def _deal(code: Code, share: int) -> None:
    """x, in the order that shifting a register of codes gives."""
    m, k, lanes = code.integer("m"), code.integer("k"), code.target.lanes
    with code.tasks(), code.loop(0, m) as row, code.loop(0, k, lanes * share) as start:
        x = code.memory("x", F32) + (row * k + start)
        chunk = joined([code.load_some(x + i * lanes, k - start - i * lanes, lanes) for i in range(share)])
        order = [lane * share + turn for turn in range(share) for lane in range(lanes)]
        code.memory("out", F32)[row * code.integer("depth") + start] = chunk.shuffle(order)


def _write(code: Code, fmt: Record, height: int, scaled: bool, scale: Format | None, block: int | None) -> None:
    m, n, k, band, pitch = map(code.integer, ("m", "n", "k", "band", "pitch"))
    lanes, share = code.target.lanes, 32 // fmt.bits
    count, chunk = 4 if height == 1 else code.target.registers // 8, lanes * share
    depth, decoder = (k + (chunk - 1)) // chunk * chunk, Decoder(code, fmt)
    with (
        code.tasks() as task,
        code.loop(task * band, (task * band + band).min(n), count) as first,
        code.loop(0, m, height) as top,
    ):
        rows = [(first + i).min(n - 1) for i in range(count)]
        codes = [code.memory("codes") + row * pitch for row in rows]
        lines = [row // code.integer("sharing") * code.integer("blocks") for row in rows] if scaled else []
        sums = [[code.variable(code.constant(0, F32, lanes)) for _ in rows] for _ in range(height)]

        def add(start: Value, whole: bool) -> None:
            words = []
            for row in codes:
                place, left = row + start * fmt.bits // 8, (k - start) * fmt.bits + 7 >> 3
                code.prefetch(place + (pitch * count).max(_AHEAD), far=True)
                words.append((place.load(0, 4 * lanes) if whole else code.load_some(place, left, 4 * lanes)).view(I32))
            scales = _scales(code, lines, start, chunk, scale, block, whole) if scaled else []
            x = [code.memory("x", F32) + ((top + i) * depth + start) for i in range(height)]
            for j, word in enumerate(words):
                weights = decoder.all_values(word)
                if scaled and height == 1:  # One row scales its sum, and not each weight.
                    part = _dot(weights, x[0], code.constant(-0.0, F32, lanes))
                    sums[0][j].value = part.call("fmuladd", scales[j], sums[0][j].value)
                    continue
                weights = [weight * scales[j] for weight in weights] if scaled else weights
                for line, totals in zip(x, sums, strict=True):
                    totals[j].value = _dot(weights, line, totals[j].value)

        with code.loop(0, k - (chunk - 1), chunk) as start:
            add(start, whole=True)
        with code.when((k % chunk).ne(0)):
            add(depth - chunk, whole=False)
        for i, totals in enumerate(sums):
            total = joined([each.value for each in totals])
            while total.lanes > count:
                total = total.shuffle(range(0, total.lanes, 2)) + total.shuffle(range(1, total.lanes, 2))
            code.store_some(
                code.memory("out", F32) + ((top + i) * n + first), (n - first).where(top + i >= m, 0), total
            )


def _dot(weights: list[Value], x: Memory, total: Value) -> Value:
    for turn, weight in enumerate(weights):
        total = weight.call("fmuladd", x.load(turn * total.lanes, total.lanes), total)
    return total


def _scales(
    code: Code, lines: list[Value], start: Value, chunk: int, fmt: Format | None, block: int | None, whole: bool
) -> list[Value]:
    """For each row, the scale of each word in the register from `start`."""
    lanes, each = code.target.lanes, max(1, chunk // (block or chunk))
    first = start // block if block else code.constant(0)

    def load(place: Memory) -> Value:
        return place.load(0, each) if whole else code.load_some(place, code.integer("blocks") - first, each)

    for line in lines if each > 1 else ():
        code.prefetch(code.memory("scales", I8 if fmt else F32) + (line + first + len(lines) * code.integer("blocks")))
    stored = joined([load(code.memory("scales", I8 if fmt else F32) + (line + first)) for line in lines])
    values = numbers.decode(stored.to(I32, unsigned=True), fmt) if fmt else stored
    values *= code.real("factor")
    return [values.shuffle([i * each + lane * each // lanes for lane in range(lanes)]) for i in range(len(lines))]
