"""What comes before and after a layer's product: its activations are narrowed, and its sums scaled and rounded.

Each kernel sets `status` if it meets a value that is not finite, whose rules it does not know.
"""

import math
from collections.abc import Callable

from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat, IntFormat
from bittrue.formats.schemes import Encoding, Scheme, element_of
from bittrue.kernels.cpu import numbers, scales
from bittrue.kernels.cpu.storage import RUN, load_floats, storage_bits, store_codes
from bittrue.kernels.llvm.code import Code
from bittrue.kernels.llvm.values import BOOL, F32, I8, I32, Value


def can_narrow(encoding: Encoding) -> bool:
    if isinstance(encoding, Scheme):
        return scales.covers(encoding) and (isinstance(encoding.block, str) or encoding.block % RUN == 0)
    return isinstance(encoding, FloatFormat | IntFormat) and encoding.fits_float32 and encoding != el.TF32


def narrow(code: Code, source: FloatFormat, encoding: Encoding, rounding: str, static: bool, to: str) -> None:
    """From `x` [m, k] to `out`, which holds "values" as float32, or else codes.

    Beside codes go the `tensor`'s scale, and `scales` as `to` says: "stored" as codes, or "factors", `repeat` for each.
    """
    m, k, fmt = code.integer("m"), code.integer("k"), element_of(encoding)
    x, bits = code.memory("x"), storage_bits(fmt, isinstance(encoding, Scheme))
    assert isinstance(fmt, FloatFormat | IntFormat)

    def amax(start: Value, stop: Value) -> Value:
        most = code.variable(code.constant(0, I32, RUN))
        with code.loop(start, stop, RUN) as at:
            most.value = most.value.max(abs(load_floats(code, x, at, stop - at, source)).bits)
        return most.value.reduce("smax").view(F32)

    def write(row: Value, start: Value, stop: Value, encode: Callable[[Value], tuple[Value, Value]]) -> None:
        with code.loop(start, stop, RUN) as at:
            codes, values = encode(load_floats(code, x, row * k + at, stop - at, source))
            if to == "values":
                code.store_some(code.memory("out", F32) + (row * k + at), stop - at, values)
            else:
                store_codes(code, code.memory("out") + row * (k * bits + 7 >> 3), at, stop - at, bits, codes)

    def plain(values: Value) -> tuple[Value, Value]:
        codes = numbers.encode(values, fmt, rounding, "ieee" if fmt.bits >= 16 else "saturate", None)
        return codes, numbers.decode(codes, fmt)

    with code.tasks():
        top = amax(code.constant(0), m * k)
        code.give_up(~(top < math.inf))
        if not isinstance(encoding, Scheme):
            with code.loop(0, m) as row:
                write(row, code.constant(0), k, plain)
            return
        top, size = code.real("amax") if static else top, k if isinstance(encoding.block, str) else encoding.block
        with code.loop(0, m) as row, code.loop(0, k, size) as start:
            stop = (start + size).min(k)
            level = top if encoding.block == "tensor" else amax(row * k + start, row * k + stop)
            scale = scales.choose(level, top, encoding)

            def scaled(values: Value) -> tuple[Value, Value]:
                codes = scale.codes(values, encoding, rounding)
                return codes, scale.values(codes, encoding)

            write(row, start, stop, scaled)
            if to != "values":
                _keep(code, scale, encoding, to, row, start // size)


def _keep(code: Code, scale: scales.Scale, scheme: Scheme, to: str, row: Value, block: Value) -> None:
    if (whole := scale.value if scheme.block == "tensor" else scale.outer) is not None:
        code.memory("tensor", F32)[0] = whole
    if scheme.block == "tensor":
        return
    length = code.integer("length")  # of a row of scales
    if to == "stored":
        code.memory("scales")[row * length + block] = scale.code.to(I8)
        return
    repeat = code.integer("repeat")
    with code.loop(block * repeat, (block * repeat + repeat).min(length)) as i:
        code.memory("scales", F32)[row * length + i] = scale.value


def finish(
    code: Code, integers: bool, by_row: bool, by_column: bool, whole: bool, bias: FloatFormat | None, out: FloatFormat
) -> None:
    """The twin of `gemm.epilogue`, then the bias. `tensors` holds both operands' per-tensor scales, or 1."""
    m, n = code.integer("m"), code.integer("n")
    with code.tasks():
        alpha = code.memory("tensors", F32)[0] * code.memory("tensors", F32)[1]
        bad = code.variable(code.constant(0, BOOL, RUN))
        with code.loop(0, m) as row, code.loop(0, n, RUN) as at:
            y = code.load_some(code.memory("sums", I32 if integers else F32) + (row * n + at), n - at, RUN).to(F32)
            if by_row:
                y *= code.memory("row_scales", F32)[row]
            if by_column:
                y *= code.load_some(code.memory("column_scales", F32) + at, n - at, RUN)
            if whole:
                y *= alpha
            if bias:
                y += load_floats(code, code.memory("bias"), at, n - at, bias)
            bad.value |= y.ne(y)
            codes = y.bits if out == el.FP32 else numbers.encode(y, out, "nearest_even", "ieee", None)
            store_codes(code, code.memory("out"), row * n + at, n - at, out.bits, codes)
        code.give_up(bad.value.any() | ~(alpha > 0))
