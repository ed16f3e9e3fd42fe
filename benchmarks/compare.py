"""Time one more recipe in `bittrue compare`, over a native float32 pass of the same tokens, in one run.

A recipe's time holds the quantising of its weights, its passes and their scoring. It leaves out what all recipes share:
loading, the reference's pass, and the pass that finds the activations' scales.
"""

import time
from collections import Counter

import torch
from timing import begin

from bittrue.cli.model_options import working
from bittrue.models.sources import Source, inputs_for, quieten
from bittrue.recipes.files import get_recipe
from bittrue.workflows.comparison import WINDOW, Sample, compare
from bittrue.workflows.lineup import candidates_for
from bittrue.workflows.runs.workers import together

MODEL = "HuggingFaceTB/SmolLM2-135M"


def seconds_of_each() -> Counter[str]:
    """A native pass is timed before each of the others, so that a busy spell slows both."""
    source, spent = Source(MODEL, False), Counter[str]()
    model, running = source.load(), ("", 0.0)
    candidates = candidates_for(source, [get_recipe("nvfp4"), get_recipe("fp8")], ["b200", "ideal"], None)
    names = set(map(str, candidates))

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)  # It is called within a recipe's autocast.
    def progress(what: str, done: int, total: int) -> None:
        nonlocal running
        now = time.perf_counter()
        if running[0] in names:
            spent[running[0]] += now - running[1]
        if what in names:
            model(**inputs_for(model, list(range(WINDOW))))
            spent[f"beside {what}"] += time.perf_counter() - now
        running = what, time.perf_counter()

    with together() as team, working(team, "cpu", stream=False, stored=False) as work:
        compare(source, candidates, Sample(), work, progress)
    return spent


if __name__ == "__main__":
    begin()
    quieten()
    spent = seconds_of_each()
    print(f"\n{MODEL}, 4 windows of {WINDOW}\n{'':24}{'seconds':>8}{'x float32':>11}")
    for name in (name for name in spent if f"beside {name}" in spent):
        print(f"{name:24}{spent[name]:8.1f}{spent[name] / spent[f'beside {name}']:11.2f}")
