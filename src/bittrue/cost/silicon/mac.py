"""Energy and area of arithmetic at 45 nm and 0.9 V, scaled from Horowitz's table.

These give ratios, not today's joules.
Sources: M. Horowitz, ISSCC 2014, as others reproduce it; the areas are from a separate synthesis in W. Dally's talks
(unverified), as are the figures for instructions.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

from bittrue.base.errors import BittrueError
from bittrue.base.results import Record
from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat, Format, IntFormat
from bittrue.formats.schemes import Scheme, element_of
from bittrue.formats.tables import LogFormat
from bittrue.hardware.arithmetic.datapath import GROUP, Datapath
from bittrue.hardware.arithmetic.lookup import Inputs, get_pair

Curve = dict[int, tuple[float, float]]  # a width, and the pJ and square micrometres there

_INT_ADD: Curve = {8: (0.03, 36), 16: (0.05, 67), 32: (0.1, 137)}  # the 16-bit row is unverified
_INT_MULTIPLY: Curve = {8 * 8: (0.2, 282), 32 * 32: (3.1, 3495)}  # by the product of the widths
_FLOAT_ADD: Curve = {11: (0.4, 1360), 24: (0.9, 4184)}  # by the bits of the significand
_FLOAT_MULTIPLY: Curve = {11 * 11: (1.1, 1640), 24 * 24: (3.7, 7700)}
_TABLED = (el.INT8, el.INT32, el.FP16, el.FP32)
_LOG_SUM_BITS = 16  # assumed: the range, in octaves, that logarithmic products are summed over
INSTRUCTION_PJ = 30  # to fetch and decode an instruction and fetch its operands
_HMMA = Datapath((el.FP16, el.FP16), terms=4, align_bits=23)  # Volta's
_HMMA_PJ = 110 / 64  # for each multiply-add


@dataclass(frozen=True)
class Circuit:
    pj: float
    um2: float

    def __add__(self, other: "Circuit") -> "Circuit":
        return Circuit(self.pj + other.pj, self.um2 + other.um2)

    def __mul__(self, share: float) -> "Circuit":
        return Circuit(self.pj * share, self.um2 * share)


@dataclass(frozen=True, kw_only=True)
class MacEstimate(Record):
    """One multiply-add at 45 nm."""

    energy_pj: float
    area_um2: float
    parts_pj: dict[str, float]
    parts_um2: dict[str, float]
    bound: str  # the part that takes the most energy
    basis: str  # "table" where Horowitz lists every part, else "estimate"


@dataclass(frozen=True)
class Instruction:
    name: str
    operations: int
    arithmetic_pj: float
    overhead_of_arithmetic: float
    overhead_of_total: float


def along(curve: Curve, width: float) -> Circuit:
    """A power law through the two nearest rows."""
    widths = list(curve)
    at = min(max(bisect_left(widths, width), 1), len(widths) - 1)
    low, high = widths[at - 1], widths[at]
    way = math.log(width / low) / math.log(high / low)
    pj, um2 = (first * (second / first) ** way for first, second in zip(curve[low], curve[high], strict=True))
    return Circuit(pj, um2)


def _significand(fmt: Format) -> int:
    """The width of what is multiplied."""
    if isinstance(fmt, FloatFormat):
        return fmt.mantissa_bits + 1
    return fmt.bits if isinstance(fmt, IntFormat) else 11  # a table's entry is looked up, and multiplied as FP16


def _multiplier(a: Format, b: Format) -> Circuit:
    if isinstance(a, IntFormat) and isinstance(b, IntFormat):
        return along(_INT_MULTIPLY, a.bits * b.bits)
    if isinstance(a, LogFormat) and isinstance(b, LogFormat):  # logarithms add, and a shift turns the sum into a number
        return along(_INT_ADD, max(a.bits, b.bits)) + _shifter(_LOG_SUM_BITS)
    return along(_FLOAT_MULTIPLY, _significand(a) * _significand(b))


def _adder(fmt: Format) -> Circuit:
    return along(_INT_ADD, fmt.bits) if isinstance(fmt, IntFormat) else along(_FLOAT_ADD, _significand(fmt))


def _shifter(bits: float) -> Circuit:
    """Horowitz has none. Its energy is what Dally's HMMA leaves once its other parts are paid for."""
    others = _multiplier(*_HMMA.inputs) + _summing(_HMMA.align_bits, _HMMA.terms) + _adder(el.FP32) * (1 / _HMMA.terms)
    adder = _adder(el.FP32)
    return adder * ((_HMMA_PJ - others.pj) / adder.pj * bits / _HMMA.align_bits)


def _summing(bits: float, terms: int) -> Circuit:
    return along(_INT_ADD, bits + 2 + math.log2(terms))


def _datapath_parts(path: Datapath) -> dict[str, Circuit]:
    a, b = (path.widen or fmt for fmt in path.inputs)
    parts, step = {"multiply": _multiplier(a, b)}, _adder(path.accumulate) * (1 / path.terms)
    if path.kind in ("fused", "staged", "staged_split"):
        parts |= {"align": _shifter(path.align_bits), "add": _summing(path.align_bits, path.terms), "normalize": step}
    elif path.kind == "grouped":  # products are small integers, and only a group's sum is aligned
        group = _summing(path.align_bits, path.terms // GROUP) * (1 / GROUP)
        parts |= {
            "align": _shifter(path.align_bits) * (1 / GROUP),
            "add": _summing(8, GROUP) + group,
            "normalize": step,
        }
    elif path.kind == "exact":  # a fixed-point sum as wide as the products' range
        bits = sum(math.log2(fmt.max / fmt.smallest) for fmt in (a, b))
        parts |= {"align": _shifter(bits), "add": _summing(bits, path.terms), "normalize": step}
    elif path.kind == "log":  # each product goes to one of gamma integer sums, and those are weighted once a step
        parts |= {"add": _summing(_LOG_SUM_BITS, path.terms), "normalize": step}
    else:  # a whole adder for each product
        parts["add"] = _adder(path.accumulate)
    if path.scale:
        parts["scale"] = _scaling(path.scale, GROUP if path.kind == "grouped" else path.block)
    return parts


def _scaling(scale: Format, block: int) -> Circuit:
    """Two scales are combined, and applied to a block's sum."""
    if isinstance(scale, FloatFormat) and not scale.mantissa_bits:
        return along(_INT_ADD, scale.bits) * (2 / block)
    return (_multiplier(scale, scale) + _multiplier(scale, el.FP16 if scale.bits <= 16 else el.FP32)) * (1 / block)


def mac(inputs: Datapath | Inputs, accumulate: Format | str | None = None) -> MacEstimate:
    """One multiply-add of a datapath, or of a lone multiplier and adder for a format, a scheme or a pair of them.

    `accumulate` defaults to int32 for integers and to fp32, or fp64 if an input is that, for the rest.

    >>> round(mac("int8").energy_pj, 2), mac("int8").basis
    (0.3, 'table')
    """
    if isinstance(inputs, Datapath):
        path = inputs if accumulate is None else replace(inputs, accumulate=el.get_format(accumulate))
        parts, (a, b), total = _datapath_parts(path), path.inputs, path.accumulate
    else:
        pair = get_pair(inputs)
        a, b = map(element_of, pair)
        whole = isinstance(a, IntFormat) and isinstance(b, IntFormat)
        total = el.get_format(accumulate or (el.INT32 if whole else el.FP64 if el.FP64 in (a, b) else el.FP32))
        if isinstance(total, IntFormat) and not whole:
            raise BittrueError(f"{a} times {b} cannot be summed in {total}; give a float format, such as fp32.")
        parts = {"multiply": _multiplier(a, b), "add": _adder(total)}
        if blocks := [
            (s.block, element_of(s.scale)) for s in pair if isinstance(s, Scheme) and isinstance(s.block, int)
        ]:
            block, scale = min(blocks, key=lambda found: found[0])
            parts["scale"] = _scaling(scale, block)
    tabled = len(parts) == 2 and a == b and a in _TABLED and total in (*_TABLED, IntFormat(16))
    return MacEstimate(
        energy_pj=sum(part.pj for part in parts.values()),
        area_um2=sum(part.um2 for part in parts.values()),
        parts_pj={name: part.pj for name, part in parts.items()},
        parts_um2={name: part.um2 for name, part in parts.items()},
        bound=max(parts, key=lambda name: parts[name].pj),
        basis="table" if tabled else "estimate",
    )


def instruction(name: str, multiply_adds: int, each: MacEstimate) -> Instruction:
    arithmetic = multiply_adds * each.energy_pj
    shares = INSTRUCTION_PJ / arithmetic, INSTRUCTION_PJ / (INSTRUCTION_PJ + arithmetic)
    return Instruction(name, 2 * multiply_adds, arithmetic, *shares)


def instructions() -> list[Instruction]:
    """How larger instructions dilute the cost of issuing one. IMMA's size is unverified."""
    half = mac("fp16", "fp16")
    rows = ("HFMA", 1, half), ("HDP4A", 4, half), ("HMMA", 64, mac(_HMMA)), ("IMMA", 512, mac(el.INT8))
    return [instruction(*row) for row in rows]
