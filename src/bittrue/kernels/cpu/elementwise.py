"""Kernels over the rows of a matrix: encode, decode, repack, and the largest magnitude of each block."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.formats.elements import Format
from bittrue.formats.tables import Codebook, LogFormat
from bittrue.kernels.cpu import numbers, tables
from bittrue.kernels.cpu.decoder import Decoder, Record
from bittrue.kernels.cpu.storage import RUN, load_codes, store_codes
from bittrue.kernels.cpu.storage import storage_bits as storage_bits
from bittrue.kernels.cpu.tables import Table
from bittrue.kernels.device import with_twin
from bittrue.kernels.llvm.code import Code, Memory
from bittrue.kernels.llvm.jit import Argument, kernel
from bittrue.kernels.llvm.values import F32, F64, I16, I32, I64, Value, integer

_TASK = 1 << 15  # elements


@dataclass(frozen=True)
class Factors:
    """A float32 for each block, applied to the values on their way in or out."""

    values: NDArray[np.float32]  # [rows, blocks]
    block: int | None  # None: the whole row
    divide: bool = False


@with_twin
def encode(
    x: NDArray[Any],
    fmt: Format,
    rounding: str,
    overflow: str,
    *,
    seed: int = 0,
    packed: bool = False,
    factors: Factors | None = None,
) -> NDArray[Any]:
    """The codes of a contiguous float32 or float64 matrix. A block whose factor is NaN gets the code of zero."""
    bits = storage_bits(fmt, packed)
    out = _codes(len(x), x.shape[1], bits)
    record, more = record_of(fmt)
    if isinstance(fmt, LogFormat | Codebook):
        more["thresholds"] = tables.thresholds(fmt, rounding, x.dtype)
    _run(_encode, (x.itemsize, record, bits, rounding, overflow), x, out, x.shape[1], factors, seed=seed, **more)
    return out


@with_twin
def decode(
    codes: NDArray[Any], fmt: Format, k: int, packed: bool = False, factors: Factors | None = None
) -> NDArray[Any]:
    out = np.empty((len(codes), k), np.float32 if fmt.fits_float32 else np.float64)
    record, more = record_of(fmt)
    _run(_decode, (record, storage_bits(fmt, packed), False), codes, out, k, factors, **more)
    return out


def decode_to_bf16(packed: NDArray[Any], fmt: Format, k: int, factors: Factors | None) -> NDArray[Any]:
    """BF16 codes, for values that need no rounding."""
    out, (record, more) = _codes(len(packed), k, 16), record_of(fmt)
    _run(_decode, (record, storage_bits(fmt, True), True), packed, out, k, factors, **more)
    return out


@with_twin
def repack(codes: NDArray[Any], k: int, bits: int, new_bits: int) -> NDArray[Any]:
    out = _codes(len(codes), k, new_bits)
    _run(_repack, (bits, new_bits), codes, out, k, None)
    return out


@with_twin
def block_amax(x: NDArray[Any], block: int | None) -> NDArray[Any]:
    """[rows, blocks] of a contiguous matrix; NaN where a block holds one. None makes each row a block."""
    rows, k = x.shape
    out = np.zeros((rows, -(-k // block) if block else 1), x.dtype)
    if x.size:
        spans = _spans(rows, k, block or k)
        kernel(_amax, x.itemsize, block)(spans.pop("tasks"), source=x, out=out, blocks=out.shape[1], **spans)
    return out


def record_of(fmt: Format) -> tuple[Record, dict[str, Argument]]:
    """What a kernel is specialised on, and the arguments that say the rest."""
    return (Table.of(fmt), {"levels": tables.levels(fmt)}) if isinstance(fmt, LogFormat | Codebook) else (fmt, {})


def _codes(rows: int, k: int, bits: int) -> NDArray[Any]:
    return np.empty((rows, k), f"u{bits // 8}") if bits >= 8 else np.empty((rows, -(-k * bits // 8)), np.uint8)


def _spans(rows: int, k: int, multiple: int) -> dict[str, int]:
    """Tasks of several short rows, or of a piece of a long one."""
    span, band = -(-_TASK // multiple) * multiple, max(1, _TASK // k)
    pieces = -(-k // span)
    return {"tasks": -(-rows // band) * pieces, "rows": rows, "k": k, "band": band, "span": span, "pieces": pieces}


def _run(
    writer: Any,
    records: tuple[Any, ...],
    source: NDArray[Any],
    out: NDArray[Any],
    k: int,
    factors: Factors | None,
    **more: Argument,
) -> None:
    if not out.size:
        return
    source, spans = np.ascontiguousarray(source), _spans(len(out), k, RUN)
    if factors:
        values = np.ascontiguousarray(factors.values, np.float32)
        more |= {"factors": values, "blocks": values.shape[1]}
    pitches = {"source_pitch": source.shape[1] * source.itemsize, "out_pitch": out.shape[1] * out.itemsize}
    scaling = (factors.block, factors.divide) if factors else None
    kernel(writer, *records, scaling)(spans.pop("tasks"), source=source, out=out, **spans, **pitches, **more)


@dataclass
class _Run:
    """Up to RUN neighbours in a row."""

    row: Value
    start: Value
    count: Value  # elements left in the row


@contextmanager
def _runs(code: Code, step: Value | int = RUN) -> Iterator[_Run]:
    rows, k, band, span, pieces = map(code.integer, ("rows", "k", "band", "span", "pieces"))
    with code.tasks() as task:
        top, left = task // pieces * band, task % pieces * span
        with code.loop(top, (top + band).min(rows)) as row:
            with code.loop(left, (left + span).min(k), step) as start:
                yield _Run(row, start, k - start)


def _row(code: Code, name: str, run: _Run) -> Memory:
    return code.memory(name) + run.row * code.integer(f"{name}_pitch")


_Scaling = tuple[int | None, bool] | None  # the block and `divide` of the Factors


def _factor(code: Code, run: _Run, block: int | None) -> Value:
    factors = code.memory("factors", F32) + run.row * code.integer("blocks")
    if block is None or block % RUN == 0:
        return factors[run.start // block if block else 0]
    lanes = code.array(F32, RUN)
    with code.loop(0, RUN) as lane:
        lanes[lane] = factors[(run.start + lane.min(run.count - 1)) // block]
    return lanes.load(0, RUN)


def _encode(code: Code, itemsize: int, fmt: Record, bits: int, rounding: str, overflow: str, scaling: _Scaling) -> None:
    element = F32 if itemsize == 4 else F64
    with _runs(code) as run:
        x = code.load_some(_row(code, "source", run).view(element) + run.start, run.count, RUN)
        if scaling:
            factor = _factor(code, run, scaling[0]).to(element)
            x = x / factor if scaling[1] else x * factor
            x = x.where(x.ne(x), 0)
        noise = None
        if rounding == "stochastic":
            index = run.row * code.integer("k") + run.start + code.vector(list(range(RUN)), I64)
            noise = numbers.noise_at(index, code.integer("seed"))
        if isinstance(fmt, Table):  # Zero need not be code 0, and the end of a packed row must be clear.
            codes = tables.encode(code, x, fmt, noise).where(code.vector(list(range(RUN)), I64) >= run.count, 0)
        else:
            codes = numbers.encode(x, fmt, rounding, overflow, noise)
        store_codes(code, _row(code, "out", run), run.start, run.count, bits, codes)


def _decode(code: Code, fmt: Record, bits: int, halved: bool, scaling: _Scaling) -> None:
    decoder = Decoder(code, fmt)
    with _runs(code) as run:
        x = decoder.values(load_codes(code, _row(code, "source", run), run.start, run.count, bits))
        if scaling:
            x *= _factor(code, run, scaling[0])
        if halved:
            x = x.view(I32).lshr(16).to(I16)
        code.store_some(_row(code, "out", run).view(x.element) + run.start, run.count, x)


def _repack(code: Code, bits: int, new_bits: int, scaling: None) -> None:
    with _runs(code) as run:
        codes = load_codes(code, _row(code, "source", run), run.start, run.count, bits)
        store_codes(code, _row(code, "out", run), run.start, run.count, new_bits, codes)


def _amax(code: Code, itemsize: int, block: int | None) -> None:
    whole = integer(8 * itemsize)  # Magnitudes order as their bits do, and NaN lies above them all.
    size = block or code.integer("k")
    with _runs(code, size) as run:
        source = code.memory("source", whole) + (run.row * code.integer("k") + run.start)
        count, top = run.count.min(size), code.variable(code.constant(0, whole, RUN))

        def take(words: Value) -> None:
            top.value = top.value.max(words & (1 << 8 * itemsize - 1) - 1)

        unrolled = block if block and block % RUN == 0 and block <= 128 else 0
        with code.either(count.eq(unrolled)) as (full, other):
            with full:
                for at in range(0, unrolled, RUN):
                    take(source.load(at, RUN))
            with other, code.loop(0, count, RUN) as i:
                take(code.load_some(source + i, count - i, RUN))
        code.memory("out", whole)[run.row * code.integer("blocks") + run.start // size] = top.value.reduce("smax")
