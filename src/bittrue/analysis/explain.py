"""What formats do to one number, and what GPUs do to one dot product. Returns plain data."""

import math
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Any

import numpy as np

from bittrue.base.errors import BittrueError
from bittrue.cost import mac
from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat, Format, IntFormat
from bittrue.formats.schemes import Encoding
from bittrue.formats.tables import LogFormat
from bittrue.gemm import operands
from bittrue.gemm.matmul import matmul
from bittrue.hardware.arithmetic import lookup
from bittrue.hardware.arithmetic.datapath import ALIGNED, GROUP, Datapath
from bittrue.hardware.gpus import Gpu
from bittrue.quant.casts import cast, encode
from bittrue.reference import dot
from bittrue.reference.matmul import rows
from bittrue.reference.numbers import Term, exponent_of

LONGEST = 4096  # products in a dot product
Row = dict[str, Any]
Exact = Fraction | float  # a float only if it is zero, infinite or NaN


def parse_number(text: str) -> Exact | None:
    """Decimal, hexadecimal (0x1.8p3), a fraction (1/3) or a power of two (2^-12), exactly."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    try:
        if len(text) > 2000:
            return None
        if "/" in text:
            top, bottom = text.split("/")
            return in_range(Fraction(int(top), int(bottom)))
        if text.lstrip("+-").startswith("2^"):
            return in_range(Fraction(float.fromhex(text.replace("2^", "0x1p"))))
        number = Decimal(float.fromhex(text)) if "0x" in text.lower() else Decimal(text)
        if number.is_finite() and number and abs(number.adjusted()) > 400:
            raise OverflowError
        return in_range(Fraction(number)) if number.is_finite() and number else float(number)
    except OverflowError:
        raise BittrueError(f"{text} is beyond the range of float64; give a number within it.") from None
    except (InvalidOperation, ValueError, ZeroDivisionError):
        return None


def in_range(x: Fraction) -> Exact:
    if x and not float(x):
        raise OverflowError
    return x or 0.0


def _as_float(x: Exact, fmt: Encoding) -> float:
    """A float64 that rounds to `fmt` as `x` does: the nearest, or for a narrower format the odd neighbour."""
    near = float(x)
    if isinstance(x, float) or x == near or fmt == el.FP64 or np.float64(near).view(np.uint64) % 2:
        return near
    return math.nextafter(near, math.inf if x > near else -math.inf)


def _error(value: float, x: Exact) -> tuple[float, float | None]:
    """Absolute, and relative."""
    if not (math.isfinite(value) and math.isfinite(x)):
        return (0.0 if value == x or (math.isnan(value) and math.isnan(x)) else value - x), None
    error = Fraction(value) - Fraction(x)
    return float(error), float(max(min(error / abs(Fraction(x)), Fraction(1e300)), Fraction(-1e300))) if x else None


def explain_number(x: Exact, formats: list[Format]) -> Row:
    return {"value": float(x), "rows": [_number_row(x, fmt) for fmt in formats]}


def _number_row(x: Exact, fmt: Format) -> Row:
    if math.isnan(x) and fmt.nan_code is None:
        return {"format": fmt.name, "code": None, "note": "has no NaN"}
    near, finite = _as_float(x, fmt), math.isfinite(x)
    code, value = int(encode(near, fmt, saturate=finite)), float(cast(near, fmt, saturate=finite))
    below, above = (
        (
            float(cast(math.nextafter(value, side), fmt, rounding=way))
            for side, way in ((-math.inf, "down"), (math.inf, "up"))
        )
        if not math.isnan(value)
        else (value, value)
    )
    widths = [fmt.bits]
    if isinstance(fmt, FloatFormat):
        widths = [fmt.padding_bits + fmt.signed, fmt.exponent_bits, fmt.mantissa_bits]
    elif isinstance(fmt, LogFormat):
        widths = [1, fmt.bits - 1]
    digits = iter(f"{code:0{fmt.bits}b}")
    error, relative = _error(value, x)
    beyond = abs(near) > fmt.max if not isinstance(fmt, IntFormat) else not fmt.min <= x <= fmt.max
    return {
        "format": fmt.name,
        "code": code,
        "bits": " ".join("".join(next(digits) for _ in range(width)) for width in widths if width),
        "value": value,
        "below": below if below < value else None,
        "above": above if above > value else None,
        "error": error,
        "relative_error": relative,
        "note": "clipped" if beyond and math.isfinite(value) else "flushed to zero" if x and not value else "",
    }


def explain_dot(a: list[Exact], b: list[Exact], c: Exact, gpus: list[Gpu], encodings: list[Encoding]) -> Row:
    """A trace on the first GPU that has the first format, then every pairing side by side."""
    if len(a) != len(b) or not 0 < len(a) <= LONGEST:
        raise BittrueError(f"--a has {len(a)} numbers and --b has {len(b)}; give each as many, from 1 to {LONGEST}.")
    finite = all(map(math.isfinite, (*a, *b, c)))
    terms = [
        (Fraction(x), Fraction(y)) if finite else (float(x), float(y)) for x, y in [*zip(a, b, strict=True), (c, 1)]
    ]
    exact: Any = sum(x * y for x, y in terms)
    if finite and abs(exact) > el.FP64.max:
        raise BittrueError("The exact sum is beyond the range of float64; give smaller numbers.")
    pairings = [(gpu, e) for e in encodings for gpu in gpus if lookup.supports(gpu, (e, e))]
    if not pairings:
        raise lookup.refusal(gpus[0], (encodings[0],) * 2, None)
    results: list[Row] = []
    for gpu, encoding in pairings:
        dp = lookup.select(gpu, (encoding, encoding))
        left, right = (np.array([_as_float(x, encoding) for x in side]) for side in (a, b))
        addend = np.array(_as_float(c, dp.accumulate))
        d = matmul(left, right, addend, gpu=gpu, inputs=encoding)
        if not results:
            trace = {"gpu": gpu.name, "format": str(encoding)} | _trace(left, right, addend, encoding, dp)
        error, relative = _error(d.item(), exact)
        results.append(
            {
                "gpu": gpu.name,
                "format": str(encoding),
                "result": d.item(),
                "code": int(d.view(f"u{d.itemsize}")),
                "error": error,
                "relative_error": relative,
                "energy_pj": len(a) * mac(dp).energy_pj,
                "evidence": dp.evidence,
            }
        )
    missing = {str(e): lacking for e in encodings if (lacking := [g.name for g in gpus if (g, e) not in pairings])}
    return {"exact": float(exact), "trace": trace, "rows": results, "missing": missing}


def _trace(a: Any, b: Any, c: Any, encoding: Encoding, dp: Datapath) -> Row:
    sides = [operands.prepare(side[None], encoding, dp, None, "a") for side in (a, b)]
    after = any(side.tensor_scale is not None or side.row_scales is not None or side.chain_block for side in sides)
    (left,), (right,) = (rows(side.operand, 0, dp) for side in sides)
    start, steps = 0.0 if after else float(cast(c, dp.accumulate, saturate=False)), []

    def observe(ks: list[int], c: float, c_emin: int, d: float) -> None:
        ks = [k for k in ks if k < len(a)]
        steps.append(_step([left[k] for k in ks], [right[k] for k in ks], ks, (c, c_emin), dp) | {"sum": d})

    blocks = [side.chain_block for side in sides if side.chain_block]
    for first in range(0, len(left), span := max(blocks[0], dp.k) if blocks else len(left)):
        pad = [(0.0, 0)] * (-span % dp.k)
        shifted = lambda ks, *rest, first=first: observe([first + k for k in ks], *rest)  # noqa: E731
        dot.chain(left[first : first + span] + pad, right[first : first + span] + pad, start, el.FP32.emin, dp, shifted)
    aligned = dp.kind in ALIGNED
    return {
        "kind": dp.kind,
        "terms": dp.terms,
        "align_bits": dp.align_bits if aligned else None,
        "scaled_after": after,
        "steps": steps,
    }


def _step(a: list[Term], b: list[Term], ks: list[int], c: Term, dp: Datapath) -> Row:
    """Each term of a step, and what the alignment keeps of it."""
    size = GROUP if dp.kind == "grouped" else 1
    lines: list[Row] = [{"k": "c", "value": c[0], "exponent": exponent_of(*c) if c[0] else None}]
    for i in range(0, len(ks), size):
        live = dot.live_terms(a[i : i + size], b[i : i + size], dp) if size > 1 else dot.products([a[i]], [b[i]])
        value, exponent = live[0] if live else (0.0, None)
        pair = {"k": str(ks[i]), "a": a[i][0], "b": b[i][0]} if size == 1 else {"k": f"{ks[i]}-{ks[i : i + size][-1]}"}
        lines.append(pair | {"value": value, "exponent": exponent})
    if dp.kind not in ALIGNED or not all(math.isfinite(line["value"]) for line in lines):
        return {"exponent": None, "terms": lines}
    top = dot.alignment(
        [(line["value"], line["exponent"]) for line in lines[1:] if line["exponent"] is not None], *c, dp
    )
    unit = top - dp.align_bits
    for line in lines:
        kept = math.ldexp(math.trunc(math.ldexp(line["value"], -unit)), unit)
        cut = Fraction(abs(line["value"] - kept)) / Fraction(2) ** unit  # in [0, 1): the bits below the last one kept
        places = cut.denominator.bit_length() - 1
        line |= {"shift": None if line["exponent"] is None else top - line["exponent"], "kept": kept}
        line["bits_cut"] = f"{cut.numerator:0{places}b}" if cut else ""
    return {"exponent": top, "terms": lines}
