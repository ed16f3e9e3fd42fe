"""The tables of `bittrue explain` and `bittrue probe`."""

from typing import Any

from bittrue.report.output import print_table, say

Row = dict[str, Any]


def _number(x: float | None, digits: int = 9) -> str:
    return "" if x is None else f"{x:.{digits}g}"


def _relative(row: Row) -> str:
    return "" if row["relative_error"] is None else f"{row['relative_error']:+.1e}" if row["error"] else "0"


def print_number(result: Row) -> None:
    held = [row for row in result["rows"] if row["code"] is not None]
    digits = {row["format"]: 17 if len(row["bits"]) > 40 else 9 if len(row["bits"]) > 30 else 6 for row in held}
    print_table(("format", "bits", ""), ((row["format"], row["bits"], row["note"]) for row in result["rows"]))
    say("")
    print_table(
        ("format", ">next below", ">value", ">next above", ">error", ">relative"),
        (
            (
                row["format"],
                *(_number(row[key], digits[row["format"]]) for key in ("below", "value", "above")),
                _number(row["error"], 3),
                _relative(row),
            )
            for row in held
        ),
    )


def print_dot(result: Row) -> None:
    trace = result["trace"]
    kept = f", {trace['align_bits']} fraction bits kept" if trace["align_bits"] else ""
    say(f"{trace['gpu']}, {trace['format']}: {trace['kind']} steps of {trace['terms']} products{kept}", "bold")
    if trace["scaled_after"]:
        say("The steps work on the codes' values. The float32 scales and c come after them.", "dim")
    for number, step in enumerate(trace["steps"], 1):
        aligned = step["exponent"] is not None
        say(f"\nStep {number}" + (f", aligned to 2^{step['exponent']}" if aligned else ""))
        headers = ("k", ">a", ">b", ">term", *((">shift", ">kept", "bits cut") if aligned else ()))
        print_table(headers, (_term(term)[: len(headers)] for term in step["terms"]))
        say(f"running sum: {step['sum']!r}")
    say(f"\nExact result of the numbers as given: {result['exact']!r}\n", "bold")
    print_table(
        ("format", "gpu", ">result", "code", ">error", ">pJ", "evidence"),
        (
            (
                row["format"],
                row["gpu"],
                _number(row["result"]),
                f"{row['code']:#010x}",
                _number(row["error"], 3),
                _number(row["energy_pj"], 3),
                row["evidence"],
            )
            for row in result["rows"]
        ),
    )
    say("\npJ: an estimate of the arithmetic's energy at 45 nm.", "dim")
    for name, gpus in result["missing"].items():
        say(f"No {name} on {', '.join(gpus)}.", "dim")


def _term(term: Row) -> tuple[object, ...]:
    cut, shift = term["bits_cut"], term["shift"]
    operands = (_number(term[side], 6) for side in "ab")
    shown = cut if len(cut) <= 12 else f"{cut[:9]}..."
    return (
        term["k"],
        *operands,
        _number(term["value"]),
        "" if shift is None else shift,
        _number(term["kept"]),
        shown,
    )


def print_tensors(result: Row) -> None:
    tensors = result["tensors"]
    say(f"{tensors[0] if len(tensors) == 1 else f'{len(tensors)} tensors'}: {result['elements']:,} elements\n")
    print_table(
        ("scheme", ">bits", ">SQNR dB", ">clipped", ">flushed to 0", ">entropy bits"),
        (
            (
                row["scheme"],
                f"{row['bits']:.2f}",
                f"{row['sqnr_db']:.2f}",
                f"{row['clipped']:.2%}",
                f"{row['flushed']:.2%}",
                f"{row['entropy_bits']:.2f}",
            )
            for row in result["rows"]
        ),
    )


def print_survey(result: Row) -> None:
    say(f"{result['subject']}\n", "bold")
    headers = ("inputs", "sum", "kind", ">terms", ">align bits", ">result bits", "rounding", ">floor")
    print_table(headers, (_datapath(row) for row in result["rows"]))
    say("")
    for row in result["rows"]:
        if row["datapath"] is None:
            verdict = "no datapath fits"
        elif row["matches"]:
            verdict = f"matches our record of {result['gpu']} ({', '.join(row['matches'])})"
        else:
            verdict = f"the same as {', '.join(row['same_as'])}" if row["same_as"] else "no GPU that we know does this"
        differs = f"DIFFERS from our record of {result['gpu']}: " if row["matches"] == [] else ""
        say(f"{row['inputs']}: {differs}{verdict}", "red" if differs else "")


def _datapath(row: Row) -> tuple[object, ...]:
    if (dp := row["datapath"]) is None:
        return row["inputs"], "", "none"
    kind = dp["kind"] + ", c last" * dp["c_last"]
    details = (dp["align_bits"], dp["result_bits"] or "all", dp["rounding"], "" if dp["floor"] is None else dp["floor"])
    return row["inputs"], dp["accumulate"], kind, dp["terms"], *(details if dp["kind"] in ("fused", "grouped") else ())
