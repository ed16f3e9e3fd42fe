"""The panels of the fused step, and the pass over them that finds each output's largest product."""

import math
from dataclasses import dataclass

from bittrue.formats.elements import FP32, FloatFormat
from bittrue.formats.sparsity import GROUPS
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.kernels.cpu import numbers
from bittrue.kernels.cpu.panels import WIDTH, Panel, Patch
from bittrue.kernels.cpu.storage import RUN
from bittrue.kernels.cpu.tile import DEAD, RANGES, WILD, Tile, note_range
from bittrue.kernels.llvm.code import Code, Memory
from bittrue.kernels.llvm.values import F32, F64, I8, I16, I32, Type, Value

_TOP = 60  # the greatest exponent of an operand on the quick path
_FAR = 255  # the gap of a zero; a sum of gaps stops here, far below every exponent of the quick path
_HELD = 100  # A block-scaled value has its exponent clamped to plus or minus this; the true one lies beside it.


@dataclass(frozen=True)
class FusedLayout:
    """Values as float32, each one's gap below 2^_TOP as a byte, and each patch's least and greatest exponent.

    A sparse A has its gaps where its elements stood before pruning, so that all its rows meet the same gaps of B.
    """

    fmt: FloatFormat
    emin: int  # of the format that the datapath holds the operand in
    scaled: bool
    group: int  # of a sparse A, or 0
    flushed: bool = False  # subnormals count as zero
    signs: int = 0  # If not 0, a word for each patch's row says which values have this sign, then which the other.

    @property
    def planes(self) -> dict[str, tuple[Type, int]]:
        exponents = {"exponents": (I16, 2 * WIDTH)} if self.scaled else {}
        signs = {"signs": (I32, 4 * WIDTH // RUN)} if self.signs else {}
        gaps = I8, WIDTH << bool(self.group)
        return {"values": (F32, 4 * WIDTH), "gaps": gaps, **exponents, **signs, "ranges": RANGES}

    def pack(self, code: Code, panel: Panel, patch: Patch) -> None:
        least, greatest = code.variable(code.constant(-DEAD, I32, RUN)), code.variable(code.constant(DEAD, I32, RUN))
        first = patch.k * WIDTH + patch.row
        values, gaps = panel.plane("values") + first, panel.plane("gaps") + first
        if self.group:
            gaps += patch.k * WIDTH
            for i in range(2 * RUN):
                gaps[i * WIDTH] = code.constant(_FAR, I8, RUN)
        signs = code.variable(code.constant(0, I32, RUN))
        with code.loop(0, RUN) as k:
            if patch.scale:
                significand, e = self._split(patch.at(k))
                significand, e = significand * patch.scale[0], e + patch.scale[1]
                held = e.max(-_HELD).min(_HELD)
                x = significand * numbers.power_of_two(held, F32)
                high = e.where(x.eq(0), DEAD).where(~(abs(x) < math.inf), WILD)
                (panel.plane("exponents") + first)[k * WIDTH] = e.to(I16)
            else:
                x = numbers.decode(patch.at(k), self.fmt)
                x = x.where(abs(x) < 2.0**self.emin, 0) if self.flushed else x
                high = e = self._exponent(x)
            values[k * WIDTH] = x
            if self.signs:
                own, other = (x > 0, x < 0)[:: self.signs]
                signs.value = signs.value + signs.value + own.to(I32) + (other.to(I32) << RUN)
            least.value, greatest.value = least.value.where(x.ne(0), least.value.min(e)), greatest.value.max(high)
            gap = (_TOP - e).where(x.eq(0), _FAR).to(I8)
            if self.group:
                stored, place = gaps + k // (self.group // 2) * (self.group * WIDTH), patch.positions.load(k * RUN, RUN)
                for i in range(self.group):
                    before = stored.load(i * WIDTH, RUN)
                    stored[i * WIDTH] = before.where(place.eq(i), before.call("umin", gap))
            else:
                gaps[k * WIDTH] = gap
        if self.signs:
            panel.plane("signs")[patch.k // RUN * WIDTH + patch.row] = signs.value
        wild = (greatest.value > _TOP) | (least.value < -_HELD) & self.scaled
        note_range(panel, patch, least.value, greatest.value.where(wild, WILD))

    def element(self, panel: Panel, at: Value, lanes: int) -> tuple[Value, Value]:
        """The true value, as float64, and the exponent."""
        x = panel.plane("values").load(at, lanes)
        if not self.scaled:
            return x.to(F64), self._exponent(x).where(x.eq(0), DEAD)
        e = panel.plane("exponents").load(at, lanes).to(I32)
        return x.to(F64) * numbers.power_of_two(e - e.max(-_HELD).min(_HELD), F64), e.where(x.eq(0), DEAD)

    def _split(self, codes: Value) -> tuple[Value, Value]:
        significand, e = numbers.split(codes, self.fmt)
        if self.emin == self.fmt.emin:
            return significand, e
        wide = (e + numbers.exponent(significand).min(0)).max(self.emin)
        return significand * numbers.power_of_two(e - wide, F32), wide

    def _exponent(self, x: Value) -> Value:
        e = numbers.exponent(x) if self.emin >= -126 else numbers.exponent(x.to(F64)).to(I32).min(128)
        return e.max(self.emin)


def layouts(dp: Datapath) -> list[FusedLayout]:
    formats = [fmt for fmt in dp.inputs if isinstance(fmt, FloatFormat)]
    groups = GROUPS[dp.sparsity] if dp.sparsity else 0, 0
    signs = (1, -1) if floors_terms(dp) else (0, 0)
    return [
        FusedLayout(fmt, (dp.widen or fmt).emin, bool(dp.scale), group, dp.kind == "pairwise", sign)
        for fmt, group, sign in zip(formats, groups, signs, strict=True)
    ]


def floors_terms(dp: Datapath) -> bool:
    """Whether a whole step's sum fits beside the leading bits of a float32, as `steps.floored` needs."""
    narrow = all(isinstance(fmt, FloatFormat) and fmt.mantissa_bits < 11 and fmt.emin > -_HELD for fmt in dp.inputs)
    plain = dp.kind == "fused" and dp.terms % RUN == 0 and dp.interleave == 1 and not dp.sparsity
    cuts = dp.rounding == "toward_zero" and dp.accumulate == FP32
    return narrow and plain and cuts and 4 * dp.terms + 3 << dp.align_bits <= 1 << 22


def position(dp: Datapath, term: Value, later: int = 0) -> Value:
    """How far term number `term + later` lies from its step's first. Interleaved steps take every so many pairs."""
    skip = dp.interleave - 1
    return term + (term & -2) * skip + (later + (later & -2) * skip)


class Tops:
    """For each output of a tile, the largest exponent of a product in one step: a byte each, four rows to a word."""

    def __init__(self, tile: Tile) -> None:
        self.tile, self.words = tile, tile.code.array(I32, WIDTH * WIDTH // 4)

    def find(self, k: Value, floor: int, every: int = 1) -> None:
        """Among `every` so many terms from `k`."""
        tile, code, dp = self.tile, self.tile.code, self.tile.dp
        lanes, words, span = code.target.lanes, tile.height(code.target.registers // 4), 2 if dp.sparsity else 1
        unroll, fourfold = math.gcd(dp.terms * span, 2), [lane // 4 for lane in range(4 * lanes)]
        spots = [(4 * i, j * lanes) for i in range(words) for j in range(2)]
        with tile.blocks(4 * words, 2 * lanes) as (row, column):
            least = [code.variable(code.constant(_FAR, I8, 4 * lanes)) for _ in spots]
            a, b = (side.plane("gaps") + (k * (span * WIDTH) + at) for side, at in ((tile.a, row), (tile.b, column)))
            with code.loop(0, dp.terms * span, math.lcm(unroll, every)) as term:
                for later in range(0, unroll, every):
                    at = position(dp, term, later) * WIDTH
                    of_b = {j: (b + at).load(j, lanes).shuffle(fourfold) for j in (0, lanes)}
                    for (i, j), gap in zip(spots, least, strict=True):
                        of_a = (a + at + i).view(I32)[0].spread(lanes).view(I8)
                        gap.value = gap.value.call("umin", of_a.call("uadd.sat", of_b[j]))
            for (i, j), gap in zip(spots, least, strict=True):
                biased = gap.value.like(2 * _TOP + 127).call("usub.sat", gap.value).call("umax", floor + 127)
                self._at(row, column)[i // 4 * WIDTH + j] = biased.view(I32)

    def powers(self, row: Value, column: Value, height: int, lanes: int) -> list[Value]:
        """The bits of 2^exponent as float32, for each of `height` rows."""
        word = self._at(row, column).load(0, lanes)
        if height < 4:
            word = word.lshr((row % 4 * 8).to(I32))
        return [(word << 23 - 8 * i if i < 3 else word.lshr(1)) & 0x7F800000 for i in range(height)]

    def _at(self, row: Value, column: Value) -> Memory:
        return self.words + (row // 4 * WIDTH + column)
