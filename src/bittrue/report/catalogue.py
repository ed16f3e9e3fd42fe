"""The tables of `bittrue gpus` and `bittrue formats`."""

from typing import Any

from bittrue.report.output import print_table, say
from bittrue.workflows.catalogue import COMMON

Row = dict[str, Any]


def print_gpus(result: Row) -> None:
    rows = result["rows"]
    marks = ([row["formats"].get(name, "-")[0].upper() for name in COMMON] for row in rows)
    print_table(
        ("gpu", ">sm", *COMMON), ((row["gpu"], row["sm"] or "", *line) for row, line in zip(rows, marks, strict=True))
    )
    say("\nC: captured from hardware. P: published. A: assumed. -: no instruction.", "dim")
    say("Relatives and nvidia-smi names work too. `bittrue gpus h100` shows one GPU's arithmetic.", "dim")


def print_instructions(result: Row) -> None:
    def cells(row: Row) -> tuple[object, ...]:
        inputs = " ".join(row["inputs"]) + (f", scales {row['scales']}" if row["scales"] else "")
        return row["instruction"], inputs, row["accumulate"], row["terms"], row["align_bits"] or "", row["evidence"]

    print_table(("instruction", "inputs", "sum", ">terms", ">bits kept", "evidence"), map(cells, result["rows"]))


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
