"""The built-in records, listed."""

from typing import Any

from bittrue.formats.elements import FORMATS, FloatFormat
from bittrue.formats.schemes import SCHEMES, Encoding, Scheme, get_encoding
from bittrue.hardware.arithmetic import lookup
from bittrue.hardware.arithmetic.datapath import ALIGNED
from bittrue.hardware.devices import real_gpu
from bittrue.hardware.gpus import GPUS
from bittrue.recipes.recipe import RECIPES
from bittrue.report.output import print_table, say

VERSION = 1
Row = dict[str, Any]
_SHOWN = ("fp16", "bf16", "tf32", "fp8", "mxfp8", "mxfp6", "mxfp4", "nvfp4", "int8", "int4")


def gpu_rows() -> list[Row]:
    rows = []
    pairs = {name: (get_encoding(name), get_encoding(name)) for name in _SHOWN}
    for gpu in GPUS.values():
        known = {name: lookup.select(gpu, pair).evidence for name, pair in pairs.items() if lookup.supports(gpu, pair)}
        rows.append(
            {
                "gpu": gpu.name,
                "architecture": gpu.architecture,
                "sm": gpu.sm,
                "formats": known,
                "also": gpu.also.split(),
            }
        )
    return rows


def print_gpus(rows: list[Row]) -> None:
    marks = ([row["formats"].get(name, "-")[0].upper() for name in _SHOWN] for row in rows)
    print_table(
        ("gpu", ">sm", *_SHOWN), ((row["gpu"], row["sm"] or "", *line) for row, line in zip(rows, marks, strict=True))
    )
    say("\nC: captured from hardware. P: published. A: assumed. -: no instruction.", "dim")
    say("Relatives and nvidia-smi names work too. `bittrue gpus h100` shows one GPU's arithmetic.", "dim")


def instruction_rows(name: str) -> list[Row]:
    rows = []
    for row in real_gpu(name).instructions:
        dp, aligned = row.datapath, row.datapath.kind in ALIGNED
        rows.append(
            {
                "instruction": f"{row.family}.{next(iter(row.shapes))}",
                "inputs": [fmt.name for fmt in row.types],
                "scales": f"{dp.scale}/{dp.block}" if dp.scale else None,
                "accumulate": dp.accumulate.name,
                "kind": dp.kind,
                "terms": dp.terms,
                "align_bits": dp.align_bits if aligned else None,
                "evidence": row.known[0],
                "source": row.known[1],
            }
        )
    return rows


def print_instructions(rows: list[Row]) -> None:
    def cells(row: Row) -> tuple[object, ...]:
        inputs = " ".join(row["inputs"]) + (f", scales {row['scales']}" if row["scales"] else "")
        return row["instruction"], inputs, row["accumulate"], row["terms"], row["align_bits"] or "", row["evidence"]

    print_table(("instruction", "inputs", "sum", ">terms", ">bits kept", "evidence"), map(cells, rows))


def format_tables() -> Row:
    formats = [
        {
            "name": name,
            "bits": fmt.bits,
            "max": fmt.max,
            "smallest": fmt.smallest,
            "infinity": isinstance(fmt, FloatFormat) and fmt.inf_code is not None,
            "nan": fmt.nan_code is not None,
        }
        for name, fmt in FORMATS.items()
    ]
    schemes = [
        {"name": name, "element": s.element.name, "block": _block(s), "scale": _scale(s), "rules": s.rules}
        for name, s in SCHEMES.items()
    ]
    recipes = [
        {"name": name, "weights": _operand(r.rules[0].weights), "activations": _operand(r.rules[0].activations)}
        for name, r in RECIPES.items()
    ]
    return {"version": VERSION, "formats": formats, "schemes": schemes, "recipes": recipes}


def _block(scheme: Scheme) -> str:
    return f"{scheme.rows} x {scheme.block}" if scheme.rows > 1 else str(scheme.block)


def _scale(scheme: Scheme) -> str:
    if isinstance(scheme.scale, Scheme):
        return f"{scheme.scale.element} x {_scale(scheme.scale)}"
    return scheme.scale.name + (" x fp32" if scheme.global_scale else "")


def _operand(encoding: Encoding | None) -> str:
    if isinstance(encoding, Scheme) and encoding.scale_rule != encoding.rules[0]:
        return f"{encoding} ({encoding.scale_rule})"
    return str(encoding or "wide")


def print_formats(tables: Row) -> None:
    def limits(row: Row) -> tuple[object, ...]:
        specials = " ".join(word for word in ("infinity", "nan") if row[word])
        return row["name"], row["bits"], f"{row['max']:.6g}", f"{row['smallest']:.6g}", specials

    print_table(("format", ">bits", ">largest", ">smallest", "has"), map(limits, tables["formats"]))
    say("")
    schemes = ((*list(row.values())[:-1], " ".join(row["rules"])) for row in tables["schemes"])
    print_table(("scheme", "element", "block", "scale", "scale rules"), schemes)
    say("")
    print_table(("recipe", "weights", "activations"), (list(row.values()) for row in tables["recipes"]))
