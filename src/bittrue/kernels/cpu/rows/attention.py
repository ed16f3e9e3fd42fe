"""Attention for one query a head, in FlashAttention's tiles and order: a kernel on each side of the exponential.

Keys and values are rounded as they are loaded, so no narrow copy of the cache is made.
"""

import math
from dataclasses import dataclass

from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat
from bittrue.formats.schemes import Scheme
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.kernels.cpu import numbers, scales
from bittrue.kernels.cpu.rows import fused, product
from bittrue.kernels.cpu.rows.strips import WORDS, ScaleCodes, turned, width_of
from bittrue.kernels.cpu.steps.fused import lowest_exponent
from bittrue.kernels.cpu.storage import RUN
from bittrue.kernels.llvm.code import Code, Memory
from bittrue.kernels.llvm.values import F32, I8, I16, I32, Value, integer

LONGEST = 1024  # head


@dataclass(frozen=True)
class Form:
    """What the kernels are specialised on."""

    dp: Datapath
    ideal: bool  # The datapath gives only the formats, and sums are float32.
    source: FloatFormat  # of q, k and v
    dtype: FloatFormat  # that they are first rounded to, and the result is
    cache: Scheme | None  # that keys and values pass through before that, under a static scale
    mask: FloatFormat | bool  # True: booleans
    tile: int


def covers(dp: Datapath) -> bool:
    """Keys are padded to a whole chunk, so a step of zeros must leave a sum as it is."""
    lossless = dp.align_bits >= (dp.result_bits or el.FP32.mantissa_bits)
    floats = dp.kind == "fused" and dp.inputs[0] == dp.inputs[1] and dp.inputs[0].bits == 16 and product.knows(dp)
    return floats and lossless and (dp.floor is None or dp.floor <= lowest_exponent(dp))


class _Ideal:
    def __init__(self, code: Code, row: fused.Row, c: Value) -> None:
        self.code, self.row, self.sum = code, row, code.variable(c)

    def add(self, words: list[Value], k: Value, scales: ScaleCodes | None = None) -> None:
        for i, word in enumerate(words):
            for x, y in fused.factors(word, self.row, k + 2 * i):
                self.sum.value = sum(fused.by_row(x * y, word.lanes), self.sum.value)

    def doubtful(self) -> Value:
        return (~(abs(self.sum.value) < math.inf)).any()


class _Head:
    def __init__(self, code: Code, form: Form, task: Value) -> None:
        self.code, self.form, self.lanes = code, form, width_of(code.target)
        self.batch, self.head = task // code.integer("heads"), task % code.integer("heads")
        self.keys, self.tiles = code.integer("keys"), (code.integer("keys") + (form.tile - 1)) // form.tile
        self.weights = code.memory("weights", F32) + task * (self.keys + self.tiles)  # then each tile's decay
        self.row = fused.Row(code.array(I8, LONGEST * fused.Row.BYTES), code.constant(LONGEST), form.dp)

    def memory(self, name: str, bits: int, shared: bool = False) -> Memory:
        code, head = self.code, self.head // self.code.integer("group") if shared else self.head
        offset = self.batch * code.integer(f"{name}_batch") + head * code.integer(f"{name}_head")
        return code.memory(name, integer(bits)) + offset

    def chain(self, c: Value) -> "fused.Chain | _Ideal":
        return (_Ideal if self.form.ideal else fused.Chain)(self.code, self.row, c)

    def scale(self) -> scales.Scale | None:
        amax = self.code.real("amax")
        return scales.choose(amax, amax, self.form.cache) if self.form.cache else None

    def codes(self, stored: Value, scale: scales.Scale | None = None) -> Value:
        form, codes = self.form, stored.to(I32, unsigned=True)
        if scale and form.cache:
            x = numbers.decode(codes, form.source)
            narrow = scale.values(scale.codes(x, form.cache, "nearest_even"), form.cache)
            codes = converted(narrow.where(~(abs(x) < math.inf), math.nan).bits, el.FP32, form.source)
        return converted(converted(codes, form.source, form.dtype), form.dtype, form.dp.inputs[0])


def converted(codes: Value, fmt: el.Format, new: el.Format) -> Value:
    assert isinstance(new, FloatFormat)
    if fmt == new:
        return codes
    x = numbers.decode(codes, fmt)
    return x.bits if new == el.FP32 else numbers.encode(x, new, "nearest_even", "ieee", None)


def scores(code: Code, form: Form) -> None:
    """`weights` gets what is to be raised: each score, and the running maximum before each tile, less that after it."""
    depth = code.integer("depth")
    with code.tasks() as task:
        head = _Head(code, form, task)
        lanes, keys, weights, scale = head.lanes, head.keys, head.weights, head.scale()
        q, k = head.memory("q", form.source.bits), head.memory("k", form.source.bits, shared=True)
        with code.loop(0, depth, RUN) as at:
            code.give_up(head.row.write(at, head.codes(q.load(at, RUN))))
        top = code.variable(code.constant(-el.FP32.max, F32))
        with code.loop(0, head.tiles) as turn:
            tile = head.tiles - 1 - turn
            start, stop = tile * form.tile, (tile * form.tile + form.tile).min(keys)
            highest = code.variable(top.value.spread(lanes))
            with code.loop(start, stop, lanes) as first:
                rows = [k + (first + j).min(keys - 1) * code.integer("k_row") for j in range(lanes)]
                chain = head.chain(code.constant(0, F32, lanes))
                with code.loop(0, depth, RUN) as at:
                    chain.add(turned([head.codes(row.load(at, RUN), scale).to(I16) for row in rows]), at)
                score = _masked(head, chain.sum.value * code.real("scale"), first)
                code.give_up(chain.doubtful() | (~(score < math.inf)).any())
                code.store_some(weights + first, stop - first, score)
                highest.value = highest.value.max(score)
            most = highest.value.reduce("fmax")
            with code.loop(start, stop, lanes) as first:
                score = code.load_some(weights + first, stop - first, lanes)
                code.store_some(weights + first, stop - first, score - most)
            weights[keys + tile], top.value = top.value - most, most


def _masked(head: _Head, score: Value, first: Value) -> Value:
    """What lies beyond the last key is hidden too."""
    code, mask, left = head.code, head.form.mask, head.keys - first
    if mask:
        given = code.load_some(head.memory("mask", 8 if mask is True else mask.bits) + first, left, head.lanes)
        if mask is True:
            score = score.where(given.eq(0), -math.inf)
        else:
            score += numbers.decode(given.to(I32, unsigned=True), mask)
    return score.where(code.vector(list(range(head.lanes)), I32) >= left.min(head.lanes).to(I32), -math.inf)


def values(code: Code, form: Form) -> None:
    """From `weights` once they are raised, and each tile's sum of them in `whole_sums` or `last_sum`."""
    depth, out = code.integer("depth"), code.array(F32, LONGEST)
    with code.tasks() as task:
        head = _Head(code, form, task)
        lanes, keys, weights, scale = head.lanes, head.keys, head.weights, head.scale()
        v, total = head.memory("v", form.source.bits, shared=True), code.variable(code.constant(0, F32))
        with code.loop(0, depth, lanes) as column:
            out[column] = code.constant(0, F32, lanes)
        with code.loop(0, head.tiles) as turn:
            tile, whole = head.tiles - 1 - turn, keys // form.tile
            start, decay = tile * form.tile, weights[keys + tile]
            count = (keys - start).min(form.tile)
            place = (code.memory("whole_sums", F32) + (task * whole + tile)).address
            place = place.where(tile.eq(whole), (code.memory("last_sum", F32) + task).address)
            total.value = total.value * decay + Memory(place.as_pointer(), F32)[0]
            with code.loop(0, count, RUN) as at:
                p = code.load_some(weights + (start + at), count - at, RUN)
                head.row.write(at, converted(p.bits, el.FP32, form.dp.inputs[0]))
            with code.loop(0, depth, lanes) as column:
                chain = head.chain(out.load(column, lanes) * decay)
                with code.loop(0, count, RUN) as at:
                    rows = (v + (start + at + j).min(keys - 1) * code.integer("v_row") for j in range(2 * WORDS))
                    codes = [head.codes(row.load(column, lanes), scale) for row in rows]
                    chain.add([low | high << 16 for low, high in zip(codes[::2], codes[1::2], strict=True)], at)
                code.give_up(chain.doubtful())
                out[column] = chain.sum.value
        share = (total.value.like(1) / total.value).where(total.value.eq(0), 0)
        with code.loop(0, depth, lanes) as column:
            result = converted((out.load(column, lanes) * share).bits, el.FP32, form.dtype)
            code.memory("out", integer(form.dtype.bits))[task * depth + column] = result.to(integer(form.dtype.bits))
