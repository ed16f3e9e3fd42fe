"""`emulate`: a block within which a model's products run on a chosen tensor core."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from bittrue.base.errors import BittrueError, BittrueWarning
from bittrue.calibration.driver import calibrate as calibrate
from bittrue.formats.elements import Format
from bittrue.hardware.arithmetic.lookup import assumption
from bittrue.hardware.devices import GpuLike, get_device
from bittrue.nn.intercept.modes import Interceptor
from bittrue.nn.intercept.weights import Anatomy
from bittrue.nn.products import Products
from bittrue.nn.run import Run, escape_notes
from bittrue.nn.state.layer import ATTRIBUTE, Fixed, standing_in
from bittrue.nn.training.health import Widen
from bittrue.nn.training.masks import after_each_step
from bittrue.nn.training.steps import Training
from bittrue.recipes.files import get_recipe, wide_format
from bittrue.recipes.recipe import Recipe


class Emulation:
    """A model, a recipe and a GPU. The quantised weights last from one `active` block to the next."""

    def __init__(
        self,
        model: torch.nn.Module,
        recipe: Recipe,
        gpu: GpuLike,
        dtype: Format | None,
        fallback: bool = False,
        fixed: Fixed | None = None,
        training: Training | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise BittrueError(f"emulate takes a torch.nn.Module, not {type(model).__name__}; wrap it in one.")
        if any(torch.nn.parameter.is_lazy(p) or p.is_meta for p in model.parameters()):
            raise BittrueError("Some of the model's weights are lazy or on the meta device; load it, and run it once.")
        self.run, self.recipe, self.gpu = Run(training=training or Training(recipe.name)), recipe, get_device(gpu)
        self.products = Products(Anatomy(model), recipe, self.gpu, dtype or recipe.dtype, fallback, self.run)
        self.products.fixed = fixed or Fixed(recipe)

    @contextmanager
    def active(self) -> Iterator[Run]:
        model, fixed = self.products.anatomy.model, self.products.fixed
        if (options := self.recipe.calibrated_options) and not (fixed.weights or fixed.input_amax or fixed.cache_amax):
            raise BittrueError(
                f"{self.recipe.name} needs data for {' and '.join(options)}; give calibration=[batch, ...]."
            )
        try:
            with (
                Interceptor(self.products).attached(),
                standing_in(model, fixed.parameters),
                after_each_step(self.products.stepped),
            ):
                self.run.open = True
                yield self.run
        finally:
            self.run.open = False
            self.run.unused_rules = [str(rule) for rule in self.recipe.rules if rule not in self.products.used_rules]

    def unused_rules(self) -> list[str]:
        """A sentence for each rule that decided no product."""
        sentences, modules = [], list(self.products.anatomy.modules)
        for rule in self.recipe.rules:
            if rule in self.products.used_rules:
                continue
            tails = {".".join(name.split(".")[-rule.match.count(".") - 1 :]): name for name in reversed(modules)}
            close = [tails[tail] for tail in difflib.get_close_matches(rule.match, tails, cutoff=0.4)]
            nearest = f" The nearest modules: {', '.join(close)}." if close else ""
            sentences.append(
                f"The rule {str(rule)!r} of {self.recipe.name} matched no product.{nearest} An earlier rule wins, and "
                "a wildcard covers only linear layers unless the rule lists its ops."
            )
        return sentences

    def caveats(self) -> list[str]:
        found = list(dict.fromkeys(filter(None, (assumption(self.gpu, dp) for dp in self.run.datapaths))))
        return found + escape_notes(self.run.escaped)


def needs_calibration(recipe: Recipe) -> bool:
    """Whether data changes the result. A per-tensor scale of activations is static if there is data, and else live."""
    return bool(recipe.calibrated_options) or any(rule.has_tensor_scale for rule in recipe.rules)


@contextmanager
def emulate(
    model: torch.nn.Module,
    recipe: str | Path | None = None,
    *,
    gpu: GpuLike,
    dtype: Format | str | None = None,
    calibration: Iterable[Any] | None = None,
    fallback: bool = False,
    seed: int = 0,
    health: int = 0,
    widen: Widen | None = None,
) -> Iterator[Run]:
    """Run `model`'s matrix products in `recipe`'s formats and `gpu`'s arithmetic, until the block ends.

    What the recipe leaves wide runs in `dtype`. `calibration` is a few batches of inputs, which fix the per-tensor
    scales of activations and serve options such as +gptq. With `fallback`, a format that the GPU lacks is applied to
    the weights only. A model from a quantised checkpoint brings its own recipe; for any other the default is "bf16".

    Backward passes within the block are emulated too. `seed` drives their stochastic rounding, every `health`-th one
    fills `run.health`, and `widen` moves a layer to a wider format when that looks bad.
    """
    model = model.module if isinstance(model, DistributedDataParallel) else model
    fixed: Fixed | None = getattr(model, ATTRIBUTE, None)
    if fixed and (recipe is not None or calibration is not None):
        raise BittrueError(
            "This model comes from a quantised checkpoint, which fixes its codes and scales. Leave recipe and "
            "calibration out, or load the model that it was made from."
        )
    chosen = fixed.recipe if fixed else get_recipe("bf16" if recipe is None else recipe)
    wide, training = None if dtype is None else wide_format(dtype), Training(chosen.name, seed, health, widen)
    emulation = Emulation(model, chosen, gpu, wide, fallback, fixed, training)
    if calibration is not None:
        # Weights that are rounded to nearest need no data, and are left to follow any change to the model.
        tuned = any(rule.methods for rule in chosen.rules)
        emulation.products.fixed = calibrate(model, chosen if tuned else replace(chosen, rules=()), calibration)
    with emulation.active() as run:
        yield run
    unused = emulation.unused_rules() if run.emulated or run.native else []
    for message in (*emulation.caveats(), *unused):
        warnings.warn(message, BittrueWarning, stacklevel=3)
