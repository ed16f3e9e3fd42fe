"""Time one more recipe in `bittrue compare`, over a native float32 pass of the same tokens, in one run.

A recipe's time holds the quantising of its weights, its passes and their scoring. It leaves out what all recipes share:
loading, the reference's pass, and the pass that finds the activations' scales.
"""

import time
from collections import Counter

import torch
from timing import begin

import bittrue as bt
from bittrue.models.hub import quieten
from bittrue.workflows.comparison import WINDOW

MODEL = "HuggingFaceTB/SmolLM2-135M"
RECIPES, GPUS = ("nvfp4", "fp8"), ("b200", "ideal")


def seconds_of_each() -> Counter[str]:
    """A native pass is timed before each of the others, so that a busy spell slows both."""
    model, spent, running = bt.load(MODEL), Counter[str](), ("", 0.0)
    names = {f"{recipe} on {gpu}" for recipe in RECIPES for gpu in GPUS}

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)  # It is called within a recipe's autocast.
    def progress(what: str, done: int, total: int) -> None:
        nonlocal running
        now = time.perf_counter()
        if running[0] in names:
            spent[running[0]] += now - running[1]
        if what in names:
            model(torch.arange(WINDOW)[None], use_cache=False)
            spent[f"beside {what}"] += time.perf_counter() - now
        running = what, time.perf_counter()

    bt.compare(MODEL, RECIPES, gpu=GPUS, stream=False, store=False, progress=progress)
    return spent


if __name__ == "__main__":
    begin()
    quieten()
    spent = seconds_of_each()
    print(f"\n{MODEL}, 4 windows of {WINDOW}\n{'':24}{'seconds':>8}{'x float32':>11}")
    for name in (name for name in spent if f"beside {name}" in spent):
        print(f"{name:24}{spent[name]:8.1f}{spent[name] / spent[f'beside {name}']:11.2f}")
