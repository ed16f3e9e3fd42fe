"""Calibration on a text file, the same for every command, so that all of them get the same weights."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bittrue.base.errors import BittrueError
from bittrue.calibration.driver import Progress as Progress
from bittrue.models.emulate import calibrate, needs_calibration
from bittrue.models.sources import Source, inputs_for
from bittrue.nn.state.layer import Fixed
from bittrue.recipes.recipe import Recipe
from bittrue.tasks.data import text

TOKENS, WINDOW = 4096, 512


def calibration_windows(source: Source, path: Path, window: int | None = None) -> list[list[int]]:
    window = window or min(WINDOW, source.longest_window or WINDOW)
    found = list(text.windows(path, source.tokenizer, TOKENS, window))
    if sum(map(len, found)) < min(window, WINDOW):
        raise BittrueError(f"{path} is too short; give --calibration {min(window, WINDOW)} tokens or more.")
    source.check_ids([token for ids in found for token in ids])
    return found


def working_bytes(recipe: Recipe) -> int:
    """Roughly, for each parameter of the block that is being calibrated: its inputs, a Hessian, and scaled copies."""
    return 16 if any(rule.methods for rule in recipe.rules) else 0


class Calibrator:
    """Reads the text at once, so that a bad one is refused before the model is loaded."""

    def __init__(self, source: Source, path: Path, recipes: Iterable[Recipe]) -> None:
        # MKL picks its own number of threads until one is set, and every command must get the same codes.
        torch.set_num_threads(torch.get_num_threads())
        # Without data, a few tokens are enough to find the layers.
        self._windows = calibration_windows(source, path) if any(map(needs_calibration, recipes)) else [[5, 6, 7]]
        self._done: dict[Recipe, Fixed] = {}

    def identity(self, recipe: Recipe) -> list[list[int]]:
        """The tokens that this recipe's results depend on."""
        return self._windows if needs_calibration(recipe) else []

    def with_weights(self, model: Any, recipe: Recipe, progress: Progress) -> Fixed:
        if (nameless := replace(recipe, name="")) not in self._done:
            batches = [inputs_for(model, ids) for ids in self._windows]
            self._done[nameless] = calibrate(model, recipe, batches, progress)
        return replace(self._done[nameless], recipe=recipe)

    def for_emulation(self, model: Any, recipe: Recipe, progress: Progress) -> Fixed | None:
        """Weights that are rounded to nearest need no data, so such recipes share one pass for their static scales."""
        if any(rule.methods for rule in recipe.rules):
            return self.with_weights(model, recipe, progress)
        if not needs_calibration(recipe):
            return None
        return replace(self.with_weights(model, replace(recipe, rules=(), dtype=None), progress), recipe=recipe)
