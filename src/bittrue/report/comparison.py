"""The table of `bittrue compare`."""

from typing import Any

from bittrue.report.output import print_table, say

_HEADERS = ("recipe", "gpu", ">perplexity", ">KL", ">95% interval", ">top-1", ">bits", ">MB", "evidence")
_ESTIMATE_HEADERS = ("recipe", "gpu", ">decode tok/s", ">prefill tok/s", ">J/tok", "bound", "basis")


def print_comparison(result: dict[str, Any]) -> None:
    reference, rows = result["reference"], result["rows"]
    notes = list(dict.fromkeys(note for row in rows for note in row["notes"]))
    say(f"{result['model']}: {result['tokens']} tokens in {result['windows']} window{'s' * (result['windows'] > 1)}\n")
    first = ("float32", "", f"{reference['perplexity']:.2f}", "", "", "", "32.00", _megabytes(reference), "")
    print_table(_HEADERS, [first, *(_cells(row, notes) for row in rows)])
    say("\nKL: nats per token from float32. bits: per linear-layer weight. MB: whole model.", "dim")
    if remark := about_reference(result):
        say(remark, "dim")
    if result["windows"] < 2:
        say("An interval needs two windows or more.", "dim")
    for number, note in enumerate(notes, 1):
        say(f"[{number}] {note}")
    _print_estimates([row for row in rows if row["estimate"]])


def about_reference(result: dict[str, Any]) -> str:
    """Which model float32 stands for, unless that is plain."""
    reference = result["reference"]
    if reference["dequantized"]:
        return (
            "float32 is the checkpoint's own weights, expanded, so their rounding is unseen.\n"
            "To see it, give the original model with --reference."
        )
    return "" if reference["model"] == result["model"] else f"float32 is {reference['model']}."


def _print_estimates(rows: list[dict[str, Any]]) -> None:
    if known := [row for row in rows if "refusal" not in row["estimate"]]:
        say(
            "\nEstimates for one request on one GPU, {input_len} tokens in and {output_len} out\n".format(
                **known[0]["estimate"]
            )
        )
        print_table(_ESTIMATE_HEADERS, map(_estimate_cells, known))
    for refusal in dict.fromkeys(row["estimate"]["refusal"] for row in rows if row not in known):
        say(f"\nNo estimate of speed: {refusal}", "dim")


def _estimate_cells(row: dict[str, Any]) -> tuple[str, ...]:
    found = row["estimate"]
    rates = (f"{found[f'{phase}_tokens_per_second']:,.0f}" for phase in ("decode", "prefill"))
    return row["recipe"], row["gpu"], *rates, f"{found['joules_per_token']:.3g}", found["bound"], found["basis"]


def _cells(row: dict[str, Any], notes: list[str]) -> tuple[str, ...]:
    digits = 4 if row["kl"] < 0.1 else 3
    interval = "-".join(f"{end:.{digits}f}" for end in row["kl_ci95"] or ())
    marks = "".join(f" [{notes.index(note) + 1}]" for note in row["notes"])
    return (
        row["recipe"] + " weight-only" * row["weight_only"] + marks,
        row["gpu"],
        f"{row['perplexity']:{'.2f' if row['perplexity'] < 1e6 else '.3g'}}",
        f"{row['kl']:.{digits}f}",
        interval,
        f"{row['top1']:.1%}",
        f"{row['bits_per_weight']:.2f}",
        _megabytes(row),
        row["evidence"],
    )


def _megabytes(row: dict[str, Any]) -> str:
    size = row["weight_bytes"] / 1e6
    return f"{size:.0f}" if size >= 10 else f"{size:.2f}"
