"""What `bittrue plan` prints."""

from statistics import median
from typing import Any

from bittrue.report.output import print_table, say

_SHOWN = 12
_NAME_WIDTH = 32


def print_plan(result: dict[str, Any]) -> None:
    layers = result["layers"]
    say(f"{result['model']} on {result['gpu']}: searched on {result['search_tokens']} tokens\n")
    rows = []
    for recipe in result["recipes"]:
        chosen = [layer for layer in layers if layer["choice"] == recipe]
        share = sum(layer["parameters"] for layer in chosen) / sum(layer["parameters"] for layer in layers)
        kl = sum(layer["sensitivity"][recipe] for layer in chosen)
        rows.append((recipe, len(chosen), f"{share:.1%}", f"{kl:.4f}"))
    print_table(("recipe", ">fused layers", ">weights", ">estimated KL"), rows)
    _print_wide(layers, for_speed=result["budget"]["max_kl"] is not None)
    _print_confirmed(result)


def _print_wide(layers: list[dict[str, Any]], for_speed: bool) -> None:
    """Those not at their narrowest, by the KL that each of their weights would add there."""

    def narrowest(layer: dict[str, Any]) -> str:
        return str(min(layer["bits"], key=layer["bits"].get))

    def added(layer: dict[str, Any]) -> float:
        return float(layer["sensitivity"][narrowest(layer)] - layer["sensitivity"][layer["choice"]])

    usual = median(layer["sensitivity"][narrowest(layer)] / layer["parameters"] for layer in layers)

    def why(layer: dict[str, Any]) -> str:
        if for_speed and layer["seconds"][narrowest(layer)] > layer["seconds"][layer["choice"]]:
            return f"faster than {narrowest(layer)}"
        return f"{times(layer):.{0 if times(layer) >= 10 else 1}f}x as sensitive"

    def times(layer: dict[str, Any]) -> float:
        return float(layer["sensitivity"][narrowest(layer)] / layer["parameters"] / (usual or 1))

    wide = sorted((layer for layer in layers if layer["choice"] != narrowest(layer)), key=times, reverse=True)
    if not wide:
        say("\nEvery layer is at its narrowest.")
        return
    say(f"\n{len(wide)} of {len(layers)} are wider than their narrowest recipe, most sensitive first\n")
    rows = (
        (_short(layer["name"]), layer["choice"], f"{added(layer):.4f}", f"{layer['outlier_ratio']:.0f}", why(layer))
        for layer in wide[:_SHOWN]
    )
    print_table(("layer", "recipe", ">KL saved", ">peak", "why"), rows)
    if len(wide) > _SHOWN:
        say(f"... and {len(wide) - _SHOWN} more, which --json lists.")
    say("\nKL saved: against the narrowest recipe. peak: largest input over their RMS.", "dim")
    say("sensitive: KL for each weight in that recipe, against the median layer's.", "dim")


def _short(name: str) -> str:
    name = name.removeprefix("model.").replace("_proj+", "+")
    return name if len(name) <= _NAME_WIDTH else f"...{name[3 - _NAME_WIDTH :]}"


def _print_confirmed(result: dict[str, Any]) -> None:
    interval = " ({:.4f}-{:.4f})".format(*result["kl_ci95"]) if result["kl_ci95"] else ""
    say(f"\nConfirmed on {result['tokens']} other tokens, in {result['gpu']} arithmetic ({result['evidence']})\n")
    perplexities = (f"{each['perplexity']:.2f}" for each in (result, result["reference"]))
    cells = f"{result['kl']:.4f}{interval}", *perplexities, f"{result['top1']:.1%}", f"{result['bits_per_weight']:.2f}"
    print_table(("KL (95% interval)", ">perplexity", ">in float32", ">top-1", ">bits"), [cells])
    if "refusal" in (speed := result["estimate"]):
        say(f"\nNo estimate of speed: {speed['refusal']}", "dim")
    else:
        rates = "{decode_tokens_per_second:,.0f} tok/s decode, {prefill_tokens_per_second:,.0f} prefill ({basis})"
        say(f"\nEstimated for one request: {rates.format(**speed)}")
    for note in result["notes"]:
        say(note)
    if not result["met"]:
        say(f"That is over --max-kl {result['budget']['max_kl']:g}, which the search's own text met.", "yellow")
        say("Lower --max-kl, or give --calibration text that is more like --text.", "yellow")
    say(f"Wrote {result['output']}")
